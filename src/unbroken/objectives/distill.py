"""Distillation (Hinton et al., 2015): the mean divergence from a teacher at the targets, as in TRL's GKD."""

from unbroken.config.objectives import DistillConfig
from unbroken.data.load.batches import MicroBatch
from unbroken.models.fast.divergence import Divergence
from unbroken.objectives.base import MAIN, Context, Sum, Terms
from unbroken.objectives.causal import Causal, perplexity


class Distill(Causal):
    uses_teacher = True
    config: DistillConfig

    def terms(self, batch: MicroBatch, context: Context) -> Terms:
        pack = batch.packs[MAIN]
        divergence = Divergence(context.teacher(pack), self.config.beta, self.config.temperature, self.config.sft_share)
        scores = context.policy(pack, summed=True, divergence=divergence)
        return Terms([Sum(scores.divergences, per="targets")], {"nll_loss": Sum(-scores.logprobs, per="targets")})

    def derived(self, metrics: dict[str, float], training: bool) -> dict[str, float]:
        if training:
            return {}
        return {"perplexity": perplexity(metrics["nll_loss"])}
