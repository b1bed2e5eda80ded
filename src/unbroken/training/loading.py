"""Fills every rank's shards, with the reading or initialising divided among the ranks."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.distributed as dist

from unbroken.distributed import World
from unbroken.engines import Frozen
from unbroken.shards import Shard, TensorSource, fill, owners
from unbroken.storage import in_parallel

# Puts a block under the watchdog.
Watching = Callable[[], AbstractContextManager[None]]
# Fills the given shards. Every rank calls it, each with its own.
Loader = Callable[[list[Shard]], None]
# Of each tensor that a rank wants, the start and stop of its range.
Ranges = dict[str, tuple[int, int]]


def load(shards: list[Shard], placed: Frozen, loader: Loader, watching: Watching) -> None:
    """Load each tensor on one of the replicas that hold it, and broadcast it to the others."""
    owner = owners(shards, placed.replicas)
    loader([shard for shard in shards if owner[shard.name] == placed.replica])
    if placed.replicas == 1:
        return
    for shard in shards:
        if shard.values.numel():
            with watching():
                dist.broadcast(shard.values, group=placed.replica_group, group_src=owner[shard.name])


def read_ranges(source: TensorSource, world: World, threads: bool, shards: list[Shard]) -> None:
    """Have each rank read its own ranges, from a source that can produce a range by itself."""
    world.each(lambda: in_parallel(lambda shard: fill([shard], source), shards, threads))


@torch.no_grad()
def make_and_scatter(source: TensorSource, world: World, watching: Watching, shards: list[Shard]) -> None:
    """Fill from a source that only makes whole tensors.

    In each round, every rank makes one and sends out its ranges.
    """
    wanted = world.all_gather({shard.name: (shard.offset, shard.stop) for shard in shards})
    sizes: dict[str, int] = {}
    for part in world.all_gather({shard.name: math.prod(shard.shape) for shard in shards}):
        sizes |= part
    names = sorted(sizes, key=lambda name: (-sizes[name], name))  # so that a round's tensors take equally long
    targets = {shard.name: shard.values for shard in shards}

    def one_round(made_by: dict[int, str]) -> None:
        outgoing = world.each(partial(_make, source, made_by.get(world.rank), sizes, wanted))
        incoming = [targets.get(made_by.get(rank, ""), torch.empty(0)) for rank in range(world.size)]
        with watching():
            world.all_to_all(outgoing, incoming)

    for first in range(0, len(names), world.size):
        one_round(dict(enumerate(names[first : first + world.size])))


def _make(source: TensorSource, name: str | None, sizes: dict[str, int], wanted: list[Ranges]) -> list[torch.Tensor]:
    """Each rank's range of the named tensor."""
    if name is None:
        return [torch.empty(0) for _ in wanted]
    values = source.read(name, 0, sizes[name]).float()
    return [values[slice(*ranges.get(name, (0, 0)))] for ranges in wanted]
