"""One source of raw data, and the work on each chunk of its records."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from unbroken.config.data import Reading, SourceConfig
from unbroken.data.example import ID_BITS, INDEX, MARK, ORIGIN, RENDERING, STORED, VALUE, Kind, Stored
from unbroken.data.fingerprint import Stamp, fingerprint, fingerprint_files, stamp_of
from unbroken.data.prepare.render import Rendered, Renderer
from unbroken.data.prompts import marks_of
from unbroken.data.read import read_records, records
from unbroken.data.read.files import File, Pins, find_files, is_remote
from unbroken.data.read.json_rows import parse_line
from unbroken.data.read.records import Document, JsonLine, Record, Unreadable, pieces
from unbroken.data.rows import Conversation, Prompted, Row, Texts, is_a_chat
from unbroken.data.rows.columns import look_up, normal, wanted_values
from unbroken.data.rows.recognise import recognise
from unbroken.data.rows.texts import take_value
from unbroken.data.stats import FRACTIONS, SCORES, DatasetStats
from unbroken.data.values import Class, Columns, encode, name_of
from unbroken.errors import Offline, StorageError, UserError, summarise
from unbroken.migrations import as_addressed
from unbroken.storage import (
    Location,
    checksummed_json,
    in_parallel,
    read_checksummed,
    remember,
    remembered,
    without_retries,
)

log = logging.getLogger(__name__)


# Turns a chunk of records into stored tokens. This is the work that is spread over cores.


_LONGEST_VALUE = 80


@dataclass(frozen=True)
class Chunk:
    """The tokens of some rows. `index` has an entry for each example, whose offsets count from this chunk's start.

    `origins` has the file and the row of each entry, and `prompts` the hashes of their rows.
    """

    tokens: Stored
    index: NDArray[np.void]
    origins: NDArray[np.void]
    prompts: NDArray[np.void]
    stats: DatasetStats


class _Made(NamedTuple):
    example: Rendered
    record: Record
    marks: list[tuple[int, int]]
    is_a_document: bool = False
    values: tuple[int, ...] = ()


class RowReader:
    """Turns one source's records into rows: parses, filters and recognises them."""

    def __init__(
        self,
        reading: Reading,
        kind: Kind,
        skips_bad_rows: bool,
        version: int = RENDERING,
        columns: Columns | None = None,
    ) -> None:
        self._columns = columns or {}
        # A label that says whether a completion is good is part of the row's shape too.
        self._taken = {normal(name) for name in self._columns} - ({"label"} if kind == "unpaired" else set())
        mapping = {ours: theirs for ours, theirs in reading.columns.items() if normal(ours) not in self._taken}
        self._for_the_shape = reading.model_copy(update={"columns": mapping})
        self._version = version
        self._reading = reading
        self._kind = kind
        self._skips = skips_bad_rows
        self.wanted = wanted_values(reading)

    def of(self, record: Record, stats: DatasetStats) -> Row | None:
        """Return the record's row, or None if it is not selected, teaches nothing, or is bad and may be skipped."""
        return self.with_values(record, stats)[0]

    def with_values(self, record: Record, stats: DatasetStats) -> tuple[Row | None, tuple[int, ...]]:
        """Return that, and the encoded values of the columns that the objective asks for."""
        begins = record.opens_a_row
        stats.counts["rows"] += begins
        try:
            if record.doubt and self._version >= 4:
                raise UserError(record.doubt)
            value = _parsed(record.value)
            if not self._selects(value, stats):
                stats.counts["unselected"] += begins
                return None, ()
            rest, values = self._take_values(value)
            shape, row, unused, notes = recognise(rest, self._kind, self._for_the_shape, self._version)
        except UserError as error:
            self.refuse(record, error, stats)
            return None, ()
        stats.shapes[shape] += begins
        if is_a_chat(row):
            stats.counts["chats"] += 1
        stats.note(notes, record.where)
        stats.name_unused(unused)
        if row is None:
            return None, ()
        if values and isinstance(row, Document):  # a window would mix it with rows of other values
            row = Texts((row.text,))
        self._count_classes(values, record, stats)
        stats.firsts.setdefault("document" if isinstance(row, Document) else "row", record.where)
        return row, tuple(encode(value) for value, _ in values.values())

    def _take_values(self, row: Any) -> tuple[Any, dict[str, tuple[float | str, str]]]:
        """Return the rest of a row, and each value with what the row calls its column."""
        if not self._columns:
            return row, {}
        if isinstance(row, Document):
            raise UserError(f"plain text has no {' and '.join(self._columns)}. Save it as rows, with a column text.")
        cells = row if isinstance(row, dict) else {}
        values = {name: take_value(cells, name, column, self._reading) for name, column in self._columns.items()}
        if not cells:
            return row, values
        taken = {normal(theirs) for name, (_, theirs) in values.items() if normal(name) in self._taken} | self._taken
        kept = {normal(theirs) for theirs in self._for_the_shape.columns.values()}
        return {name: cell for name, cell in row.items() if normal(name) not in taken - kept}, values

    def _count_classes(self, values: dict[str, tuple[float | str, str]], record: Record, stats: DatasetStats) -> None:
        for name, (value, theirs) in values.items():
            column = self._columns[name]
            if not isinstance(column, Class):
                continue
            if normal(theirs) == "score":
                stats.firsts.setdefault(f"{SCORES} {name}", record.where)
            if isinstance(value, float) and not value.is_integer() and column.may_be_a_number:
                stats.firsts.setdefault(f"{FRACTIONS} {name}", record.where)
            else:
                stats.saw_class(name, name_of(value), record.where)

    def refuse(self, record: Record, error: UserError, stats: DatasetStats) -> None:
        if not self._skips:
            raise UserError(f"{record.where}: {error} (To skip such rows, set data.bad_rows=skip.)") from None
        stats.counts["bad"] += 1
        stats.firsts.setdefault("bad", f"{record.where}: {error}")

    def limited(self, stream: Iterable[Record]) -> Iterator[Record]:
        """The records up to the source's limit, which counts only good rows that are selected."""
        taken = 0
        for record in stream:
            yield record
            if self._reading.limit and self.of(record, DatasetStats()) is not None:
                taken += record.closes_a_row
                if taken == self._reading.limit:
                    return

    def _selects(self, value: Any, stats: DatasetStats) -> bool:
        selected = True
        for column, wanted in self.wanted.items():
            cell = look_up(value, column)
            found = [normal(item) for item in (cell if isinstance(cell, list) else [cell]) if item is not None]
            for text in found:
                stats.saw(column, text if text in wanted else text[:_LONGEST_VALUE], self.wanted)
            selected &= any(text in wanted for text in found)
        return selected


def tokenise(chunk: list[Record], rows: RowReader, renderer: Renderer) -> Chunk:
    stats = DatasetStats()
    examples: list[_Made] = []
    for record in chunk:
        notes: set[str] = set()
        row, values = rows.with_values(record, stats)
        if isinstance(row, Document):
            is_cut_already = row is record.value  # by the reader of its file
            documents = [row] if is_cut_already else list(_in_pieces(row))
            for document, rendered in zip(documents, renderer.documents(documents, notes), strict=True):
                examples.append(_Made(rendered, record, marks_of(document), is_a_document=True))
        elif row is not None:
            marks = marks_of(row)
            try:
                examples += [_Made(rendered, record, marks, values=values) for rendered in renderer.row(row, notes)]
            except UserError as error:
                rows.refuse(record, error, stats)
                continue
            if not stats.counts["templated"] and renderer.is_in_the_template(row):
                stats.counts["templated"] = 1
        stats.note(notes, record.where)
    return _laid_out(examples, stats)


def _parsed(value: Any) -> Any:
    if isinstance(value, Unreadable):
        raise UserError(value)
    if isinstance(value, JsonLine):
        return parse_line(value)
    return value


def _in_pieces(document: Document) -> Iterable[Document]:
    """Cut a long document into pieces, since a tokenizer needs a hundred times a text's size in memory."""
    text = document.text
    size = records.PIECE_CHARACTERS
    if len(text) > size:
        return pieces(text[at : at + size] for at in range(0, len(text), size))
    return [document]


def _laid_out(examples: list[_Made], stats: DatasetStats) -> Chunk:
    counts = stats.counts
    entries = []
    kept = []
    origins = []
    prompts = []
    for example, record, marks, is_a_document, values in examples:
        if example.is_identical:
            counts["identical"] += 1
            counts["identical_once_cut"] += example.truncated
            stats.longest = max(stats.longest, example.length * example.truncated)
            continue
        if example.length:
            stats.lengths[str(1 << (example.length - 1).bit_length())] += 1
        targets = example.targets
        if not is_a_document and (targets or example.truncated):
            stats.longest = max(stats.longest, example.length)
        if not targets:
            counts["dropped_for_length" if example.truncated else "dropped_empty"] += 1
            continue
        stored = example.stored
        if values:
            stats.largest_id = max(stats.largest_id, int((stored & ID_BITS).max()))
            stored = np.concatenate([stored, np.array(values, VALUE).view(STORED)])
        digest = hashlib.sha256(stored.tobytes() + bytes([example.label])).digest()
        entries.append((counts["tokens"], len(stored), targets, example.label, int.from_bytes(digest[:8])))
        kept.append(stored)
        origins.append((record.file, record.row))
        prompts += [(len(entries) - 1, *mark) for mark in marks]
        counts["tokens"] += len(stored)
        counts["targets"] += targets
        counts["truncated"] += example.truncated
        counts["desirable"] += example.label
    counts["entries"] = len(entries)
    tokens = np.concatenate(kept, dtype=STORED) if kept else np.empty(0, STORED)
    if not any(example.values for example in examples):
        stats.largest_id = int((tokens & ID_BITS).max(initial=0))
    return Chunk(tokens, np.array(entries, INDEX), np.array(origins, ORIGIN), np.array(prompts, MARK), stats)


# One source of raw data: its files, what they hold, and their records.


FirstRows = Literal["chats", "questions", "text", "other"]

UNIT_BYTES = 1 << 27
_FILES_TO_PEEK_AT = 32


@dataclass(frozen=True)
class Source:
    """A source as it was found, and as this `version` of the rendering reads it.

    If it was out of reach, it has no files, and `last_seen` says what they held.
    """

    config: SourceConfig
    files: list[File]
    cache: Location
    kind: Kind
    skips_bad_rows: bool = False
    version: int = RENDERING
    last_seen: dict[str, Any] | None = None
    columns: Columns = field(default_factory=dict)

    @classmethod
    def find(
        cls,
        config: SourceConfig,
        key: str,
        pins: Pins,
        cache: Location,
        kind: Kind,
        skips: bool,
        version: int,
        columns: Columns,
    ) -> "Source":
        """Find a source's files. The cache remembers a remote one, so that a node with no network can start."""
        if not is_remote(config):
            return cls(config, find_files(config, key, pins, version), cache, kind, skips, version, None, columns)
        settings = _as_addressed(config.model_dump(exclude={"weight"}), version)
        memo = cache / "sources" / f"{fingerprint(key, settings, kind, skips, *columns)}.json"

        def look() -> "Source":
            own_pins = dict(pins)
            source = cls(config, find_files(config, key, own_pins, version), cache, kind, skips, version, None, columns)
            used = {name: urls for name, urls in own_pins.items() if name.startswith(f"{key} ")}
            seen = {"contents": source.contents, "first_rows": source.first_rows, "pins": used}
            if seen != last_seen:
                memo.write_bytes(checksummed_json(seen))
            pins.update(used)
            return source

        last_seen = read_checksummed(memo)
        if not last_seen or any(pins.get(name, urls) != urls for name, urls in last_seen["pins"].items()):
            return look()
        try:
            with without_retries(unless_answered=True):
                return look()
        except (StorageError, Offline) as error:
            log.warning("%s: using %s as it was last prepared. (%s)", key, config, summarise(error))
        pins.update(last_seen["pins"])
        return cls(config, [], cache, kind, skips, version, last_seen, columns)

    @cached_property
    def contents(self) -> str:
        """A fingerprint that is equal for two sources that give the same rows."""
        if self.last_seen:
            return self.last_seen["contents"]
        files = fingerprint_files(
            [file.place for file in self.files], self.cache, [self._stamps[f] for f in self.files]
        )
        reading = _as_addressed(self.config.model_dump(include=set(Reading.model_fields)), self.version)
        reading["shape"] = as_addressed(reading["shape"], self.version)
        formats = [file.format for file in self.files]
        if "xlsx" in formats:
            reading["sheet"] = self.config.split
        kind = as_addressed(self.kind, self.version)
        return fingerprint(files, formats, reading, kind, self.skips_bad_rows, *self.columns)

    @cached_property
    def rows(self) -> RowReader:
        return RowReader(self.config, self.kind, self.skips_bad_rows, self.version, self.columns)

    @cached_property
    def first_rows(self) -> FirstRows:
        """What its first files begin with, which decides whether it needs a chat template."""
        if self.last_seen:
            return self.last_seen["first_rows"]

        def peek() -> FirstRows:
            first_files = self.files[:_FILES_TO_PEEK_AT]
            found = set(map(self._first_row, first_files))
            self.check_unchanged(first_files)
            return next(kind for kind in get_args(FirstRows) if kind in {*found, "other"})

        return remembered(self._first_rows_file, peek)

    def count_as(self, rows: FirstRows) -> None:
        """Have the source taken for these from now on, because its later rows have turned out to be."""
        remember(self._first_rows_file, rows)

    @property
    def _first_rows_file(self) -> Location:
        return self.cache / "hashes" / f"{self.contents}.first"

    def units(self) -> list[list[File]]:
        """Group the files into units of about `UNIT_BYTES`, which tasks prepare independently."""
        if self.last_seen:
            raise StorageError(f"{self.config} is out of reach, and has not been prepared with these settings.")
        units: list[list[File]] = [[]]
        filled = 0
        for file, size in zip(self.files, in_parallel(lambda file: file.place.size(), self.files), strict=True):
            if filled >= UNIT_BYTES and not self.config.limit:  # a limit counts across files
                units.append([])
                filled = 0
            units[-1].append(file)
            filled += size or 0
        return units

    def records(self, files: list[File]) -> Iterator[Record]:
        return self.rows.limited(chain.from_iterable(map(self._numbered, files)))

    def _numbered(self, file: File) -> Iterator[Record]:
        number = self._numbers[file]
        count = 0
        for record in read_records(file, self.config):
            count += record.opens_a_row
            yield record._replace(row=record.row or count, file=number)

    @cached_property
    def _numbers(self) -> dict[File, int]:
        return {file: number for number, file in enumerate(self.files)}

    def check_unchanged(self, files: list[File]) -> None:
        """Refuse to store what was read from these files, unless they are still those that `contents` stands for."""
        for file, stamp in zip(files, in_parallel(lambda file: stamp_of(file.place), files), strict=True):
            if stamp != self._stamps[file]:
                raise UserError(f"{file} changed while it was being read. Start again once nothing is writing to it.")

    @cached_property
    def _stamps(self) -> dict[File, Stamp]:
        """Each file's stamp, from before any was read."""
        return dict(zip(self.files, in_parallel(lambda file: stamp_of(file.place), self.files), strict=True))

    def _first_row(self, file: File) -> FirstRows:
        rows = (self.rows.of(record, DatasetStats()) for record in read_records(file, self.config))
        first = next((row for row in rows if row is not None), None)
        if is_a_chat(first):
            return "chats"
        if isinstance(first, Conversation) or (isinstance(first, Prompted) and first.may_be_a_chat):
            return "questions"
        if isinstance(first, Document) and self.version >= 4:
            return "text"
        return "other"


def _as_addressed(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Earlier versions keep the addresses that they had."""
    if version < 4:
        return {key: value for key, value in settings.items() if key not in ("ignore_columns", "numbered_answers")}
    return settings | {"version": version}
