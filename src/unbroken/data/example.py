"""An example, and how its tokens are stored. The encoding is part of the prepared format."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Stored = NDArray[np.uint32]

# What an objective trains on: next tokens, masked tokens, chosen-and-rejected pairs, completions that are good or bad,
# or whole texts.
Kind = Literal["causal", "masked", "pairs", "unpaired", "texts"]

# A stored token is its id with these bits on top, so that one byte range holds all of an example.
TARGET = np.uint32(1 << 31)
OPENS_PART = np.uint32(1 << 30)
CONTINUES_WORD = np.uint32(1 << 29)
ID_BITS = np.uint32((1 << 28) - 1)

# The version of the rules by which rows become tokens. docs/formats.md says what each has changed.
RENDERING = 4

STORED = np.dtype("<u4")
# An entry ends with one of these for each column that the objective asks for.
VALUE = np.dtype("<u8")
WORDS_IN_A_VALUE = VALUE.itemsize // STORED.itemsize
INDEX = np.dtype([("offset", "<u8"), ("length", "<u4"), ("targets", "<u4"), ("label", "u1"), ("hash", "<u8")])
ORIGIN = np.dtype([("file", "<u4"), ("row", "<u8")])
# One of the hashes of an entry's row, and what it stands for.
MARK = np.dtype([("entry", "<u4"), ("hash", "<u8"), ("kind", "u1")])


@dataclass(frozen=True)
class Example:
    """One row, or one window of plain text.

    Attributes:
        index: Its place in the dataset.
        epoch: The pass over the data that it was drawn in, from 0; None in evaluation.
        stored: [length] token ids with their flag bits.
        label: Whether an unpaired example is desirable.
        values: For each of the objective's `columns`, the row's number or the place of its class.
    """

    index: int
    epoch: int | None
    stored: Stored
    label: bool = False
    values: dict[str, float] = field(default_factory=dict)

    @property
    def tokens(self) -> Ints:
        return (self.stored & ID_BITS).astype(np.int64)

    @property
    def targets(self) -> Flags:
        """[length] Which tokens are to be predicted (causal), or may be masked."""
        return (self.stored & TARGET) != 0

    @property
    def continues_word(self) -> Flags:
        return (self.stored & CONTINUES_WORD) != 0

    @property
    def parts(self) -> list[slice]:
        """The documents of a window; the prompt and then the completions of a pair or an unpaired example."""
        edges = [0, *(np.flatnonzero(self.stored[1:] & OPENS_PART) + 1).tolist(), len(self.stored)]
        return [slice(start, stop) for start, stop in pairwise(edges)]

    def split(self) -> list[Ints]:
        """The tokens of each part."""
        tokens = self.tokens
        return [tokens[part] for part in self.parts]

    def shared_and_sides(self) -> list[Ints]:
        """As `split`, for a pair that a head scores. If its sides begin differently, the first part is empty."""
        shared, *sides = self.split()
        return [shared[~self.targets[: len(shared)]], *sides]

    def completion_targets(self) -> list[Flags]:
        """For each part after the prompt, which tokens are targets. A tool's result inside a completion is none."""
        targets = self.targets
        return [targets[part] for part in self.parts[1:]]
