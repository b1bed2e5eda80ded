"""The self-check: a way to run a model is used only if it gives the values and gradients of the plain way.

It scores a made-up pack both ways on a stand-in for the model, and compares. Whether the model can take the fast path
at all is tried on a small copy, on the CPU. Each kernel is then tried by a `Probe`, at the model's real width and on
the rank's own device. Nothing here makes a collective call, so whatever fails leaves the ranks free to agree on going
without it.
"""

import gc
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.data.load.pack import IGNORE, Pack, Sequence, completions, next_tokens, pack
from unbroken.errors import summarise
from unbroken.models.build.freeze import keep_only_the_text
from unbroken.models.build.head import has_a_head, output_layer
from unbroken.models.build.meta_model import (
    Architecture,
    blocks,
    has_dropout,
    layer_types,
    materialise,
    pooling_of,
    rope_depends_on_length,
)
from unbroken.models.build.start import StartingModel
from unbroken.models.lora.names import base_name
from unbroken.models.parallel import UNDIVIDED, Parallel
from unbroken.models.scorer import Scorer
from unbroken.models.self_check.compare import Tensors, disagreement, leak
from unbroken.models.self_check.operators import attention_reason, grouped_reason
from unbroken.models.self_check.stand_ins import VOCABULARY, fill_at_random, make_errors_show, shrunk
from unbroken.models.transformers_internals import can_replace_attention
from unbroken.models.transforms import Kernels, Recipe

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# Examples then span a kernel's chunks, and a plain Mamba layer, which writes out each chunk's scores, still fits.
_MOST_RECURRENT_TOKENS = 1024
_ADAPTERS_PART = re.compile(r"\.(lora_\w+|modules_to_save)\..*")
_EXPERTS_NUMBER = re.compile(r"(?<=experts\.)\d+")


def why_not_fast(architecture: Architecture, max_length: int) -> str | None:
    """Why this model must take the plain path, or None if the fast path gives its own values and gradients."""
    if rope_depends_on_length(architecture.config.get_text_config(), max_length):
        return "its rotary embedding depends on the length of the batch"
    return _reason_from(partial(_compare_paths, architecture, max_length), _CPU, "a small copy of it")


def unused_parameters(start: StartingModel, max_length: int) -> frozenset[str]:
    """Name the parameters that would train, but that text never reaches, such as a vision tower's.

    No engine can tell them from those whose gradient is zero, and weight decay would shrink them at every step.
    """
    try:
        model = _small_copy(start.architecture, max_length).meta_model().eval()
        model.set_experts_implementation("eager")  # which takes any width
        for parameter in model.parameters():
            materialise(parameter, _CPU)
        _, gradients = _scored(Scorer(model.requires_grad_(True), Recipe(fast=False)), start.saved_as.masked)
    except Exception as error:  # an unknown architecture may raise anything, and still trains
        log.warning("Weight decay applies to any parameter that is never used, too: %s", summarise(error))
        return frozenset()
    reached = {_kind_of(name) for name, gradient in gradients.items() if gradient is not None}
    unreached = set(map(_kind_of, gradients)) - reached
    trained = (name for name, parameter in start.meta_model().named_parameters() if parameter.requires_grad)
    return frozenset(name for name in trained if _kind_of(name) in unreached)


def _reason_from(comparison: Callable[[], str | None], device: torch.device, subject: str = "it") -> str | None:
    """An unknown architecture, an old GPU or a missing compiler can raise anything, and the plain way still trains."""
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return comparison()
    except Exception as error:
        if isinstance(error, NotImplementedError) and device is _CPU:  # the fast path's own word on what it lacks
            return summarise(error)
        return f"{subject} failed with {type(error).__name__}: {summarise(error)}"


def _compare_paths(architecture: Architecture, max_length: int) -> str | None:
    torch.default_generator.manual_seed(0)
    small = _small_copy(architecture, max_length)
    model = small.build(attn_implementation="eager", experts_implementation="eager").eval()
    if not isinstance(output_layer(model), nn.Linear):
        return "its output head is not one linear layer"
    if not can_replace_attention(model):
        return "its attention cannot be replaced"
    if small.is_wrapped:
        keep_only_the_text(model)
    make_errors_show(model)

    # The plain path comes first, since the fast one changes the model.
    plain = _as_two_tensors(model, *_scored(Scorer(model, Recipe(fast=False)), small.masked))
    scorer = Scorer(model, Recipe(fast=True))
    fast = _as_two_tensors(model, *_scored(scorer, small.masked))
    reason = leak(scorer, _small_pack(scorer, small.masked), torch.float32)
    reason = reason or disagreement(fast, plain, torch.float32)
    return reason and f"on a small copy, {reason}"


def _small_copy(architecture: Architecture, max_length: int) -> Architecture:
    pad_token_id = architecture.pad_token_id and 1  # within the small vocabulary
    return replace(architecture, config=shrunk(architecture.config, max_length), pad_token_id=pad_token_id)


def _small_pack(scorer: Scorer, masked: bool) -> Pack:
    """Pack sequences of equal and unequal lengths, and for a causal model a prompt with two completions."""
    rows = np.split(2 + np.arange(61) * 37 % (VOCABULARY // 3), [13, 22, 31, 43, 52])
    if masked:
        sequences = [Sequence(row, np.where(np.arange(len(row)) % 2, row[::-1], IGNORE)) for row in rows]
    else:
        sequences = [*(next_tokens(row, np.arange(len(row)) % 4 > 0) for row in rows[:3]), *completions(*rows[3:])]
    return pack(_for_its_head(sequences, scorer.model), padded=not scorer.fast)


def _for_its_head(sequences: list[Sequence], model: PreTrainedModel) -> list[Sequence]:
    if not has_a_head(model):
        return sequences
    pooling = pooling_of(model)
    return [pooling.sequence(each.tokens, each.prefix, 3 if pooling.is_an_encoder else None) for each in sequences]


def _scored(scorer: Scorer, masked: bool) -> tuple[torch.Tensor, dict[str, torch.Tensor | None]]:
    """Return a small copy's scores, and the gradient of each parameter that trains if it has one."""
    trained = {name: parameter for name, parameter in scorer.model.named_parameters() if parameter.requires_grad}
    logprobs = scorer(_small_pack(scorer, masked)).values
    gradients = torch.autograd.grad(_weighted_sum(logprobs), list(trained.values()), allow_unused=True)
    return logprobs.detach(), dict(zip(trained, gradients, strict=True))


def _as_two_tensors(model: nn.Module, logprobs: torch.Tensor, gradients: dict[str, torch.Tensor | None]) -> Tensors:
    """A narrow model's single gradients are too noisy to be compared one by one."""
    flat = []
    for name, gradient in gradients.items():
        flat.append(torch.zeros(model.get_parameter(name).numel()) if gradient is None else gradient.flatten())
    return {"values": logprobs, "its parameters": torch.cat(flat)}


def _weighted_sum(logprobs: torch.Tensor) -> torch.Tensor:
    """Each target gets a weight of its own, so that a gradient which reaches the wrong one shows."""
    return (logprobs.flatten() * torch.linspace(0.5, 1.5, logprobs.numel(), device=logprobs.device)).sum()


def _kind_of(name: str) -> str:
    """An adapter goes with the weight that it adapts, and an expert with the others of its layer."""
    return _EXPERTS_NUMBER.sub("*", _ADAPTERS_PART.sub(".weight", base_name(name)))


@dataclass(frozen=True)
class Probe:
    """A model at its real width with random weights, in which one block of each kind runs, and a pack to run it on.

    A compiler tunes a graph for the first sizes that it sees, and training then finds this graph in the cache. So a
    run's kernels do not depend on the batch that it happened to start or resume on.

    Attributes:
        meta_model: Makes the model as it trains.
        training: Whether the model trains with its dropout on.
        autocast: Whether the engine holds fp32 weights and computes in `dtype` under autocast.
        tokens: About how many the pack holds, in sequences of up to `max_length`.
        parallel: Groups without processes, under which the model compiles to the graphs that it will train with.
    """

    meta_model: Callable[[], PreTrainedModel]
    masked: bool
    fast: bool
    training: bool
    device: torch.device
    dtype: torch.dtype
    autocast: bool
    tokens: int
    max_length: int
    parallel: Parallel = UNDIVIDED
    tile_tokens: int | None = None

    def unsupported_reason(self, trusted: Kernels, candidate: Kernels) -> str | None:
        """Why `candidate` cannot be used, or None if it gives the values and gradients that `trusted` does."""
        try:
            return _reason_from(partial(self._compare, trusted, candidate), self.device)
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    def _compare(self, trusted: Kernels, candidate: Kernels) -> str | None:
        if candidate.attention != trusted.attention:
            return self._compare_attention(trusted, candidate)
        if candidate.recurrent != trusted.recurrent or candidate.recurrent_packages != trusted.recurrent_packages:
            return self._compare_recurrences(trusted, candidate)
        if candidate.looped_experts != trusted.looped_experts:
            return self._compare_experts(trusted, candidate)
        every_head = candidate.fused_head != trusted.fused_head
        return disagreement(self.run(candidate, every_head), self.run(trusted, every_head), self.dtype)

    def _compare_attention(self, trusted: Kernels, candidate: Kernels) -> str | None:
        if reason := attention_reason(candidate.attention[0], self.device, self.dtype):
            return reason
        if self.training:  # kernels draw different dropout masks, so with dropout on it only has to run
            self.run(candidate)
        without_dropout = replace(self, training=False)
        return disagreement(without_dropout.run(candidate), without_dropout.run(trusted), self.dtype)

    def _compare_recurrences(self, trusted: Kernels, candidate: Kernels) -> str | None:
        if self.tokens > _MOST_RECURRENT_TOKENS:
            return replace(self, tokens=_MOST_RECURRENT_TOKENS).unsupported_reason(trusted, candidate)
        if candidate.recurrent and (leaked := self._leak(candidate)):
            return leaked
        # The reference calls no package, not even one that has passed, so that none is compared with itself.
        plain = replace(trusted, recurrent=False, recurrent_packages=())
        return disagreement(self.run(candidate), self.run(plain), self.dtype)

    def _compare_experts(self, trusted: Kernels, candidate: Kernels) -> str | None:
        # The probe's router sends all tokens to the same experts, so uneven groups are checked by themselves.
        if reason := grouped_reason(self.device, self.dtype):
            return reason
        return disagreement(self.run(candidate), self.run(trusted), self.dtype)

    def _leak(self, kernels: Kernels) -> str | None:
        """Half precision would pass a leak off as rounding, so it is looked for by itself."""
        model = self.meta_model()
        scorer = Scorer(model, Recipe(self.fast, kernels, dtype=self.dtype))
        scorer.train(self.training and not has_dropout(model))
        self._fill(model)
        with torch.autocast(self.device.type, self.dtype, self.autocast, cache_enabled=False):
            return leak(scorer, self.pack(model).to(self.device), self.dtype)

    def run(self, kernels: Kernels, every_head: bool = False) -> Tensors:
        """Score the pack in each way that takes a graph of its own, and return the scores and their gradients.

        With `every_head`, that includes each form of the head's kernel.
        """
        gc.collect()  # the last run's model is full of cycles
        torch.manual_seed(0)
        model = self.meta_model()
        scorer = Scorer(
            model,
            Recipe(
                self.fast,
                kernels,
                recomputed_blocks=len(list(blocks(model))),
                dtype=self.dtype,
                parallel=self.parallel,
                tile_tokens=self.tile_tokens,
            ),
        )
        scorer.train(self.training)
        self._fill(model)
        score = partial(self._score, scorer, self.pack(model).to(self.device))
        results = {"values": score(details=True)}
        if every_head:
            results["values when summed"] = score(summed=True)
        scorer.eval()
        with torch.no_grad():
            results["values without gradients"] = score()
            if every_head:
                results["values in evaluation"] = score(details=True)
            if not self.training and any(hasattr(module, "lora_A") for module in model.modules()):
                # peft takes seconds to import.
                from unbroken.models.lora.layers import adapter_layers, adapter_off

                with adapter_off(list(adapter_layers(model).values())):
                    results["values with the adapter off"] = score()
        if failures := scorer.compile_failures():
            raise RuntimeError(failures[0])
        return results | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    def _score(self, scorer: Scorer, packed: Pack, summed: bool = False, details: bool = False) -> torch.Tensor:
        """Backpropagate a weighted sum of the scores. Return them without their mean, which would hide errors."""
        with torch.autocast(self.device.type, self.dtype, self.autocast, cache_enabled=False):
            logprobs = scorer(packed, summed, details).values
        if logprobs.requires_grad:
            (_weighted_sum(logprobs) / len(packed.labels) ** 0.5).backward()
        if summed:
            return logprobs.detach()
        return logprobs.detach() - logprobs.detach().mean()

    def _fill(self, model: PreTrainedModel) -> None:
        idle = {parameter for block in _skip_repeated_blocks(model) for parameter in block.parameters()}
        fill_at_random(model, idle, self.device, torch.float32 if self.autocast else self.dtype)

    def pack(self, model: PreTrainedModel) -> Pack:
        """Pack sequences of uneven lengths, and for a causal model a prompt with two completions."""
        rng = np.random.default_rng(0)
        vocabulary = model.config.get_text_config().vocab_size
        longest = min(self.max_length, self.tokens // 2)
        rows: list[np.ndarray] = []
        shares = cycle([0.4, 0.3, 0.5, 1.0, 0.7])
        while len(rows) < 4 or sum(map(len, rows)) < self.tokens - longest:
            rows.append(rng.integers(vocabulary, size=max(2, int(next(shares) * longest))))
        if context := self.parallel.context:  # so that the first rank's share has as many tokens, and targets
            rows *= context.size
        if self.masked:
            sequences = [Sequence(row, np.where(np.arange(len(row)) % 4 == 1, row[::-1], IGNORE)) for row in rows]
        else:
            sequences = [*completions(*rows[:3]), *(next_tokens(row, np.ones(len(row), bool)) for row in rows[3:])]
        return pack(_for_its_head(sequences, model), padded=not self.fast)


def _skip_repeated_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Make each block that is like an earlier one hand on what the block before it returned, and list those."""
    types = layer_types(model.config.get_text_config())
    latest: list[Any] = [None]
    kinds = set()
    skipped = []
    for block, layer_type in zip(blocks(model), cycle(types)):
        parameters = [(name, p.shape, p.requires_grad) for name, p in block.named_parameters()]
        switches = [value for module in block.modules() for value in vars(module).values() if isinstance(value, bool)]
        kind = (type(block), layer_type, *parameters, *switches)
        if kind in kinds:
            block.forward = lambda *_, **__: latest[0]
            skipped.append(block)
        else:
            block.register_forward_hook(lambda _, __, output: latest.__setitem__(0, output))
        kinds.add(kind)
    return skipped
