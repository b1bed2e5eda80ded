"""An MoE over one global batch: its balancing loss, and the load on its experts."""

from dataclasses import replace

import torch
import torch.distributed as dist

from unbroken.data.load.batches import MicroBatch
from unbroken.distributed import World
from unbroken.engines import Frozen
from unbroken.objectives import MAIN, Sum


class Balancing:
    """Gives each micro-batch its part of the loss that the batch would have if it went through the model at once.

    That loss weighs each expert's probability by how often the whole batch chooses it, which must be known before the
    first backward. So the micro-batches are routed beforehand, without gradients. The first may be left out.

    Args:
        over_the_batch: If false, each micro-batch has a loss of its own, and none is routed beforehand.
    """

    def __init__(self, engine: Frozen, world: World, over_the_batch: bool) -> None:
        self._engine = engine
        self._scorer = engine.scorer
        self._world = world
        self.looks_ahead = over_the_batch and self._scorer.has_router_loss
        self._routed: list[MicroBatch] = []
        self._ahead: list[torch.Tensor] = []
        self._choices: torch.Tensor | None = None
        self._loads: torch.Tensor | None = None

    @torch.no_grad()
    def look_ahead(self, batch: MicroBatch) -> torch.Tensor | None:
        """Route a micro-batch, and return how often it chooses each expert."""
        pack = batch.packs[MAIN]
        self._engine(replace(pack, target_rows=pack.target_rows[:0], labels=pack.labels[:0], owners=pack.owners[:0]))
        self._routed.append(batch)
        if self._scorer.routing is None:
            return None
        if batch.is_counted:
            self._ahead.append(self._scorer.routing.choices)
        return self._scorer.routing.choices

    def add(self, batch: MicroBatch, own_loss: torch.Tensor | None, tokens: float) -> list[Sum]:
        """Take in the forward pass that has just run, and return its part of the loss if the model has one."""
        if (loads := self._scorer.expert_loads()) is not None:
            loads = loads * (not batch.filler)
            self._loads = loads if self._loads is None else self._loads + loads
        if own_loss is None:
            return []
        routing = self._scorer.routing
        if not self.looks_ahead or routing is None:
            return [Sum(own_loss * sum(batch.packs[MAIN].lengths), per="tokens")]
        if self._choices is None:
            is_new = batch.is_counted and not any(batch is routed for routed in self._routed)
            self._choices = self._over_the_ranks(sum(self._ahead, routing.choices * is_new))
        return [Sum(self._scorer.router_loss(self._choices) * tokens, per="tokens")]

    def load_metrics(self) -> dict[str, torch.Tensor]:
        """Return the busiest expert's tokens over an even share, and the share of idle experts, as means of layers."""
        if self._loads is None:
            return {}
        loads = self._over_the_ranks(self._loads).float()
        return {"experts/max_load": (loads.amax(1) / loads.mean(1)).mean(), "experts/idle": (loads == 0).float().mean()}

    def _over_the_ranks(self, counts: torch.Tensor) -> torch.Tensor:
        """Add on the device, so that the host does not wait for it."""
        if self._world.size > 1:
            dist.all_reduce(counts)
        return counts
