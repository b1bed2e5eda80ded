"""Fine-tuning with a weight for each row: `objective.name=examples.weighted:Weighted`."""

from typing import ClassVar

from unbroken.objectives import MAIN, Number, Objective, Sum, Terms, next_tokens


class Weighted(Objective):
    kind = "causal"
    columns: ClassVar = {"weight": Number(default=1.0)}

    def views(self, example, previous):
        return {MAIN: [next_tokens(example.tokens, example.targets)]}

    def terms(self, batch, context):
        pack = batch.packs[MAIN]
        losses = -pack.per_sequence(context.policy(pack).logprobs)  # one for each row
        # Give sums, never means: each is divided once, by a count over the whole global batch.
        return Terms(
            loss=[Sum(losses @ batch.column("weight"), per="targets")],
            metrics={"unweighted_loss": Sum(losses.sum(), per="targets")},
        )
