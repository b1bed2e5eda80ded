"""Plain attention, span by span. It runs on any device, and it is what the kernels are checked against."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention

from unbroken.models.attention.layout import Layout, Rule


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


def visibility(queries: int, keys: int, rule: Rule, device: torch.device, always: bool = False) -> torch.Tensor | None:
    """[queries, keys] Which keys each query sees, or None if a kernel's own causal switch can say that."""
    windowed = rule.window is not None and rule.window < keys
    if not (windowed or always or (rule.causal and queries != keys)):
        return None
    places = torch.arange(keys, device=device)
    distance = places[keys - queries :, None] - places
    visible = distance.abs() < (rule.window or keys)
    if rule.causal:
        return visible & (distance >= 0)
    return visible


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
    is_by_hand = bool(rule.softcap) or sinks is not None
    visible = visibility(query.shape[2], key.shape[2], rule, query.device, always=is_by_hand)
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
