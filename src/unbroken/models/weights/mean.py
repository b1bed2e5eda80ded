"""The mean of one model's weights at several steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from unbroken.shards import WEIGHT, TensorSource


@dataclass(frozen=True)
class MeanWeights:
    """A `TensorSource`. It sums in fp64, so a tensor that is the same at every step keeps its bits."""

    sources: Sequence[TensorSource]

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        last = self.sources[-1].read(name, start, stop)
        if len(self.sources) == 1 or not last.is_floating_point():
            return last
        total = last.to(torch.float64, copy=True)
        for source in self.sources[:-1]:
            total += source.read(name, start, stop)
        return total.div_(len(self.sources)).to(last.dtype)
