"""The one module that engines shard and objectives call: a pack in, its targets' scores out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.data.load.pack import Pack
from unbroken.models import attention, nf4
from unbroken.models.attention import exchange
from unbroken.models.build.head import has_a_head
from unbroken.models.build.meta_model import expert_layers, experts_for_a_token, first_position, router_weight
from unbroken.models.fast.compiled import Compiled
from unbroken.models.fast.divergence import Distribution, Divergence, plain_divergence
from unbroken.models.fast.head import NOTHING, FusedSoftmax, HeadOutput, HeadRequest, LogitTransform, compute_dtype
from unbroken.models.fast.mixers import mixers
from unbroken.models.fast.pooled import pooled_outputs
from unbroken.models.parallel import RankGroup
from unbroken.models.parallel.context_parallel import ContextShare
from unbroken.models.routing import Routing, expert_loads, has_balancing_loss, token_uses
from unbroken.models.transforms import Recipe, transform


class Scores(NamedTuple):
    """The scorer's output. It is a tuple because DeepSpeed finds a module's outputs only inside tuples and dicts.

    Attributes:
        logprobs: [targets] in fp32, or their sum if that was asked for.
        predictions: [targets] The likeliest token; empty unless details were asked for.
        mean_logits: [targets] The mean over the vocabulary; likewise.
        divergences: Like `logprobs`: the values of a `Divergence`, if one was asked for. There are then no details.
        outputs: [sequences, outputs] in fp32, from a model with a head. It gives none of the above.
        router_loss: A mixture of experts' balancing loss, times its coefficient, when training.
    """

    logprobs: torch.Tensor
    predictions: torch.Tensor
    mean_logits: torch.Tensor
    divergences: torch.Tensor
    outputs: torch.Tensor
    router_loss: torch.Tensor | None

    @property
    def values(self) -> torch.Tensor:
        """What any model gives, for the checks that take any."""
        return self.outputs if self.outputs.ndim == 2 else self.logprobs


class Scorer(nn.Module):
    """Transforms and wraps a model. The fast path takes packs laid end to end; the plain path takes padded ones.

    Attributes:
        has_router_loss: Whether the model has a balancing loss with a coefficient.
        routing: The parts of that loss in the last forward.
        borrows_weights: Whether its weights last only for a forward, as those do that an engine gathers.
    """

    def __init__(self, model: PreTrainedModel, recipe: Recipe) -> None:
        super().__init__()
        self.fast = recipe.fast
        self.kernels = recipe.kernels
        self._context = recipe.parallel.context
        self._real_tokens: int | None = None
        config = model.config.get_text_config()
        self._transform = LogitTransform.of(config)
        self._router_weight = router_weight(config)
        self._top_k = experts_for_a_token(config)
        self.has_router_loss = bool(self._router_weight) and has_balancing_loss(model)
        self.routing: Routing | None = None
        self._expert_layers = expert_layers(model) if self.fast else []  # padding would count in their loads
        self._softmax = FusedSoftmax() if self.kernels.fused_head else None
        self.has_a_head = has_a_head(model)
        self.borrows_weights = False
        self._has_token_types = getattr(config, "type_vocab_size", 0) > 1
        self._pad_token_id = getattr(config, "pad_token_id", None)
        self.model = transform(model, recipe)
        if self.fast:
            head = model.get_output_embeddings()
            self._head_name = next((name for name, module in model.named_modules() if module is head), "")
            self._first_position = first_position(model)
            self._chunk_size = attention.chunk_size(config)
            self._has_mixers = bool(mixers(model))
            self._scales_by_position = any(hasattr(module, "scales_by_position") for module in model.modules())

    def compile_failures(self) -> list[str]:
        """Why any part that was to be compiled has run eagerly."""
        parts: list[Compiled] = []
        if self._softmax:
            parts += self._softmax.forms.values()
        if self.kernels.compiled_blocks:
            parts.append(self.model.block_compiler.compiled)
        if self.kernels.fused_nf4:
            parts.append(nf4.fused_kernel())
        return [reason for part in parts for reason in part.failures.values()]

    def forward(
        self,
        pack: Pack,
        summed: bool = False,
        details: bool = False,
        divergence: Divergence | None = None,
        teaches: bool = False,
    ) -> Scores | Distribution:
        """A model that `teaches` gives its distribution instead. That takes a forward too, for the engines' hooks."""
        self.model.recomputation.is_for_a_long_example = pack.is_long
        if teaches:
            return self._distribution(pack)
        request = HeadRequest(pack.labels, self._transform, summed, details, self._softmax, divergence)
        if self._context is None:
            scores, aux_loss = self._run(pack, request, partial(token_uses, pack))
        else:
            scores, aux_loss = self._run_a_share(pack, request, self._context)
        if not torch.is_grad_enabled():
            return Scores(*scores, None)
        return Scores(*scores, self.router_loss(self.routing.choices) if self.routing else aux_loss)

    def _run(
        self, pack: Pack, request: HeadRequest, uses: Callable[[], torch.Tensor]
    ) -> tuple[HeadOutput, torch.Tensor | None]:
        """Score the targets and set `routing`. A router of another kind gives its own balancing loss instead."""
        if self.has_a_head:
            return HeadOutput(NOTHING, NOTHING, NOTHING, outputs=self._outputs(pack).float()), None
        options: dict[str, Any] = {"use_cache": False}
        if self.has_router_loss:
            options["output_router_logits"] = True
        self.routing = None
        scores, output = (self._fast if self.fast else self._plain)(pack, request, options)
        if not self.has_router_loss or not getattr(output, "router_logits", None):
            return scores, None
        if output.router_logits[0].shape[:-1].numel() != pack.tokens.numel():
            return scores, self._router_weight * output.aux_loss
        self.routing = Routing.of(output.router_logits, self._top_k, uses())
        return scores, None

    def _run_a_share(
        self, pack: Pack, request: HeadRequest, group: RankGroup
    ) -> tuple[HeadOutput, torch.Tensor | None]:
        """Run this rank's tokens, and join the ranks' results into those of the whole pack."""
        exchange.use_group(group.process_group)
        share = ContextShare(pack, group)
        self._real_tokens = share.real_tokens
        request = replace(request, labels=share.pack.labels)
        scores, aux_loss = self._run(share.pack, request, lambda: share.own(token_uses(pack)))
        if self.routing:
            self.routing = Routing(*map(group.sum, self.routing))
        if aux_loss is not None:
            aux_loss = group.sum(aux_loss) / group.size
        given = ["logprobs"]
        if self.has_a_head:
            given = ["outputs"]
        elif request.divergence:
            given += ["divergences"]
        elif request.details:
            given += ["predictions", "mean_logits"]
        return scores._replace(**{name: share.joined(getattr(scores, name)) for name in given}), aux_loss

    def _distribution(self, pack: Pack) -> Distribution:
        """Under context parallelism it is that of this rank's targets, which are the same in both models."""
        if not self.fast:
            return Distribution(self._logits(pack, {"use_cache": False})[0])
        if self._context:
            exchange.use_group(self._context.process_group)
            pack = ContextShare(pack, self._context).pack
        hidden, _ = self._hidden(pack, {"use_cache": False})
        head = self.model.get_submodule(self._head_name)
        dtype = compute_dtype(hidden, head.weight)
        weight = head.weight.to(dtype, copy=self.borrows_weights)
        bias = None if head.bias is None else head.bias.to(dtype, copy=self.borrows_weights)
        return Distribution(hidden, weight, bias, self._transform)

    def _outputs(self, pack: Pack) -> torch.Tensor:
        inputs: dict[str, Any] = {}
        if self._has_token_types and pack.token_types is not None:
            inputs["token_type_ids"] = pack.token_types
        if self.fast:
            return pooled_outputs(self.model, pack, inputs | self._packed(pack) | {"use_cache": False})
        real = _real(pack)
        tokens = pack.tokens.masked_fill(~real, self._pad_token_id or 0)  # which a decoder's head looks for
        return self.model(input_ids=tokens, attention_mask=real.long(), **inputs).logits

    def router_loss(self, choices: torch.Tensor) -> torch.Tensor:
        """Return the last forward's part of the balancing loss of a batch that chose each expert so often."""
        assert self.routing is not None
        return self._router_weight * self.routing.loss(choices, self._top_k)

    def expert_loads(self) -> torch.Tensor | None:
        return expert_loads(self._expert_layers, self._real_tokens)

    def _layout(self, pack: Pack) -> attention.Layout:
        device = pack.tokens.device
        layout = attention.Layout.of(pack.lengths, pack.prefixes, device, self.kernels.attention)
        if self._chunk_size:
            layout = replace(layout, chunks=layout.cut(self._chunk_size))
        if self._scales_by_position:
            layout = replace(layout, positions=pack.positions[0].clone())
        if self._has_mixers:
            layout = replace(layout, sequences=attention.Sequences.of(pack.lengths, pack.prefixes, device))
        if self._context:
            layout = replace(layout, context=(self._context.size, self._context.rank))
        return layout

    def _packed(self, pack: Pack) -> dict[str, Any]:
        positions = pack.positions + self._first_position
        return {"input_ids": pack.tokens, "position_ids": positions, "layout": self._layout(pack)}

    def _fast(self, pack: Pack, request: HeadRequest, options: dict[str, Any]) -> tuple[HeadOutput, Any]:
        hidden, output = self._hidden(pack, options)
        return self.model.get_submodule(self._head_name)(hidden, request), output

    def _hidden(self, pack: Pack, options: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        with self._head_tapped() as tap:
            output = self.model(**self._packed(pack), target_rows=pack.target_rows, **options)
        return tap.hidden.flatten(0, 1).index_select(0, pack.target_rows), output

    def _plain(self, pack: Pack, request: HeadRequest, options: dict[str, Any]) -> tuple[HeadOutput, Any]:
        logits, output = self._logits(pack, options)
        logits = logits.float()
        if request.divergence:
            logprobs = -nn.functional.cross_entropy(logits, pack.labels, reduction="none")
            values = (logprobs, plain_divergence(logits, logprobs, request.divergence))
            logprobs, divergences = (each.sum() if request.summed else each for each in values)
            return HeadOutput(logprobs, NOTHING, NOTHING, divergences), output
        logprobs = -nn.functional.cross_entropy(logits, pack.labels, reduction="sum" if request.summed else "none")
        described = logits.detach()[: None if request.details else 0]
        return HeadOutput(logprobs, described.argmax(-1), described.mean(-1)), output

    def _logits(self, pack: Pack, options: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        output = self.model(input_ids=pack.tokens, attention_mask=_real(pack).long(), **options)
        return output.logits.flatten(0, 1).index_select(0, pack.target_rows), output

    @contextmanager
    def _head_tapped(self) -> Iterator["_Tap"]:
        """Let the model run its own forward, whatever it does before the head, but stop short of the logits."""
        head = self.model.get_submodule(self._head_name)
        tap = _Tap()
        self.model.set_submodule(self._head_name, tap)
        try:
            yield tap
        finally:
            self.model.set_submodule(self._head_name, head)


def _real(pack: Pack) -> torch.Tensor:
    """Return which of a padded pack's tokens are not padding."""
    real = pack.positions > 0
    real[:, 0] = True
    return real


class _Tap(nn.Module):
    hidden: torch.Tensor

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        self.hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))
