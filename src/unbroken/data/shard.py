"""Writes one shard of the prepared format: its tokens, its index, and last a receipt."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unbroken.data.chunks import Chunk
from unbroken.data.dataset import shard_file
from unbroken.data.example import INDEX
from unbroken.data.fingerprint import sequence_hash
from unbroken.data.stats import DatasetStats
from unbroken.storage import Location


@dataclass(frozen=True)
class ShardSummary:
    """What one data shard holds. `digest` is the `sequence_hash` of its entries."""

    unit: int
    number: int
    digest: int
    stats: DatasetStats

    @classmethod
    def read(cls, folder: Location, unit: int, number: int) -> Self | None:
        try:
            saved: dict[str, Any] = shard_file(folder, unit, number, "json").read_json()
        except FileNotFoundError:
            return None
        return cls(unit, number, saved["digest"], DatasetStats.read(saved["census"]))


def write_shard(
    folder: Location, unit: int, number: int, chunks: Iterable[Chunk], wanted: dict[str, list[str]]
) -> None:
    """The bytes depend on the records alone, so two jobs that write the same shard at once do no harm."""
    stats = DatasetStats()
    indexes = [np.empty(0, INDEX)]
    with shard_file(folder, unit, number, "tokens").writing() as file:
        for chunk in chunks:
            file.write(chunk.tokens.tobytes())
            indexes.append(chunk.index.copy())
            indexes[-1]["offset"] += stats.counts["tokens"]
            stats.add(chunk.stats, wanted)
    index = np.concatenate(indexes)
    shard_file(folder, unit, number, "index").write_bytes(index.tobytes())
    shard_file(folder, unit, number, "json").write_json({"digest": sequence_hash(index["hash"]), "census": vars(stats)})
