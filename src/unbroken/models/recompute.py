"""Activation checkpointing: a block keeps its input, and runs again in backward."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from unbroken.models.skeleton import blocks
from unbroken.torch_internals import argument_names


def recompute_blocks(model: nn.Module, count: int, selective: bool, offloads: bool) -> None:
    """Recompute the first `count` blocks. By the time that they run again, the later ones have freed their memory.

    Wrapping `forward` keeps the engines' hooks outside, so they fire once.
    """
    options = {}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keeps_costly)
    for block in list(blocks(model))[:count]:
        block.forward = partial(_checkpointed, block.forward, options)
        if offloads:
            block.forward = partial(_with_input_on_host, block.forward)


def _keeps_costly(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep matrix products and attention: nearly all of a block's time, and about half of what it would keep."""
    names = ("aten.mm.", "aten.addmm.", "_scaled_dot_product", "unbroken.attention.", "unbroken.nf4_mm.")
    if not any(name in str(operation) for name in names):
        return CheckpointPolicy.PREFER_RECOMPUTE
    # An operation that is kept draws no random numbers the second time, so any later dropout would get other masks.
    arguments = dict(zip(argument_names(operation), args, strict=False)) | kwargs
    if arguments.get("dropout") or arguments.get("dropout_p"):
        return CheckpointPolicy.PREFER_RECOMPUTE
    return CheckpointPolicy.MUST_SAVE


def _checkpointed(forward: Any, options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)


def _with_input_on_host(checkpointed: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep a recomputed block's hidden states on the host. Its other inputs are shared by all blocks, and stay.

    The copies are in the device's own queue, so the host never waits for them.
    """
    hidden, *others = args or (kwargs.pop("hidden_states"),)
    device = hidden.device
    hidden_id = id(hidden)  # the hooks outlive this call, and must not hold the tensor

    def to_host(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        if id(tensor) != hidden_id:
            return tensor.detach(), False
        return tensor.detach().to("cpu", non_blocking=True, copy=True), True  # such a copy is pinned

    def to_device(saved: tuple[torch.Tensor, bool]) -> torch.Tensor:
        tensor, was_moved = saved
        return tensor.to(device, non_blocking=True) if was_moved else tensor

    with torch.autograd.graph.saved_tensors_hooks(to_host, to_device):
        return checkpointed(hidden, *others, **kwargs)
