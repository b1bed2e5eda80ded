"""The run directory's logs and results."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unbroken.errors import summarise
from unbroken.storage import Location

log = logging.getLogger(__name__)


class Journal:
    """A JSON-lines file that survives a kill in the middle of a line, and a full disk for as long as that lasts.

    It stays open, so once a new owner has replaced the file, a stale process appends to nothing.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._unwritten = b""
        self._file = path.open("ab+", buffering=0)
        self._file.seek(max(0, self._file.tell() - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._unwritten = b"\n"

    def append(self, line: Mapping[str, Any]) -> None:
        with self._lock:
            was_behind = len(self._unwritten) > 1
            self._unwritten += _encoded(line)
            try:
                self._write()
            except OSError as error:
                if not was_behind:
                    log.warning(
                        "Cannot write to %s (%s); keeping its lines until that works.", self._path, summarise(error)
                    )

    def sync(self) -> None:
        """Raise unless every line is on the disk."""
        with self._lock:
            self._write()
            os.fsync(self._file.fileno())

    def lines(self) -> Iterator[dict[str, Any]]:
        return read_lines(self._path)

    def close(self) -> None:
        self._file.close()

    def _write(self) -> None:
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]


class Metrics(Journal):
    """One line for each step, once."""

    def rewind(self, step: int, additions: Mapping[str, Any] | None = None) -> tuple[float, list[float]]:
        """Forget the steps after `step`, which are about to be replayed, and add figures to its own line.

        Returns the seconds that the remaining steps took, and those of each forgotten step.
        """
        self.sync()
        kept, forgotten = 0.0, []
        with self._lock:
            with Location.of(self._path).writing() as file:
                for line in self.lines():
                    if line["step"] <= step:
                        file.write(_encoded(line | dict(additions or {}) if line["step"] == step else line))
                        kept += line["step_seconds"]
                    else:
                        forgotten.append(line["step_seconds"])
            self._file.close()
            self._file = self._path.open("ab+", buffering=0)
        return kept, forgotten


def record_event(path: Path, attempt: str | None, event: str, **details: Any) -> None:
    """Add one event from outside rank 0's recorder, if the run has begun and its storage works."""
    try:
        if path.exists():
            journal = Journal(path)
            journal.append(event_line(attempt, event, details))
            journal.close()
    except OSError as error:
        log.warning("Cannot write to %s: %s", path, summarise(error))


def event_line(attempt: str | None, event: str, details: Mapping[str, Any]) -> dict[str, Any]:
    return {"time": round(time.time(), 3), "attempt": attempt, "event": event, **details}


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a journal, if it exists."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for raw in file:
            try:
                yield json.loads(raw)
            except ValueError:
                continue  # what a kill left of a line


def write_results(file: Location, figures: Mapping[str, Any]) -> None:
    file.write_json(_finite(figures))


def _encoded(line: Mapping[str, Any]) -> bytes:
    return json.dumps(_finite(line)).encode() + b"\n"


def _finite(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they are written as null."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in figures.items()}
