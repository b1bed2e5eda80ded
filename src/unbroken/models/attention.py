"""Attention over sequences that lie end to end: each attends within itself, and no pack-wide mask is ever built.

It is registered with transformers, which calls it in place of the model's own attention.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from unbroken.data.pack import to_device

NAME = "unbroken_packed"


@dataclass(frozen=True)
class Rule:
    """How one layer attends. With a `window`, a token sees those less than that many places away."""

    causal: bool
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class Layout:
    """Where the spans of a pack lie (see `Pack`). One is shared by all layers of a forward pass."""

    def __init__(
        self, lengths: tuple[int, ...], prefixes: tuple[int | None, ...], device: torch.device, use_kernel: bool
    ) -> None:
        self.lengths, self.prefixes, self.device, self.use_kernel = lengths, prefixes, device, use_kernel
        self.key_lengths = [n + (0 if p is None else lengths[p]) for n, p in zip(lengths, prefixes, strict=True)]

    @cached_property
    def boundaries(self) -> tuple[torch.Tensor, torch.Tensor]:
        """[spans + 1] Where each span's queries start, and where its keys start once prefixes are repeated."""
        starts = [list(accumulate(lengths, initial=0)) for lengths in (self.lengths, self.key_lengths)]
        queries, keys = to_device(torch.tensor(starts, dtype=torch.int32), self.device)
        return queries, keys

    @cached_property
    def key_rows(self) -> torch.Tensor | None:
        """The token that each key comes from, if any span has a prefix."""
        if all(prefix is None for prefix in self.prefixes):
            return None
        return to_device(torch.cat(self.with_prefixes(torch.arange(sum(self.lengths)))), self.device)

    def with_prefixes(self, values: torch.Tensor) -> list[torch.Tensor]:
        """[total, ...] split into spans, each with its prefix's values before its own."""
        spans = values.split(list(self.lengths))
        return [
            span if p is None else torch.cat([spans[p], span]) for span, p in zip(spans, self.prefixes, strict=True)
        ]


@torch.compiler.disable  # type: ignore[untyped-decorator]  # lengths change with every pack; the code around this does not care
def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    layout: Layout | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """[1, heads, total, size] each, to [1, total, heads, size]."""
    if layout is None:
        raise NotImplementedError("its blocks do not tell their attention where an example ends")
    if attention_mask is not None or others.get("position_bias") is not None:
        raise NotImplementedError("its attention takes a mask or a bias of the model's own")
    if others.get("s_aux") is not None:
        raise NotImplementedError("its attention has sinks")
    causal = bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal
    rule = Rule(causal, query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, dropout)
    # Under autocast, the rotary embedding leaves queries and keys in fp32.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    attend = by_kernel if layout.use_kernel and _kernel_takes(query, value, rule) else by_span
    return attend(query, key, value, layout, rule).unsqueeze(0), None


def _kernel_takes(query: torch.Tensor, value: torch.Tensor, rule: Rule) -> bool:
    size = query.shape[-1]
    shaped = size == value.shape[-1] and size % 8 == 0 and size <= 256
    return shaped and query.dtype != torch.float32 and not rule.dropout and not rule.softcap


def by_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, rule: Rule) -> torch.Tensor:
    """One variable-length flash kernel for the whole pack; all are [total, heads, size]."""
    # Each span gets its own copy of its prefix's keys. Merging two attentions by their log-sum-exp would give
    # wrong gradients, because the kernel's backward ignores that output.
    if layout.key_rows is not None:
        key, value = key[layout.key_rows], value[layout.key_rows]
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    longest = max(layout.key_lengths)
    reach = rule.window - 1 if rule.window and rule.window < longest else -1
    window = (reach, 0 if rule.causal else reach)
    output = varlen_attn(
        query, key, value, *layout.boundaries, max(layout.lengths), longest, scale=rule.scale, window_size=window
    )
    assert isinstance(output, torch.Tensor)
    return output


def by_span(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, rule: Rule) -> torch.Tensor:
    """One call for each span, or for each run of equally long spans; all are [total, heads, size]."""
    outputs = [
        _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), rule).transpose(1, 2).flatten(0, 1)
        for q, k, v in zip(
            _batches(query, layout, False), *(_batches(t, layout, True) for t in (key, value)), strict=True
        )
    ]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _batches(values: torch.Tensor, layout: Layout, are_keys: bool) -> Iterator[torch.Tensor]:
    """[total, heads, size] as several [spans, length, heads, size]."""
    if any(prefix is not None for prefix in layout.prefixes):
        spans = layout.with_prefixes(values) if are_keys else values.split(list(layout.lengths))
        return (span.unsqueeze(0) for span in spans)
    runs = [(len(list(run)), length) for length, run in groupby(layout.lengths)]
    pieces = values.split([count * length for count, length in runs]) if len(runs) > 1 else [values]
    return (piece.unflatten(0, run) for piece, run in zip(pieces, runs, strict=True))


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule) -> torch.Tensor:
    """[batch, heads, length, size]; the queries are the last of the keys' tokens."""
    queries, keys = query.shape[2], key.shape[2]
    groups = query.shape[1] // key.shape[1]
    windowed = rule.window is not None and rule.window < keys
    visible = None
    if windowed or rule.softcap or (rule.causal and queries != keys):
        places = torch.arange(keys, device=query.device)
        distance = places[keys - queries :, None] - places
        visible = (distance >= 0 if rule.causal else distance > -keys) & (distance.abs() < (rule.window or keys))
    # On a GPU, only the flash kernel takes grouped heads, and it takes neither a mask nor fp32.
    if groups > 1 and (rule.softcap or query.is_cuda):
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if rule.softcap and visible is not None:
        scores = torch.tanh(query @ key.mT * (rule.scale / rule.softcap)) * rule.softcap
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        return drop(weights, rule.dropout) @ value
    causal, grouped = rule.causal and visible is None, key.shape[1] != query.shape[1]
    return scaled_dot_product_attention(
        query, key, value, visible, rule.dropout, is_causal=causal, scale=rule.scale, enable_gqa=grouped
    )


AttentionInterface.register(NAME, packed_attention)
