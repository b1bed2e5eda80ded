"""Reads the prepared format: any example in constant time, by byte range, and checked as it is read."""

import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbroken.data.checksums import BLOCK_BYTES, CHECKSUM, blocks_in, of_blocks
from unbroken.data.example import INDEX, STORED, Example, Flags, Stored
from unbroken.data.fingerprint import fingerprint
from unbroken.data.stats import DatasetStats
from unbroken.errors import StorageError, UserError
from unbroken.storage import Location, read_sealed

# Version 1 had no checksums.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SHARDS = "shards.bin"
TABLE = np.dtype([("unit", "<u4"), ("number", "<u4"), ("tokens", "<u8"), ("entries", "<u8")])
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
    manifest = read_sealed(folder / MANIFEST, may_lack=lambda document: document.get("version") == 1)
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

    A shard that is missing or damaged is given to `repair`, and is then read again.

    Attributes:
        windows: Whether the data is plain text.
        fingerprint: Equal for two datasets only if they hold the same examples.
    """

    def __init__(self, folder: Location, repair: Repair | None = None) -> None:
        if not (description := read_description(folder)):
            raise DamagedData(
                f"The prepared data in {folder} has gone or is damaged. The next start prepares it again."
            )
        manifest, self._shards = description
        self._has_checksums = manifest["version"] > 1
        self._repair = repair
        self._repairing = threading.Lock()
        self.folder = folder
        self.stats = DatasetStats.read(manifest["census"])
        self.windows: bool = manifest["windows"]
        self._opening, self._closing = (np.array(manifest[side], dtype=STORED) for side in ("opening", "closing"))
        self._wrapping = len(self._opening) + len(self._closing)
        self._window: int = manifest["max_length"] - self._wrapping
        if self.windows and self._window < 1:
            raise UserError(f"data.max_length must be more than the tokenizer's {self._wrapping} special tokens.")
        self._size = self.stats.counts["tokens"]
        self.fingerprint = fingerprint(manifest["digest"], self._size, self.windows and self._window)
        self._first_token, self._first_entry = (
            np.concatenate([[0], np.cumsum(self._shards[name], dtype=np.int64)]) for name in ("tokens", "entries")
        )
        self._page = lru_cache(_PAGES_KEPT)(self._read_page)
        self._checksums = lru_cache(_PAGES_KEPT)(self._read_checksums)

    def __len__(self) -> int:
        if not self.windows:
            return int(self._first_entry[-1])
        whole, rest = divmod(self._size, self._window)
        if rest and rest + self._wrapping > 1:  # a lone token has nothing to be predicted from
            return whole + 1
        return whole

    def length(self, index: int) -> int:
        """How many tokens an example has, from the index alone."""
        if self.windows:
            return min(self._window, self._size - index * self._window) + self._wrapping
        return int(self._entry(index)[1]["length"])

    def read(self, index: int, kept: Flags | None = None) -> Example:
        """Return an example. Of a window's own tokens, only those that are `kept` stay."""
        if self.windows:
            text = self.tokens(*self.tokens_of_window(index))
            if kept is not None:
                text = text[kept]
            return Example(index, None, np.concatenate([self._opening, text, self._closing]))
        return Example(index, None, self.tokens(*self.tokens_of_entry(index)), bool(self._entry(index)[1]["label"]))

    def tokens_of_window(self, index: int) -> tuple[int, int]:
        return index * self._window, min((index + 1) * self._window, self._size)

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

    def hashes(self) -> Iterator[tuple[int, NDArray[np.uint64]]]:
        """Yield each shard's first entry, and the hashes of its entries' tokens."""
        for shard, entries in enumerate(self._shards["entries"].tolist()):
            if entries:
                index = np.frombuffer(self._bytes(shard, "index", 0, entries * INDEX.itemsize), INDEX)
                yield int(self._first_entry[shard]), index["hash"]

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
