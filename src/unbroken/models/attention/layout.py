"""Where a pack's spans lie, and plain attention over them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from unbroken.data.load.pack import to_device

# What attention needs besides queries, keys and values: where the spans lie, and how the layer attends.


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


# Plain attention, span by span. It runs on any device, and it is what the kernels are checked against.


LONGEST_UNTILED = 1024
QUERIES_IN_A_TILE = 256


def by_span(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    rule: Rule,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Make one call for each span, or for each run of equally long spans. All are [total, heads, size]."""
    batches = (_batches(query, layout, False), _batches(key, layout, True), _batches(value, layout, True))
    outputs = [
        _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), rule, sinks).transpose(1, 2).flatten(0, 1)
        for q, k, v in zip(*batches, strict=True)
    ]
    if len(outputs) > 1:
        return torch.cat(outputs)
    return outputs[0]


class Tile(NamedTuple):
    """Some of a span's queries, and the keys that they can reach. The first query is at key number `shift` of those."""

    queries: slice
    keys: slice
    shift: int

    def visible(self, rule: Rule, device: torch.device) -> torch.Tensor:
        """Return [queries, keys]: which keys each query sees."""
        keys = torch.arange(self.keys.stop - self.keys.start, device=device)
        queries = self.shift + torch.arange(self.queries.stop - self.queries.start, device=device)[:, None]
        reach = rule.window or len(keys)
        return (keys > queries - reach) & (keys < queries + (1 if rule.causal else reach))


def needs_a_mask(queries: int, keys: int, rule: Rule) -> bool:
    """Return whether a kernel's own causal switch cannot say what the queries see. They are the keys' last tokens."""
    return (rule.window is not None and rule.window < keys) or (rule.causal and queries != keys)


def tiles(queries: int, keys: int, rule: Rule) -> list[Tile]:
    """Divide a span whose masks or scores are written out, so that they do not grow with the square of its length."""
    if queries <= LONGEST_UNTILED:
        return [whole(queries, keys)]
    reach = rule.window or keys
    found = []
    for start in range(0, queries, QUERIES_IN_A_TILE):
        stop = min(queries, start + QUERIES_IN_A_TILE)
        first_key = max(0, keys - queries + start - reach + 1)
        last_key = min(keys, keys - queries + stop + (0 if rule.causal else reach - 1))
        found.append(Tile(slice(start, stop), slice(first_key, last_key), keys - queries + start - first_key))
    return found


def whole(queries: int, keys: int) -> Tile:
    return Tile(slice(0, queries), slice(0, keys), keys - queries)


def _batches(values: torch.Tensor, layout: Layout, are_keys: bool) -> Iterator[torch.Tensor]:
    """[total, heads, size] as several [spans, length, heads, size]."""
    if layout.has_prefixes:
        spans = layout.with_prefixes(values) if are_keys else values.split(layout.lengths)
        return (span.unsqueeze(0) for span in spans)
    runs = [(len(list(run)), length) for length, run in groupby(layout.lengths)]
    pieces = values.split([count * length for count, length in runs]) if len(runs) > 1 else [values]
    return (piece.unflatten(0, run) for piece, run in zip(pieces, runs, strict=True))


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule, sinks: torch.Tensor | None
) -> torch.Tensor:
    """[batch, heads, length, size]; the queries are the last of the keys' tokens."""
    queries = query.shape[2]
    keys = key.shape[2]
    is_masked = needs_a_mask(queries, keys, rule) or bool(rule.softcap) or sinks is not None
    # torch's fused kernel for a CPU takes neither of these, and what runs instead writes out all the scores.
    is_written_out = query.is_cpu and (rule.dropout > 0 or query.shape[3] != value.shape[3])
    if queries <= LONGEST_UNTILED or not (is_masked or is_written_out):
        return _attend_at_once(query, key, value, rule, sinks, whole(queries, keys) if is_masked else None)
    outputs = []
    for tile, some in zip(tiles(queries, keys, rule), query.split(QUERIES_IN_A_TILE, dim=2), strict=True):
        reached = (key[:, :, tile.keys], value[:, :, tile.keys])
        outputs.append(checkpoint(_attend_at_once, some, *reached, rule, sinks, tile, use_reentrant=False))
    return torch.cat(outputs, dim=2)


def _attend_at_once(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rule: Rule,
    sinks: torch.Tensor | None,
    masked_as: Tile | None,
) -> torch.Tensor:
    is_by_hand = bool(rule.softcap) or sinks is not None
    visible = masked_as.visible(rule, query.device) if masked_as else None
    groups = query.shape[1] // key.shape[1]
    # On a GPU, only the flash kernel takes grouped heads, and it takes neither a mask nor fp32.
    if groups > 1 and (is_by_hand or query.is_cuda):
        key = key.repeat_interleave(groups, dim=1)
        value = value.repeat_interleave(groups, dim=1)
    if is_by_hand and visible is not None:
        if rule.softcap:
            scores = torch.tanh(query @ key.mT * (rule.scale / rule.softcap)) * rule.softcap
        else:
            scores = query @ key.mT * rule.scale
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:  # a key that every query sees, and that has no value
            scores = torch.cat([scores, sinks[:, None, None].to(scores.dtype).expand(*scores.shape[:3], 1)], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
        return dropout(weights, rule.dropout) @ value
    causal = rule.causal and visible is None
    grouped = key.shape[1] != query.shape[1]
    if query.is_cpu and rule.dropout and query.dtype == torch.float32 and not (causal or grouped or masked_as):
        # What torch would run, to the bit, less two passes over the scores for rows that see no key.
        root = rule.scale**0.5
        return dropout(((query * root) @ (key.mT * root)).softmax(-1), rule.dropout) @ value
    return scaled_dot_product_attention(
        query, key, value, visible, rule.dropout, is_causal=causal, scale=rule.scale, enable_gqa=grouped
    )
