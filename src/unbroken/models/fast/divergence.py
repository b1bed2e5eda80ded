"""The divergence of a model's next-token distribution from another's, a few targets at a time.

Neither model's whole logits exist: the other model hands over its last hidden states and its head.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from unbroken.errors import UserError
from unbroken.models.fast.head import Gradients, HeadInputs, HeadRequest, LogitTransform, shaped_like

# The logits that are in fp32 at a time, several times over: what stays in a CPU's cache, and what keeps a GPU busy.
BLOCK_LOGITS = {"cpu": 1 << 18, "cuda": 1 << 25}

Weights = tuple[float, float] | tuple[torch.Tensor, torch.Tensor]


class Distribution(NamedTuple):
    """A frozen model's distribution at each target, as the inputs of its head. Without a `weight`, as its logits."""

    hidden: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    transform: LogitTransform = LogitTransform()

    def raw_logits(self, rows: slice) -> torch.Tensor:
        """Return a new tensor, to which `transform` has yet to be applied."""
        if self.weight is None:
            return self.hidden[rows].clone()
        return linear(self.hidden[rows].to(self.weight.dtype), self.weight, self.bias)


@dataclass(frozen=True)
class Divergence:
    """What to compute at each target: `(1 - sft_share) D + sft_share NLL`, where D is TRL's generalised divergence.

    Only the ids that both vocabularies have count in D, so one may be padded further than the other.

    Attributes:
        beta: At 0, D is KL(other || own), and at 1 KL(own || other). Between, it is Jensen-Shannon's, from a mixture
            with this share of the other.
        temperature: What both models' logits are divided by in D.
    """

    other: Distribution
    beta: float = 0.0
    temperature: float = 1.0
    sft_share: float = 0.0


def plain_divergence(logits: torch.Tensor, logprobs: torch.Tensor, divergence: Divergence) -> torch.Tensor:
    """Return [targets] from whole logits, for a model that takes the plain path."""
    theirs = divergence.other.transform.applied_in_place(divergence.other.raw_logits(slice(None)).float())
    shared = min(logits.shape[1], theirs.shape[1])
    own = (logits[:, :shared] / divergence.temperature).log_softmax(-1)
    other = (theirs[:, :shared] / divergence.temperature).log_softmax(-1)
    beta = divergence.beta
    if beta in (0, 1):
        first, second = (own, other) if beta else (other, own)
        values = (first.exp() * (first - second)).sum(-1)
    else:
        mixture = torch.logaddexp(own + math.log(1 - beta), other + math.log(beta))
        values = (beta * other.exp() * (other - mixture) + (1 - beta) * own.exp() * (own - mixture)).sum(-1)
    return (1 - divergence.sft_share) * values - divergence.sft_share * logprobs


class ChunkedDivergence(torch.autograd.Function):
    """Gives the labels' log-probabilities and the divergences. As in the head, a sum takes one pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        request: HeadRequest,
        train: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        head = HeadInputs(hidden, weight, bias, request)
        share = _asked(head).sft_share
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        divergences = torch.empty_like(logprobs)
        ctx.set_materialize_grads(False)
        ctx.gradients = Gradients(head, ctx.needs_input_grad) if train and request.summed else None
        for rows in head.chunks():
            weights = (1 - share, share) if ctx.gradients else None
            logprobs[rows], divergences[rows], grad_logits = _chunk(head, rows, weights)
            if grad_logits is not None:
                ctx.gradients.add(head, rows, grad_logits)
            del grad_logits  # or it would be held while the next is made
        divergences = (1 - share) * divergences - share * logprobs
        if request.summed:
            return logprobs.sum(), divergences.sum()
        ctx.request = request
        ctx.save_for_backward(hidden, weight, bias)
        return logprobs, divergences

    @staticmethod
    def backward(
        ctx: Any, of_logprobs: torch.Tensor | None, of_divergences: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        if gradients := ctx.gradients:
            ctx.gradients = None
            # Only torch's DDP gives an output that no loss has used a gradient, of zero. So only it waits for the GPU.
            if of_divergences is None or (of_logprobs is not None and of_logprobs.item()):
                raise UserError("Beside a summed divergence, logprobs cannot be trained on. Give it an sft_share.")
            return *gradients.times(of_divergences), None, None
        hidden, weight, bias = ctx.saved_tensors
        head = HeadInputs(hidden, weight, bias, ctx.request)
        share = _asked(head).sft_share
        zeros = hidden.new_zeros(len(hidden), dtype=torch.float32)
        upstream = zeros if of_divergences is None else of_divergences
        of_nll = share * upstream - (zeros if of_logprobs is None else of_logprobs)
        # A row's size goes to the narrow side of the products, where half precision cannot lose it.
        sizes = torch.maximum(upstream.abs(), of_nll.abs()).clamp(min=torch.finfo(torch.float32).tiny)[:, None]
        weights = ((1 - share) * upstream[:, None] / sizes, of_nll[:, None] / sizes)
        gradients = Gradients(head, ctx.needs_input_grad)
        for rows in head.chunks():
            gradients.add(head, rows, _chunk(head, rows, (weights[0][rows], weights[1][rows]))[2], sizes[rows])
        return *gradients.times(zeros.new_ones(())), None, None


def _asked(head: HeadInputs) -> Divergence:
    assert head.request.divergence is not None
    return head.request.divergence


def _chunk(
    head: HeadInputs, rows: slice, weights: Weights | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return the rows' log-probabilities, their D, and the gradient of `weights` times D and NLL by the raw logits."""
    raw = linear(head.hidden[rows], head.weight, head.bias)
    theirs = _asked(head).other.raw_logits(rows)
    labels = head.request.labels[rows, None]
    logprobs = raw.new_empty(len(raw), dtype=torch.float32)
    divergences = torch.empty_like(logprobs)
    size = max(1, BLOCK_LOGITS[raw.device.type] // head.vocabulary)
    for start in range(0, len(raw), size):
        block = slice(start, start + size)
        own_weights = weights
        if weights and isinstance(weights[0], torch.Tensor):
            own_weights = (weights[0][block], weights[1][block])
        logprobs[block], divergences[block] = _block(head, raw[block], theirs[block], labels[block], own_weights)
    return logprobs, divergences, raw if weights else None


def _block(
    head: HeadInputs, raw: torch.Tensor, theirs: torch.Tensor, labels: torch.Tensor, weights: Weights | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do that for some of a chunk's rows, and leave the gradient in `raw`."""
    asked = _asked(head)
    transform = head.request.transform
    logits = transform.applied_in_place(raw[:, : head.vocabulary].float())
    other = asked.other.transform.applied_in_place(theirs.float())
    shared = min(logits.shape[1], other.shape[1])
    other = _log_softmax(other[:, :shared], asked.temperature)
    whole = logits.log_softmax(-1)
    logprobs = whole.gather(1, labels).squeeze(1)
    is_the_same = asked.temperature == 1 and shared == head.vocabulary
    needs_whole = weights is not None and (isinstance(weights[1], torch.Tensor) or weights[1] > 0)
    if is_the_same:
        own = whole.clone() if needs_whole else whole
    else:
        own = _log_softmax(logits[:, :shared], asked.temperature)
    divergences, gradient = _with_gradient(own, other, asked.beta)
    if weights is None:
        return logprobs, divergences

    if isinstance(weights[0], torch.Tensor) or weights[0] != asked.temperature:
        gradient.mul_(weights[0] / asked.temperature)
    if needs_whole:
        of_nll = whole.exp_().scatter_add_(1, labels, whole.new_full(labels.shape, -1)).mul_(weights[1])
        of_nll[:, :shared] += gradient
        gradient = of_nll
    transform.backward_in_place(gradient, logits[:, : gradient.shape[1]])
    raw.copy_(shaped_like(raw, gradient))
    return logprobs, divergences


def _log_softmax(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _with_gradient(own: torch.Tensor, other: torch.Tensor, beta: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return D and its gradient by the logits of `own`. Both arguments are log-probabilities, and are overwritten."""
    if beta == 0:
        theirs = other.exp()
        divergences = other.sub_(own).mul_(theirs).sum(-1)
        return divergences, own.exp_().sub_(theirs)
    of_theirs: torch.Tensor | float = 0.0
    target = other
    if beta < 1:
        target = torch.logaddexp(own + math.log(1 - beta), other + math.log(beta))
        of_theirs = beta * other.exp().mul_(other.sub_(target)).sum(-1)
    # For KL(q || m) that is q (log q - log m - KL). The mixture's own change with q cancels between the two halves.
    terms = target.neg_().add_(own)
    ours = own.exp_()
    of_ours = terms.mul_(ours).sum(-1)
    gradient = terms.addcmul_(ours, of_ours[:, None], value=-1)
    if beta == 1:
        return of_ours, gradient
    return of_theirs + (1 - beta) * of_ours, gradient.mul_(1 - beta)
