"""Prepares one source, alone or as one of many tasks.

Files are grouped into units, a unit's records into chunks, and its chunks into shards. All three depend on the files
alone, so any number of cores and tasks write the same bytes, and a shard from an earlier attempt is still good.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

from unbroken.compat import stored_name
from unbroken.config.data import Reading, SourceConfig
from unbroken.data.chunks import Chunk, Rows, tokenise
from unbroken.data.dataset import FORMAT_VERSION, MANIFEST, shard_file
from unbroken.data.example import Kind
from unbroken.data.fingerprint import fingerprint, fingerprint_files
from unbroken.data.manifest import check_kinds, unit_file, write_manifest
from unbroken.data.read import read_records
from unbroken.data.read.files import File
from unbroken.data.read.records import Record
from unbroken.data.render import Renderer, Rendering
from unbroken.data.rows import Conversation, Prompted
from unbroken.data.shard import write_shard
from unbroken.data.stats import DatasetStats
from unbroken.errors import Interrupted
from unbroken.processes import Workers
from unbroken.storage import Location, in_parallel

log = logging.getLogger(__name__)

UNIT_BYTES = 1 << 27
CHUNK_CHARACTERS = 1 << 18
CHUNKS_PER_SHARD = 256
_SECONDS_BETWEEN_LINES = 5.0
_FILES_TO_PEEK_AT = 32
# What a row costs however short it is, in characters.
_ROW_OVERHEAD = 16


@dataclass(frozen=True)
class PrepareOptions:
    """How this process goes about it: as task `task` of `tasks`, on `workers` cores or all, until `interrupted`."""

    task: int = 0
    tasks: int = 1
    workers: int | None = None
    interrupted: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    files: list[File]
    cache: Location
    kind: Kind
    skips_bad_rows: bool = False

    @cached_property
    def contents(self) -> str:
        """A fingerprint that is equal for two sources that give the same rows."""
        files = fingerprint_files([file.place for file in self.files], self.cache)
        reading = self.config.model_dump(include=set(Reading.model_fields))
        reading["shape"] = stored_name(reading["shape"])
        formats = [file.format for file in self.files]
        return fingerprint(files, formats, reading, stored_name(self.kind), self.skips_bad_rows)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.config, self.kind, self.skips_bad_rows)

    def holds_conversations(self) -> bool:
        """Whether any of its first files begins with messages, and so needs a chat template."""
        memo = self.cache / "hashes" / f"{self.contents}.json"
        if not memo.exists():
            memo.write_json(any(map(self._begins_with_messages, self.files[:_FILES_TO_PEEK_AT])))
        return memo.read_json()

    def units(self) -> list[list[File]]:
        units: list[list[File]] = [[]]
        filled = 0
        for file, size in zip(self.files, in_parallel(lambda file: file.place.size(), self.files), strict=True):
            if filled >= UNIT_BYTES and not self.config.limit:  # a limit counts across files
                units = [*units, []]
                filled = 0
            units[-1].append(file)
            filled += size or 0
        return units

    def records(self, files: list[File]) -> Iterator[Record]:
        return self.rows.limited(chain.from_iterable(read_records(file, self.config) for file in files))

    def _begins_with_messages(self, file: File) -> bool:
        rows = (self.rows.of(record, DatasetStats()) for record in read_records(file, self.config))
        first = next((row for row in rows if row is not None), None)
        return isinstance(first, Conversation) or (isinstance(first, Prompted) and not isinstance(first.prompt, str))


def prepare(
    source: Source, tokenizer: PreTrainedTokenizerBase, rendering: Rendering, options: PrepareOptions
) -> Location | None:
    """The folder in the cache that holds the source's tokens. None if other tasks have yet to do their part."""
    settings = asdict(rendering) | {"kind": stored_name(rendering.kind)}
    name = fingerprint(FORMAT_VERSION, source.contents, _behaviour(tokenizer), settings)
    folder = source.cache / "prepared" / name
    if (folder / MANIFEST).exists():
        return folder

    log.info("Preparing %s%s", source.config, f", {len(source.files):,} files" * (len(source.files) > 1))
    renderer = Renderer(tokenizer, rendering)
    units = source.units()
    progress = _Progress()
    with closing(Workers(partial(tokenise, rows=source.rows, renderer=renderer), options.workers)) as workers:
        for unit, lane, lanes in _share(len(units), options):
            if _is_done(folder, unit):
                continue
            progress.place = f"part {unit + 1} of {len(units)}: " if len(units) > 1 else ""
            shards = 0
            for number, chunks in enumerate(_in_shards(source.records(units[unit]), options.interrupted)):
                shards = number + 1
                if number % lanes == lane and not shard_file(folder, unit, number, "json").exists():
                    write_shard(folder, unit, number, map(progress.note, workers.map(chunks)), source.rows.wanted)
            unit_file(folder, unit).write_json({"shards": shards})

    fields = {"max_length": rendering.max_length, "limited": bool(source.config.limit)}
    wrapping: dict[str, Any] = {"opening": [], "closing": []}
    if rendering.kind == "masked":
        wrapping = {"opening": renderer.opening, "closing": renderer.closing}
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
            log.info(
                "%s", f"  {self.place}{rows:,} rows, {tokens:,} tokens, {tokens / (now - self._began):,.0f} tokens/s"
            )
        return chunk


def _share(units: int, options: PrepareOptions) -> list[tuple[int, int, int]]:
    """This task's units. With more tasks than units, several read each one, and take its shards in turn."""
    if options.tasks <= units:
        return [(unit, 0, 1) for unit in range(options.task, units, options.tasks)]
    lane, unit = divmod(options.task, units)
    return [(unit, lane, len(range(unit, options.tasks, units)))]


def _is_done(folder: Location, unit: int) -> bool:
    file = unit_file(folder, unit)
    return file.exists() and all(
        shard_file(folder, unit, n, "json").exists() for n in range(file.read_json()["shards"])
    )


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
