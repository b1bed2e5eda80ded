"""Runs an update rule over the ranges that one rank holds, for the engines that leave the optimizer to us."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from unbroken.engines.optimizers import update_rule
from unbroken.engines.optimizers.rule import ParameterGroup, decays
from unbroken.engines.protocol import Setup
from unbroken.shards import Shard


class ShardedOptimizer:
    """Holds the rule's state, clips the gradient, and decides on the device whether to skip a step."""

    def __init__(self, weights: list[Shard], setup: Setup) -> None:
        self._config = setup.optimizer
        self._device = setup.world.device
        self._rule = update_rule(setup.optimizer)
        self._decays = {shard.name: decays(shard.name, shard.shape, setup.unused) for shard in weights}
        self._state = {
            kind: {shard.name: torch.zeros_like(shard.values) for shard in weights} for kind in self._rule.state_kinds
        }
        self._steps = {shard.name: torch.zeros((), device=self._device) for shard in weights}

    def with_state(self, weights: list[Shard]) -> list[Shard]:
        """Return each weight's shard, followed by one for each kind of its state."""
        shards = []
        for weight in weights:
            shards.append(weight)
            shards += [replace(weight, kind=kind, values=state[weight.name]) for kind, state in self._state.items()]
        return shards

    def set_steps(self, steps: int) -> None:
        for count in self._steps.values():
            count.fill_(steps)

    @torch.no_grad()
    def step(
        self,
        weights: list[Shard],
        gradients: list[torch.Tensor | None],
        lr: float,
        loss_scale: float,
        norm_limit: float,
        sum_over_shards: Callable[[torch.Tensor], object],
    ) -> float:
        """Unscale, clip and update in one pass, or skip. The host waits for the device only at the very end."""
        held = []
        for shard, gradient in zip(weights, gradients, strict=True):
            if gradient is None:  # it took no part, but its state still decays, as it does under DeepSpeed
                gradient = torch.zeros_like(shard.values)
            if shard.values.numel():
                held.append((shard, gradient.reshape(-1)))
        squares = _sum_of_squares([gradient for _, gradient in held], self._device)
        sum_over_shards(squares)
        norm = squares.sqrt() / loss_scale
        excess = torch.ones_like(norm)
        if limit := self._config.max_grad_norm:
            excess = ((norm + 1e-6) / limit).clamp(min=1)
        skip = (~norm.isfinite() | (norm > norm_limit)).float()
        for decaying, weight_decay in ((True, self._config.weight_decay), (False, 0.0)):
            members = [(shard, gradient) for shard, gradient in held if self._decays[shard.name] == decaying]
            names = [shard.name for shard, _ in members]
            group = ParameterGroup(
                weights=[shard.values for shard, _ in members],
                gradients=[gradient for _, gradient in members],
                state={kind: [state[name] for name in names] for kind, state in self._state.items()},
                steps=[self._steps[name] for name in names],
                lr=lr,
                weight_decay=weight_decay,
                grad_scale=excess * loss_scale,
                skip=skip,
            )
            self._rule.update(group)
        return norm.item()


def _sum_of_squares(gradients: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return nn.utils.get_total_norm(gradients).to(device).square()
    # On a CPU, `norm` adds in sequence and loses digits over millions of elements; `sum` adds pairwise.
    return sum((piece.square().sum() for gradient in gradients for piece in gradient.split(1 << 20)), torch.zeros(()))
