"""Adds up an objective's sums and counts, over micro-batches and then over ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

import torch

from unbroken.data.load.batches import MicroBatch
from unbroken.distributed import World
from unbroken.objectives import MAIN, Objective, Sum, Terms

# Returns the global batch's denominators, waiting for the other ranks the first time.
Counts = Callable[[], dict[str, float]]


def count(objective: Objective, micro_batches: list[MicroBatch], world: World) -> Counts:
    """Start adding up the denominators. No loss needs them before its forward is queued, which hides the wait."""
    totals: Counter[str] = Counter()
    for batch in micro_batches:
        pack = batch.packs[MAIN]
        counts = {"examples": len(batch.examples), "targets": len(pack.labels), "tokens": sum(pack.lengths)}
        totals.update({name: n * batch.is_counted for name, n in (counts | objective.counts(batch)).items()})
    return world.start_sum(totals)


class MetricAccumulator:
    """Keeps each micro-batch's sums apart and adds them all exactly, so it does not matter which rank had which.

    They stay on the device until `local`, so that no micro-batch waits for the one before it.
    """

    def __init__(self) -> None:
        self._sums: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, batch: MicroBatch, terms: Terms) -> None:
        named: list[tuple[str, Sum]] = [*(("loss", part) for part in terms.loss), *terms.metrics.items()]
        for name, (value, per) in named:
            total = value.detach().double() if batch.is_counted else torch.zeros_like(value, dtype=torch.float64)
            self._sums[f"{name} per {per}"].append(total)

    def local(self) -> dict[str, float]:
        """Return this rank's entries for `World.table`."""
        if not self._sums:
            return {}
        keys = [key for name in self._sums for key in self._keys(name)]
        values = torch.stack([value for values in self._sums.values() for value in values])
        return dict(zip(keys, values.tolist(), strict=True))

    def totals(self, table: Mapping[str, list[float]]) -> dict[str, float]:
        """Add up a table of every rank's `local`."""
        return {name: _exact_sum([value for key in self._keys(name) for value in table[key]]) for name in self._sums}

    def over_ranks(self, world: World) -> dict[str, float]:
        return self.totals(world.table(self.local())) if self._sums else {}

    def _keys(self, name: str) -> list[str]:
        return [f"{name} #{number}" for number in range(len(self._sums[name]))]


def _exact_sum(values: list[float]) -> float:
    if all(map(math.isfinite, values)):
        return math.fsum(values)
    return sum(values)  # fsum raises for opposite infinities


def means(totals: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    """Divide each total by the count that it names.

    A metric whose count is zero is left out. A part of the loss whose count is zero adds nothing.
    """
    result: dict[str, float] = {}
    for key, total in totals.items():
        name, _, per = key.rpartition(" per ")
        if counts[per] or name == "loss":
            result[name] = result.get(name, 0.0) + total / max(1.0, counts[per])
    return result


def reported(metrics: dict[str, float]) -> dict[str, float]:
    """Leave out the means that only serve an objective to derive others."""
    return {name: value for name, value in metrics.items() if not name.startswith("_")}
