"""Reads the prepared format: any example in constant time, by byte range."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from unbroken.data.example import INDEX, STORED, Example, Stored
from unbroken.data.fingerprint import fingerprint
from unbroken.data.stats import DatasetStats
from unbroken.errors import UserError
from unbroken.storage import Location

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARDS = "shards.bin"
TABLE = np.dtype([("unit", "<u4"), ("number", "<u4"), ("tokens", "<u8"), ("entries", "<u8")])
_ENTRIES_PER_PAGE = 1024
_PAGES_KEPT = 4096


def shard_file(folder: Location, unit: int, number: int, ending: str) -> Location:
    return folder / f"shard-{unit:05d}-{number:05d}.{ending}"


class Dataset:
    """One source's examples: the shards' rows, or windows over all their tokens laid end to end.

    Attributes:
        windows: Whether the data is plain text.
        fingerprint: Equal for two datasets only if they hold the same examples.
    """

    def __init__(self, folder: Location) -> None:
        manifest = (folder / MANIFEST).read_json()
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
        self._shards = np.frombuffer((folder / SHARDS).read_bytes(), TABLE)
        self._first_token, self._first_entry = (
            np.concatenate([[0], np.cumsum(self._shards[name], dtype=np.int64)]) for name in ("tokens", "entries")
        )
        self._page = lru_cache(_PAGES_KEPT)(self._read_page)

    def __len__(self) -> int:
        if not self.windows:
            return int(self._first_entry[-1])
        whole, rest = divmod(self._size, self._window)
        return whole + (rest + self._wrapping > 1 and rest > 0)  # a lone token has nothing to be predicted from

    def length(self, index: int) -> int:
        """How many tokens an example has, from the index alone."""
        if self.windows:
            return min(self._window, self._size - index * self._window) + self._wrapping
        return int(self._entry(index)[1]["length"])

    def read(self, index: int) -> Example:
        if self.windows:
            text = self._tokens(index * self._window, min((index + 1) * self._window, self._size))
            return Example(index, None, np.concatenate([self._opening, text, self._closing]))
        shard, entry = self._entry(index)
        start = int(self._first_token[shard]) + int(entry["offset"])
        return Example(index, None, self._tokens(start, start + int(entry["length"])), bool(entry["label"]))

    def _entry(self, index: int) -> tuple[int, np.void]:
        shard = int(np.searchsorted(self._first_entry, index, "right")) - 1
        page, place = divmod(index - int(self._first_entry[shard]), _ENTRIES_PER_PAGE)
        return shard, self._page(shard, page)[place]

    def _read_page(self, shard: int, page: int) -> NDArray[np.void]:
        start = page * _ENTRIES_PER_PAGE
        stop = min((page + 1) * _ENTRIES_PER_PAGE, int(self._shards[shard]["entries"]))
        return np.frombuffer(self._bytes(shard, "index", start * INDEX.itemsize, stop * INDEX.itemsize), INDEX)

    def _tokens(self, start: int, stop: int) -> Stored:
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
        file = shard_file(self.folder, self._shards[shard]["unit"], self._shards[shard]["number"], ending)
        data = file.read_bytes(start, stop)
        if len(data) != stop - start:
            raise OSError(f"{file} is shorter than its manifest says. Delete {self.folder} to prepare it again.")
        return data
