"""A clock for timeouts that a suspended job must not run into."""

import time

_LONGEST_GAP = 10.0


class Stopwatch:
    """The seconds since it was made, in which a long gap between two readings counts as a short one.

    A process that is suspended takes no readings. So whoever waits must read it every few seconds.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._read_at = time.monotonic()

    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds += min(_LONGEST_GAP, now - self._read_at)
        self._read_at = now
        return self._seconds
