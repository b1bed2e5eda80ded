"""The layers that mix tokens without our attention: convolutions and recurrences."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from unbroken.models.attention.layout import Layout, Sequences
from unbroken.models.build.head import has_a_head
from unbroken.models.build.meta_model import blocks, pooling_of
from unbroken.models.nf4.quantized import PackedLayer
from unbroken.models.transformers_internals import Binding, package_binding

# The causal convolution and the gated delta rule for one sequence, where their GPU kernels are not to be had.
# transformers' own stand-ins are written to be read. These keep the channels last, go through a sequence's chunks with
# a backward of their own, and never make a subnormal number, on which a CPU is a hundred times slower.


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


# Decides whether a recurrent layer calls flash-linear-attention, causal-conv1d and mamba-ssm.
# transformers binds a model's source to whichever of them is installed when that source is imported, and has no switch.
# So each function that it has bound is replaced by one that asks which packages the running layer may use.


# What runs in place of transformers' own plain functions, for the single sequences of the fast path.
_FASTER_THAN_PLAIN: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_convolution,
    "torch_chunk_gated_delta_rule": gated_delta_rule,
}
_DISTRIBUTIONS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}

# None outside `allowing`, so that any other model in this process runs as transformers has it.
_allowed: ContextVar[Collection[str] | None] = ContextVar("allowed_packages", default=None)


@dataclass(frozen=True)
class _Switch:
    """Stands in a model's source for the function `name`, which transformers had bound to a package."""

    name: str
    bound: Callable[..., Any]
    binding: Binding

    @property
    def package(self) -> str:
        return _DISTRIBUTIONS.get(self.binding.package, self.binding.package)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        allowed = _allowed.get()
        if allowed is None or self.package in allowed:
            return self.bound(*args, **kwargs)
        if "layout" in kwargs and self.name in _FASTER_THAN_PLAIN:
            return _FASTER_THAN_PLAIN[self.name](*args, **kwargs)
        return self.binding.call_plain(*args, **kwargs)


def switch_packages(layer: nn.Module) -> dict[str, bool]:
    """Put a layer's source under `allowing`. Return the packages that it can call, and whether each is installed."""
    source = vars(sys.modules[type(layer).__module__])
    for name, function in list(source.items()):
        if binding := package_binding(function):
            source[name] = _Switch(name, function, binding)
    installed: dict[str, bool] = {}
    for switch in source.values():
        if isinstance(switch, _Switch):
            installed[switch.package] = installed.get(switch.package, False) or switch.binding.is_installed
    return installed


@contextmanager
def allowing(packages: Collection[str]) -> Iterator[None]:
    """Let the layers that run here call only these packages."""
    token = _allowed.set(packages)
    try:
        yield
    finally:
        _allowed.reset(token)


# Keeps examples apart in the layers that mix tokens without our attention call.
# Those are the recurrent ones (linear attention, Mamba, short convolutions), known by their causal convolution, and
# attention that chooses its keys with an indexer. Each is given whole sequences, so a shared prompt is repeated in it.


def is_recurrent(module: nn.Module) -> bool:
    return any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children())


def mixers_in(module: nn.Module) -> list[nn.Module]:
    """Return the outermost such layers in a block."""
    if is_recurrent(module) or getattr(module, "indexer", None) is not None:
        return [module]
    return [mixer for child in module.children() for mixer in mixers_in(child)]


def mixers(model: PreTrainedModel) -> list[nn.Module]:
    is_a_decoder = model.can_generate() or (has_a_head(model) and not pooling_of(model).is_an_encoder)
    if not is_a_decoder:  # an encoder's convolutions look both ways
        return []
    return [mixer for block in blocks(model) for mixer in mixers_in(block)]


def kernel_packages(model: PreTrainedModel) -> dict[str, bool]:
    """Return the packages that have kernels for the model's recurrent layers, and whether each is installed."""
    packages: dict[str, bool] = {}
    for mixer in filter(is_recurrent, mixers(model)):
        packages |= switch_packages(mixer)
    return packages


def limit_kernels(model: PreTrainedModel, packages: Collection[str]) -> None:
    """Have the recurrent layers call the kernels of these packages, and of no other that is installed."""
    for mixer in filter(is_recurrent, mixers(model)):
        switch_packages(mixer)
        mixer.forward = partial(_with_packages, mixer, mixer.forward, packages)


def _with_packages(
    mixer: nn.Module, forward: Callable[..., Any], packages: Collection[str], *args: Any, **kwargs: Any
) -> Any:
    last = getattr(mixer, "out_proj", None)
    if hasattr(last, "base_layer") or isinstance(last, PackedLayer):
        mixer.training = False  # or Mamba's fused kernel would take that layer's weight, and pass its forward by
    with allowing(packages):
        return forward(*args, **kwargs)


def keep_examples_apart(model: PreTrainedModel, kernels_take_boundaries: bool) -> None:
    for mixer in mixers(model):
        run = _in_one_call if kernels_take_boundaries and is_recurrent(mixer) else _one_by_one
        mixer.forward = partial(_on_whole_sequences, mixer, partial(run, mixer.forward))


def _on_whole_sequences(mixer: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    layout = kwargs.pop("layout", None)
    if layout is None:
        raise NotImplementedError("its blocks do not tell their recurrent layers where an example ends")
    kwargs.pop("target_rows", None)
    for name, buffer in mixer.named_buffers(recurse=False):  # in fp32, a multiplier would promote all that follows
        if buffer.is_floating_point():
            setattr(mixer, name, buffer.to(next(p.dtype for p in mixer.parameters() if p.is_floating_point())))
    sequences = layout.sequences
    if sequences.rows is None:
        return run(sequences, args, kwargs)
    tokens = len(sequences.places)
    args, kwargs = _map_tokens((args, kwargs), tokens, lambda values: values.index_select(1, sequences.rows))
    output = run(sequences, args, kwargs)
    return _map_tokens(output, len(sequences.rows), lambda values: values.index_select(1, sequences.places))


def _in_one_call(forward: Callable[..., Any], sequences: Sequences, args: Any, kwargs: dict[str, Any]) -> Any:
    """flash-linear-attention takes where the sequences start, and causal-conv1d and mamba-ssm each token's sequence."""
    return forward(*args, **kwargs, cu_seq_lens_q=sequences.starts, seq_idx=sequences.owners)


def _one_by_one(forward: Callable[..., Any], sequences: Sequences, args: Any, kwargs: dict[str, Any]) -> Any:
    lengths = sequences.lengths
    pieces: dict[int, tuple[torch.Tensor, ...]] = {}

    def piece(number: int, values: torch.Tensor) -> torch.Tensor:
        if id(values) not in pieces:  # one split, since the backward of each slice would be as large as the pack
            pieces[id(values)] = values.split(lengths, dim=1)
        return pieces[id(values)][number]

    outputs = []
    for number, length in enumerate(lengths):
        own_args, own_kwargs = _map_tokens((args, kwargs), sum(lengths), partial(piece, number))
        mask = own_kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:  # an indexer's count of the tokens before each place
            own_kwargs["attention_mask"] = torch.arange(length + 1, device=mask.device)[None]
        outputs.append(forward(*own_args, **own_kwargs, layout=Layout.alone(length)))
    if isinstance(outputs[0], tuple):  # attention, with no weights to return
        return torch.cat([output[0] for output in outputs], dim=1), *outputs[0][1:]
    return torch.cat(outputs, dim=1)


def _map_tokens(nested: Any, tokens: int, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Change each tensor of shape [1, tokens, ...] in some arguments or results."""
    if isinstance(nested, dict):
        return {name: _map_tokens(value, tokens, change) for name, value in nested.items()}
    if isinstance(nested, tuple):
        return tuple(_map_tokens(value, tokens, change) for value in nested)
    if isinstance(nested, torch.Tensor) and nested.shape[:2] == (1, tokens):
        return change(nested)
    return nested
