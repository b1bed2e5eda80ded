"""This rank's share of each global batch, read ahead of the step that needs it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch

from unbroken.data.example import Example
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.dealing import Budget, Rechecks, Slot, balance, deal
from unbroken.data.load.order import Extended, Mixture, Order, Skips
from unbroken.data.load.pack import Pack, Sequence, pack, to_device

T = TypeVar("T")
R = TypeVar("R")

# The sequences that an objective scores for an example, by name, given the example before it if it asks for that.
Views = Callable[[Example, Example | None], dict[str, list[Sequence]]]


class Draw(NamedTuple):
    """One place in a global batch: its example, the epoch if training, and the example that it is mismatched with."""

    example: int
    epoch: int | None = None
    previous: int | None = None


@dataclass(frozen=True)
class MicroBatch:
    """Examples that go through the model together, packed once for each of the objective's views.

    A filler repeats an example with weight zero, so that every rank runs the same number of forwards.
    `corpus` is the fingerprint of the data that the draws are from. Under context parallelism, the batch is
    `repeated` on all ranks of a group but the first. `number` and `is_checked` are those of its `Slot`.
    """

    draws: list[Draw]
    examples: list[Example]
    packs: dict[str, Pack]
    filler: bool
    corpus: str
    repeated: bool = False
    number: int | None = None
    is_checked: bool = False

    @property
    def is_counted(self) -> bool:
        """Whether this rank adds it to the step's counts and metrics."""
        return not (self.filler or self.repeated)

    def column(self, name: str) -> torch.Tensor:
        """Return [examples] of one of the objective's `columns`, beside the packs: fp32 numbers, or classes' places."""
        values = torch.tensor([example.values[name] for example in self.examples])
        return to_device(values, next(iter(self.packs.values())).tokens.device)

    def to(self, device: torch.device) -> Self:
        return replace(self, packs={name: packed.to(device) for name, packed in self.packs.items()})


@dataclass(frozen=True)
class Batches:
    """Reads and packs one rank's micro-batches, for any stretch of the order.

    With `same_bits`, they are the same micro-batches on any number of ranks.
    """

    corpus: Corpus
    order: Order | Extended | Mixture
    views: Views
    needs_previous: bool
    budget: Budget
    rank: int
    ranks: int
    training: bool
    skips: Skips = field(default_factory=Skips)
    repeated: bool = False
    same_bits: bool = False

    def at(self, start: int, stop: int, rechecks: Rechecks | None = None) -> list[MicroBatch]:
        """This rank's micro-batches of the global batch that holds positions `start` to `stop` of the order."""
        return self.share_of(self.draws(start, stop), rechecks, turn=start // (stop - start))

    def draws(self, start: int, stop: int) -> list[Draw]:
        stretches = [self.order.at(*kept) for kept in self.skips.kept(start, stop)]
        drawn = zip(*np.concatenate(stretches, axis=1).tolist(), strict=True)
        draws = [Draw(index, epoch if self.training else None) for index, epoch in drawn]
        return self.paired([draw for draw in draws if not self.corpus.excludes(draw.example)])

    def paired(self, draws: list[Draw]) -> list[Draw]:
        """Give each of a batch's draws the example that it is mismatched with, if the objective asks for that."""
        if not self.needs_previous:
            return draws
        indices = [draw.example for draw in draws]
        return [draw._replace(previous=self._previous(indices, place)) for place, draw in enumerate(draws)]

    def share_of(self, draws: list[Draw], rechecks: Rechecks | None = None, turn: int = 0) -> list[MicroBatch]:
        if not draws:  # all are excluded, so the step has only a filler
            return [replace(batch, filler=True) for batch in self.share_of(self.stand_in())]
        lengths = self.corpus.lengths([draw.example for draw in draws])
        if self.same_bits:
            return self._read(draws, lengths, deal(lengths, self.ranks, self.budget, rechecks, turn))
        shares = balance(lengths, self.ranks, self.budget)
        return self._read(draws, lengths, [[Slot(places, not places) for places in share] for share in shares])

    def on_every_rank(self, draws: list[Draw], number: int) -> MicroBatch:
        """Return one of a step's micro-batches again, for all ranks to check."""
        lengths = self.corpus.lengths([draw.example for draw in draws])
        slot = Slot(list(range(len(draws))), True, number, is_checked=True)
        return self._read(draws, lengths, [[slot]] * self.ranks)[0]

    def _read(self, draws: list[Draw], lengths: list[int], slots_by_rank: list[list[Slot]]) -> list[MicroBatch]:
        slots = slots_by_rank[self.rank]
        shortest = [draws[lengths.index(min(lengths))]]
        groups = [[draws[place] for place in slot.places] or shortest for slot in slots]
        examples = {draw.example for group in groups for draw in group}
        previous = {draw.previous for group in groups for draw in group if draw.previous is not None}
        wanted = list(examples | previous)
        read = dict(zip(wanted, self.corpus.read(wanted), strict=True))
        batches = [self._micro_batch(group, read, slot) for group, slot in zip(groups, slots, strict=True)]
        # Recomputing a block repeats its collectives, so all ranks must do so in the same micro-batches.
        for number, together in enumerate(zip(*slots_by_rank, strict=True)):
            if self.budget.long and any(lengths[at] > self.budget.long for slot in together for at in slot.places):
                packs = {name: replace(packed, is_long=True) for name, packed in batches[number].packs.items()}
                batches[number] = replace(batches[number], packs=packs)
        return batches

    def stand_in(self) -> list[Draw]:
        """Return what runs as a filler in a batch of which every example is excluded."""
        first = next(index for index in range(len(self.corpus)) if not self.corpus.excludes(index))
        return self.paired([Draw(first, 0)])

    def _previous(self, indices: list[int], place: int) -> int:
        """Return the nearest different example before this one in the batch, wrapping round, or else in the dataset."""
        earlier = (indices[place - back] for back in range(1, len(indices)))
        in_the_dataset = ((indices[place] - back) % self.order.size for back in range(1, self.order.size))
        others = (index for index in chain(earlier, in_the_dataset) if index != indices[place])
        return next((index for index in others if not self.corpus.excludes(index)), indices[place])

    def _micro_batch(self, draws: list[Draw], read: dict[int, Example], slot: Slot) -> MicroBatch:
        examples = [replace(read[draw.example], epoch=draw.epoch) for draw in draws]
        previous = [None if draw.previous is None else read[draw.previous] for draw in draws]
        views = list(map(self.views, examples, previous))
        packs = {name: pack([s for view in views for s in view[name]], self.budget.padded) for name in views[0]}
        corpus = self.corpus.fingerprint
        return MicroBatch(draws, examples, packs, slot.filler, corpus, self.repeated, slot.number, slot.is_checked)


def prefetched(build: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Run `map(build, items)` one item ahead on a thread, which unlike a process cannot be signalled away."""
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as pool:
        ready = None
        for item in items:
            ready, due = pool.submit(build, item), ready
            if due:
                yield due.result()
        if ready:
            yield ready.result()
