"""Attention for ranks that each hold some of the tokens, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

They trade so that each has all the tokens for some of the heads, attend as usual, and trade back.
"""

import math
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch.nn.functional import pad

# A compiled graph cannot hold a process group, so the operator finds it here.
_process_group: dist.ProcessGroup | None = None


def use_group(group: dist.ProcessGroup | None) -> None:
    """Set the ranks that trade from now on. With None, a rank gets back what it sent."""
    global _process_group
    _process_group = group


class HeadShares(NamedTuple):
    """How a layer's heads are divided. Each key head is repeated, and then heads of zeros fill up the last shares.

    Attributes:
        queries: The query heads that each rank takes.
        keys: The key heads that each rank takes, counting repeats.
    """

    ranks: int
    repeats: int
    queries: int
    keys: int

    @classmethod
    def of(cls, heads: int, key_heads: int, ranks: int) -> Self:
        """Give each rank the fewest query heads, and of such divisions take the one that repeats the least."""
        group = heads // key_heads
        best = cls(ranks, 0, heads + 1, 0)
        for repeats in range(1, group + 1):
            keys = math.ceil(key_heads * repeats / ranks)
            if group % repeats == 0 and keys * group // repeats < best.queries:
                best = cls(ranks, repeats, keys * group // repeats, keys)
        return best

    def scatter_queries(self, query: torch.Tensor) -> torch.Tensor:
        """Turn [own tokens, heads, size] into [all tokens, own heads, size]."""
        return self._scatter(query, self.queries)

    def scatter_keys(self, key: torch.Tensor) -> torch.Tensor:
        if self.repeats > 1:
            key = key.repeat_interleave(self.repeats, dim=1)
        return self._scatter(key, self.keys)

    def gather(self, output: torch.Tensor, heads: int) -> torch.Tensor:
        """Turn [all tokens, own heads, size] back into [own tokens, heads, size]."""
        by_sender = _trade(output.unflatten(0, (self.ranks, -1)).contiguous())
        return by_sender.transpose(0, 1).flatten(1, 2)[:, :heads]

    def own_sinks(self, sinks: torch.Tensor, rank: int) -> torch.Tensor:
        return pad(sinks, (0, self.ranks * self.queries - len(sinks))).view(self.ranks, -1)[rank]

    def _scatter(self, values: torch.Tensor, each: int) -> torch.Tensor:
        if missing := self.ranks * each - values.shape[1]:
            values = pad(values, (0, 0, 0, missing))
        by_receiver = values.unflatten(1, (self.ranks, each)).transpose(0, 1)
        return _trade(by_receiver.contiguous()).flatten(0, 1)


@torch.library.custom_op("unbroken::all_to_all", mutates_args=())
def _trade(parts: torch.Tensor) -> torch.Tensor:
    """Send each of [ranks, ...] to its rank, and return what each rank has sent. This is its own gradient."""
    return trade(parts)


def trade(parts: torch.Tensor) -> torch.Tensor:
    received = parts.new_empty(parts.shape)
    if _process_group is None:
        return received.copy_(parts)
    dist.all_to_all_single(received, parts.contiguous(), group=_process_group)
    return received


@_trade.register_fake
def _trade_shape(parts: torch.Tensor) -> torch.Tensor:
    return parts.new_empty(parts.shape)


def _trade_back(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
    return _trade(gradient.contiguous())


_trade.register_autograd(_trade_back)
