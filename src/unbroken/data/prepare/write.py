"""Prepares one source: its shards, alone or as one of many tasks, and then its manifest."""

import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from unbroken.data.example import INDEX, ORIGIN
from unbroken.data.fingerprint import fingerprint, joined_hash, sequence_hash
from unbroken.data.load.dataset import (
    FORMAT_VERSION,
    MANIFEST,
    SHARDS,
    TABLE,
    BlockChecksums,
    of_blocks,
    read_description,
    read_table,
    shard_file,
    with_checksum,
)
from unbroken.data.prepare.render import Renderer, Rendering
from unbroken.data.prepare.source import Chunk, Source, tokenise
from unbroken.data.read.records import Record
from unbroken.data.stats import DatasetStats
from unbroken.errors import Interrupted, UserError, some_of
from unbroken.migrations import as_addressed
from unbroken.processes import Workers
from unbroken.storage import Location, checksummed_json, in_parallel, read_checksummed

log = logging.getLogger(__name__)


# Writes one shard of the prepared format: its tokens, its index, their checksums, its rows, and last a summary.


ENDINGS = ("tokens", "index", "crc32", "json")


@dataclass(frozen=True)
class ShardSummary:
    """What one data shard holds. `digest` is the `sequence_hash` of its entries."""

    unit: int
    number: int
    digest: int
    stats: DatasetStats

    @classmethod
    def read(cls, folder: Location, unit: int, number: int) -> Self | None:
        if not (saved := read_checksummed(shard_file(folder, unit, number, "json"), may_lack=_is_from_version_1)):
            return None
        return cls(unit, number, saved["digest"], DatasetStats.read(saved["census"]))


def write_shard(
    folder: Location,
    unit: int,
    number: int,
    chunks: Iterable[Chunk],
    wanted: dict[str, list[str]],
    check_source: Callable[[], None],
) -> None:
    """Write a shard, unless `check_source` raises once its records have been read.

    The bytes depend on the records alone, so two jobs that write the same shard at once do no harm.
    """
    stats = DatasetStats()
    indexes = [np.empty(0, INDEX)]
    origins = []
    prompts = []
    checksums = BlockChecksums()
    with shard_file(folder, unit, number, "tokens").writing() as file:
        for chunk in chunks:
            file.write(chunk.tokens.tobytes())
            checksums.add(chunk.tokens.tobytes())
            indexes.append(chunk.index.copy())
            indexes[-1]["offset"] += stats.counts["tokens"]
            origins.append(chunk.origins.tobytes())
            marks = chunk.prompts.copy()
            marks["entry"] += stats.counts["entries"]
            prompts.append(marks.tobytes())
            stats.add(chunk.stats, wanted)
        check_source()
        index = np.concatenate(indexes)
        digest = sequence_hash(index["hash"])
        if (earlier := ShardSummary.read(folder, unit, number)) and earlier.digest != digest:
            raise UserError(
                f"The data no longer gives the tokens that {folder} was prepared with, perhaps because a library has "
                "been upgraded. Delete that folder to prepare all of it again."
            )
    shard_file(folder, unit, number, "index").write_bytes(index.tobytes())
    shard_file(folder, unit, number, "crc32").write_bytes(checksums.result() + of_blocks(index.tobytes()).tobytes())
    shard_file(folder, unit, number, "rows").write_bytes(with_checksum(b"".join(origins)))
    shard_file(folder, unit, number, "prompts").write_bytes(with_checksum(b"".join(prompts)))
    shard_file(folder, unit, number, "json").write_bytes(checksummed_json({"digest": digest, "census": vars(stats)}))


def read_origins(folder: Location, unit: int, number: int) -> NDArray[np.void] | None:
    """Return the file and the row of each of a shard's entries, or None if they are absent or damaged."""
    return read_table(shard_file(folder, unit, number, "rows"), ORIGIN)


def _is_from_version_1(document: dict[str, Any]) -> bool:
    return document.keys() == {"digest", "census"}


# Finishes a prepared dataset whose shards are all there: checks the whole, and writes the table and the manifest.


# Above this many examples, duplicates are counted among those whose hashes are smallest, and scaled up.
EXACT_DUPLICATES = 1 << 22


def unit_file(folder: Location, unit: int) -> Location:
    """Return the file that holds a unit's number of shards, once some task has read the unit to its end."""
    return folder / f"unit-{unit:05d}.json"


def shards_of(folder: Location, unit: int) -> int | None:
    if record := read_checksummed(unit_file(folder, unit), may_lack=lambda document: document.keys() == {"shards"}):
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
    (folder / MANIFEST).write_bytes(checksummed_json(manifest))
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


# Prepares one source, alone or as one of many tasks.
# Files are grouped into units, a unit's records into chunks, and its chunks into shards. All three depend on the files
# alone, so any number of cores and tasks write the same bytes, and a shard from an earlier attempt is still good.


CHATS_VERSION = 3
CHUNK_CHARACTERS = 1 << 18
CHUNKS_PER_SHARD = 256
_SECONDS_BETWEEN_LINES = 5.0
# What a row costs however short it is, in characters.
_ROW_OVERHEAD = 16


@dataclass(frozen=True)
class PrepareOptions:
    """How this process prepares data: as task `task` of `tasks`, on `workers` cores or all, until `interrupted`."""

    task: int = 0
    tasks: int = 1
    workers: int | None = None
    interrupted: Callable[[], bool] = lambda: False


def rendering_version(source: Source) -> int:
    """The latest change to how rows become tokens that can touch this source. It is part of the data's address.

    So a change never serves stale tokens, and what it leaves alone need not be prepared again.
    """
    if source.version > CHATS_VERSION:
        return source.version
    if source.first_rows != "other":  # earlier versions chose wrong targets under many templates
        return CHATS_VERSION
    if source.config.encoding:  # version 1 overruled it for a file that began like UTF-8
        return 2
    return 1


def address(
    source: Source, tokenizer: PreTrainedTokenizerBase, rendering: Rendering, version: int | None = None
) -> Location:
    """The folder in the cache for the source's tokens, named by all that they depend on."""
    version = version or rendering_version(source)
    settings = asdict(rendering) | {"kind": as_addressed(rendering.kind, version)}
    if not (rendering.is_whole or rendering.columns):  # so that other data keeps its address
        del settings["is_whole"], settings["columns"]
    if rendering.is_whole:
        settings["call"] = [tokenizer.truncation_side, list(tokenizer.model_input_names)]
    if version <= CHATS_VERSION:
        del settings["tokens_in_text"], settings["version"]
    if version < CHATS_VERSION:
        del settings["chats"]
    name = fingerprint(version, source.contents, _behaviour(tokenizer), settings)
    return source.cache / "prepared" / name


def is_prepared(folder: Location) -> bool:
    """Return whether a dataset is whole, as far as its listing shows. Scratch disks purge single files."""
    if not (description := read_description(folder)):
        return False
    if not folder.is_local:
        return True
    present = {file.name for file in folder.children()}
    shards = description[1][["unit", "number"]].tolist()
    needed = (shard_file(folder, unit, number, ending) for unit, number in shards for ending in ("tokens", "index"))
    return all(file.name in present for file in needed)


def prepare_again(
    source: Source, tokenizer: PreTrainedTokenizerBase, rendering: Rendering, unit: int, number: int
) -> None:
    """Write one shard afresh, in this thread."""
    files = source.units()[unit]
    work = partial(tokenise, rows=source.rows, renderer=Renderer(tokenizer, rendering))
    chunks = next(islice(_in_shards(source.records(files), lambda: False), number, None))
    folder = address(source, tokenizer, rendering)
    write_shard(folder, unit, number, map(work, chunks), source.rows.wanted, partial(source.check_unchanged, files))


def prepare(
    source: Source, tokenizer: PreTrainedTokenizerBase, rendering: Rendering, options: PrepareOptions
) -> Location | None:
    """The folder in the cache that holds the source's tokens. None if other tasks have yet to do their part."""
    folder = address(source, tokenizer, rendering)
    if is_prepared(folder):
        return folder

    how_many = f", {len(source.files):,} files" if len(source.files) > 1 else ""
    log.info("Preparing %s%s", source.config, how_many)
    renderer = Renderer(tokenizer, rendering)
    units = source.units()
    progress = _Progress()
    with closing(Workers(partial(tokenise, rows=source.rows, renderer=renderer), options.workers)) as workers:
        for unit, lane, lanes in _share(len(units), options):
            if _is_done(folder, unit):
                continue
            progress.place = f"part {unit + 1} of {len(units)}: " if len(units) > 1 else ""
            check_source = partial(source.check_unchanged, units[unit])
            shards = 0
            for number, chunks in enumerate(_in_shards(source.records(units[unit]), options.interrupted)):
                shards = number + 1
                if number % lanes == lane and not _has_shard(folder, unit, number):
                    tokenised = map(progress.note, workers.map(chunks))
                    write_shard(folder, unit, number, tokenised, source.rows.wanted, check_source)
            check_source()
            unit_file(folder, unit).write_bytes(checksummed_json({"shards": shards}))

    fields: dict[str, Any] = {
        "rendering": source.version,
        "max_length": rendering.max_length,
        "limited": bool(source.config.limit),
    }
    if rendering.columns:
        fields["columns"] = list(rendering.columns)
    wrapping: dict[str, Any] = {"opening": [], "closing": []}
    if rendering.kind == "masked":
        wrapping = {"opening": renderer.opening, "closing": renderer.closing}
        wrapping["separated"] = renderer.separates_masked_documents
    if write_manifest(folder, len(units), source.rows.wanted, fields | wrapping):
        return folder
    return None


class _Progress:
    def __init__(self) -> None:
        self.place = ""
        self._stats = DatasetStats()
        self._began = time.monotonic()
        self._last_line = self._began

    def note(self, chunk: Chunk) -> Chunk:
        self._stats.add(chunk.stats, {})
        check_kinds(self._stats)
        if (now := time.monotonic()) - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            rows = self._stats.counts["rows"]
            tokens = self._stats.counts["tokens"]
            rate = tokens / (now - self._began)
            log.info("%s", f"  {self.place}{rows:,} rows, {tokens:,} tokens, {rate:,.0f} tokens/s")
        return chunk


def _share(units: int, options: PrepareOptions) -> list[tuple[int, int, int]]:
    """Return this task's work as (unit, lane, lanes): of each unit it writes every `lanes`th shard, from `lane` on.

    A unit has several lanes only if there are more tasks than units.
    """
    if options.tasks <= units:
        return [(unit, 0, 1) for unit in range(options.task, units, options.tasks)]
    lane, unit = divmod(options.task, units)
    return [(unit, lane, len(range(unit, options.tasks, units)))]


def _is_done(folder: Location, unit: int) -> bool:
    shards = shards_of(folder, unit)
    return shards is not None and all(_has_shard(folder, unit, number) for number in range(shards))


def _has_shard(folder: Location, unit: int, number: int) -> bool:
    has_files = all(shard_file(folder, unit, number, ending).exists() for ending in ENDINGS)
    return has_files and ShardSummary.read(folder, unit, number) is not None


def _in_shards(records: Iterable[Record], interrupted: Callable[[], bool]) -> Iterator[Iterator[list[Record]]]:
    numbered = enumerate(_in_chunks(records, interrupted))
    return ((chunk for _, chunk in shard) for _, shard in groupby(numbered, lambda pair: pair[0] // CHUNKS_PER_SHARD))


def _in_chunks(records: Iterable[Record], interrupted: Callable[[], bool]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    characters = 0
    for record in records:
        chunk.append(record)
        characters += record.size + _ROW_OVERHEAD
        if characters >= CHUNK_CHARACTERS:
            if interrupted():
                raise Interrupted
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    """List everything about a tokenizer that can change the tokens."""
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else [type(tokenizer).__name__, tokenizer.get_vocab()]
    )
    return [rules, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
