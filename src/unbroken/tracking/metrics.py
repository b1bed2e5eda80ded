"""One line for each step, once, however often it was replayed.

A file on a disk is rewritten at each restore. On an object store each restore begins a generation of segments,
`<generation>-<first step>-<number>.jsonl`, which overrules what earlier ones say from its first step on.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from unbroken.storage import Location, in_parallel
from unbroken.storage.transfers import PARALLEL_REQUESTS
from unbroken.tracking.journal import (
    FileJournal,
    Journal,
    Line,
    SegmentJournal,
    decode,
    encode,
    read_lines,
    segments,
)

_TAIL_BYTES = 1 << 18


class Metrics:
    """A run's metrics log. Anyone may read it. Only the run's owner writes, and it begins with `rewind`."""

    def __init__(self, run: Location) -> None:
        self._file = run / "metrics.jsonl"
        self._folder = run / "metrics"
        self._journal: Journal | None = None

    def read(self) -> Iterator[Line]:
        (_, end), *parts = self._parts()
        yield from (line for line in read_lines(self._file) if line["step"] < end)
        for first in range(0, len(parts), PARALLEL_REQUESTS):
            for lines in in_parallel(lambda part: _before(*part), parts[first : first + PARALLEL_REQUESTS]):
                yield from lines

    def recent(self, count: int) -> list[Line]:
        """Return up to `count` of the last lines, at a cost that does not grow with the run."""
        lines: list[Line] = []
        for file, end in self._parts()[::-1]:
            if len(lines) < count and file.exists():
                tail = file.read_bytes(max(0, file.size() - _TAIL_BYTES)) if end == math.inf else file.read_bytes()
                newest_first = (line for line in decode(reversed(tail.splitlines())) if line.get("step", end) < end)
                lines = list(islice(newest_first, count - len(lines)))[::-1] + lines
                if end == math.inf and len(tail) >= _TAIL_BYTES:
                    break
        return lines

    def rewind(self, step: int, additions: Mapping[str, Any] | None = None) -> tuple[float, list[float]]:
        """Forget the steps after `step`, which are about to be replayed, and add metrics to its own line.

        Returns the seconds that the remaining steps took, and those of each forgotten step.
        """
        self.sync()
        seconds: list[float] = []
        forgotten: list[float] = []

        def kept() -> Iterator[Line]:
            for line in self.read():
                (seconds if line["step"] <= step else forgotten).append(line["step_seconds"])
                if line["step"] <= step:
                    yield line | dict(additions or {}) if line["step"] == step else line

        journal = self._rewrite(kept()) if self._file.is_local else self._begin_generation(step, kept())
        self.close()
        self._journal = journal
        return sum(seconds), forgotten

    def append(self, line: Mapping[str, Any]) -> None:
        assert self._journal is not None
        self._journal.append(line)

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()

    def merge(self) -> None:
        """Give a finished run on an object store the plain file too, for other tools to read."""
        if not self._file.is_local:
            self._write(self.read())

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def _parts(self) -> list[tuple[Location, float]]:
        """Each file in order, with the step from which it is overruled."""
        parts = []
        end = math.inf
        generation = None
        first = math.inf
        for file in segments(self._folder)[::-1]:
            number, its_first, _ = file.name.split("-")
            if number != generation:
                generation = number
                end = min(end, first)
                first = int(its_first)
            if first < end:
                parts.append((file, end))
        return [(self._file, min(end, first)), *parts[::-1]]

    def _write(self, lines: Iterator[Line]) -> None:
        with self._file.writing() as file:
            for line in lines:
                file.write(encode(line))

    def _rewrite(self, lines: Iterator[Line]) -> Journal:
        self._write(lines)
        for file in segments(self._folder):  # the run was copied from an object store
            file.remove()
        return FileJournal(Path(self._file.path))

    def _begin_generation(self, step: int, lines: Iterator[Line]) -> Journal:
        own = [line for line in lines if line["step"] == step]
        generation = 1 + max((int(file.name.partition("-")[0]) for file in segments(self._folder)), default=0)
        writer = f"{generation:06d}-{step:09d}"
        (self._folder / f"{writer}-000000.jsonl").write_bytes(b"".join(map(encode, own)))
        journal = SegmentJournal(self._folder, writer)
        for line in own:
            journal.append(line)
        return journal


def _before(file: Location, end: float) -> list[Line]:
    return [line for line in read_lines(file) if line["step"] < end]
