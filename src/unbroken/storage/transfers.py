"""How requests to a remote store are made: several at a time, and again for a while if they fail."""

import errno
import logging
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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
    pause, deadline = 0.25, None
    while True:
        try:
            return request()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, NotImplementedError):
            raise
        except Exception as error:
            if isinstance(error, PermissionError) or type(error).__name__ in _REFUSALS:
                raise PermissionError(f"{where} refuses access: {summarise(error)}") from error
            if isinstance(error, OSError) and error.errno == errno.EINVAL:
                raise
            if deadline is None:
                deadline = time.monotonic() + PATIENCE_SECONDS
                log.warning("Cannot reach %s (%s). Trying for %g s more.", where, summarise(error), PATIENCE_SECONDS)
            if time.monotonic() >= deadline:
                raise StorageError(f"Cannot reach {where}: {summarise(error)}") from error
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # or all ranks would come back at the same moment
        pause = min(_LONGEST_PAUSE, 2 * pause)


def in_parallel(work: Callable[[T], R], items: Iterable[T], wanted: bool = True) -> list[R]:
    """`map`, on threads if `wanted`. A call from inside another adds no threads, which bounds the memory in flight."""
    items = list(items)
    if not wanted or len(items) < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        return [work(item) for item in items]
    with ThreadPoolExecutor(PARALLEL_REQUESTS, _THREAD_NAME) as pool:
        return list(pool.map(work, items))
