"""Tells an agent that its rank is stuck in a step while a notice is running out."""

import struct
from pathlib import Path

from unbroken.stopwatch import Stopwatch

LEAST_PATIENCE = 10.0
_STEPS_OF_PATIENCE = 3
_SIGN = struct.Struct("<qd")


class StepSign:
    """A few bytes that a rank writes and its agent reads: the step that it is in, and how long that may take."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._seen = 0
        self._since = Stopwatch()

    def enter(self, step: int, usual_seconds: float) -> None:
        self._write(step, max(LEAST_PATIENCE, _STEPS_OF_PATIENCE * usual_seconds))

    def leave(self) -> None:
        self._write(0, 0.0)

    def is_stuck(self) -> bool:
        """Return whether every call so far, for longer than the rank has allowed, has found it in the same step."""
        step, patience = _SIGN.unpack(self._path.read_bytes().ljust(_SIGN.size, b"\0"))
        if step != self._seen:
            self._seen = step
            self._since = Stopwatch()
        return step > 0 and self._since.seconds() > patience

    def _write(self, step: int, patience: float) -> None:
        with self._path.open("r+b") as file:
            file.write(_SIGN.pack(step, patience))
