"""One line for each step, once, however often it was replayed.

A file on a disk is cut back at each restore. On an object store each restore begins a generation of segments,
`<generation>-<first step>-<number>.jsonl`, which overrules what earlier ones say from its first step on.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from unbroken.storage import Location, in_parallel
from unbroken.storage.transfers import PARALLEL_REQUESTS
from unbroken.tracking.journal import FileJournal, Journal, Line, SegmentJournal, encode, read_backwards, read_lines

_SEGMENT = re.compile(r"(\d+)-(\d+)-\d+\.jsonl")


class Metrics:
    """A run's metrics log. Anyone may read it. Only the run's owner writes, and it begins with `rewind`.

    A line has a `step`. Its other values are numbers or null, and any may be missing if someone has edited the file.
    """

    def __init__(self, run: Location) -> None:
        self._file = run / "metrics.jsonl"
        self._folder = run / "metrics"
        self._journal: Journal | None = None

    def read(self) -> Iterator[Line]:
        (_, end), *parts = self._parts()
        yield from _before(read_lines(self._file), end)
        for first in range(0, len(parts), PARALLEL_REQUESTS):
            some = parts[first : first + PARALLEL_REQUESTS]
            for lines in in_parallel(lambda part: list(_before(read_lines(part[0]), part[1])), some):
                yield from lines

    def newest_first(self) -> Iterator[Line]:
        """Yield the lines from the last one back, reading no more than is asked for."""
        for file, end in reversed(self._parts()):
            yield from _before((line for _, line in read_backwards(file)), end)

    def recent(self, count: int) -> list[Line]:
        return list(islice(self.newest_first(), count))[::-1]

    def rewind(self, step: int, additions: Mapping[str, Any] | None = None) -> list[float]:
        """Forget the steps after `step`, which are about to be replayed, and add metrics to its own line.

        Returns the seconds that each forgotten step took.
        """
        self.sync()
        forgotten = []
        own = []
        for line in self.newest_first():
            if line["step"] == step:
                own.append(line | dict(additions or {}))
            if line["step"] <= step:
                break
            forgotten.append(line.get("step_seconds") or 0.0)
        journal = self._cut_back(step, own) if self._file.is_local else self._begin_generation(step, own)
        self.close()
        self._journal = journal
        return forgotten

    def append(self, line: Mapping[str, Any]) -> None:
        assert self._journal is not None
        self._journal.append(line)

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()

    def merge(self) -> None:
        """Give a finished run on an object store the plain file too, for other tools to read."""
        if not self._file.is_local:
            self._write_plain_file()

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def _segments(self) -> list[tuple[Location, int, int]]:
        """Each segment in order, with its generation and that generation's first step."""
        matches = ((file, _SEGMENT.fullmatch(file.name)) for file in self._folder.children())
        return [(file, int(match[1]), int(match[2])) for file, match in matches if match]

    def _parts(self) -> list[tuple[Location, float]]:
        """Each file in order, with the step from which it is overruled."""
        parts = []
        end = math.inf
        generation = None
        first = math.inf
        for file, its_generation, its_first in reversed(self._segments()):
            if its_generation != generation:
                generation = its_generation
                end = min(end, first)
                first = its_first
            if first < end:
                parts.append((file, end))
        return [(self._file, min(end, first)), *parts[::-1]]

    def _write_plain_file(self) -> None:
        with self._file.writing() as file:
            for line in self.read():
                file.write(encode(line))

    def _cut_back(self, step: int, own: list[Line]) -> Journal:
        if segments := self._segments():  # the run was copied from an object store
            self._write_plain_file()
            for file, _, _ in segments:
                file.remove()
        offset = None
        for start, line in read_backwards(self._file):
            if any(_before([line], step)):
                break
            offset = start
        journal = FileJournal(self._file)
        if offset is not None:
            journal.replace_from(offset, own)
        return journal

    def _begin_generation(self, step: int, own: list[Line]) -> Journal:
        generation = 1 + max((generation for _, generation, _ in self._segments()), default=0)
        writer = f"{generation:06d}-{step:09d}"
        (self._folder / f"{writer}-000000.jsonl").write_bytes(b"".join(map(encode, own)))
        journal = SegmentJournal(self._folder, writer)
        for line in own:
            journal.append(line)
        return journal


def _before(lines: Iterable[Line], end: float) -> Iterator[Line]:
    """The lines of the steps before `end`, less anything in them that no step has written."""
    for line in lines:
        if isinstance(line.get("step"), int) and line["step"] < end:
            yield {name: value for name, value in line.items() if isinstance(value, int | float | None)}
