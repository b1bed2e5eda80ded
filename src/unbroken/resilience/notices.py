"""Turns the signals that announce a preemption into a flag, which the loop reads at step boundaries."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Notices:
    """As a context manager, it listens for as long as the block lasts and then restores the earlier handlers."""

    def __init__(self) -> None:
        self.received: list[str] = []
        self._earlier: dict[int, Any] = {}

    def pending(self) -> bool:
        return bool(self.received)

    def listen(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python allows handlers nowhere else
            self._earlier = {number: signal.signal(number, self._receive) for number in SIGNALS}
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
    """For a process on its way out: a late signal must not replace its exit code."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
