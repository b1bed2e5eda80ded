"""Plain attention, span by span. It runs on any device, and it is what the kernels are checked against."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from unbroken.models.attention.layout import Layout, Rule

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
    return scaled_dot_product_attention(
        query, key, value, visible, rule.dropout, is_causal=causal, scale=rule.scale, enable_gqa=grouped
    )
