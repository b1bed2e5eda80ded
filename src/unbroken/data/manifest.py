"""Finishes a prepared dataset whose shards are all there: checks the whole, and writes the table and the manifest."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from unbroken.data.dataset import FORMAT_VERSION, MANIFEST, SHARDS, TABLE, shard_file
from unbroken.data.example import INDEX
from unbroken.data.fingerprint import joined_hash
from unbroken.data.shard import ShardSummary
from unbroken.data.stats import DatasetStats
from unbroken.errors import UserError, some_of
from unbroken.storage import Location, in_parallel, read_sealed, seal

# Above this many examples, duplicates are counted among those whose hashes are smallest, and scaled up.
EXACT_DUPLICATES = 1 << 22


def unit_file(folder: Location, unit: int) -> Location:
    """Return the file that holds a unit's number of shards, once some task has read the unit to its end."""
    return folder / f"unit-{unit:05d}.json"


def shards_of(folder: Location, unit: int) -> int | None:
    if record := read_sealed(unit_file(folder, unit), may_lack=lambda document: document.keys() == {"shards"}):
        return record["shards"]
    return None


def write_manifest(folder: Location, units: int, wanted: dict[str, list[str]], fields: dict[str, Any]) -> bool:
    """Write the dataset's manifest, or return False if some shard is still missing."""
    stats = DatasetStats()
    digest = 0
    table = []
    for summary in _summaries(folder, units):
        if summary is None:
            return False
        counts = summary.stats.counts
        digest = joined_hash(digest, stats.counts["entries"], summary.digest)
        stats.add(summary.stats, wanted)
        table.append((summary.unit, summary.number, counts["tokens"], counts["entries"]))
    check_kinds(stats)
    _check_selection(stats, wanted, fields["limited"])
    stats.counts["duplicates"] = _duplicates(folder, table, stats.counts["entries"])
    packed = np.array(table, TABLE).tobytes()
    (folder / SHARDS).write_bytes(packed)
    manifest = {"version": FORMAT_VERSION, "windows": "document" in stats.firsts, **fields}
    manifest |= {"digest": digest, "census": vars(stats), "table_crc32": zlib.crc32(packed)}
    (folder / MANIFEST).write_bytes(seal(manifest))
    return True


def check_kinds(stats: DatasetStats) -> None:
    places = [where for kind, where in stats.firsts.items() if kind in ("document", "row")]
    if len(places) == 2:
        raise UserError(
            f"{places[1]}: plain text and other rows cannot share a source; compare {places[0]}. "
            "List them apart, as in data.train=[{path: a.txt}, {path: b.jsonl}]."
        )


def _summaries(folder: Location, units: int) -> Iterator[ShardSummary | None]:
    for unit in range(units):
        if (shards := shards_of(folder, unit)) is None:
            yield None
        else:
            places = [(unit, number) for number in range(shards)]
            yield from in_parallel(lambda place: ShardSummary.read(folder, *place), places, not folder.is_local)


def _check_selection(stats: DatasetStats, wanted: dict[str, list[str]], limited: bool) -> None:
    for column, values in wanted.items():
        seen = stats.values[column]
        if stats.counts["rows"] > stats.counts["bad"] and not seen:
            raise UserError(f"where: no row has a column {column}.")
        # Under a limit, reading may have stopped before some of the values came.
        absent = [value for value in values if value not in seen]
        if seen and absent and (absent == values or not limited):
            found = some_of((f"{value} ({rows:,})" for value, rows in seen.most_common()), 30)
            raise UserError(f"where: no row's {column} is {absent[0]}. The values found are: {found}.")


def _duplicates(folder: Location, table: list[tuple[int, int, int, int]], entries: int) -> int:
    scale = -(-entries // EXACT_DUPLICATES) or 1

    def sample(shard: tuple[int, ...]) -> Any:
        index = shard_file(folder, shard[0], shard[1], "index").read_bytes()
        hashes = np.frombuffer(index, INDEX, len(index) // INDEX.itemsize)["hash"]
        return hashes[hashes <= (2**64 - 1) // scale]

    hashes = np.concatenate([np.empty(0, np.uint64), *in_parallel(sample, table, not folder.is_local)])
    return scale * (len(hashes) - len(np.unique(hashes)))
