"""Attention over sequences that lie end to end: each attends within itself, and no pack-wide mask is ever built.

It is registered with transformers, which calls it in place of the model's own attention.
"""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from unbroken.models.attention import kernels, spans
from unbroken.models.attention.layout import Layout, Rule
from unbroken.models.attention.operator import attend

__all__ = ["NAME", "Layout", "Rule", "attend", "kernels", "spans"]

NAME = "unbroken_packed"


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
    """Attend over [1, heads, total, size] inputs, and return [1, total, heads, size]."""
    if layout is None:
        raise NotImplementedError("its blocks do not tell their attention where an example ends")
    if attention_mask is not None or others.get("position_bias") is not None:
        raise NotImplementedError("its attention takes a mask or a bias of the model's own")
    if others.get("s_aux") is not None:
        raise NotImplementedError("its attention has sinks")
    if is_causal is None:
        is_causal = bool(getattr(module, "is_causal", True))
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    rule = Rule(is_causal, scaling, sliding_window, softcap, dropout)
    # Under autocast, the rotary embedding leaves queries and keys in fp32.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    kernel = kernels.choose(layout.kernels, query, value, rule)
    if kernel in kernels.VARIABLE_LENGTH or torch.compiler.is_compiling():
        output = attend(query, key, value, layout, rule, kernel)
    else:
        output = spans.by_span(query, key, value, layout, rule)
    return output.unsqueeze(0), None


AttentionInterface.register(NAME, packed_attention)
