"""The engines in which every rank holds the whole model."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from unbroken.engines.optimizer import ShardedOptimizer
from unbroken.engines.ordered import OrderedGradients
from unbroken.engines.protocol import Setup
from unbroken.models.build.meta_model import materialise, move_buffers
from unbroken.models.scorer import Scorer, Scores
from unbroken.shards import WEIGHT, Shard

# Torch's DistributedDataParallel.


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
    ordered: OrderedGradients | None = None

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


# Ranks that shard nothing compute as FSDP2 would, without its gathers and the copies into and out of them.


# 32 MiB of gradients: enough for a collective to reach its link's rate, and few enough that backward hides the most.
BUCKET_ELEMENTS = 1 << 23


class Unsharded:
    """The whole scorer, in the precision that it computes in."""

    replica_group: dist.ProcessGroup | None = None

    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        self.scorer = scorer
        self.replica = setup.world.rank
        self.replicas = setup.world.size
        for parameter in scorer.parameters():
            materialise(parameter, setup.world.device, setup.dtype)
        move_buffers(scorer, setup.world.device)

    def __call__(self, *args: Any, **kwargs: Any) -> Scores:
        return self.scorer(*args, **kwargs)

    def frozen_shards(self) -> list[Shard]:
        return [whole(name, p) for name, p in self.scorer.model.named_parameters() if not p.requires_grad]


class UnshardedEngine(Unsharded):
    """The engine for one rank, and for several that each hold everything.

    In half precision, each parameter that trains has an fp32 master, which also collects its gradient.
    """

    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        super().__init__(scorer, setup)
        self._trained = {name: p for name, p in scorer.model.named_parameters() if p.requires_grad}
        self._masters: dict[str, torch.Tensor] = dict(self._trained)
        self._has_copies = setup.dtype != torch.float32
        if self._has_copies:
            self._masters = {name: torch.zeros_like(p, dtype=torch.float32) for name, p in self._trained.items()}
        self._optimizer = ShardedOptimizer(self, self._weights(), setup)
        self._buckets: GradientBuckets | None = None
        self.ordered: OrderedGradients | None = None
        if setup.same_bits:
            sizes = {name: parameter.numel() for name, parameter in self._trained.items()}
            self.ordered = OrderedGradients(self, self._weights(), sizes, setup)
            for name, parameter in self._trained.items():
                self.ordered.watch(name, parameter)
            return
        if self._has_copies:
            for name, parameter in self._trained.items():
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self._masters[name]))
        # Hooks run in the order of their registration, so a bucket hears of a gradient after it has been moved.
        if self.replicas > 1:
            self._buckets = GradientBuckets(self._trained, self._masters)

    def shards(self) -> list[Shard]:
        return self._optimizer.with_state(self._weights())

    def loaded(self, applied_steps: int) -> None:
        self._optimizer.set_steps(applied_steps)
        self._refresh_copies()

    def begin(self, last: bool) -> None:
        if self._buckets and last:
            self._buckets.expect_last_gradients()

    def backward(self, loss: torch.Tensor, loss_scale: float) -> None:
        (loss * loss_scale).backward()
        if self._buckets:
            self._buckets.finish_backward()

    def step(self, lr: float, loss_scale: float, norm_limit: float) -> float:
        if self.ordered:
            norm = self._optimizer.step_in_order(self._weights(), self.ordered, lr, loss_scale, norm_limit)
        else:
            gradients = [master.grad for master in self._masters.values()]
            norm = self._optimizer.step(self._weights(), gradients, lr, loss_scale, norm_limit, lambda _: None)
        if self._buckets:
            self._buckets.clear()
        else:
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


class GradientBuckets:
    """Lays the masters' gradients end to end in buckets, and sums each over the ranks during a step's last backward.

    torch's DDP would add up micro-batches in the precision of the parameters that compute, and these are fp32.
    The buckets never change, so a resumed run adds in the same order.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], masters: dict[str, torch.Tensor]) -> None:
        self._names = _in_buckets(masters)
        self._buckets = [_gradients_of([masters[name] for name in names]) for names in self._names]
        # In the last backward: the gradients that each bucket still lacks, and the sums that have been started.
        self._lacking: list[set[str]] = []
        self._sums: list[Any] = []
        for number, names in enumerate(self._names):
            for name in names:
                parameters[name].register_post_accumulate_grad_hook(partial(self._arrived, number, name))

    def expect_last_gradients(self) -> None:
        self._lacking = [set(names) for names in self._names]

    def finish_backward(self) -> None:
        """After the last backward, sum the buckets that waited for a parameter which took no part, and wait for all."""
        for lacking in self._lacking:
            lacking.clear()
        self._start_sums()
        for work in self._sums:
            work.wait()
        self._lacking = []
        self._sums = []

    def clear(self) -> None:
        for bucket in self._buckets:
            bucket.zero_()

    def _arrived(self, number: int, name: str, _: nn.Parameter) -> None:
        if self._lacking:
            self._lacking[number].remove(name)
            self._start_sums()

    def _start_sums(self) -> None:
        """Start the full buckets in order. Ranks may fill them in different orders, and must not send them so."""
        for number in range(len(self._sums), len(self._lacking)):
            if self._lacking[number]:
                return
            self._sums.append(dist.all_reduce(self._buckets[number], async_op=True))


def _in_buckets(masters: dict[str, torch.Tensor]) -> list[list[str]]:
    """Group the names from the model's end to its start, which is about the order in which backward reaches them."""
    buckets: list[list[str]] = []
    room = 0
    for name, master in reversed(masters.items()):
        if master.numel() > room:
            buckets.append([])
            room = BUCKET_ELEMENTS
        buckets[-1].append(name)
        room -= master.numel()
    return buckets


def _gradients_of(masters: list[torch.Tensor]) -> torch.Tensor:
    """Give the masters gradients of zero that are views of one flat tensor, and return that."""
    sizes = [master.numel() for master in masters]
    bucket = masters[0].new_zeros(sum(sizes))
    for master, gradient in zip(masters, bucket.split(sizes), strict=True):
        master.grad = gradient.view_as(master)
    return bucket


def _move_gradient(master: torch.Tensor, parameter: nn.Parameter) -> None:
    assert parameter.grad is not None
    if master.grad is None:
        master.grad = parameter.grad.float()
    else:
        master.grad.add_(parameter.grad)
    parameter.grad = None
