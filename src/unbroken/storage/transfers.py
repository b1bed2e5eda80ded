"""How bytes move to and from a store: by ranges, and several requests at a time."""

import io
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from unbroken.errors import StorageError

T = TypeVar("T")
R = TypeVar("R")

PARALLEL_REQUESTS = 8
FIRST_READ_BYTES = 1 << 18
_THREAD_NAME = "transfer"


class RangeReader(io.RawIOBase):
    """A file that is read by byte ranges, so that a failure costs one request rather than the stream.

    It reads ahead by a stretch that doubles up to `most_ahead`, so that a look at a file's start fetches little.
    """

    def __init__(self, read_range: Callable[[int, int], bytes], size: int, name: str, most_ahead: int) -> None:
        self._read_range = read_range
        self._size = size
        self._name = name
        self._most_ahead = most_ahead
        self._place = 0
        self._held = b""
        self._held_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._place)
        if wanted <= 0:
            return 0
        if not self._held_from <= self._place < self._held_from + len(self._held):
            self._fetch(wanted)
        start = self._place - self._held_from
        data = self._held[start : start + wanted]
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        ahead = min(self._most_ahead, max(FIRST_READ_BYTES, 2 * len(self._held)))
        stop = min(self._size, self._place + max(wanted, ahead))
        data = self._read_range(self._place, stop)
        if len(data) < stop - self._place:
            raise StorageError(f"{self._name} had {self._size:,} bytes, and now ends at {self._place + len(data):,}.")
        self._held = data
        self._held_from = self._place


def in_parallel(work: Callable[[T], R], items: Iterable[T], wanted: bool = True) -> list[R]:
    """Run `map` on threads if `wanted`. A call from inside another adds none, which bounds the memory in flight."""
    items = list(items)
    if not wanted or len(items) < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        return [work(item) for item in items]
    context = copy_context()
    with ThreadPoolExecutor(PARALLEL_REQUESTS, _THREAD_NAME) as pool:
        return list(pool.map(lambda item: context.copy().run(work, item), items))
