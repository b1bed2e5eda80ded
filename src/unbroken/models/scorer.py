"""The one module that engines shard and objectives call: a pack in, its targets' log-probabilities out."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from unbroken.data.pack import Pack
from unbroken.models import attention
from unbroken.models.head import HeadOutput, LogitTransform, Request, score_targets
from unbroken.models.last_block import TargetsOnly
from unbroken.models.settings import router_weight
from unbroken.models.skeleton import blocks, first_position


class Scores(NamedTuple):
    """A tuple rather than a dataclass, because DeepSpeed finds a module's outputs only inside tuples and dicts.

    Attributes:
        logprobs: [targets] in fp32, or their sum if that was asked for.
        predictions: [targets] The likeliest token; empty unless details were asked for.
        mean_logits: [targets] The mean over the vocabulary; likewise.
        router_loss: A mixture of experts' balancing loss, times its coefficient, when training.
    """

    logprobs: torch.Tensor
    predictions: torch.Tensor
    mean_logits: torch.Tensor
    router_loss: torch.Tensor | None


class Scorer(nn.Module):
    """Wraps a model. The fast path takes packs laid end to end; the plain path takes padded ones."""

    def __init__(self, model: PreTrainedModel, fast: bool, use_kernel: bool = False, compiled: bool = False) -> None:
        super().__init__()
        self.model = model
        self.fast, self.use_kernel = fast, use_kernel
        config = model.config.get_text_config()
        self._transform = LogitTransform.of(config)
        self._router_weight = router_weight(config)
        if fast:
            model.set_attn_implementation(attention.NAME)
            head = model.get_output_embeddings()
            self._head_name = next(name for name, module in model.named_modules() if module is head)
            head.forward = partial(_head_forward, head)
            self._first_position = first_position(model)
        if compiled:
            for block in blocks(model):
                block.forward = torch.compile(block.forward, dynamic=True)
        elif fast:  # a last block that differs from the others would double the time to compile
            TargetsOnly().install(model)

    def checkpoint_activations(self, selective: bool = False) -> None:
        """Recompute each block in backward. Wrapping `forward` keeps the engines' hooks outside, so they fire once."""
        options = {"context_fn": partial(create_selective_checkpoint_contexts, _keeps_costly)} if selective else {}
        for block in blocks(self.model):
            block.forward = partial(_checkpointed, block.forward, options)

    def forward(self, pack: Pack, summed: bool = False, details: bool = False) -> Scores:
        request = Request(pack.labels, self._transform, summed, details)
        routed = bool(self._router_weight) and torch.is_grad_enabled()
        options: dict[str, Any] = {"use_cache": False} | ({"output_router_logits": True} if routed else {})
        scores, output = (self._fast if self.fast else self._plain)(pack, request, options)
        balance = getattr(output, "aux_loss", None) if routed else None
        return Scores(*scores, self._router_weight * balance if isinstance(balance, torch.Tensor) else None)

    def _fast(self, pack: Pack, request: Request, options: dict[str, Any]) -> tuple[HeadOutput, Any]:
        layout = attention.Layout(pack.lengths, pack.prefixes, pack.tokens.device, self.use_kernel)
        positions = pack.positions + self._first_position
        options |= {"layout": layout, "target_rows": pack.target_rows}
        with self._head_tapped() as tap:
            output = self.model(input_ids=pack.tokens, position_ids=positions, **options)
        hidden = tap.hidden.flatten(0, 1).index_select(0, pack.target_rows)
        return self.model.get_submodule(self._head_name)(hidden, request), output

    def _plain(self, pack: Pack, request: Request, options: dict[str, Any]) -> tuple[HeadOutput, Any]:
        real = pack.positions > 0
        real[:, 0] = True
        output = self.model(input_ids=pack.tokens, attention_mask=real.long(), **options)
        logits = output.logits.flatten(0, 1).index_select(0, pack.target_rows).float()
        logprobs = -nn.functional.cross_entropy(logits, pack.labels, reduction="sum" if request.summed else "none")
        described = logits.detach()[: None if request.details else 0]
        return HeadOutput(logprobs, described.argmax(-1), described.mean(-1)), output

    @contextmanager
    def _head_tapped(self) -> Iterator["_Tap"]:
        """Let the model run its own forward, whatever it does before the head, but stop short of the logits."""
        head, tap = self.model.get_submodule(self._head_name), _Tap()
        self.model.set_submodule(self._head_name, tap)
        try:
            yield tap
        finally:
            self.model.set_submodule(self._head_name, head)


class _Tap(nn.Module):
    hidden: torch.Tensor

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        self.hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))


def _head_forward(head: nn.Linear, hidden: torch.Tensor, request: Request) -> HeadOutput:
    """Stands in for the head's `forward`, so that an engine's hooks gather its weight once, around all chunks."""
    return score_targets(hidden, head.weight, head.bias, request)


def _keeps_costly(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Matrix products and attention are nearly all of a block's time, and about half of what it would keep."""
    costly = any(name in str(operation) for name in ("aten.mm.", "aten.addmm.", "_scaled_dot_product", "_varlen_attn"))
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE


def _checkpointed(forward: Any, options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)
