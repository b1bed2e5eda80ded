"""The order of weighted sources: which source stands at a position, and which of its examples. Part of the format."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from unbroken.data.example import Ints
from unbroken.data.order import Order
from unbroken.seeds import derive_seed

LONGEST_BLOCK = 1 << 16


@dataclass(frozen=True)
class Blend:
    """How weighted sources are mixed.

    From position `start` on, each block of the order holds `quotas` examples of each source, evenly spread.

    `drawn` counts each source's examples before that, so changing the weights neither repeats nor skips any.
    """

    quotas: tuple[int, ...]
    start: int
    drawn: tuple[int, ...]

    @classmethod
    def of(cls, weights: list[float], position: int, earlier: Self | None) -> Self:
        quotas = _quotas(weights)
        if earlier is None:
            return cls(quotas, position, (0,) * len(quotas))
        if earlier.quotas == quotas:
            return earlier
        added = (0,) * (len(quotas) - len(earlier.quotas))
        return cls(quotas, position, earlier.drawn_before(position) + added)

    def drawn_before(self, position: int) -> tuple[int, ...]:
        blocks, rest = divmod(position - self.start, sum(self.quotas))
        partial = np.bincount(self._block[0][:rest], minlength=len(self.quotas))
        return tuple((self.drawn + blocks * np.array(self.quotas) + partial).tolist())

    def at(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The source at each position, and how many of its examples come before."""
        blocks, places = np.divmod(np.arange(start, stop, dtype=np.int64) - self.start, sum(self.quotas))
        sources, turns = (column[places] for column in self._block)
        return sources, np.array(self.drawn)[sources] + blocks * np.array(self.quotas)[sources] + turns

    @cached_property
    def _block(self) -> tuple[Ints, Ints]:
        """Each place's source, and that source's turn within the block."""
        sources = np.repeat(np.arange(len(self.quotas)), self.quotas)
        turns = np.concatenate([np.arange(quota) for quota in self.quotas])
        due = np.argsort(((2 * turns + 1) << 40) // np.array(self.quotas)[sources], kind="stable")
        return sources[due], turns[due]


@dataclass(frozen=True)
class Mixture:
    """The order of weighted sources. Each runs through epochs of its own, with its own shuffle.

    If the run `began_unweighted`, its first source keeps the shuffle that it had by itself.
    """

    sizes: list[int]
    blend: Blend
    seed: int
    shuffle: bool
    began_unweighted: bool = False

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def at(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The example, counted through the sources end to end, and its source's epoch, at each position."""
        sources, draws = self.blend.at(start, stop)
        indices = np.empty_like(draws)
        epochs = np.empty_like(draws)
        for source in np.unique(sources).tolist():
            mine = sources == source
            seed = derive_seed(self.seed, "source", source)
            if self.began_unweighted and source == 0:
                seed = self.seed
            order = Order(self.sizes[source], seed, self.shuffle)
            indices[mine], epochs[mine] = order.at(draws[mine][0], draws[mine][-1] + 1)
            indices[mine] += sum(self.sizes[:source])
        return indices, epochs


def _quotas(weights: list[float]) -> tuple[int, ...]:
    """The smallest whole numbers in the ratio of the decimals that the user wrote, rounded if those are too large."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    block = min(LONGEST_BLOCK, math.lcm(*(share.denominator for share in shares)))
    return tuple(max(1, round(share * block)) if share else 0 for share in shares)
