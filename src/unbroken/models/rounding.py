"""Rounds a base's weights to NF4 as they are read, a range at a time."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from unbroken.models import nf4
from unbroken.models.quantized import PACKED, Quantized
from unbroken.models.tensor_files import rows_covering
from unbroken.shards import WEIGHT, TensorSource

_BLOCKS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class RoundedWeights:
    """A `TensorSource` that has each of `weights` both as its words and as the values that those stand for.

    Attributes:
        rounded: Those that the base has in NF4 already.
    """

    base: TensorSource
    weights: dict[str, Quantized]
    rounded: Collection[str] = ()

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        plain = name.removesuffix(PACKED)
        if plain not in self.weights:
            return self.base.read(name, start, stop)
        each = self.weights[plain]
        count = nf4.words_for(each.size) // nf4.WORDS

        def words(first: int, last: int) -> torch.Tensor:
            starts = range(first, last, _BLOCKS_AT_ONCE)
            return torch.cat([self._words(plain, at, min(last, at + _BLOCKS_AT_ONCE)) for at in starts])

        def values(first: int, last: int) -> torch.Tensor:
            return nf4.dequantize(words(first, last), (last - first) * nf4.BLOCK)

        if name != plain:
            return rows_covering(words, (count, nf4.WORDS), start, stop)
        if each.transposed:
            return values(0, count)[: each.size].view(each.stored_shape).mT.flatten()[start:stop]
        return rows_covering(values, (count, nf4.BLOCK), start, stop)

    def _words(self, name: str, first_block: int, last_block: int) -> torch.Tensor:
        each = self.weights[name]
        start = first_block * nf4.BLOCK
        stop = min(each.size, last_block * nf4.BLOCK)
        if each.transposed:
            values = self.base.read(name, 0, each.size).view(each.shape).mT.flatten()[start:stop]
        else:
            values = self.base.read(name, start, stop)
        if torch.cuda.is_initialized():  # a rank's GPU does it many times faster, and to the same bits
            values = values.cuda()
        return (nf4.requantize if name in self.rounded else nf4.quantize)(values).cpu()
