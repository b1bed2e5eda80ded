"""Divides one step's examples among ranks and micro-batches, from their lengths alone.

`balance` fits the micro-batches to the ranks. `deal` cuts them without regard to the ranks, for deterministic runs.
"""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

from unbroken.seeds import derive_seed

# A step has 1, 2, 4 or a multiple of this many micro-batches, so that the usual numbers of ranks divide them.
_RANKS_IN_A_NODE = 8


@dataclass(frozen=True)
class Budget:
    """How many tokens a micro-batch may hold, counting padding if there is any. One example always fits.

    An example of more than `long` tokens needs more memory than the settings leave to the others.
    """

    tokens: int
    padded: bool
    long: int | None = None


class Slot(NamedTuple):
    """What one rank computes in one round, in which all ranks run a micro-batch.

    Attributes:
        places: The examples, by their places in the batch. If there are none, any example stands in.
        filler: Whether it adds nothing to the step.
        number: Which of the step's micro-batches it is, if they are the same on any ranks.
        is_checked: Whether two ranks compute it. On the second it is a filler.
    """

    places: list[int]
    filler: bool
    number: int | None = None
    is_checked: bool = False


def balance(lengths: list[int], ranks: int, budget: Budget) -> list[list[list[int]]]:
    """Divide a batch among the ranks. Return each rank's micro-batches, as positions in `lengths`.

    Ranks get nearly equal numbers of tokens and exactly equal numbers of micro-batches, of which some may be empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    shares = _spread(longest_first, lengths, ranks)
    tight = [_first_fit(share, lengths, budget) for share in shares]
    count = max(map(len, tight))
    balanced = []
    for share, micro_batches in zip(shares, tight, strict=True):
        # Sharded ranks meet in every forward, so even micro-batches keep them from waiting for each other.
        even = _spread(share, lengths, count)
        if not budget.padded and all(_fits(group, lengths, budget) for group in even):
            micro_batches = even
        balanced.append(micro_batches + [[] for _ in range(count - len(micro_batches))])
    return balanced


def _fits(group: list[int], lengths: list[int], budget: Budget) -> bool:
    return len(group) == 1 or sum(lengths[position] for position in group) <= budget.tokens


def _spread(longest_first: list[int], lengths: list[int], count: int) -> list[list[int]]:
    """Each example goes to the group with the fewest tokens so far."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for position in longest_first:
        load, number = loads[0]
        groups[number].append(position)
        heapq.heapreplace(loads, (load + lengths[position], number))
    return groups


def _first_fit(longest_first: list[int], lengths: list[int], budget: Budget) -> list[list[int]]:
    """Each example goes to the first group that has room for it."""
    groups: list[list[int]] = []
    loads: list[int] = []
    for position in longest_first:
        for number, group in enumerate(groups):
            cost = lengths[group[0] if budget.padded else position]
            if loads[number] + cost <= budget.tokens:
                group.append(position)
                loads[number] += cost
                break
        else:
            groups.append([position])
            loads.append(lengths[position])
    return groups


@dataclass(frozen=True)
class Rechecks:
    """The share of the micro-batches that a second rank computes too, and each rank's node."""

    share: float
    nodes: list[str]
    fewest_rounds: int = 0

    def rounds_to_add(self, count: int, turn: int) -> float:
        """Return how many more rounds the `turn`-th step gets, for what its idle ranks cannot check.

        A round keeps every rank busy. So a small share is a whole round now and then, and not a part of each step.
        """
        if self.share == 1:
            return math.inf
        ranks = len(self.nodes)
        idle = -count % ranks
        in_each_step = max(0.0, self.share * count - idle) / ranks
        return max(self.fewest_rounds, math.floor(in_each_step * (turn + 1)) - math.floor(in_each_step * turn))


def deal(lengths: list[int], ranks: int, budget: Budget, rechecks: Rechecks | None, turn: int) -> list[list[Slot]]:
    """Cut a batch into micro-batches, and hand them to the ranks in turn. Return each rank's slots."""
    groups = _cut(lengths, budget)
    slots = [Slot(group, False, number) for number, group in enumerate(groups)]
    for number in _to_check(len(groups), rechecks, turn) if rechecks else ():
        if number is None:
            slots.append(Slot([], True))
        else:
            slots[number] = Slot(groups[number], False, number, is_checked=True)
            slots.append(Slot(groups[number], True, number, is_checked=True))
    slots += [Slot([], True)] * (-len(slots) % ranks)
    return [slots[rank::ranks] for rank in range(ranks)]


def rounded_count(count: int, examples: int) -> int:
    """Return how many micro-batches a batch is cut into, if it needs `count`."""
    unit = min(_RANKS_IN_A_NODE, 1 << (count - 1).bit_length())
    return min(examples, count + -count % unit)


def _cut(lengths: list[int], budget: Budget) -> list[list[int]]:
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    tight = _first_fit(longest_first, lengths, budget)
    if budget.padded:  # examples of like length stay together
        return tight
    even = _spread(longest_first, lengths, rounded_count(len(tight), len(lengths)))
    while not all(_fits(group, lengths, budget) for group in even):
        even = _spread(longest_first, lengths, rounded_count(len(even) + 1, len(lengths)))
    return even


def _to_check(count: int, rechecks: Rechecks, turn: int) -> list[int | None]:
    """Choose a micro-batch, or none, for each slot that follows the step's own `count`."""
    nodes = rechecks.nodes
    ranks = len(nodes)
    spare_slots = -count % ranks + ranks * rechecks.rounds_to_add(count, turn)
    first = derive_seed(0, "recheck", turn) % count
    waiting = [(first + offset) % count for offset in range(count)]
    chosen: list[int | None] = []
    while waiting and len(chosen) < spare_slots:
        rank = (count + len(chosen)) % ranks
        # Two devices of one node may share a fault.
        of_other_nodes = (number for number in waiting if nodes[number % ranks] != nodes[rank])
        of_other_ranks = (number for number in waiting if number % ranks != rank)
        number = next(of_other_nodes, next(of_other_ranks, None))
        if number is not None:
            waiting.remove(number)
        chosen.append(number)
    return chosen
