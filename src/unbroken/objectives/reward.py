"""A reward model: Bradley and Terry's loss on the scores of a pair, with TRL's margin and centring."""

from typing import ClassVar

from torch.nn.functional import logsigmoid

from unbroken.config.objectives import RewardConfig
from unbroken.data.example import Example
from unbroken.data.load.batches import MicroBatch
from unbroken.data.load.pack import Sequence
from unbroken.data.values import Columns, Number
from unbroken.objectives.base import MAIN, Context, Objective, Sum, Terms


class Reward(Objective):
    kind = "pairs"
    head = 1
    columns: ClassVar[Columns] = {"margin": Number(default=0.0)}
    has_dropout = False  # it would blur the comparison
    config: RewardConfig

    def views(self, example: Example, previous: Example | None) -> dict[str, list[Sequence]]:
        return {MAIN: self.pooled(example)}

    def terms(self, batch: MicroBatch, context: Context) -> Terms:
        chosen, rejected = context.policy(batch.packs[MAIN]).outputs.view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected - batch.column("margin"))
        losses = losses + self.config.center_rewards_coefficient * (chosen + rejected) ** 2
        metrics = {"accuracy": chosen > rejected, "margin": chosen - rejected, "mean_reward": (chosen + rejected) / 2}
        sums = {name: Sum(values.sum(), per="examples") for name, values in metrics.items()}
        return Terms([Sum(losses.sum(), per="examples")], sums)
