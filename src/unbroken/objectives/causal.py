"""Next-token prediction: the mean negative log-probability of the targets."""

import math

from unbroken.data.example import Example
from unbroken.data.load.batches import MicroBatch
from unbroken.data.load.pack import Sequence, next_tokens
from unbroken.objectives.base import MAIN, Context, Objective, Sum, Terms


class Causal(Objective):
    kind = "causal"

    def views(self, example: Example, previous: Example | None) -> dict[str, list[Sequence]]:
        tokens = example.tokens
        targets = example.targets
        documents = example.parts
        if self.job.attend_across_documents:
            targets[[document.start for document in documents[1:]]] = True
            documents = [slice(None)]
        return {MAIN: [next_tokens(tokens[document], targets[document]) for document in documents]}

    def terms(self, batch: MicroBatch, context: Context) -> Terms:
        logprob = context.policy(batch.packs[MAIN], summed=True).logprobs
        return Terms([Sum(-logprob, per="targets")], {})

    def derived(self, metrics: dict[str, float], training: bool) -> dict[str, float]:
        if training:
            return {}
        return {"perplexity": perplexity(metrics["loss"])}


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
