"""One rank computes as FSDP2 would, without its gathers and the copies into and out of them."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from unbroken.engines.ddp import whole
from unbroken.engines.optimizers.sharded import ShardedOptimizer
from unbroken.engines.protocol import Setup
from unbroken.models.scorer import Scorer, Scores
from unbroken.models.skeleton import materialise, move_buffers
from unbroken.shards import Shard


class Unsharded:
    """The whole scorer, in the precision that it computes in."""

    replica = 0
    replicas = 1
    replica_group: ProcessGroup | None = None

    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        self.scorer = scorer
        for parameter in scorer.parameters():
            materialise(parameter, setup.world.device, setup.dtype)
        move_buffers(scorer, setup.world.device)

    def __call__(self, *args: Any, **kwargs: Any) -> Scores:
        return self.scorer(*args, **kwargs)

    def frozen_shards(self) -> list[Shard]:
        return [whole(name, p) for name, p in self.scorer.model.named_parameters() if not p.requires_grad]


class SingleEngine(Unsharded):
    """The engine for one rank.

    In half precision, each parameter that trains has an fp32 master, which also collects its gradient.
    """

    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        super().__init__(scorer, setup)
        self._trained = {name: p for name, p in scorer.model.named_parameters() if p.requires_grad}
        self._masters: dict[str, torch.Tensor] = dict(self._trained)
        self._has_copies = setup.dtype != torch.float32
        if self._has_copies:
            for name, parameter in self._trained.items():
                self._masters[name] = torch.zeros_like(parameter, dtype=torch.float32)
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self._masters[name]))
        self._optimizer = ShardedOptimizer(self, self._weights(), setup)

    def shards(self) -> list[Shard]:
        return self._optimizer.with_state(self._weights())

    def loaded(self, applied_steps: int) -> None:
        self._optimizer.set_steps(applied_steps)
        self._refresh_copies()

    def begin(self, last: bool) -> None:
        """Do nothing, since there is no other rank to meet."""

    def backward(self, loss: torch.Tensor, loss_scale: float) -> None:
        (loss * loss_scale).backward()

    def step(self, lr: float, loss_scale: float, norm_limit: float) -> float:
        gradients = [master.grad for master in self._masters.values()]
        norm = self._optimizer.step(
            self._weights(), gradients, lr, loss_scale, norm_limit, sum_over_shards=lambda _: None
        )
        for master in self._masters.values():
            master.grad = None
        self._refresh_copies()
        return norm

    def close(self) -> None:
        """Do nothing, since nothing outlives this engine."""

    @torch.no_grad()
    def _refresh_copies(self) -> None:
        if self._has_copies:
            for name, parameter in self._trained.items():
                parameter.copy_(self._masters[name])

    def _weights(self) -> list[Shard]:
        return [whole(name, master) for name, master in self._masters.items()]


def _move_gradient(master: torch.Tensor, parameter: nn.Parameter) -> None:
    assert parameter.grad is not None
    if master.grad is None:
        master.grad = parameter.grad.float()
    else:
        master.grad.add_(parameter.grad)
    parameter.grad = None
