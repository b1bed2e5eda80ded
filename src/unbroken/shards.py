"""The one description of state that engines, checkpoints and model files share.

An FSDP2 shard, a ZeRO partition and a whole tensor are each one contiguous range of a flattened parameter.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

WEIGHT = "weight"


@dataclass(frozen=True)
class Shard:
    """The range of one tensor that this rank holds.

    `values` is flat, may be empty, and is the engine's own memory: writing to it changes the model.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    offset: int
    values: torch.Tensor

    @property
    def stop(self) -> int:
        return self.offset + self.values.numel()


class TensorSource(Protocol):
    """Anything that can produce a range of a tensor: a checkpoint, a model's files, an initialiser."""

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        """Return elements `start` to `stop` of the flattened tensor, on the host."""
        ...


def owners(shards: list[Shard], replicas: int) -> dict[str, int]:
    """Choose the replica that writes and reads each tensor. Every replica comes to the same division, by size."""
    sizes = {shard.name: math.prod(shard.shape) for shard in shards}
    loads = [0] * replicas
    owner = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owner[name] = loads.index(min(loads))
        loads[owner[name]] += sizes[name]
    return owner


@torch.no_grad()
def fill(shards: Iterable[Shard], source: TensorSource) -> None:
    """Overwrite each shard with its range of the source."""
    for shard in shards:
        if shard.values.numel():
            shard.values.copy_(source.read(shard.name, shard.offset, shard.stop, shard.kind))
