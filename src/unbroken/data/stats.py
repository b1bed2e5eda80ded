"""Counts of what was found in some rows. Chunks' stats add up to a shard's, and shards' to the dataset's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import Any, Self

# Of a filtered column's values, those that were asked for are all counted, and this many of the others.
_OTHER_VALUES = 40
_UNUSED_COLUMNS = 200
MOST_CLASSES = 10_000
# With a column's name, the keys of `firsts` for a fraction in it and for its being called a score.
FRACTIONS = "fraction in"
SCORES = "score as"
_COUNTERS = ("counts", "shapes", "notes", "lengths")
_CLASS = "class of "


def first_of_a_class(column: str, name: str) -> str:
    """Return the key of `firsts` for the first row of a class."""
    return f"{_CLASS}{column}: {name}"


@dataclass
class DatasetStats:
    """Counts, which add up, and a few examples.

    Attributes:
        counts: Rows read, unselected, bad and chats; entries, tokens and targets kept; entries truncated, dropped,
            identical and desirable; chunks with a row that is `templated`.
        shapes: Rows, by the name of their shape.
        notes: Rows, by what was left out of them or rewritten.
        lengths: Examples, by their length before truncation rounded up to a power of two.
        values: For each filtered column, rows by their value.
        firsts: Where the first document and the first other row lie, what was wrong with the first bad row,
            and where each note first applied.
        longest: The tokens of the longest row, before truncation.
        unused: The columns with text that no example holds.
        classes: For each class column that the objective asks for, rows by their value, unless that is a fraction.
    """

    counts: Counter[str] = field(default_factory=Counter)
    shapes: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    lengths: Counter[str] = field(default_factory=Counter)
    values: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    firsts: dict[str, str] = field(default_factory=dict)
    largest_id: int = 0
    longest: int = 0
    unused: list[str] = field(default_factory=list)
    classes: dict[str, Counter[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, saved: dict[str, Any]) -> Self:
        counters: dict[str, Any] = {name: Counter(saved[name]) for name in _COUNTERS}
        counters["values"] = defaultdict(Counter, {column: Counter(seen) for column, seen in saved["values"].items()})
        counters["classes"] = {column: Counter(seen) for column, seen in saved.get("classes", {}).items()}
        return cls(**saved | counters)

    @property
    def has_chats(self) -> bool:
        """The first release did not count them, but some of its shapes can be nothing else."""
        return bool(self.counts["chats"] or self.shapes.keys() & {"messages", "ShareGPT", "Alpaca"})

    def add(self, other: "DatasetStats", wanted: dict[str, list[str]]) -> None:
        for name in _COUNTERS:
            getattr(self, name).update(getattr(other, name))
        for column, seen in other.values.items():
            for value, rows in seen.items():
                self.saw(column, value, wanted, rows)
        for column, seen in other.classes.items():
            for name, rows in seen.items():
                self.saw_class(column, name, other.firsts[first_of_a_class(column, name)], rows)
        for kind, where in other.firsts.items():
            if not kind.startswith(_CLASS):
                self.firsts.setdefault(kind, where)
        self.largest_id = max(self.largest_id, other.largest_id)
        self.longest = max(self.longest, other.longest)
        self.name_unused(other.unused)

    def name_unused(self, columns: Iterable[str]) -> None:
        if new := set(columns).difference(self.unused):
            self.unused = sorted({*self.unused, *new})[:_UNUSED_COLUMNS]

    def note(self, notes: Set[str], where: str) -> None:
        for note in sorted(notes):
            self.notes[note] += 1
            self.firsts.setdefault(note, where)

    def saw_class(self, column: str, name: str, where: str, rows: int = 1) -> None:
        seen = self.classes.setdefault(column, Counter())
        if name in seen or len(seen) < MOST_CLASSES:
            seen[name] += rows
            self.firsts.setdefault(first_of_a_class(column, name), where)

    def saw(self, column: str, value: str, wanted: dict[str, list[str]], rows: int = 1) -> None:
        seen = self.values[column]
        if value in seen or value in wanted.get(column, ()) or len(seen) < _OTHER_VALUES:
            seen[value] += rows
