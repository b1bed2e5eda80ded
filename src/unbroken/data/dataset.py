"""Reads the prepared format: any example in constant time, by byte range."""

from collections import Counter
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from unbroken.data.example import INDEX, STORED, Example, Ints, Stored
from unbroken.data.fingerprint import fingerprint
from unbroken.errors import UserError
from unbroken.storage import Location

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def shard_file(folder: Location, number: int, ending: str) -> Location:
    return folder / f"shard-{number:05d}.{ending}"


class Dataset:
    """Prepared examples: the shards' rows, or windows over all their tokens laid end to end.

    Attributes:
        windows: Whether the data is plain text.
        counts: Rows read, tokens and targets kept, and rows truncated, dropped and desirable.
        largest_id: The largest token id in the data.
        fingerprint: Equal for two datasets only if they hold the same examples.
    """

    def __init__(self, folder: Location) -> None:
        manifest = (folder / MANIFEST).read_json()
        shards = manifest["shards"]
        self.folder = folder
        self.windows: bool = manifest["windows"]
        self.counts: Counter[str] = sum((Counter(shard["counts"]) for shard in shards), Counter())
        self.largest_id: int = max((shard["largest_id"] for shard in shards), default=0)
        self._opening, self._closing = (np.array(manifest[side], dtype=STORED) for side in ("opening", "closing"))
        self._wrapping = len(self._opening) + len(self._closing)
        self._window: int = manifest["max_length"] - self._wrapping
        if self._window < 1:
            raise UserError(f"data.max_length must be more than the tokenizer's {self._wrapping} special tokens.")
        self.fingerprint = fingerprint([shard["sha256"] for shard in shards], self.windows and self._window)
        self._first_token = np.cumsum([0, *(shard["counts"].get("tokens", 0) for shard in shards)])
        self._first_entry = np.cumsum([0, *(shard["entries"] for shard in shards)])
        self._index = lru_cache(maxsize=1024)(self._read_index)

    def __len__(self) -> int:
        if not self.windows:
            return int(self._first_entry[-1])
        whole, rest = divmod(self.counts["tokens"], self._window)
        return whole + (rest + self._wrapping > 1 and rest > 0)  # a lone token has nothing to be predicted from

    def lengths(self, indices: Ints) -> Ints:
        """How many tokens each example has, from the index alone."""
        if self.windows:
            return np.minimum(self._window, self.counts["tokens"] - indices * self._window) + self._wrapping
        return np.array([self._entry(index)[1]["length"] for index in indices.tolist()], dtype=np.int64)

    def read(self, index: int) -> Example:
        if self.windows:
            start = index * self._window
            text = self._tokens(start, min(start + self._window, self.counts["tokens"]))
            return Example(index, None, np.concatenate([self._opening, text, self._closing]))
        shard, entry = self._entry(index)
        start = int(self._first_token[shard]) + int(entry["offset"])
        return Example(index, None, self._tokens(start, start + int(entry["length"])), bool(entry["label"]))

    def _entry(self, index: int) -> tuple[int, np.void]:
        shard = int(np.searchsorted(self._first_entry, index, "right")) - 1
        return shard, self._index(shard)[index - self._first_entry[shard]]

    def _read_index(self, shard: int) -> NDArray[np.void]:
        entries = int(self._first_entry[shard + 1] - self._first_entry[shard])
        return np.frombuffer(self._bytes(shard_file(self.folder, shard, "index"), 0, entries * INDEX.itemsize), INDEX)

    def _tokens(self, start: int, stop: int) -> Stored:
        pieces = []
        while start < stop:
            shard = int(np.searchsorted(self._first_token, start, "right")) - 1
            first, end = int(self._first_token[shard]), min(stop, int(self._first_token[shard + 1]))
            file = shard_file(self.folder, shard, "tokens")
            pieces.append(self._bytes(file, (start - first) * STORED.itemsize, (end - first) * STORED.itemsize))
            start = end
        return np.frombuffer(b"".join(pieces), STORED)

    def _bytes(self, file: Location, start: int, stop: int) -> bytes:
        data = file.read_bytes(start, stop)
        if len(data) != stop - start:
            raise OSError(f"{file} is shorter than its manifest says. Delete {self.folder} to prepare it again.")
        return data
