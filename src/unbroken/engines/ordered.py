"""Adds a step's gradients in the order of its micro-batches, so that no layout changes a bit of the sum.

In each round, rank r computes the r-th of the next few micro-batches. Every rank owns one part of the sum. An
all-to-all brings it that part of each rank's gradient, unrounded, and it adds them one after another in fp32. That is
the order in which a single rank would add them.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from unbroken import exact
from unbroken.engines.protocol import Frozen, Setup
from unbroken.models.build.meta_model import blocks
from unbroken.shards import Shard

# Enough for a collective to reach its link's rate, and few enough that backward hides the most.
_BUCKET_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 23}
# A GPU's fused optimizer reads faster from ranges that start on a multiple of this.
_ALIGNMENT = 16


@dataclass
class _Bucket:
    """Parameters whose gradients travel together, as a table with a row for each rank that shards them.

    Attributes:
        columns: Where each parameter lies in a row.
        total: The step's sum for this rank's row. Each replica adds up one part of it.
        outgoing: The table of the micro-batch that is in its backward.
        lacking: The gradients that it still waits for.
    """

    columns: dict[str, slice]
    total: torch.Tensor
    outgoing: torch.Tensor | None = None
    lacking: set[str] = field(default_factory=set)


class OrderedGradients:
    """Takes each gradient from its parameter as soon as autograd has it, so that the engine finds none to reduce.

    Args:
        weights: This rank's range of every parameter that trains.
        range_sizes: For each, the elements in a full range. Rank n of those that shard it has the n-th such range.
    """

    def __init__(self, placed: Frozen, weights: list[Shard], range_sizes: dict[str, int], setup: Setup) -> None:
        self._placed = placed
        self._setup = setup
        self._world = setup.world
        self._rows = self._world.size // placed.replicas
        self._held = {shard.name: shard.values.numel() for shard in weights}
        groups = _in_buckets(placed.scorer.model, weights, setup)
        self._buckets = [self._bucket({name: range_sizes[name] for name in names}) for names in groups]
        self._bucket_of = {name: bucket for bucket in self._buckets for name in bucket.columns}
        # In a group of their own, the exchanges do not hold up FSDP2's gathers.
        self._group = dist.new_group() if self._world.size > 1 else None
        self._watched: dict[str, nn.Parameter] = {}
        self._unsent: list[_Bucket] = []
        self._in_flight: tuple[_Bucket, torch.Tensor, Any] | None = None
        self._adds = False
        self._checksums: list[torch.Tensor] | None = None

    def watch(self, name: str, parameter: nn.Parameter) -> None:
        """Take the gradients of the whole parameter that computes under this name."""
        if self._watched.get(name) is not parameter:
            self._watched[name] = parameter
            parameter.register_post_accumulate_grad_hook(partial(self._take, name))

    def backward(self, loss: torch.Tensor, adds: bool, is_checked: bool = False) -> torch.Tensor | None:
        """Run this rank's backward of a round. Return a checksum of its gradient, if it `is_checked`.

        Unless it `adds`, the rank sends zeros, which change no sum.
        """
        self._adds = adds
        self._checksums = [] if is_checked else None
        if self._group:
            self._unsent = list(self._buckets)
            for bucket in self._buckets:
                bucket.lacking = set(bucket.columns)
        loss.backward()
        while self._unsent:  # they have waited for a parameter that took no part
            self._send(self._unsent.pop(0))
        self._add_what_has_come()
        if self._checksums:
            return torch.stack(self._checksums).sum(dtype=torch.int32)
        return None

    def finish(self) -> tuple[list[torch.Tensor], float]:
        """Return the sum's ranges that go with this rank's weights, and the norm of the whole."""
        norm = exact.norm([self._own_part(bucket) for bucket in self._buckets], self._world)
        if self._placed.replicas > 1:
            all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name before torch 2.13
            for bucket in self._buckets:
                own = self._own_part(bucket).clone()
                all_gather(bucket.total, own, group=self._placed.replica_group)
        ranges = []
        for name, count in self._held.items():
            bucket = self._bucket_of[name]
            ranges.append(bucket.total[bucket.columns[name]][:count])
        return ranges, norm

    def clear(self) -> None:
        for bucket in self._buckets:
            bucket.total.zero_()

    def _bucket(self, range_sizes: dict[str, int]) -> _Bucket:
        columns = {}
        width = 0
        for name, size in range_sizes.items():
            columns[name] = slice(width, width + size)
            width += size + -size % _ALIGNMENT
        width += -width % self._placed.replicas
        return _Bucket(columns, torch.zeros(width, device=self._world.device))

    def _own_part(self, bucket: _Bucket) -> torch.Tensor:
        return bucket.total.view(self._placed.replicas, -1)[self._placed.replica]

    @torch.no_grad()
    def _take(self, name: str, parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        gradient = parameter.grad.reshape(-1)
        parameter.grad = None
        if self._checksums is not None:
            self._checksums.append(exact.checksum([gradient], self._world.device))
        bucket = self._bucket_of[name]
        if not self._group:
            if self._adds:
                bucket.total[bucket.columns[name]].add_(gradient)
            return
        if self._adds:
            _write_in_rows(self._table(bucket)[:, bucket.columns[name]], gradient)
        bucket.lacking.remove(name)
        # Ranks may fill the buckets in different orders, and must not send them so.
        while self._unsent and not self._unsent[0].lacking:
            self._send(self._unsent.pop(0))

    def _table(self, bucket: _Bucket) -> torch.Tensor:
        if bucket.outgoing is None:
            bucket.outgoing = bucket.total.new_zeros((self._rows, len(bucket.total)), dtype=self._setup.dtype)
        return bucket.outgoing

    def _send(self, bucket: _Bucket) -> None:
        self._add_what_has_come()  # first, so that only one bucket's buffers are held
        # The ranks are numbered replica by replica.
        by_rank = self._table(bucket).view(self._rows, self._placed.replicas, -1).transpose(0, 1).contiguous()
        bucket.outgoing = None
        incoming = torch.empty_like(by_rank).view(self._world.size, -1)
        work = dist.all_to_all_single(incoming, by_rank.view_as(incoming), group=self._group, async_op=True)
        self._in_flight = (bucket, incoming, work)

    def _add_what_has_come(self) -> None:
        if self._in_flight is None:
            return
        bucket, incoming, work = self._in_flight
        self._in_flight = None
        work.wait()
        total = self._own_part(bucket)
        for part in incoming:
            total.add_(part)


def _write_in_rows(table: torch.Tensor, values: torch.Tensor) -> None:
    """Fill a table row by row from flat values, which may end before it does."""
    full_rows, rest = divmod(len(values), table.shape[1])
    table[:full_rows] = values[: len(values) - rest].view(full_rows, table.shape[1])
    if rest:
        table[full_rows, :rest] = values[-rest:]


def _in_buckets(model: Any, weights: list[Shard], setup: Setup) -> list[list[str]]:
    """Group the names in the order in which backward can finish them: the blocks from the last, and then the rest.

    A block is never divided. A compiled one gives all its gradients at once, and they travel while the next one runs.
    """
    paths = {module: path for path, module in model.named_modules()}
    sizes = {shard.name: math.prod(shard.shape) for shard in weights}
    used = [name for name in sizes if name not in setup.unused]
    units = [[name for name in used if name.startswith(f"{paths[block]}.")] for block in blocks(model)]
    in_blocks = {name for unit in units for name in unit}
    units = [[name] for name in sizes if name not in in_blocks] + units

    buckets: list[list[str]] = []
    room = 0
    for unit in filter(None, reversed(units)):
        size = sum(sizes[name] for name in unit)
        if size > room or not buckets:
            buckets.append([])
            room = _BUCKET_ELEMENTS[setup.world.device.type]
        buckets[-1] += unit
        room -= size
    return buckets
