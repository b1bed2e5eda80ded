"""Counts the bytes of the fake tensors that are alive, and remembers which made up the peak."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

ACTIVATIONS = "activations"


@dataclass
class Allocation:
    size: int
    part: str


class Memory:
    """`part` is what new allocations count as, unless `name` says later what they turned out to be."""

    def __init__(self) -> None:
        self.part = ACTIVATIONS
        self.peak = 0
        self._total = 0
        self._live: dict[int, Allocation] = {}
        self._at_peak: list[tuple[Allocation, int]] = []

    def track(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage._cdata not in self._live:
                self._live[storage._cdata] = Allocation(0, self.part)
                weakref.finalize(storage, self._free, storage._cdata)
            self.resized(storage)

    def resized(self, storage: torch.UntypedStorage) -> None:
        if allocation := self._live.get(storage._cdata):
            self._total += storage.nbytes() - allocation.size
            allocation.size = storage.nbytes()
            self.passing(0)

    def passing(self, size: int) -> None:
        """Count bytes that exist only for a moment, inside a compiled graph."""
        if self._total + size > self.peak:
            self.peak = self._total + size
            self._at_peak = [(allocation, allocation.size) for allocation in self._live.copy().values()]
            self._at_peak.append((Allocation(size, ACTIVATIONS), size))

    def name(self, tensors: Iterable[torch.Tensor], part: str) -> None:
        for tensor in tensors:
            if allocation := self._live.get(tensor.untyped_storage()._cdata):
                allocation.part = part

    def reset_peak(self) -> None:
        self.peak = 0
        self.passing(0)

    def parts_at_peak(self) -> Counter[str]:
        parts: Counter[str] = Counter()
        for allocation, size in self._at_peak:
            parts[allocation.part] += size
        return parts

    def _free(self, key: int) -> None:
        self._total -= self._live.pop(key).size
