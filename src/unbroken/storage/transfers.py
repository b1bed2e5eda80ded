"""How requests to a remote store are made: several at a time, and again for a while if they fail."""

import errno
import io
import logging
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from unbroken.errors import summarise

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

PARALLEL_REQUESTS = 8
PATIENCE_SECONDS = 60.0
_LONGEST_PAUSE = 8.0
_THREAD_NAME = "transfer"
# Matched by name, since each store's client has its own classes, and none of them need be installed.
_REFUSALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")


class StorageError(OSError):
    """A store has failed for longer than is worth waiting."""


def persistently(request: Callable[[], R], where: object) -> R:
    """Make a request that is safe to repeat. Whatever the client raises comes out as an `OSError`."""
    pause = 0.25
    deadline = None
    while True:
        try:
            return request()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, NotImplementedError):
            raise
        except Exception as error:
            if _is_refusal(error):
                raise PermissionError(f"{where} refuses access: {summarise(error)}") from error
            if getattr(error, "errno", None) == errno.EINVAL or _http_status(error) == 416:  # a range past the end
                raise OSError(errno.EINVAL, summarise(error)) from error
            if deadline is None:
                deadline = time.monotonic() + PATIENCE_SECONDS
                log.warning("Cannot reach %s (%s). Trying for %g s more.", where, summarise(error), PATIENCE_SECONDS)
            if time.monotonic() >= deadline:
                raise StorageError(f"Cannot reach {where}: {summarise(error)}") from error
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # or all ranks would come back at the same moment
        pause = min(_LONGEST_PAUSE, 2 * pause)


def _is_refusal(error: Exception) -> bool:
    by_name = isinstance(error, PermissionError) or type(error).__name__ in _REFUSALS
    return by_name or _http_status(error) in (401, 403) or str(error).startswith("Forbidden")  # as gcsfs says it


def _http_status(error: Exception) -> object:
    """Return an error's HTTP status, under the names that the clients of Azure, the web and GCS give it."""
    return next((getattr(error, name) for name in ("status_code", "status", "code") if hasattr(error, name)), None)


class RangeReader(io.RawIOBase):
    """A file that is read by byte ranges, so that a failure costs one request rather than the stream."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        data = self._read_range(self._place, min(self._size, self._place + len(buffer)))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


def in_parallel(work: Callable[[T], R], items: Iterable[T], wanted: bool = True) -> list[R]:
    """Run `map` on threads if `wanted`. A call from inside another adds none, which bounds the memory in flight."""
    items = list(items)
    if not wanted or len(items) < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        return [work(item) for item in items]
    with ThreadPoolExecutor(PARALLEL_REQUESTS, _THREAD_NAME) as pool:
        return list(pool.map(work, items))
