"""Fused AdamW over the ranges that one rank holds, for the engines that leave the optimizer to us."""

import re
from collections.abc import Callable

import torch
from torch import nn
from torch.optim.adamw import adamw

from unbroken.config.schema import OptimizerConfig
from unbroken.shards import MOMENTS, Shard

_BIAS_OR_NORM = re.compile(r"bias|norm[^.]*\.[^.]+$", re.IGNORECASE)


def decays(name: str, shape: tuple[int, ...]) -> bool:
    """Biases and norms take no weight decay. Vectors are one or the other, whatever a model calls them."""
    return len(shape) > 1 and not _BIAS_OR_NORM.search(name)


class AdamW:
    def __init__(self, weights: list[Shard], config: OptimizerConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._decaying = {shard.name for shard in weights if decays(shard.name, shard.shape)}
        self._moments = {shard.name: [torch.zeros_like(shard.values) for _ in MOMENTS] for shard in weights}
        self._steps = {shard.name: torch.zeros((), device=device) for shard in weights}

    def with_moments(self, weights: list[Shard]) -> list[Shard]:
        return [
            Shard(shard.name, kind, shard.shape, shard.offset, values)
            for shard in weights
            for kind, values in zip((shard.kind, *MOMENTS), (shard.values, *self._moments[shard.name]), strict=True)
        ]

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
        """Unscale, clip and update in one pass, or skip; the host waits for the device only at the very end."""
        # A parameter that took no part still has its moments decay, as it does under DeepSpeed.
        held = [
            (shard, torch.zeros_like(shard.values) if gradient is None else gradient.reshape(-1))
            for shard, gradient in zip(weights, gradients, strict=True)
            if shard.values.numel()
        ]
        squares = _sum_of_squares([gradient for _, gradient in held], self._device)
        sum_over_shards(squares)
        norm = squares.sqrt() / loss_scale
        limit = self._config.max_grad_norm
        excess = ((norm + 1e-6) / limit).clamp(min=1) if limit else torch.ones_like(norm)
        for decay in (True, False):
            group = [(shard, gradient) for shard, gradient in held if (shard.name in self._decaying) == decay]
            adamw(
                params=[shard.values for shard, _ in group],
                grads=[gradient for _, gradient in group],
                exp_avgs=[self._moments[shard.name][0] for shard, _ in group],
                exp_avg_sqs=[self._moments[shard.name][1] for shard, _ in group],
                max_exp_avg_sqs=[],
                state_steps=[self._steps[shard.name] for shard, _ in group],
                fused=True,
                grad_scale=excess * loss_scale,
                found_inf=(~norm.isfinite() | (norm > norm_limit)).float(),
                amsgrad=False,
                beta1=self._config.betas[0],
                beta2=self._config.betas[1],
                lr=lr,
                weight_decay=self._config.weight_decay if decay else 0.0,
                eps=self._config.eps,
                maximize=False,
            )
        return norm.item()


def _sum_of_squares(gradients: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return nn.utils.get_total_norm(gradients).to(device).square()
    # On a CPU, `norm` adds in sequence and loses digits over millions of elements; `sum` adds pairwise.
    return sum((piece.square().sum() for gradient in gradients for piece in gradient.split(1 << 20)), torch.zeros(()))
