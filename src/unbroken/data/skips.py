"""Stretches of the order that a run passes over."""

from collections.abc import Iterable, Iterator


class Skips:
    """Ranges of positions to pass over, which may overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        """Each range holds the positions from its first number up to, but not including, its second."""
        self._ranges = sorted(ranges)

    def advance(self, position: int, count: int) -> int:
        """The position just past the next `count` examples that are not skipped."""
        for start, stop in self._ranges:
            if start >= position + count:
                break
            count -= max(0, start - position)
            position = max(position, stop)
        return position + count

    def count(self, start: int, stop: int) -> int:
        return sum(end - first for first, end in self.kept(start, stop))

    def kept(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The stretches from `start` to `stop` that are not skipped."""
        for first, end in (*self._ranges, (stop, stop)):
            if start < min(first, stop):
                yield start, min(first, stop)
            start = max(start, end)
