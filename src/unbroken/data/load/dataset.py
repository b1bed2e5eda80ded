"""Reads the prepared format."""

import copy
import hashlib
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unbroken.data.example import INDEX, MARK, OPENS_PART, STORED, VALUE, WORDS_IN_A_VALUE, Example, Flags, Ints, Stored
from unbroken.data.fingerprint import fingerprint
from unbroken.data.load import ranges
from unbroken.data.prompts import TOKENS
from unbroken.data.stats import DatasetStats
from unbroken.data.values import Columns
from unbroken.errors import StorageError, UserError
from unbroken.storage import Location, read_checksummed

# A data shard's checksums: a CRC-32 for each block of its tokens, followed by one for each block of its index.


BLOCK_BYTES = 1 << 14
CHECKSUM = np.dtype("<u4")


class BlockChecksums:
    """Takes the checksums of a file as its bytes come."""

    def __init__(self) -> None:
        self._sums: list[int] = []
        self._rest = b""

    def add(self, data: bytes) -> None:
        data = self._rest + data
        whole = len(data) - len(data) % BLOCK_BYTES
        self._sums += of_blocks(data[:whole]).tolist()
        self._rest = data[whole:]

    def result(self) -> bytes:
        return np.array(self._sums, CHECKSUM).tobytes() + of_blocks(self._rest).tobytes()


def of_blocks(data: bytes) -> NDArray[np.uint32]:
    view = memoryview(data)
    return np.array([zlib.crc32(view[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)], CHECKSUM)


def blocks_in(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def with_checksum(data: bytes) -> bytes:
    """Return a small file's bytes, followed by their checksum."""
    return data + zlib.crc32(data, 1).to_bytes(4, "little")  # from 1, so that a file of zeros does not pass


def read_table(file: Location, kind: np.dtype[np.void]) -> NDArray[np.void] | None:
    """Read records that were written `with_checksum`. Return None if they are absent or damaged."""
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        return None
    if with_checksum(data[:-4]) != data:
        return None
    return np.frombuffer(data[:-4], kind)


# Reads the prepared format: any example in constant time, by byte range, and checked as it is read.


# Version 1 had no checksums, and version 2 no hashes of prompts.
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
SHARDS = "shards.bin"
TABLE = np.dtype([("unit", "<u4"), ("number", "<u4"), ("tokens", "<u8"), ("entries", "<u8")])
# An entry's range, of tokens for plain text and otherwise of entries, with one of its hashes.
MARKED = np.dtype([("start", "<i8"), ("stop", "<i8"), ("hash", "<u8"), ("kind", "u1")])
_ENTRIES_PER_PAGE = 1024
_PAGES_KEPT = 4096

# Prepares a shard again, given its unit and its number.
Repair = Callable[[int, int], None]


class DamagedData(StorageError):
    """Prepared data is not what was written."""


def shard_file(folder: Location, unit: int, number: int, ending: str) -> Location:
    return folder / f"shard-{unit:05d}-{number:05d}.{ending}"


def read_description(folder: Location) -> tuple[dict[str, Any], NDArray[np.void]] | None:
    """Return a dataset's manifest and its table of shards, or None if either is absent or damaged."""
    manifest = read_checksummed(folder / MANIFEST, may_lack=lambda document: document.get("version") == 1)
    if not manifest:
        return None
    if manifest["version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {manifest['version']}. Upgrade unbroken to open it.")
    try:
        table = (folder / SHARDS).read_bytes()
    except FileNotFoundError:
        return None
    if len(table) % TABLE.itemsize or manifest.get("table_crc32", zlib.crc32(table)) != zlib.crc32(table):
        return None
    return manifest, np.frombuffer(table, TABLE)


class Dataset:
    """One source's examples: the shards' rows, or windows over all their tokens laid end to end.

    A shard that is missing or damaged is given to `repair`, and is then read again. `only` and `without` give a part
    of a dataset, whose examples close up: its indices count examples, while entries and tokens keep their numbers.
    `columns` say what the stored values mean.

    Attributes:
        windows: Whether the data is plain text.
        taken: The ranges of entries, or of tokens for plain text, that its examples are made of.
        fingerprint: Equal for two datasets only if they hold the same examples.
    """

    def __init__(self, folder: Location, repair: Repair | None = None, columns: Columns | None = None) -> None:
        if not (description := read_description(folder)):
            raise DamagedData(
                f"The prepared data in {folder} has gone or is damaged. The next start prepares it again."
            )
        manifest, self._shards = description
        self._has_checksums = manifest["version"] > 1
        self._repair = repair
        self._columns = columns or {}
        self._stored_columns: list[str] = manifest.get("columns", [])
        self._value_words = WORDS_IN_A_VALUE * len(self._stored_columns)
        self._repairing = threading.Lock()
        self.folder = folder
        self.stats = DatasetStats.read(manifest["census"])
        self.windows: bool = manifest["windows"]
        self._opening, self._closing = (np.array(manifest[side], dtype=STORED) for side in ("opening", "closing"))
        self._wrapping = len(self._opening) + len(self._closing)
        self._window: int = manifest["max_length"] - self._wrapping
        if self.windows and self._window < 1:
            raise UserError(f"data.max_length must be more than the tokenizer's {self._wrapping} special tokens.")
        self._knows_its_longest = manifest.get("rendering", 1) >= 4
        self._has_own_marks = manifest.get("separated", False)
        self.fingerprint = fingerprint(manifest["digest"], self.stats.counts["tokens"], self.windows and self._window)
        self._whole_size = self.stats.counts["tokens" if self.windows else "entries"]
        self.taken = ranges.Packed(ranges.complement(ranges.NONE, self._whole_size))
        self._first_token, self._first_entry = (
            np.concatenate([[0], np.cumsum(self._shards[name], dtype=np.int64)]) for name in ("tokens", "entries")
        )
        self._page = lru_cache(_PAGES_KEPT)(self._read_page)
        self._checksums = lru_cache(_PAGES_KEPT)(self._read_checksums)

    def __len__(self) -> int:
        if not self.windows:
            return self.taken.size
        whole, rest = divmod(self.taken.size, self._window)
        if self._has_own_marks:
            return whole + (rest > len(self._closing))
        return whole + (rest > 0 and rest + self._wrapping > 1)  # a lone token has nothing to be predicted from

    def only(self, taken: Ints) -> Self:
        """Return the part with these ranges of the whole dataset's entries, or of its tokens for plain text."""
        if np.array_equal(taken, self.taken.ranges):
            return self
        part = copy.copy(self)
        part.taken = ranges.Packed(taken)
        part.fingerprint = fingerprint(self.fingerprint, hashlib.sha256(taken.astype("<i8").tobytes()).hexdigest())
        return part

    def without(self, left_out: Ints) -> Self:
        return self.only(ranges.complement(left_out, self._whole_size))

    @property
    def missing(self) -> int:
        """The entries that this part lacks of the whole dataset, or the tokens for plain text."""
        return self._whole_size - self.taken.size

    @property
    def token_count(self) -> int:
        """Of the whole dataset. Its counts take the words of the rows' values for tokens too."""
        return self.stats.counts["tokens"] - self._value_words * self.stats.counts["entries"]

    @property
    def mean_length(self) -> float:
        if self.windows:
            return self.taken.size / max(1, len(self))
        return self.token_count / self._whole_size

    @property
    def longest(self) -> int:
        """A bound on a sequence's tokens, before truncation. Earlier renderings round it up to a power of two."""
        if self.windows:
            return self._window + self._wrapping
        if self._knows_its_longest:
            return self.stats.longest
        return max(map(int, self.stats.lengths))

    def length_shares(self) -> dict[int, float]:
        """Return the share of the examples up to each power of two. Earlier renderings count all as the longest."""
        if self.windows or not self._knows_its_longest:
            return {self.longest: 1.0}
        return {int(length): count / self.stats.lengths.total() for length, count in self.stats.lengths.items()}

    def length(self, index: int) -> int:
        """How many tokens an example has at most, from the index alone."""
        if self.windows:
            return min(self._window, self.taken.size - index * self._window) + self._wrapping
        return int(self._entry(self.entry_of(index))[1]["length"]) - self._value_words

    def read(self, index: int, kept: Flags | None = None) -> Example:
        """Return an example. Of a window's own tokens, only those that are `kept` stay."""
        if not self.windows:
            return self._row(index)
        text = np.concatenate([self.tokens(*span) for span in self.tokens_of_window(index)])
        if kept is not None:
            text = text[kept]
        opening = self._opening
        closing = self._closing
        if self._has_own_marks and text[0] & OPENS_PART:
            opening = opening[:0]
        if self._has_own_marks and np.array_equal(text[len(text) - len(closing) :], closing):
            closing = closing[:0]
        return Example(index, None, np.concatenate([opening, text, closing]))

    def _row(self, index: int) -> Example:
        entry = self.entry_of(index)
        stored = self.tokens(*self.tokens_of_entry(entry))
        end = len(stored) - self._value_words
        encoded = dict(zip(self._stored_columns, np.frombuffer(stored[end:].tobytes(), VALUE).tolist(), strict=True))
        values = {name: column.decode(encoded[name]) for name, column in self._columns.items()}
        return Example(index, None, stored[:end], bool(self._entry(entry)[1]["label"]), values)

    def entry_of(self, index: int) -> int:
        """Return the entry that a row's example is."""
        return self.taken.originals(index, index + 1)[0][0]

    def tokens_of_window(self, index: int) -> list[tuple[int, int]]:
        return self.taken.originals(index * self._window, min((index + 1) * self._window, self.taken.size))

    def tokens_of_entry(self, index: int) -> tuple[int, int]:
        """Return the range of an entry's tokens. An entry is a row's example, a document or a piece of one."""
        shard, entry = self._entry(index)
        start = int(self._first_token[shard]) + int(entry["offset"])
        return start, start + int(entry["length"])

    def entry_at(self, token: int) -> int:
        shard = int(np.searchsorted(self._first_token, token, "right")) - 1
        entries = range(int(self._first_entry[shard]), int(self._first_entry[shard + 1]))
        return entries[bisect_right(entries, token, key=lambda entry: self.tokens_of_entry(entry)[0]) - 1]

    def place_of_entry(self, index: int) -> tuple[int, int]:
        """Return the shard that an entry lies in, and its place there."""
        shard = int(np.searchsorted(self._first_entry, index, "right")) - 1
        return shard, index - int(self._first_entry[shard])

    def name_of_shard(self, shard: int) -> tuple[int, int]:
        return int(self._shards[shard]["unit"]), int(self._shards[shard]["number"])

    def shards_of_unit(self, unit: int) -> list[tuple[int, int]]:
        """Return each of a unit's shards, with the index of its first entry."""
        shards = np.flatnonzero(self._shards["unit"] == unit).tolist()
        return [(shard, int(self._first_entry[shard])) for shard in shards]

    def marks(self) -> Iterator[NDArray[np.void]]:
        """Yield the hashes of each shard's entries. Those of one kind are in the entries' order."""
        for shard, count in enumerate(self._shards["entries"].tolist()):
            if not count:
                continue
            index = np.frombuffer(self._bytes(shard, "index", 0, count * INDEX.itemsize), INDEX)
            stored = self._prompts(shard)
            entries = np.concatenate([np.arange(count), stored["entry"]])
            marks = np.empty(len(entries), MARKED)
            marks["hash"] = np.concatenate([index["hash"], stored["hash"]])
            marks["kind"] = np.concatenate([np.full(count, TOKENS), stored["kind"]])
            if self.windows:
                marks["start"] = self._first_token[shard] + index["offset"].astype(np.int64)[entries]
                marks["stop"] = marks["start"] + index["length"][entries]
            else:
                marks["start"] = self._first_entry[shard] + entries
                marks["stop"] = marks["start"] + 1
            yield marks[ranges.contain(self.taken.ranges, marks["start"])]

    def _prompts(self, shard: int) -> NDArray[np.void]:
        file = self._file(shard, "prompts")
        if (table := read_table(file, MARK)) is None and self._repair:
            self._repair(*self.name_of_shard(shard))
            table = read_table(file, MARK)
        if table is None:
            raise DamagedData(f"{file} is damaged. Delete {self.folder} to prepare it again.")
        return table

    def _entry(self, index: int) -> tuple[int, np.void]:
        shard, place = self.place_of_entry(index)
        return shard, self._page(shard, place // _ENTRIES_PER_PAGE)[place % _ENTRIES_PER_PAGE]

    def _read_page(self, shard: int, page: int) -> NDArray[np.void]:
        start = page * _ENTRIES_PER_PAGE
        stop = min((page + 1) * _ENTRIES_PER_PAGE, int(self._shards[shard]["entries"]))
        return np.frombuffer(self._bytes(shard, "index", start * INDEX.itemsize, stop * INDEX.itemsize), INDEX)

    def tokens(self, start: int, stop: int) -> Stored:
        """Return a range of all the entries' tokens, laid end to end."""
        pieces = []
        while start < stop:
            shard = int(np.searchsorted(self._first_token, start, "right")) - 1
            first = int(self._first_token[shard])
            end = min(stop, int(self._first_token[shard + 1]))
            pieces.append(
                self._bytes(shard, "tokens", (start - first) * STORED.itemsize, (end - first) * STORED.itemsize)
            )
            start = end
        return np.frombuffer(b"".join(pieces), STORED)

    def _bytes(self, shard: int, ending: str, start: int, stop: int) -> bytes:
        if (data := self._checked(shard, ending, start, stop)) is not None:
            return data
        with self._repairing:
            self._checksums.cache_clear()  # they may be what is damaged
            data = self._checked(shard, ending, start, stop)  # another thread or rank may have been quicker
            if data is None and self._repair:
                self._repair(*self.name_of_shard(shard))
                self._checksums.cache_clear()
                data = self._checked(shard, ending, start, stop)
        if data is None:
            raise DamagedData(f"{self._file(shard, ending)} is damaged. Delete {self.folder} to prepare it again.")
        return data

    def _checked(self, shard: int, ending: str, start: int, stop: int) -> bytes | None:
        """Read a range, with the rest of its blocks. Return None if they are missing or do not match."""
        token_bytes = int(self._shards[shard]["tokens"]) * STORED.itemsize
        size = token_bytes
        blocks_before = 0
        if ending == "index":
            size = int(self._shards[shard]["entries"]) * INDEX.itemsize
            blocks_before = blocks_in(token_bytes)
        first = start // BLOCK_BYTES
        last = blocks_in(stop)
        begin = first * BLOCK_BYTES
        end = min(size, last * BLOCK_BYTES)
        try:
            data = self._file(shard, ending).read_bytes(begin, end)
            is_intact = len(data) == end - begin
            if self._has_checksums:
                expected = self._checksums(shard)[blocks_before + first : blocks_before + last]
                is_intact &= np.array_equal(of_blocks(data), expected)
        except FileNotFoundError:
            return None
        if not is_intact:
            return None
        return data[start - begin : stop - begin]

    def _read_checksums(self, shard: int) -> NDArray[np.uint32]:
        data = self._file(shard, "crc32").read_bytes()
        return np.frombuffer(data, CHECKSUM, len(data) // CHECKSUM.itemsize)

    def _file(self, shard: int, ending: str) -> Location:
        return shard_file(self.folder, self._shards[shard]["unit"], self._shards[shard]["number"], ending)
