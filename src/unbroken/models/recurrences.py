"""The causal convolution and the gated delta rule for one sequence, where their GPU kernels are not to be had.

transformers' own stand-ins are written to be read. These keep the channels last, go through a sequence's chunks with a
backward of their own, and never make a subnormal number, on which a CPU is a hundred times slower.
"""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers.activations import ACT2FN

# Few tokens in a chunk mean less arithmetic, and many mean fewer launches.
_CHUNK = {"cpu": 32, "cuda": 64}
# What has decayed below the exponential of this counts as gone: fp32 could not add it to anything that has not.
_FORGOTTEN = -25.0
_NORM_EPSILON = 1e-6


def causal_convolution(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> torch.Tensor:
    """Convolve each channel of [batch, channels, tokens] with its own row of [channels, width]."""
    output = _Convolution.apply(hidden_states.mT, weight.T.to(hidden_states.dtype).contiguous(), dilation)
    if bias is not None:
        output = output + bias.to(output.dtype)
    if activation is not None:
        output = ACT2FN[activation](output)
    return output.mT


class _Convolution(torch.autograd.Function):
    """A sum of shifted copies of [batch, tokens, channels]. The last of the [width, channels] taps is not shifted."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, taps: torch.Tensor, dilation: int) -> torch.Tensor:
        ctx.save_for_backward(inputs, taps)
        ctx.shifts = list(range(dilation, min(len(taps) * dilation, inputs.shape[1]), dilation))
        output = inputs * taps[-1]
        for number, shift in enumerate(ctx.shifts, 2):
            output[:, shift:].addcmul_(inputs[:, :-shift], taps[-number])
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        inputs, taps = ctx.saved_tensors
        grad_inputs = grad_output * taps[-1]
        for number, shift in enumerate(ctx.shifts, 2):
            grad_inputs[:, :-shift].addcmul_(grad_output[:, shift:], taps[-number])
        if not ctx.needs_input_grad[1]:
            return grad_inputs, None, None
        grad_taps = torch.zeros_like(taps)
        for number, shift in enumerate([0, *ctx.shifts], 1):
            grad_taps[-number] = (grad_output[:, shift:] * inputs[:, : inputs.shape[1] - shift]).sum((0, 1))
        return grad_inputs, grad_taps, None


def gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Run the rule of Yang et al. (2025) from an empty state, in their form with chunks.

    For each token the state S becomes exp(g) S, then S + beta k (v - S'k)', and the output is S'q. Queries and keys are
    [1, tokens, key heads, size], values [1, tokens, heads, size], and `g` and `beta` [1, tokens, heads].
    """
    tokens, key_heads, size = key.shape[1:]
    length = _CHUNK.get(key.device.type, _CHUNK["cuda"])

    def in_chunks(values: torch.Tensor) -> torch.Tensor:
        """[chunks, key heads, the heads that share one, tokens in a chunk, size]"""
        padded = pad(values[0].float().flatten(1), (0, 0, 0, -tokens % length))
        return padded.view(-1, length, key_heads, values.shape[2] // key_heads, values.shape[3]).permute(0, 2, 3, 1, 4)

    with torch.autocast(key.device.type, enabled=False):
        q, k, v = (in_chunks(each).contiguous() for each in (query, key, value))
        rate = in_chunks(beta[..., None]).contiguous()
        age = in_chunks(g[..., None]).cumsum(-2)
        query_scale = q.new_full((), size**-0.5)
        if use_qk_l2norm_in_kernel:
            query_scale = query_scale * _inverse_norm(q)
            k = k * _inverse_norm(k)
        q = q * query_scale

        since_the_start = _decay(age)
        between = _decay((age - age.mT).clamp(max=0)).tril()
        # Decay is a change of basis, so it can wait until after the inversion.
        identity = torch.eye(length, device=k.device)
        corrections = torch.linalg.solve_triangular(k @ k.mT * rate, identity, upper=False, unitriangular=True)
        states, written = _Scan.apply(
            v * rate,
            k * (rate * since_the_start),
            k * _decay(age[..., -1:, :] - age),
            corrections * between,
            since_the_start[..., -1:, :],
        )
        output = (q * since_the_start) @ states + (q @ k.mT * between) @ written
    return output.permute(0, 3, 1, 2, 4).reshape(1, -1, *value.shape[2:])[:, :tokens].to(query.dtype), None


def _inverse_norm(vectors: torch.Tensor) -> torch.Tensor:
    return (torch.linalg.vecdot(vectors, vectors).unsqueeze(-1) + _NORM_EPSILON).rsqrt()


def _decay(logarithm: torch.Tensor) -> torch.Tensor:
    return logarithm.clamp(min=_FORGOTTEN).exp() * (logarithm > _FORGOTTEN)


class _Scan(torch.autograd.Function):
    """The part that goes chunk by chunk. It returns the state before each chunk, and the values that it writes.

    With a chunk's inputs in their order V, R, W, T and d: written = T (V - R state), and the next state is
    d state + W' written.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, reading, writing, corrections, decays = (each.flatten(1, 2) for each in inputs)
        chunks, heads, _, size = reading.shape
        states = values.new_empty(chunks, heads, size, values.shape[-1])
        states[0] = 0
        residuals = torch.empty_like(values)
        written = torch.empty_like(values)
        for n in range(chunks):
            torch.baddbmm(values[n], reading[n], states[n], alpha=-1, out=residuals[n])
            torch.bmm(corrections[n], residuals[n], out=written[n])
            if n + 1 < chunks:
                torch.mul(states[n], decays[n], out=states[n + 1]).baddbmm_(writing[n].mT, written[n])
        ctx.save_for_backward(reading, writing, corrections, decays, states, residuals, written)
        heads_shape = inputs[0].shape[1:3]
        return states.unflatten(1, heads_shape), written.unflatten(1, heads_shape)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, ...]:
        reading, writing, corrections, decays, states, residuals, written = ctx.saved_tensors
        from_states, from_written = (each.flatten(1, 2) for each in upstream)
        grad_next_states = torch.empty_like(states)
        grad_next_states[-1] = 0
        grad_written = torch.empty_like(written)
        grad_values = torch.empty_like(written)
        for n in reversed(range(len(states))):
            torch.baddbmm(from_written[n], writing[n], grad_next_states[n], out=grad_written[n])
            torch.bmm(corrections[n].mT, grad_written[n], out=grad_values[n])
            if n:
                earlier = torch.addcmul(from_states[n], grad_next_states[n], decays[n], out=grad_next_states[n - 1])
                earlier.baddbmm_(reading[n].mT, grad_values[n], alpha=-1)
        gradients = (
            grad_values,
            (grad_values @ states.mT).neg_(),
            written @ grad_next_states.mT,
            grad_written @ residuals.mT,
            (states * grad_next_states).sum((-2, -1), keepdim=True),
        )
        return tuple(gradient.unflatten(1, upstream[0].shape[1:3]) for gradient in gradients)
