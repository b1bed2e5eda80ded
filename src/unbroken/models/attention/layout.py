"""What attention needs besides queries, keys and values: where the spans lie, and how the layer attends."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from unbroken.data.pack import to_device

_NO_PREFIX = -1


@dataclass(frozen=True)
class Rule:
    """How one layer attends. With a `window`, a token sees those less than that many places away."""

    causal: bool
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class Sequences(NamedTuple):
    """A pack's tokens as whole sequences, each with its own copy of a prefix that it shares.

    Attributes:
        starts: [sequences + 1] Where each starts.
        owners: [1, their tokens] Which sequence each token is in.
        rows: [their tokens] Where each token lies in the pack. None if nothing is shared.
        places: [the pack's tokens] Where each of the pack's tokens first lies among them. None if nothing is shared.
    """

    lengths: list[int]
    starts: torch.Tensor
    owners: torch.Tensor
    rows: torch.Tensor | None
    places: torch.Tensor | None

    @classmethod
    def of(cls, lengths: tuple[int, ...], prefixes: tuple[int | None, ...], device: torch.device) -> Self:
        def moved(values: np.ndarray) -> torch.Tensor:
            return to_device(torch.from_numpy(values.astype(np.int32)), device)

        spans = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        wholes = [
            span if prefix is None else np.concatenate([spans[prefix], span])
            for number, (span, prefix) in enumerate(zip(spans, prefixes, strict=True))
            if number not in prefixes
        ]
        sizes = list(map(len, wholes))
        boundaries = (moved(np.cumsum([0, *sizes])), moved(np.repeat(np.arange(len(sizes)), sizes)[None]))
        if len(wholes) == len(spans):
            return cls(sizes, *boundaries, None, None)
        rows = np.concatenate(wholes)
        return cls(sizes, *boundaries, moved(rows), moved(np.unique(rows, return_index=True)[1]))


@dataclass(frozen=True)
class Layout:
    """Where the spans of a pack lie (see `Pack`). One is shared by all layers of a forward pass.

    Whatever varies between packs is in two flat tensors, so that one compiled graph serves every pack.

    Attributes:
        spans: On the host, so that reading it never waits for a GPU: each span's length, then each span's prefix.
        indices: On the device: `query_starts`, `key_starts` and `key_rows`, one after another.
        kernels: The variable-length kernels that may be used, the fastest first.
        chunks: The same tokens, cut where the chunks of chunked attention end.
        positions: [total] Each token's place in its sequence.
        sequences: For layers that cannot share a prefix.
        context: Under context parallelism, how many ranks share the tokens, and which of them this is.

    The last four are there only where they are needed.
    """

    spans: torch.Tensor
    indices: torch.Tensor
    kernels: tuple[str, ...] = ()
    chunks: "Layout | None" = None
    positions: torch.Tensor | None = None
    sequences: Sequences | None = None
    context: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, lengths: tuple[int, ...], prefixes: tuple[int | None, ...], device: torch.device, kernels: tuple[str, ...]
    ) -> Self:
        spans = torch.tensor([*lengths, *(_NO_PREFIX if prefix is None else prefix for prefix in prefixes)])
        on_host = cls(spans, torch.empty(0))
        starts = [*accumulate(lengths, initial=0), *accumulate(on_host.key_lengths, initial=0)]
        parts = [torch.tensor(starts, dtype=torch.int32)]
        if on_host.has_prefixes:
            parts += on_host.with_prefixes(torch.arange(sum(lengths), dtype=torch.int32))
        return cls(spans, to_device(torch.cat(parts), device), kernels)

    @classmethod
    def alone(cls, length: int) -> Self:
        """One sequence, for plain attention."""
        return cls(torch.tensor([length, _NO_PREFIX]), torch.empty(0))

    def cut(self, size: int) -> "Layout":
        """Cut the spans at every multiple of `size` in their sequences. A piece keeps the prefix in its own chunk."""
        lengths: list[int] = []
        prefixes: list[int | None] = []
        last_pieces: list[int] = []
        for length, whole, prefix in zip(self.lengths, self.key_lengths, self.prefixes, strict=True):
            start = whole - length
            borders = [start, *range(start - start % size + size, whole, size), whole]
            lengths += [stop - begin for begin, stop in pairwise(borders)]
            prefixes += [last_pieces[prefix] if prefix is not None and start % size else None]
            prefixes += [None] * (len(borders) - 2)
            last_pieces.append(len(lengths) - 1)
        return Layout.of(tuple(lengths), tuple(prefixes), self.indices.device, self.kernels)

    @property
    def lengths(self) -> list[int]:
        return self.spans.tolist()[: self._count]

    @property
    def own_tokens(self) -> int:
        return sum(self.lengths) // (self.context[0] if self.context else 1)

    @property
    def prefixes(self) -> list[int | None]:
        return [None if prefix == _NO_PREFIX else prefix for prefix in self.spans.tolist()[self._count :]]

    @property
    def has_prefixes(self) -> bool:
        return any(prefix is not None for prefix in self.prefixes)

    @property
    def key_lengths(self) -> list[int]:
        """Each span's length with its prefix's."""
        lengths = self.lengths
        return [n if prefix is None else n + lengths[prefix] for n, prefix in zip(lengths, self.prefixes, strict=True)]

    @property
    def query_starts(self) -> torch.Tensor:
        """[spans + 1] Where each span's queries start."""
        return self.indices[: self._count + 1]

    @property
    def key_starts(self) -> torch.Tensor:
        """[spans + 1] Where each span's keys start, once each has a copy of its prefix's."""
        return self.indices[self._count + 1 : 2 * self._count + 2]

    @property
    def key_rows(self) -> torch.Tensor:
        """The token that each of those keys comes from. It is empty unless a span has a prefix."""
        return self.indices[2 * self._count + 2 :]

    def with_prefixes(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Split [total, ...] into spans, each with its prefix's values before its own."""
        spans = values.split(self.lengths)
        return [
            span if p is None else torch.cat([spans[p], span]) for span, p in zip(spans, self.prefixes, strict=True)
        ]

    @property
    def _count(self) -> int:
        return len(self.spans) // 2
