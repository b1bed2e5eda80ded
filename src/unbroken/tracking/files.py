"""The run directory's logs and results."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unbroken.storage import Location, sync


class Journal:
    """A JSON-lines file that is flushed as it grows and survives a kill in the middle of a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")

    def append(self, line: Mapping[str, Any]) -> None:
        with self._path.open("ab") as file:
            file.write(_encoded(line))

    def lines(self) -> Iterator[dict[str, Any]]:
        with self._path.open("rb") as file:
            for raw in file:
                try:
                    yield json.loads(raw)
                except ValueError:
                    continue  # what a kill left of a line

    def sync(self) -> None:
        sync(self._path)


class Metrics(Journal):
    """One line for each step, once."""

    def rewind(self, step: int, additions: Mapping[str, Any] | None = None) -> None:
        """Forget the steps after `step`, which are about to be replayed, and add figures to its own line."""
        with Location.of(self._path).writing() as file:
            for line in self.lines():
                if line["step"] <= step:
                    file.write(_encoded(line | dict(additions or {}) if line["step"] == step else line))


class Events(Journal):
    """What happened to the run, across all attempts."""

    def __init__(self, path: Path, attempt: str) -> None:
        super().__init__(path)
        self._attempt = attempt

    def record(self, event: str, **details: Any) -> None:
        self.append({"time": round(time.time(), 3), "attempt": self._attempt, "event": event, **details})


def write_results(file: Location, figures: Mapping[str, Any]) -> None:
    file.write_json(_finite(figures))


def _encoded(line: Mapping[str, Any]) -> bytes:
    return json.dumps(_finite(line)).encode() + b"\n"


def _finite(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they are written as null."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in figures.items()}
