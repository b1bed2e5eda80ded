"""The output head, run on targets only and in chunks, so that the full matrix of logits never exists."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedConfig

# Logits per chunk: what stays near a CPU's cache, and what keeps a GPU busy.
CHUNK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 28}
# Logits whose gradients are kept for backward rather than worked out again. On a GPU that is one chunk.
KEPT_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 28}
_MIN_CHUNK_ROWS = 256
# A chunk's weight gradient is summed before any loss scale can shrink it, so fp16 needs room of its own.
_HEADROOM = 64


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))


@dataclass(frozen=True)
class Request:
    """What to compute: the labels' log-probabilities, or only their sum; and whether to describe the logits too."""

    labels: torch.Tensor
    transform: LogitTransform
    summed: bool
    details: bool


class HeadOutput(NamedTuple):
    """`logprobs` is [targets] or a scalar; `predictions` and `mean_logits` are [targets], or empty unless asked for."""

    logprobs: torch.Tensor
    predictions: torch.Tensor
    mean_logits: torch.Tensor


def score_targets(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, request: Request
) -> HeadOutput:
    """Apply a linear head to `hidden`, which is [targets, width]."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        return HeadOutput(
            *_ChunkedHead.apply(hidden.to(dtype), weight.to(dtype), bias, request, torch.is_grad_enabled())
        )


class _ChunkedHead(torch.autograd.Function):
    """A sum's gradient is known up to one factor, so it is taken in the same pass and scaled in backward.

    Separate log-probabilities each get a factor of their own. The last rows' slopes wait for it, and backward
    computes the logits of the others again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, request: Request, train: bool
    ) -> tuple[torch.Tensor, ...]:
        described = len(hidden) if request.details else 0
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        predictions, mean_logits = request.labels.new_empty(described), logprobs.new_empty(described)
        ctx.request, ctx.kept = request, {}
        ctx.gradients = _Gradients(hidden, weight, ctx.needs_input_grad) if train and request.summed else None
        first_kept = len(hidden) - KEPT_LOGITS[hidden.device.type] // len(weight)
        for rows in _chunks(hidden, weight):
            logits = _logits(hidden[rows], weight, bias, request.transform)
            distribution = logits.log_softmax(-1)
            logprobs[rows] = distribution.gather(1, request.labels[rows, None]).squeeze(1)
            if request.details:
                predictions[rows], mean_logits[rows] = logits.argmax(-1), logits.mean(-1)
            if ctx.gradients or (train and rows.start >= first_kept):
                slopes = _slopes(distribution.exp_(), logits, request.labels[rows], request.transform)
                if ctx.gradients:
                    ctx.gradients.add(rows, slopes)
                else:
                    ctx.kept[rows.start] = slopes
        if not request.summed:
            ctx.save_for_backward(hidden, weight, bias)
        ctx.mark_non_differentiable(predictions, mean_logits)
        return logprobs.sum() if request.summed else logprobs, predictions, mean_logits

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        request, gradients = ctx.request, ctx.gradients
        ctx.gradients = None
        if request.summed:
            return *gradients.times(-upstream), None, None
        hidden, weight, bias = ctx.saved_tensors
        gradients = _Gradients(hidden, weight, ctx.needs_input_grad)
        for rows in _chunks(hidden, weight)[::-1]:  # which frees what was kept before any more is made
            if (slopes := ctx.kept.pop(rows.start, None)) is None:
                logits = _logits(hidden[rows], weight, bias, request.transform)
                slopes = _slopes(logits.softmax(-1), logits, request.labels[rows], request.transform)
            gradients.add(rows, slopes.mul_(upstream[rows, None]))
        return *gradients.times(upstream.new_full((), -1)), None, None


def _chunks(hidden: torch.Tensor, weight: torch.Tensor) -> list[slice]:
    size = max(_MIN_CHUNK_ROWS, CHUNK_LOGITS[hidden.device.type] // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logits(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, transform: LogitTransform
) -> torch.Tensor:
    """In fp32."""
    logits = (hidden @ weight.T if bias is None else torch.addmm(bias, hidden, weight.T)).float()
    if transform.scale != 1:
        logits.mul_(transform.scale)
    if transform.softcap:
        logits.div_(transform.softcap).tanh_().mul_(transform.softcap)
    return logits


def _slopes(
    probabilities: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor, transform: LogitTransform
) -> torch.Tensor:
    """The gradient of each row's negative log-probability by the head's raw output. Overwrites its inputs."""
    slopes = probabilities.scatter_add_(1, labels[:, None], probabilities.new_full((len(labels), 1), -1))
    if transform.softcap:
        slopes.mul_(logits.div_(transform.softcap).square_().neg_().add_(1))
    return slopes.mul_(transform.scale) if transform.scale != 1 else slopes


class _Gradients:
    """The gradients of the hidden states, the weight and the bias, gathered chunk by chunk in fp32."""

    def __init__(self, hidden: torch.Tensor, weight: torch.Tensor, needed: tuple[bool, ...]) -> None:
        self._hidden, self._weight = hidden, weight
        shapes = (hidden.shape, weight.shape, weight.shape[:1])
        self._sums = [
            hidden.new_zeros(shape, dtype=torch.float32) if wanted else None
            for shape, wanted in zip(shapes, needed[:3], strict=True)
        ]

    def add(self, rows: slice, slopes: torch.Tensor) -> None:
        of_hidden, of_weight, of_bias = self._sums
        if of_bias is not None:
            of_bias += slopes.sum(0)
        slopes = slopes.to(self._hidden.dtype)
        if of_hidden is not None:
            of_hidden[rows] = slopes @ self._weight
        if of_weight is not None and slopes.dtype == torch.float32:
            of_weight.addmm_(slopes.T, self._hidden[rows])
        elif of_weight is not None:
            of_weight.add_(slopes.T @ (self._hidden[rows] / _HEADROOM), alpha=_HEADROOM)

    def times(self, factor: torch.Tensor) -> list[torch.Tensor | None]:
        return [None if total is None else total.mul_(factor).to(self._hidden.dtype) for total in self._sums]
