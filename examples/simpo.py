"""SimPO (Meng et al., 2024): preference pairs without a reference model.

unbroken train configs/sft.yaml data.train=pairs.jsonl objective.name=examples.simpo:SimPO objective.margin=0.5
"""

import torch

from unbroken.objectives import MAIN, Objective, Sum, Terms, completions


class SimPO(Objective):
    kind = "pairs"

    def views(self, example, previous):
        prompt, chosen, rejected = example.split()
        return {MAIN: completions(prompt, chosen, rejected, targets=example.completion_targets())}

    def terms(self, batch, context):
        pack = batch.packs[MAIN]
        logprobs = context.policy(pack).logprobs  # one for each target
        means = pack.per_sequence(logprobs) / pack.per_sequence(torch.ones_like(logprobs))
        chosen, rejected = means.view(-1, 2).unbind(1)
        beta, margin = getattr(self.config, "beta", 2.0), getattr(self.config, "margin", 1.0)
        losses = -torch.nn.functional.logsigmoid(beta * (chosen - rejected) - margin)
        # Give sums, never means: each is divided once, by a count over the whole global batch.
        return Terms(
            loss=[Sum(losses.sum(), per="examples")],
            metrics={"rewards/accuracies": Sum((chosen > rejected).sum(), per="examples")},
        )
