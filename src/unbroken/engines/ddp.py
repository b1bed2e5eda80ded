"""Every rank holds the whole model."""

from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from unbroken.engines.optimizers.sharded import ShardedOptimizer
from unbroken.engines.protocol import Setup
from unbroken.models.scorer import Scorer, Scores
from unbroken.models.skeleton import materialise, move_buffers
from unbroken.shards import WEIGHT, Shard


def whole(name: str, parameter: torch.Tensor) -> Shard:
    """Return all of a parameter as one shard."""
    return Shard(name, WEIGHT, tuple(parameter.shape), 0, parameter.data.view(-1))


class Replicated:
    """The whole scorer in fp32, computing under autocast."""

    replica_group: ProcessGroup | None = None

    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        self.scorer = scorer
        self._setup = setup
        self.replica = setup.mesh.replicate_rank
        self.replicas = setup.mesh.replicate
        for parameter in scorer.parameters():
            materialise(parameter, setup.world.device)
        move_buffers(scorer, setup.world.device)
        self._training_module: nn.Module = scorer

    def __call__(self, *args: Any, **kwargs: Any) -> Scores:
        dtype = self._setup.dtype
        module = self._training_module if torch.is_grad_enabled() else self.scorer
        # With the cache of casts, a block that runs twice would not do in recomputation what it did at first.
        with torch.autocast(self._setup.world.device.type, dtype, dtype != torch.float32, cache_enabled=False):
            return module(*args, **kwargs)

    def frozen_shards(self) -> list[Shard]:
        return [whole(name, p) for name, p in self.scorer.model.named_parameters() if not p.requires_grad]


class _WithSpare(nn.Module):
    """The scorer and one parameter that it never uses, without which DDP warns that it looked for one in vain."""

    def __init__(self, scorer: Scorer, device: torch.device) -> None:
        super().__init__()
        self.scorer = scorer
        self.spare = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, *args: Any, **kwargs: Any) -> Scores:
        return self.scorer(*args, **kwargs)


class DdpEngine(Replicated):
    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        super().__init__(scorer, setup)
        self._trained = {name: p for name, p in scorer.model.named_parameters() if p.requires_grad}
        self._optimizer = ShardedOptimizer(self, self._weights(), setup)
        if setup.world.size > 1:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the first step,
            # which would change the order of additions and so make a resumed run differ in its last bits.
            self._training_module = DistributedDataParallel(
                _WithSpare(scorer, setup.world.device),
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )
            self._training_module.broadcast_buffers = False

    def shards(self) -> list[Shard]:
        return self._optimizer.with_state(self._weights())

    def loaded(self, applied_steps: int) -> None:
        self._optimizer.set_steps(applied_steps)

    def begin(self, last: bool) -> None:
        if isinstance(self._training_module, DistributedDataParallel):
            self._training_module.require_backward_grad_sync = last

    def backward(self, loss: torch.Tensor, loss_scale: float) -> None:
        (loss * (loss_scale * self.replicas)).backward()  # DDP averages over the ranks

    def step(self, lr: float, loss_scale: float, norm_limit: float) -> float:
        gradients = [parameter.grad for parameter in self._trained.values()]
        norm = self._optimizer.step(
            self._weights(), gradients, lr, loss_scale, norm_limit, sum_over_shards=lambda _: None
        )
        self.scorer.zero_grad()
        return norm

    def close(self) -> None:
        """Do nothing, since nothing outlives this engine."""

    def _weights(self) -> list[Shard]:
        return [whole(name, parameter) for name, parameter in self._trained.items()]
