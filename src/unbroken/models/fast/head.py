"""The output head and its softmax, run on targets only and in chunks."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import nn
from torch.nn.functional import linear, pad
from transformers import PreTrainedConfig

from unbroken.models.fast.compiled import Compiled
from unbroken.torch_internals import mark_varying

if TYPE_CHECKING:
    from unbroken.models.fast.divergence import Divergence

# The softmax over one chunk of logits, with its gradient: as plain operations, or fused by Inductor.


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        scale *= getattr(config, "lm_head_multiplier", None) or 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def applied_in_place(self, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    def backward_in_place(self, gradient: torch.Tensor, logits: torch.Tensor) -> None:
        """Turn a gradient by the transformed `logits`, which may be overwritten, into one by the head's output."""
        if self.softcap:
            gradient.mul_(logits.div_(self.softcap).square_().neg_().add_(1))
        if self.scale != 1:
            gradient.mul_(self.scale)


class Wanted(NamedTuple):
    """What to compute besides the log-probabilities. Columns past `vocabulary` are padding."""

    vocabulary: int
    transform: LogitTransform
    details: bool
    gradient: bool


class SoftmaxChunk(NamedTuple):
    """What the softmax gives for each row. Those that were not wanted are None.

    Attributes:
        grad_logits: The gradient of the row's negative log-probability by the head's raw output, and of its shape.
    """

    logprobs: torch.Tensor
    predictions: torch.Tensor | None
    mean_logits: torch.Tensor | None
    grad_logits: torch.Tensor | None


def plain_softmax(raw: torch.Tensor, labels: torch.Tensor, wanted: Wanted) -> SoftmaxChunk:
    """Compute a chunk's softmax in plain operations. They work in place where possible, so this may overwrite `raw`."""
    logits = wanted.transform.applied_in_place(raw[:, : wanted.vocabulary].float())
    distribution = logits.log_softmax(-1)
    logprobs = distribution.gather(1, labels[:, None]).squeeze(1)
    predictions, mean_logits = _describe(logits, wanted)
    if not wanted.gradient:
        return SoftmaxChunk(logprobs, predictions, mean_logits, None)
    grad_logits = distribution.exp_().scatter_add_(1, labels[:, None], logits.new_full((len(labels), 1), -1))
    wanted.transform.backward_in_place(grad_logits, logits)
    return SoftmaxChunk(logprobs, predictions, mean_logits, shaped_like(raw, grad_logits))


class FusedSoftmax:
    """Computes the softmax in one compiled kernel, which reads the logits twice and never writes them in fp32."""

    def __init__(self) -> None:
        self.forms: dict[Wanted, Compiled] = defaultdict(Compiled)

    def __call__(self, raw: torch.Tensor, labels: torch.Tensor, wanted: Wanted) -> SoftmaxChunk:
        if len(raw) == 1:  # the compiler would make a graph for this size alone
            return plain_softmax(raw, labels, wanted)
        labels = labels.clone()  # a slice's offset and its base's length would be compiled in
        mark_varying(raw)
        mark_varying(labels)
        with torch.no_grad():
            return self.forms[wanted](_formula, raw, labels, wanted)


def _formula(raw: torch.Tensor, labels: torch.Tensor, wanted: Wanted) -> SoftmaxChunk:
    scale = wanted.transform.scale
    softcap = wanted.transform.softcap
    logits = raw[:, : wanted.vocabulary].float() * scale
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    largest = logits.amax(-1, keepdim=True)
    logsumexp = largest + (logits - largest).exp().sum(-1, keepdim=True).log()
    logprobs = (logits.gather(1, labels[:, None]) - logsumexp).squeeze(1)
    predictions, mean_logits = _describe(logits, wanted)
    if not wanted.gradient:
        return SoftmaxChunk(logprobs, predictions, mean_logits, None)
    is_label = torch.arange(wanted.vocabulary, dtype=torch.int32, device=raw.device) == labels[:, None].int()
    grad_logits = ((logits - logsumexp).exp() - is_label.float()) * scale
    if softcap:
        grad_logits = grad_logits * (1 - (logits / softcap).square())
    return SoftmaxChunk(logprobs, predictions, mean_logits, shaped_like(raw, grad_logits))


def _describe(logits: torch.Tensor, wanted: Wanted) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if not wanted.details:
        return None, None
    return logits.argmax(-1), logits.mean(-1)


def shaped_like(raw: torch.Tensor, grad_logits: torch.Tensor) -> torch.Tensor:
    grad_logits = grad_logits.to(raw.dtype)
    if padding := raw.shape[1] - grad_logits.shape[1]:
        return pad(grad_logits, (0, padding))
    return grad_logits


# The output head, run on targets only and in chunks, so that the full matrix of logits never exists.


# Logits per chunk: what stays near a CPU's cache, and what keeps a GPU busy.
CHUNK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 28}
# Logits whose gradients are kept for backward rather than worked out again. On a GPU that is one chunk.
KEPT_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 28}
# A chunk's rows are a multiple of this, which fills the tiles of a GPU's matrix kernels.
_MIN_CHUNK_ROWS = 256
# A GPU's fast matrix kernels need rows of logits that start on a multiple of 16 bytes, and do best on 128.
_VOCABULARY_MULTIPLE = {"cpu": 1, "cuda": 64}
# A chunk's weight gradient is summed before any loss scale can shrink it, so fp16 needs room of its own.
_HEADROOM = 64
NOTHING = torch.empty(0)


@dataclass(frozen=True)
class HeadRequest:
    """What to compute: the labels' log-probabilities, or only their sum; and whether to describe the logits too."""

    labels: torch.Tensor
    transform: LogitTransform
    summed: bool
    details: bool
    fused: FusedSoftmax | None = None
    divergence: "Divergence | None" = None


class HeadOutput(NamedTuple):
    """What the head gives.

    `logprobs` and `divergences` are [targets] or scalars, and `predictions` and `mean_logits` [targets]. `outputs` is
    a classifier's [targets, outputs]. What was not asked for is empty.
    """

    logprobs: torch.Tensor
    predictions: torch.Tensor
    mean_logits: torch.Tensor
    divergences: torch.Tensor = NOTHING
    outputs: torch.Tensor = NOTHING


def install(head: nn.Linear) -> None:
    """Make the head's `forward` score targets, so that an engine's hooks gather its weight once, around all chunks."""
    head.forward = partial(_forward, head)  # type: ignore[assignment]


def _forward(head: nn.Linear, hidden: torch.Tensor, request: HeadRequest) -> HeadOutput:
    return score_targets(hidden, head.weight, head.bias, request)


def score_targets(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, request: HeadRequest
) -> HeadOutput:
    """Apply a linear head to `hidden`, which is [targets, width]."""
    dtype = compute_dtype(hidden, weight)
    with torch.autocast(hidden.device.type, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        inputs = (hidden.to(dtype), weight.to(dtype), bias, request, torch.is_grad_enabled())
        if request.divergence is None:
            return HeadOutput(*_ChunkedHead.apply(*inputs))
        from unbroken.models.fast.divergence import ChunkedDivergence  # which builds on this module

        logprobs, divergences = ChunkedDivergence.apply(*inputs)
        return HeadOutput(logprobs, NOTHING, NOTHING, divergences)


def compute_dtype(hidden: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def chunk_rows(vocabulary: int, device_type: str) -> int:
    """How many targets the head takes at a time."""
    return _MIN_CHUNK_ROWS * max(1, CHUNK_LOGITS[device_type] // vocabulary // _MIN_CHUNK_ROWS)


def padded_vocabulary(vocabulary: int, device_type: str) -> int:
    return vocabulary + -vocabulary % _VOCABULARY_MULTIPLE[device_type]


class _ChunkedHead(torch.autograd.Function):
    """Computes the labels' log-probabilities and their gradients, one chunk of rows at a time.

    A sum's gradient is known up to one factor, so it is taken in the same pass and scaled in backward. Separate
    log-probabilities each get a factor of their own. The last rows' `grad_logits` are kept until it is known, and
    backward computes the logits of the others again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        request: HeadRequest,
        train: bool,
    ) -> tuple[torch.Tensor, ...]:
        head = HeadInputs(hidden, weight, bias, request)
        described = len(hidden) if request.details else 0
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        predictions = request.labels.new_empty(described)
        mean_logits = logprobs.new_empty(described)
        ctx.request = request
        ctx.kept = {}
        ctx.gradients = Gradients(head, ctx.needs_input_grad) if train and request.summed else None
        first_kept = len(hidden) - KEPT_LOGITS[hidden.device.type] // len(weight)
        for rows in head.chunks():
            keeps = train and rows.start >= first_kept
            chunk = head.softmax(rows, request.details, gradient=keeps or ctx.gradients is not None)
            logprobs[rows] = chunk.logprobs
            if chunk.predictions is not None and chunk.mean_logits is not None:
                predictions[rows] = chunk.predictions
                mean_logits[rows] = chunk.mean_logits
            if ctx.gradients:
                ctx.gradients.add(head, rows, chunk.grad_logits)
            elif keeps:
                ctx.kept[rows.start] = chunk
            del chunk  # or it would be held while the next is made
        ctx.mark_non_differentiable(predictions, mean_logits)
        if request.summed:
            return logprobs.sum(), predictions, mean_logits
        ctx.save_for_backward(hidden, weight, bias)
        return logprobs, predictions, mean_logits

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.request.summed:
            gradients = ctx.gradients
            ctx.gradients = None
            return *gradients.times(-upstream), None, None
        hidden, weight, bias = ctx.saved_tensors
        head = HeadInputs(hidden, weight, bias, ctx.request)
        gradients = Gradients(head, ctx.needs_input_grad)
        for rows in head.chunks()[::-1]:  # which frees what was kept before any more is made
            chunk = ctx.kept.pop(rows.start, None) or head.softmax(rows, details=False, gradient=True)
            gradients.add(head, rows, chunk.grad_logits, upstream[rows, None])
            del chunk
        return *gradients.times(upstream.new_full((), -1)), None, None


class HeadInputs:
    """The inputs of one call, with the vocabulary padded to a size that the device's matrix kernels take."""

    def __init__(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, request: HeadRequest
    ) -> None:
        self.vocabulary = len(weight)
        if padding := padded_vocabulary(len(weight), hidden.device.type) - len(weight):
            weight = pad(weight, (0, 0, 0, padding))
            bias = None if bias is None else pad(bias, (0, padding))
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.request = request

    def chunks(self) -> list[slice]:
        size = chunk_rows(self.vocabulary, self.hidden.device.type)
        return [slice(start, start + size) for start in range(0, len(self.hidden), size)]

    def softmax(self, rows: slice, details: bool, gradient: bool) -> SoftmaxChunk:
        raw = linear(self.hidden[rows], self.weight, self.bias)
        wanted = Wanted(self.vocabulary, self.request.transform, details, gradient)
        return (self.request.fused or plain_softmax)(raw, self.request.labels[rows], wanted)


class Gradients:
    """The gradients of the hidden states, the weight and the bias, gathered chunk by chunk in fp32."""

    def __init__(self, head: HeadInputs, needed: tuple[bool, ...]) -> None:
        self._dtype = head.hidden.dtype
        self._lengths = (len(head.hidden), head.vocabulary, head.vocabulary)
        shapes = (head.hidden.shape, head.weight.shape, head.weight.shape[:1])
        # The first chunk overwrites the sums, which saves a pass to clear them and one to read them.
        allocate = head.hidden.new_empty if len(head.hidden) else head.hidden.new_zeros
        self._started = False
        self._sums = [
            allocate(shape, dtype=torch.float32) if wanted else None
            for shape, wanted in zip(shapes, needed[:3], strict=True)
        ]

    def add(
        self, head: HeadInputs, rows: slice, grad_logits: torch.Tensor | None, factors: torch.Tensor | None = None
    ) -> None:
        """Add a chunk's part. The rows' `factors` scale the narrow side of each product, and never the logits."""
        of_hidden, of_weight, of_bias = self._sums
        assert grad_logits is not None
        if factors is None:
            factors = grad_logits.new_ones((len(grad_logits), 1), dtype=torch.float32)
        if of_hidden is not None:
            torch.mul(grad_logits @ head.weight, factors, out=of_hidden[rows])
        factors = factors / _HEADROOM
        if of_bias is not None:
            self._add_product(of_bias[None], factors.T.to(self._dtype), grad_logits, fused=False)
        if of_weight is not None:
            hidden = (head.hidden[rows] * factors).to(self._dtype)
            self._add_product(of_weight, grad_logits.T, hidden, fused=head.request.fused is not None)
        self._started = True

    def _add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, fused: bool) -> None:
        beta = int(self._started)
        if self._dtype == torch.float32:
            total.addmm_(left, right, beta=beta, alpha=_HEADROOM)
        elif fused and _adds_into_fp32(total.device, self._dtype):
            torch.addmm(total, left, right, torch.float32, beta=beta, alpha=_HEADROOM, out=total)
        elif self._started:
            total.add_(left @ right, alpha=_HEADROOM)
        else:
            total.copy_(left @ right).mul_(_HEADROOM)

    def times(self, factor: torch.Tensor) -> list[torch.Tensor | None]:
        """Scale the sums, drop the padding and cast, all in one pass."""
        gradients: list[torch.Tensor | None] = []
        for total, length in zip(self._sums, self._lengths, strict=True):
            if total is not None:
                total = total[:length]
                result = total if self._dtype == torch.float32 else torch.empty_like(total, dtype=self._dtype)
                total = torch.mul(total, factor, out=result)
            gradients.append(total)
        return gradients


@cache
def _adds_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether torch adds a half-precision product straight into an fp32 sum on this device.

    Only cuBLAS can, and some releases of torch refuse a sum whose dtype is not the factors'.
    """
    total = torch.zeros((8, 8), dtype=torch.float32, device=device)
    factor = torch.zeros((8, 8), dtype=dtype, device=device)
    try:
        torch.addmm(total, factor, factor, torch.float32, out=total)
    except RuntimeError:
        return False
    return True
