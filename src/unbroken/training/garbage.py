"""Collects garbage at the same steps on every rank. Left to Python, some rank would hold the rest up at most steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_STEPS_BETWEEN_FULL_COLLECTIONS = 1000


@contextmanager
def collected_by_step() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect(step: int) -> None:
    """Cycles that this step made may hold tensors, and are cheap to find."""
    gc.collect(1 if step % _STEPS_BETWEEN_FULL_COLLECTIONS else 2)
