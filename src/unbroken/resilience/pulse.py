"""Notices a rank that is frozen or cut off during work that may take any time, such as preparing or loading."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.distributed import DistError

from unbroken.distributed import World
from unbroken.resilience.repeat import repeating
from unbroken.resilience.watchdog import HUNG

# Beyond twice the limit, so that the watchdog, which explains more, comes first wherever it is watching.
GRACE_SECONDS = 90.0
_TICKS = 20


class Pulse:
    """A ring of heartbeats.

    Each rank raises a counter in the store and watches the next rank's, so the store's load is even and small.
    """

    def __init__(self, world: World, limit: float, report: Callable[[str], None]) -> None:
        self._world = world
        self._report = report
        self._seconds = 2 * limit + GRACE_SECONDS
        self._neighbour = (world.rank + 1) % world.size
        self._heard = 0
        self._heard_before = 0
        self._failure = ""
        # Counted in ticks rather than read off a clock, so that a job suspended as a whole has not hung.
        self._silent_ticks = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        # Two threads, because a request to a store whose host is frozen never returns.
        tick = self._seconds / _TICKS
        with repeating(self._check, tick, "pulse check"), repeating(self._exchange, tick / 2, "pulse"):
            yield

    def _exchange(self) -> None:
        try:
            self._world.store.add(f"pulse/{self._world.rank}", 1)
            self._heard = self._world.store.add(f"pulse/{self._neighbour}", 0)
        except DistError:
            self._failure = " The rendezvous store cannot be reached."

    def _check(self) -> None:
        heard = self._heard
        self._silent_ticks = self._silent_ticks + 1 if heard == self._heard_before else 0
        self._heard_before = heard
        if self._silent_ticks >= _TICKS:
            silence = f"Rank {self._neighbour} has given no sign of life for {self._seconds:g} s."
            self._report(silence + self._failure)
            os._exit(HUNG)
