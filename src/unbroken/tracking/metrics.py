"""A run's metrics: one line for each step, and the spikes among them."""

import heapq
import math
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, pairwise
from statistics import median
from typing import Any, NamedTuple

from unbroken.storage import Location, in_parallel
from unbroken.storage.transfers import PARALLEL_REQUESTS
from unbroken.tracking.journal import FileJournal, Journal, Line, SegmentJournal, encode, read_backwards, read_lines

# One line for each step, once, however often it was replayed.
# A file on a disk is cut back at each restore. On an object store each restore begins a generation of segments,
# `<generation>-<first step>-<number>.jsonl`, which overrules what earlier ones say from its first step on.


# The metric that stands for all of a step's bits, in a deterministic run. It is a name, and no curve.
DIGEST = "digest"
_SEGMENT = re.compile(r"(\d+)-(\d+)-\d+\.jsonl")


def charted(line: Mapping[str, Any]) -> dict[str, float]:
    """Return those of a line's metrics that make a curve."""
    numbers = {name: value for name, value in line.items() if isinstance(value, int | float) and name != DIGEST}
    return {name: value for name, value in numbers.items() if math.isfinite(value)}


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


# Tells a step whose loss or gradient stands out from those just before it.


STEPS_REMEMBERED = 30
_FEWEST_STEPS = 8
# A loss must rise by this many usual changes from step to step, and by this share. A norm must rise by this factor.
_CHANGES = 6
_LEAST_RISE = 0.1
_NORM_FACTOR = 5
# The steps after a spike are often high because of it.
_AFTERMATH = 5


class Spike(NamedTuple):
    """A step, what is odd about it, and how far it stands out, where 1 is barely."""

    step: int
    finding: str
    size: float


class Spikes:
    def __init__(self, earlier: Iterable[Line] = ()) -> None:
        self._losses: deque[float] = deque(maxlen=STEPS_REMEMBERED)
        self._norms: deque[float] = deque(maxlen=STEPS_REMEMBERED)
        self._quiet_until = 0
        for line in earlier:
            self.see(line)

    def see(self, line: Mapping[str, float | None]) -> Spike | None:
        """Take in a step's metrics. A skipped step is a spike, unless it may only have been fp16 finding its scale."""
        step = int(line["step"] or 0)
        loss = line.get("loss")
        norm = line.get("grad_norm")
        if line.get("skipped"):
            is_an_overflow = "loss_scale" in line and loss is not None and math.isfinite(loss)
            return None if is_an_overflow else Spike(step, "it was skipped for its gradient", math.inf)
        if loss is None or norm is None:
            return None
        spike = self._judge(step, loss, norm) if len(self._losses) >= _FEWEST_STEPS else None
        self._losses.append(loss)
        self._norms.append(norm)
        if spike is None or step <= self._quiet_until:
            return None
        self._quiet_until = step + _AFTERMATH
        return spike

    def _judge(self, step: int, loss: float, norm: float) -> Spike | None:
        usual = median(list(self._losses)[-_FEWEST_STEPS:])
        # Deviations from the median would take a falling loss for noise.
        noise = median(abs(after - before) for before, after in pairwise(self._losses))
        margin = max(_CHANGES * noise, _LEAST_RISE * abs(usual))
        if loss - usual > margin > 0:
            return Spike(step, f"its loss is {loss:.3g}, after about {usual:.3g}", (loss - usual) / margin)
        usual = median(self._norms)
        if norm > _NORM_FACTOR * usual > 0:
            return Spike(step, f"its gradient norm is {norm:.3g}, after about {usual:.3g}", norm / usual / _NORM_FACTOR)
        return None


def batch_command(run: str, step: int) -> str:
    return f"unbroken batch {shlex.quote(run)} --step {step} --score"


def largest_spikes(lines: Iterable[Line], count: int) -> list[Spike]:
    """Return a run's largest spikes, in the order of their steps."""
    spikes = filter(None, map(Spikes().see, lines))
    return sorted(heapq.nlargest(count, spikes, key=lambda spike: spike.size))
