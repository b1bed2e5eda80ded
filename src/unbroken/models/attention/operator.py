"""Packed attention as one custom operator. A compiler sees only its shapes, so a block stays one graph for any pack."""

from typing import Any

import torch
from torch.nn.functional import pad

from unbroken.models.attention import kernels
from unbroken.models.attention.kernels import KERNELS, Call, Result, Triple
from unbroken.models.attention.layout import Layout, Rule

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor spans, Tensor indices, Tensor? sinks, "
    "str kernel, bool causal, float scale, int? window, float? softcap, float dropout"
)
_RESULT = "Tensor grad_output, Tensor output, Tensor logsumexp, Tensor rng_state"
_FLASH_HEAD_MULTIPLE = 8


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    rule: Rule,
    kernel: str,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend with the named kernel. `sinks` is [heads], and all other tensors are [total, heads, size]."""
    value_size = value.shape[-1]
    inputs = [query, key, value]
    if kernel in kernels.VARIABLE_LENGTH:
        # Latent attention has narrower values than keys, and flash kernels take one size. Zeros change no product.
        size = max(query.shape[-1], value_size)
        size += -size % _FLASH_HEAD_MULTIPLE
        inputs = [
            tensor if tensor.shape[-1] == size else pad(tensor, (0, size - tensor.shape[-1])) for tensor in inputs
        ]
    output, _, _ = torch.ops.unbroken.attention(
        *(tensor.contiguous() for tensor in inputs),
        layout.spans,
        layout.indices,
        sinks,
        kernel,
        rule.causal,
        rule.scale,
        rule.window,
        rule.softcap,
        rule.dropout,
    )
    if output.shape[-1] == value_size:
        return output
    return output[..., :value_size]


def unpack(arguments: tuple[Any, ...]) -> tuple[str, Call]:
    """The kernel's name and the call that the operator's arguments stand for."""
    query, key, value, spans, indices, sinks, kernel, *rule = arguments
    return kernel, Call(query, key, value, Layout(spans, indices), Rule(*rule), sinks)


@torch.library.custom_op(
    "unbroken::attention",
    mutates_args=(),
    schema=f"({_CALL}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def _forward(*arguments: Any) -> Triple:
    kernel, call = unpack(arguments)
    output, logsumexp, rng_state = KERNELS[kernel].forward(call)
    return output.contiguous(), logsumexp.contiguous(), rng_state


@_forward.register_fake
def _forward_shapes(*arguments: Any) -> Triple:
    kernel, (query, _, value, _, rule, _) = unpack(arguments)
    output = query.new_empty((*query.shape[:2], value.shape[2]))
    return output, kernels.empty_logsumexp(query), kernels.empty_rng_state(kernel, rule.dropout, query.device)


@torch.library.custom_op("unbroken::attention_backward", mutates_args=(), schema=f"({_RESULT}, {_CALL}) -> Tensor[]")
def _backward(grad_output: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    kernel, call = unpack(arguments[3:])
    return [gradient.contiguous() for gradient in KERNELS[kernel].backward(call, Result(*arguments[:3]), grad_output)]


@_backward.register_fake
def _backward_shapes(grad_output: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    _, call = unpack(arguments[3:])
    return [tensor.new_empty(tensor.shape) for tensor in (*call[:3], call.sinks) if tensor is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Triple) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_output: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
    gradients = torch.ops.unbroken.attention_backward(grad_output.contiguous(), *ctx.saved_tensors, *ctx.settings)
    grad_sinks = gradients[3] if len(gradients) > 3 else None
    return *gradients[:3], None, None, grad_sinks, *[None] * len(ctx.settings)


_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
