"""Activation checkpointing: a block keeps its input, and runs again in backward."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from unbroken.models.skeleton import blocks


def recompute_blocks(model: nn.Module, count: int, selective: bool) -> None:
    """Recompute the first `count` blocks. By the time that they run again, the later ones have freed their memory.

    Wrapping `forward` keeps the engines' hooks outside, so they fire once.
    """
    options = {}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keeps_costly)
    for block in list(blocks(model))[:count]:
        block.forward = partial(_checkpointed, block.forward, options)


def _keeps_costly(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep matrix products and attention: nearly all of a block's time, and about half of what it would keep."""
    names = ("aten.mm.", "aten.addmm.", "_scaled_dot_product", "unbroken.attention.", "unbroken.nf4_mm.")
    if any(name in str(operation) for name in names):
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def _checkpointed(forward: Any, options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)
