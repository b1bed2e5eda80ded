"""This rank's share of each global batch, read ahead of the step that needs it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from unbroken.data.dataset import Dataset
from unbroken.data.deal import Budget, deal
from unbroken.data.example import Example
from unbroken.data.order import Order
from unbroken.data.pack import Pack, Sequence, pack

T = TypeVar("T")
R = TypeVar("R")

# The sequences that an objective scores for an example, by name; it can ask for the example before it in the batch.
Views = Callable[[Example, Callable[[], Example]], dict[str, list[Sequence]]]


@dataclass(frozen=True)
class MicroBatch:
    """Examples that go through the model together, packed once for each of the objective's views.

    A filler repeats an example with weight zero, so that every rank runs the same number of forwards.
    """

    examples: list[Example]
    packs: dict[str, Pack]
    filler: bool


@dataclass(frozen=True)
class Batches:
    dataset: Dataset
    order: Order
    views: Views
    budget: Budget
    rank: int
    ranks: int
    training: bool

    def at(self, start: int, stop: int) -> list[MicroBatch]:
        """This rank's micro-batches of the global batch that holds positions `start` to `stop` of the order."""
        indices, epochs = self.order.at(start, stop)
        lengths = self.dataset.lengths(indices)

        def read(place: int) -> Example:
            return self.dataset.read(int(indices[place]), int(epochs[place]) if self.training else None)

        def previous(place: int) -> Example:
            """The nearest earlier example of the batch that is another row; failing that, of the dataset."""
            others = (place - back for back in range(1, len(indices)) if indices[place - back] != indices[place])
            found = next(others, None)
            return read(found) if found is not None else self.dataset.read(int(indices[place] - 1) % len(self.dataset))

        micro_batches = []
        for dealt in deal(lengths.tolist(), self.ranks, self.budget)[self.rank]:
            places = dealt or [int(lengths.argmin())]
            examples = [read(place) for place in places]
            views = [self.views(e, partial(previous, place)) for e, place in zip(examples, places, strict=True)]
            packs = {name: pack([s for view in views for s in view[name]], self.budget.padded) for name in views[0]}
            micro_batches.append(MicroBatch(examples, packs, filler=not dealt))
        return micro_batches


def prefetched(build: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map(build, items)`, one item ahead on a thread. A thread, unlike a worker process, cannot be signalled away."""
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as pool:
        ready = None
        for item in items:
            ready, due = pool.submit(build, item), ready
            if due:
                yield due.result()
        if ready:
            yield ready.result()
