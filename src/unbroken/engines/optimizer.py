"""Runs an update rule over the ranges that one rank holds, under any engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed import ProcessGroup

from unbroken.engines.ordered import OrderedGradients
from unbroken.engines.protocol import Frozen, Setup
from unbroken.optim import update_rule
from unbroken.optim.aligned import Aligned
from unbroken.optim.groups import ParamGroup, param_groups
from unbroken.optim.matrices import Peers, WholeMatrices
from unbroken.optim.rule import ParameterGroup, UpdateRule
from unbroken.shards import Shard


@dataclass(frozen=True)
class _Group:
    rule: UpdateRule
    param_group: ParamGroup
    names: list[str]
    matrices: WholeMatrices | None


class ShardedOptimizer:
    """Holds the rule's state, clips the gradient, and decides on the device whether to skip a step.

    Args:
        weights: This rank's range of every parameter that trains, empty or not.
        shard_group: The ranks that hold the other ranges, or None if they are all the ranks.
    """

    def __init__(
        self, placed: Frozen, weights: list[Shard], setup: Setup, shard_group: ProcessGroup | None = None
    ) -> None:
        self._config = setup.optimizer
        self._device = setup.world.device
        rule = update_rule(setup.optimizer, weights[0].values.device)
        rest = rule.for_the_rest()
        self._same_bits = setup.same_bits
        if setup.same_bits and self._device.type == "cpu":
            rest = Aligned(rest)
            rule = rule if rule.needs_whole_matrices else rest
        shapes = {shard.name: shard.shape for shard in weights}
        self._treatments = param_groups(placed.scorer.model, shapes, setup.optimizer, setup.unused)
        self._rules = {name: rule if each.is_matrix else rest for name, each in self._treatments.items()}
        self._state = {
            shard.name: {kind: torch.zeros_like(shard.values) for kind in self._rules[shard.name].state_kinds}
            for shard in weights
        }
        self._steps = {shard.name: torch.zeros((), device=shard.values.device) for shard in weights}
        self._peers = _peers(placed, weights, setup, shard_group) if rule.needs_whole_matrices else None
        self._groups: dict[tuple[str, ...], list[_Group]] = {}

    def with_state(self, weights: list[Shard]) -> list[Shard]:
        """Return each weight's shard, followed by one for each kind of its state."""
        shards = []
        for weight in weights:
            shards.append(weight)
            shards += [replace(weight, kind=kind, values=values) for kind, values in self._state[weight.name].items()]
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
        """Unscale, clip and update, or skip. With a fused rule the host waits for the device only at the very end."""
        # A parameter that took no part has no gradient, but its state still decays, as it does under DeepSpeed.
        flat = [
            torch.zeros_like(shard.values) if gradient is None else gradient.reshape(-1)
            for shard, gradient in zip(weights, gradients, strict=True)
        ]
        squares = _sum_of_squares([gradient for gradient in flat if gradient.numel()], self._device)
        sum_over_shards(squares)
        return self._clip_and_update(weights, flat, squares.sqrt() / loss_scale, lr, loss_scale, norm_limit)

    @torch.no_grad()
    def step_in_order(
        self, weights: list[Shard], ordered: OrderedGradients, lr: float, loss_scale: float, norm_limit: float
    ) -> float:
        """Do as `step` does, with a sum and a norm that no layout changes."""
        gradients, scaled_norm = ordered.finish()
        norm = torch.full((), scaled_norm / loss_scale, dtype=torch.float64, device=self._device).float()
        result = self._clip_and_update(weights, gradients, norm, lr, loss_scale, norm_limit)
        ordered.clear()
        return result

    def _clip_and_update(
        self,
        weights: list[Shard],
        gradients: list[torch.Tensor],
        norm: torch.Tensor,
        lr: float,
        loss_scale: float,
        norm_limit: float,
    ) -> float:
        excess = torch.ones_like(norm)
        if limit := self._config.max_grad_norm:
            excess = ((norm + 1e-6) / limit).clamp(min=1)
        skip = (~norm.isfinite() | (norm > norm_limit)).float()
        self.update(weights, gradients, lr, excess * loss_scale, skip)
        return norm.item()

    @torch.no_grad()
    def update(
        self,
        weights: list[Shard],
        gradients: list[torch.Tensor],
        lr: float,
        grad_scale: torch.Tensor | None = None,
        skip: torch.Tensor | None = None,
    ) -> None:
        """Update some or all of the parameters. Every rank must pass the same ones."""
        values = {shard.name: shard.values for shard in weights}
        gradient_of = dict(zip(values, gradients, strict=True))
        for each in self._grouped(weights):
            group = ParameterGroup(
                weights=[values[name] for name in each.names],
                gradients=[gradient_of[name] for name in each.names],
                state={kind: [self._state[name][kind] for name in each.names] for kind in each.rule.state_kinds},
                steps=[self._steps[name] for name in each.names],
                lr=lr * each.param_group.lr_scale,
                weight_decay=each.param_group.weight_decay,
                matrices=each.matrices,
                same_bits=self._same_bits,
            )
            if each.rule.fused:
                each.rule.update(replace(group, grad_scale=grad_scale, skip=skip))
            elif not skip:
                if grad_scale is not None:
                    for gradient in group.gradients:
                        gradient /= grad_scale
                each.rule.update(group)

    def _grouped(self, weights: list[Shard]) -> list[_Group]:
        key = tuple(shard.name for shard in weights)
        if key not in self._groups:
            alike: dict[tuple[UpdateRule, ParamGroup], list[Shard]] = {}
            for shard in weights:
                alike.setdefault((self._rules[shard.name], self._treatments[shard.name]), []).append(shard)
            self._groups[key] = [self._group(*kind, shards) for kind, shards in alike.items()]
        return self._groups[key]

    def _group(self, rule: UpdateRule, param_group: ParamGroup, shards: list[Shard]) -> _Group:
        held = [shard.name for shard in shards if shard.values.numel()]
        matrices = WholeMatrices(shards, self._peers) if self._peers and rule.needs_whole_matrices else None
        return _Group(rule, param_group, held, matrices)


def _peers(placed: Frozen, weights: list[Shard], setup: Setup, shard_group: ProcessGroup | None) -> Peers:
    mesh = setup.mesh
    ranges = [{shard.name: (shard.offset, shard.stop) for shard in weights}]
    if mesh.shard > 1:
        first = mesh.replicate_rank * mesh.shard
        ranges = setup.world.all_gather(ranges[0])[first : first + mesh.shard]
    return Peers(
        ranges=ranges,
        shard_rank=mesh.shard_rank,
        shard_group=shard_group,
        replica=placed.replica,
        replicas=placed.replicas,
        replica_group=placed.replica_group,
        device=setup.world.device,
        dtype=torch.bfloat16 if setup.dtype == torch.bfloat16 else torch.float32,  # fp16 has too little range
    )


def _sum_of_squares(gradients: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return nn.utils.get_total_norm(gradients).to(device).square()
    # On a CPU, `norm` adds in sequence and loses digits over millions of elements; `sum` adds pairwise.
    return sum((piece.square().sum() for gradient in gradients for piece in gradient.split(1 << 20)), torch.zeros(()))
