"""How blocks and the head are compiled. Every private name that this takes from other libraries is in this file."""

import logging
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.utils.output_capturing import _active_collector

from unbroken.errors import summarise
from unbroken.models.attention import Layout
from unbroken.models.skeleton import blocks

log = logging.getLogger(__name__)

_ROUTER_LOGITS = "router_logits"


class Compiled:
    """Calls functions through Inductor. The start-up check cannot try every form of a call, so a form may still fail.

    That form then runs eagerly. Forms are told apart by whether they record gradients, so that a block which is
    recomputed runs as it did the first time.

    Attributes:
        failures: Why each such form runs eagerly.
    """

    def __init__(self, dynamic: bool | None = None) -> None:
        # Dynamo keeps graphs by code object, eight at most. With a copy, one model never uses up another's.
        own_copy = FunctionType(_call.__code__.replace(), _call.__globals__)
        self._compiled = compile_function(own_copy, dynamic)
        self.failures: dict[bool, str] = {}

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.exc import TorchDynamoException
        from torch._functorch import config

        form = torch.is_grad_enabled()
        if form not in self.failures:
            try:
                # Under ZeRO-3 a saved view would keep its weight gathered, and DDP would cut a block at its buckets.
                with config.patch(recompute_views=True), torch._dynamo.config.patch(optimize_ddp=False):
                    return self._compiled(function, *args, **kwargs)
            except TorchDynamoException as error:
                self.failures[form] = summarise(error)
                log.warning("Part of the model runs eagerly, because compiling it failed: %s", self.failures[form])
        return function(*args, **kwargs)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def compile_function(function: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    from torch._inductor import list_options

    options = {
        # Dropout then draws the masks that it draws eagerly, so compiling does not change the run.
        "fallback_random": True,
        # Without this, kernels that add in different orders are chosen between by timing them.
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        # This fusion holds for some lengths only, so it would bring a second compilation.
        "triton.mix_order_reduction": False,
    }
    known = set(list_options())
    return torch.compile(function, dynamic=dynamic, options={k: v for k, v in options.items() if k in known})


def mark_varying(tensor: torch.Tensor, dim: int = 0) -> None:
    """Tell the compiler that this size changes from call to call."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


class BlockCompiler:
    """Compiles a model's blocks. Blocks that are alike share one graph, in which only the number of tokens varies."""

    def __init__(self, packed: bool) -> None:
        self.compiled = Compiled(dynamic=None if packed else True)

    def install(self, model: PreTrainedModel) -> None:
        if getattr(model.config.get_text_config(), "_experts_implementation", None) == "auto":
            model.set_experts_implementation("grouped_mm")  # what "auto" chooses for training, by asking the GPU
        for block in blocks(model):
            self._install(block)

    def _install(self, block: nn.Module) -> None:
        forward = block.forward
        trains = any(parameter.requires_grad for parameter in block.parameters())

        def compiled_forward(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(layout := kwargs.get("layout"), Layout):
                return self._call(forward, *args, **kwargs)
            hidden, *others = args or (kwargs.pop("hidden_states"),)
            if trains and torch.is_grad_enabled() and not hidden.requires_grad:
                hidden = hidden.detach().requires_grad_()  # or the first block over frozen layers would differ
            _mark_tokens(layout, [hidden, others, kwargs])
            return self._call(forward, hidden, *others, **kwargs)

        block.forward = compiled_forward

    def _call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """transformers collects a router's logits in a context variable, and reading one would break the graph.

        So the block gets a plain list of its own. It is empty for every block, and when the block is recomputed.
        """
        collector = _active_collector.get()
        collected: dict[str, list[torch.Tensor]] = {_ROUTER_LOGITS: []}
        _active_collector.compiling, _active_collector.global_var = True, collected
        try:
            output = self.compiled(forward, *args, **kwargs)
        finally:
            _active_collector.compiling, _active_collector.global_var = False, None
        if collector and _ROUTER_LOGITS in collector:
            collector[_ROUTER_LOGITS] += collected[_ROUTER_LOGITS]
        return output


def _mark_tokens(layout: Layout, inputs: list[Any]) -> None:
    """Mark the first dimension of each input that is as long as the pack. Widths come after it, and stay fixed."""
    mark_varying(layout.spans)
    mark_varying(layout.indices)
    tokens = sum(layout.lengths)
    for tensor in tree_leaves(inputs):
        if isinstance(tensor, torch.Tensor) and tokens in tensor.shape:
            mark_varying(tensor, tensor.shape.index(tokens))
