"""Every private name of torch's that this package uses. tests/test_internals.py fails when one moves."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from unbroken.swapping import swapped

flash_attention = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def argument_names(operator: Any) -> list[str]:
    """Return the names of an operator's arguments, in order."""
    return [argument.name for argument in operator._schema.arguments]


def registered_parameter(module: nn.Module, name: str) -> Any:
    """Return the module's parameter without going through its attribute of that name."""
    return module._parameters[name]


@contextmanager
def parameter_replaced(module: nn.Module, name: str, values: Any) -> Iterator[None]:
    """Have the module compute with these values in the place of one of its parameters."""
    parameter = module._parameters[name]
    module._parameters[name] = values
    try:
        yield
    finally:
        module._parameters[name] = parameter


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Record gradients inside a custom operator, where autograd is switched off beneath `torch.enable_grad`."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        yield


def default_group_timeout(timeout: timedelta) -> AbstractContextManager[Any]:
    """Give this timeout to every process group that is made without one."""
    return swapped(dist.distributed_c10d, _get_default_timeout=lambda _: timeout)


def set_allocator_settings(settings: str) -> None:
    """Replace the options of the GPUs' caching allocator, which may have read its variables already."""
    torch._C._accelerator_setAllocatorSettings(settings)


def nccl_flight_record() -> bytes:
    return torch._C._distributed_c10d._dump_nccl_trace_json()  # type: ignore[attr-defined]


def compile_error() -> type[Exception]:
    """Return the class of the errors that compiling raises. Importing it takes seconds."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


@contextmanager
def compiling_whole_blocks() -> Iterator[None]:
    """Set the compiler's switches for a block.

    Under ZeRO-3 a saved view would keep its weight gathered, and DDP would cut a block at its buckets.
    Each kind of block takes up to three graphs, so Dynamo's limit of eight is too low.
    """
    from torch._functorch import config

    with config.patch(recompute_views=True), torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=64):
        yield


def keep_graphs_in_order() -> None:
    """Have a call take the oldest graph that fits it. By default, a recomputation could take a newer one, and fail."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def inductor_options() -> set[str]:
    from torch._inductor import list_options

    return set(list_options())


def mark_varying(tensor: torch.Tensor, dim: int = 0) -> None:
    """Tell the compiler that this size changes from call to call."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
