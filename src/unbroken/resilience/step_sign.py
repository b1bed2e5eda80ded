"""Tells an agent that its rank is stuck in a step or between two while a notice is running out."""

import struct
from pathlib import Path

from unbroken.stopwatch import Stopwatch

LEAST_PATIENCE = 10.0
_STEPS_OF_PATIENCE = 3
_SIGN = struct.Struct("<qd")


class StepSign:
    """A few bytes that a rank writes and its agent reads: which wait it is in, and how long that may take."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._entered = 0
        self._seen = 0
        self._since = Stopwatch()

    def enter(self, step_seconds: float) -> None:
        """Begin a wait that a notice would end within about a step."""
        self._entered += 1
        self._write(self._entered, max(LEAST_PATIENCE, _STEPS_OF_PATIENCE * step_seconds))

    def leave(self) -> None:
        self._write(0, 0.0)

    def is_stuck(self) -> bool:
        """Return whether every call so far, for longer than the rank has allowed, has found it in the same wait."""
        wait, patience = _SIGN.unpack(self._path.read_bytes().ljust(_SIGN.size, b"\0"))
        if wait != self._seen:
            self._seen = wait
            self._since = Stopwatch()
        return wait > 0 and self._since.seconds() > patience

    def _write(self, wait: int, patience: float) -> None:
        with self._path.open("r+b") as file:
            file.write(_SIGN.pack(wait, patience))
