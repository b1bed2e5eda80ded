"""Says what a prepared source holds and what was lost on the way: in a line for training, in full for `prepare`."""

import math

from unbroken.data.load.dataset import Dataset
from unbroken.data.prepare.write import EXACT_DUPLICATES
from unbroken.data.stats import FRACTIONS, DatasetStats
from unbroken.errors import some_of

_BAR = 40
_LOSSES = {
    "unselected": "rows not selected",
    "bad": "bad rows skipped",
    "truncated": "truncated",
    "dropped_for_length": "dropped with no target within data.max_length",
    "dropped_empty": "dropped with nothing to predict",
    "identical": "left out with identical answers",
}


def summary(dataset: Dataset, why_missing: str) -> str:
    """`why_missing` says why a part of a dataset lacks the rest."""
    stats = dataset.stats
    counts = dataset.stats.counts
    unit, origin = ("window", "document") if dataset.windows else ("example", "row")
    several = len(stats.shapes) > 1
    shapes = ", ".join(f"{rows:,} {shape}" if several else shape for shape, rows in stats.shapes.most_common())
    parts = [
        f"{_counted(len(dataset), unit)} from {_counted(counts['rows'], origin)} ({shapes}), "
        f"{dataset.token_count:,} tokens, {counts['targets']:,} targets"
    ]
    if "unpaired" in stats.shapes or counts["desirable"]:
        parts.append(f"{counts['desirable']:,} desirable and {counts['entries'] - counts['desirable']:,} undesirable")
    for column, seen in stats.classes.items():
        if f"{FRACTIONS} {column}" not in stats.firsts:
            parts.append(f"{column}: {some_of((f'{name} ({rows:,})' for name, rows in seen.most_common()), 10)}")
    parts += [f"{counts[name]:,} {what}" for name, what in _LOSSES.items() if counts[name]]
    if dataset.missing:
        parts.append(f"{_counted(dataset.missing, 'token' if dataset.windows else 'more example')} {why_missing}")
    if counts["duplicates"]:
        about = "about " if counts["entries"] > EXACT_DUPLICATES else ""
        parts.append(f"{about}{counts['duplicates']:,} duplicates, which are kept")
    if stats.unused:
        parts.append(f"columns not used: {', '.join(stats.unused)}")
    return "; ".join(parts)


def remarks(stats: DatasetStats, max_length: int, positions: int) -> tuple[list[str], list[str]]:
    """Return what was done to rows, and then what a limit or `data.bad_rows` has cost."""
    notes = []
    warnings = []
    for note, rows in stats.notes.most_common():
        example = f" The first is {stats.firsts[note]}." if note in stats.firsts else ""
        notes.append(f"{rows:,} rows {note}.{example}")
    if "bad" in stats.firsts:
        warnings.append(f"The first bad row is {stats.firsts['bad']}")
    if stats.longest > max_length:
        warnings.append(_cost_of_the_length(stats, max_length, positions))
    return notes, warnings


def _cost_of_the_length(stats: DatasetStats, max_length: int, positions: int) -> str:
    counts = stats.counts
    costs = []
    if counts["truncated"]:
        costs.append(f"cuts the end off {_counted(counts['truncated'], 'example')}")
    if dropped := counts["dropped_for_length"] + counts["identical_once_cut"]:
        costs.append(f"drops {_counted(dropped, 'example')}")
    cost = f"The limit of {max_length:,} tokens {' and '.join(costs) or 'cuts prompts'}."
    if stats.longest > positions:
        return f"{cost} The longest has {stats.longest} or more, and the model has {positions} positions."
    return f"{cost} All would fit in data.max_length={stats.longest}, which auto takes."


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
