"""Says what a prepared source holds and what was lost on the way: in a line for training, in full for `prepare`."""

import math

from unbroken.compat import current_name
from unbroken.data.dataset import Dataset
from unbroken.data.manifest import EXACT_DUPLICATES
from unbroken.data.stats import DatasetStats

_BAR = 40
_LOSSES = {
    "unselected": "rows not selected",
    "bad": "bad rows skipped",
    "truncated": "truncated",
    "dropped_for_length": "dropped with no target within data.max_length",
    "dropped_empty": "dropped with nothing to predict",
}


def summary(dataset: Dataset) -> str:
    stats = dataset.stats
    counts = dataset.stats.counts
    unit, origin = ("window", "document") if dataset.windows else ("example", "row")
    several = len(stats.shapes) > 1
    shapes = ", ".join(f"{rows:,} {shape}" if several else shape for shape, rows in stats.shapes.most_common())
    parts = [
        f"{_counted(len(dataset), unit)} from {_counted(counts['rows'], origin)} ({shapes}), "
        f"{counts['tokens']:,} tokens, {counts['targets']:,} targets"
    ]
    if "unpaired" in map(current_name, stats.shapes) or counts["desirable"]:
        parts.append(f"{counts['desirable']:,} desirable and {counts['entries'] - counts['desirable']:,} undesirable")
    parts += [f"{counts[name]:,} {what}" for name, what in _LOSSES.items() if counts[name]]
    if counts["duplicates"]:
        about = "about " if counts["entries"] > EXACT_DUPLICATES else ""
        parts.append(f"{about}{counts['duplicates']:,} duplicates, which are kept")
    return "; ".join(parts)


def warnings(stats: DatasetStats) -> list[str]:
    found = []
    for note, rows in stats.notes.most_common():
        example = f" The first is {stats.firsts[note]}." if note in stats.firsts else ""
        found.append(f"{rows:,} rows {note}.{example}")
    if "bad" in stats.firsts:
        found.append(f"The first bad row is {stats.firsts['bad']}")
    return found


def histogram(stats: DatasetStats) -> list[str]:
    """A line for each power of two from the shortest example's to the longest's."""
    counted = {int(length): examples for length, examples in stats.lengths.items()}
    if not counted:
        return []
    tallest = max(counted.values())
    lines = []
    for power in range(min(counted).bit_length() - 1, max(counted).bit_length()):
        count = counted.get(1 << power, 0)
        label = f"up to {1 << power:,}"
        bar = "█" * math.ceil(count * _BAR / tallest)
        lines.append(f"{label:>16} {count:>12,} {bar}".rstrip())
    return lines


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
