"""The one path for every warning that time is short: signals, the wall-time limit and a cloud's notice."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

from unbroken import clock

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Notices:
    """The warnings that time is short. Anything may post here at any moment, and the loop reads between steps.

    As a context manager, it listens for signals while the block lasts and then restores the earlier handlers.

    Attributes:
        job_started: When the command began, which is where a time limit counts from.
        attempt_started: When this attempt began, which is later if the launcher has restarted the ranks.
        job: A scheduler's name for the job, and a number that grows each time that it starts the job again.
        received: Why the run must save and exit.
        reserve: The seconds that must be left for one more step and a save.
    """

    def __init__(self, job_started: float | None = None, attempt_started: float | None = None) -> None:
        self.job_started = job_started or clock.now()
        self.attempt_started = attempt_started or self.job_started
        self.job: tuple[str, int] | None = None
        self.received: list[str] = []
        self.time_limit: float | None = None
        self.reserve = 0.0
        self._warnings: list[str] = []
        self._earlier: dict[int, Any] = {}

    def pending(self) -> bool:
        """Whether the run must save and exit."""
        if not self.received and self.time_limit and clock.now() + self.reserve >= self.job_started + self.time_limit:
            self.received.append("the time limit")
        return bool(self.received)

    def warn(self, reason: str) -> None:
        """This machine will be taken away: save, but keep training until it is."""
        self._warnings.append(reason)

    def warned(self) -> bool:
        return bool(self._warnings)

    def urgent(self) -> bool:
        """Whether long work must break off, so that the run can save."""
        return self.pending() or self.warned()

    def take_warnings(self) -> list[str]:
        return [self._warnings.pop(0) for _ in range(len(self._warnings))]

    def listen(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python allows handlers nowhere else
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            heard = [number for number in SIGNALS if not (number == signal.SIGHUP and under_nohup)]
            self._earlier = {number: signal.signal(number, self._receive) for number in heard}
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # a launcher holds them back until now
        return self

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and "SIGINT" in self.received:  # a second Ctrl+C means now
            os._exit(128 + number)
        self.received.append(signal.Signals(number).name)

    def __enter__(self) -> Self:
        return self.listen()

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ignore_notices() -> None:
    """Ignore signals in a process on its way out, so that a late one cannot replace its exit code."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
