"""What a run trains or evaluates on: its sources' datasets end to end, less or only their held-out examples."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

from unbroken.data.dataset import Dataset
from unbroken.data.example import Example
from unbroken.data.fingerprint import fingerprint
from unbroken.seeds import derive_seed
from unbroken.storage import in_parallel


@dataclass(frozen=True)
class Holdout:
    """Cuts a dataset into equal stretches and holds out a seeded example of each, so the rest keep their order.

    This is part of the format. `held` says whether it stands for those examples or for the rest.
    """

    fraction: float
    seed: int
    held: bool

    def count(self, size: int) -> int:
        if self.held:
            return self._stretches(size)
        return size - self._stretches(size)

    def original(self, index: int, size: int) -> int:
        """Where in a dataset of this size the example lies that has this index here."""
        if not (stretches := self._stretches(size)):
            return index
        stretch = index if self.held else ((index + 1) * stretches - 1) // (size - stretches)
        start = stretch * size // stretches
        stop = (stretch + 1) * size // stretches
        chosen = start + derive_seed(self.seed, "holdout", stretch) % (stop - start)
        if self.held:
            return chosen
        return index + stretch + (index + stretch >= chosen)

    def _stretches(self, size: int) -> int:
        return min(size // 2, max(1, round(self.fraction * size)))


class Corpus:
    """Its examples are numbered through the datasets.

    Attributes:
        sizes: The examples that it takes from each dataset.
        counts: Of the whole datasets, as in `DatasetStats`.
        fingerprint: Equal for two only if they hold the same examples.
    """

    def __init__(self, datasets: list[Dataset], holdout: Holdout | None = None) -> None:
        self.datasets = datasets
        self._holdout = holdout
        self.sizes = [holdout.count(len(dataset)) if holdout else len(dataset) for dataset in datasets]
        self.counts = sum((dataset.stats.counts for dataset in datasets), Counter[str]())
        self.fingerprint = fingerprint([dataset.fingerprint for dataset in datasets], holdout and vars(holdout))
        self._starts = list(accumulate(self.sizes, initial=0))
        self._remote = not all(dataset.folder.is_local for dataset in datasets)

    def __len__(self) -> int:
        return self._starts[-1]

    def longest_sequence(self, max_length: int) -> int:
        """A bound on a sequence's tokens. The stats rounds lengths up to a power of two."""
        if any(dataset.windows for dataset in self.datasets):
            return max_length
        return min(max_length, max(int(length) for dataset in self.datasets for length in dataset.stats.lengths))

    def lengths(self, indices: list[int]) -> list[int]:
        return in_parallel(lambda index: Dataset.length(*self._locate(index)), indices, self._remote)

    def read(self, indices: list[int]) -> list[Example]:
        return in_parallel(
            lambda index: replace(Dataset.read(*self._locate(index)), index=index), indices, self._remote
        )

    def _locate(self, index: int) -> tuple[Dataset, int]:
        source = bisect_right(self._starts, index) - 1
        dataset = self.datasets[source]
        index = index - self._starts[source]
        return dataset, self._holdout.original(index, len(dataset)) if self._holdout else index
