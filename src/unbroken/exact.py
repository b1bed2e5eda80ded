"""Sums over a tensor's elements that come out the same however the tensor is divided among ranks.

They add integers, since floating-point additions round differently in each order.
"""

import math
from collections.abc import Iterable, Iterator

import torch

from unbroken.distributed import World

# The elements that are taken at a time: what stays in a CPU's cache, and what keeps a GPU busy.
_PIECE = {"cpu": 1 << 16, "cuda": 1 << 24}
# The largest element is scaled to below 2**23, so that a row of squares adds up to below 2**62.
_BITS_OF_THE_LARGEST = 23
_ROW = 1 << 16
_LARGEST_FP32_EXPONENT = 127
_WORD = 1 << 32
_INTEGERS = {2: torch.int16, 4: torch.int32}


def norm(parts: list[torch.Tensor], world: World) -> float:
    """Return the norm of an fp32 vector of which each rank has some flat parts. It is infinite if any value is NaN.

    Each square is rounded to 2**-44 of the largest or finer, which is far below what an fp32 sum would lose.
    """
    extremes = [torch.stack(part.aminmax()) for part in parts if len(part)] or [torch.zeros(1)]
    own_largest = torch.cat(extremes).abs().max().nan_to_num(math.inf, math.inf).item()
    largest = max(world.table({"largest": own_largest})["largest"])
    if largest in (0, math.inf):
        return largest

    scale = 2.0 ** min(_BITS_OF_THE_LARGEST - math.frexp(largest)[1], _LARGEST_FP32_EXPONENT)
    rows = [torch.zeros(0, dtype=torch.int64, device=world.device)]
    for piece in _pieces(parts):
        squares = (piece * scale).square_().round_().long()
        whole_rows = len(squares) - len(squares) % _ROW
        rows += [squares[:whole_rows].view(-1, _ROW).sum(1), squares[whole_rows:].sum(0, keepdim=True)]
    sums = torch.cat(rows)
    high, low = torch.stack([sums // _WORD, sums % _WORD]).sum(1).tolist()
    own = high * _WORD + low
    # The ranks add in float64, which is exact for numbers of one word.
    words = world.sum({str(place): own // _WORD**place % _WORD for place in range(3)})
    return math.sqrt(sum(int(word) * _WORD ** int(place) for place, word in words.items())) / scale


def checksum(parts: Iterable[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return a sum over the values' bit patterns, as an int32 that wraps round. `combined` adds several."""
    sums = [torch.zeros((), dtype=torch.int32, device=device)]
    for piece in _pieces(part.reshape(-1) for part in parts):
        bits = piece.view(_INTEGERS[piece.element_size()]).int()
        # In a plain sum, two errors would often cancel. Squares lose the high bits, so those are folded down first.
        folded = (bits >> 16).add_(bits)
        sums.append(folded.mul_(folded).sum(dtype=torch.int32))
    return torch.stack(sums).sum(dtype=torch.int32)


def combined(checksums: Iterable[float]) -> int:
    return sum(map(int, checksums)) % _WORD


def _pieces(parts: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for part in parts:
        yield from part.split(_PIECE[part.device.type])
