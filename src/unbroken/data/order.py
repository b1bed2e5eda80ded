"""Which example stands at each position of a run: a pure function of seed and dataset size.

This is part of the format. Changing any of it would change the data under every resumed run.
"""

from dataclasses import dataclass

import numpy as np

from unbroken.data.example import Ints
from unbroken.seeds import derive_seed, mix

# Above this many examples, blocks of neighbours are shuffled, and then the examples within each run of blocks.
FULL_SHUFFLE_LIMIT = 1 << 22
BLOCK = 1 << 8
RUN = 1 << 18
_ROUNDS = 8


@dataclass(frozen=True)
class Order:
    size: int
    seed: int
    shuffle: bool

    def at(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The example and the epoch at each position from `start` to `stop`."""
        return self.of(np.arange(start, stop, dtype=np.int64))

    def of(self, positions: Ints) -> tuple[Ints, Ints]:
        epochs, indices = np.divmod(positions, self.size)
        if self.shuffle:
            for epoch in np.unique(epochs).tolist():
                indices[epochs == epoch] = self._shuffled(indices[epochs == epoch], epoch)
        return indices, epochs

    def _shuffled(self, places: Ints, epoch: int) -> Ints:
        if self.size <= FULL_SHUFFLE_LIMIT:
            return permute(places, self.size, derive_seed(self.seed, "order", epoch))
        runs = places // RUN
        for run in np.unique(runs).tolist():
            first = run * RUN
            key = derive_seed(self.seed, "order", epoch, run)
            places[runs == run] = first + permute(places[runs == run] - first, min(RUN, self.size - first), key)
        blocks, within = np.divmod(places, BLOCK)
        whole = blocks < self.size // BLOCK  # a last, short block keeps its place
        blocks[whole] = permute(blocks[whole], self.size // BLOCK, derive_seed(self.seed, "blocks", epoch))
        return blocks * BLOCK + within


@dataclass(frozen=True)
class Addition:
    """Examples that join a run without weights at `position`, and take its data from `before` examples to `after`."""

    position: int
    before: int
    after: int

    @property
    def epoch(self) -> int:
        """The epoch that they join. One that has just ended goes on with them."""
        return (self.position - 1) // self.before

    @property
    def start(self) -> int:
        """Where the order goes on: further, by the epochs that they have missed, so that epochs end on its size."""
        return self.position + self.epoch * (self.after - self.before)


@dataclass(frozen=True)
class Extended:
    """An order after an addition. The new examples are shuffled in with what is left of its epoch."""

    earlier: "Order | Extended"
    addition: Addition
    seed: int
    shuffle: bool

    @property
    def size(self) -> int:
        return self.addition.after

    def at(self, start: int, stop: int) -> tuple[Ints, Ints]:
        return self.of(np.arange(start, stop, dtype=np.int64))

    def of(self, positions: Ints) -> tuple[Ints, Ints]:
        addition = self.addition
        indices, epochs = Order(self.size, self.seed, self.shuffle).of(positions)
        joined = epochs == addition.epoch
        left = (addition.epoch + 1) * addition.before - addition.position
        key = derive_seed(self.seed, "addition", addition.position)
        places, _ = Order(left + self.size - addition.before, key, self.shuffle).of(positions[joined] - addition.start)
        found = addition.before + places - left
        found[places < left], _ = self.earlier.of(addition.position + places[places < left])
        indices[joined] = found
        return indices, epochs


def permute(values: Ints, size: int, key: int) -> Ints:
    """Where a keyed permutation of range(size) sends each value.

    A Feistel network permutes the next power of four; a value that lands beyond `size` goes through it again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    shift = np.uint64(half)
    mask = np.uint64((1 << half) - 1)
    round_keys = mix(np.arange(_ROUNDS, dtype=np.uint64) + np.uint64(key))
    result = values.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left = result[outside] >> shift
        right = result[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (mix(right + round_key) & mask)
        result[outside] = (left << shift) | right
        outside = result >= size
    return result.astype(np.int64)
