"""Running out of memory, which a restart with the same settings cannot cure.

A rank that the kernel kills for host memory raises nothing, so that looks like any other kill.
"""

import re

import torch

from unbroken.config import Config
from unbroken.errors import summarise

# How the host's allocator, CUDA, cuBLAS, cuDNN, NCCL and Triton say it, in errors of other classes.
_PHRASES = ("DefaultCPUAllocator", "out of memory", "_STATUS_ALLOC_FAILED", "Failed to CUDA calloc")
_LONG = 8192
_CHANGES_BITS = re.compile("micro_batch_tokens|context_parallel|reference_mode|deepspeed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES)


def is_on_device(error: BaseException, device_type: str) -> bool:
    """Return whether the device that trains ran out. A leaner step does nothing for the host of a GPU."""
    on_host = isinstance(error, MemoryError) or _PHRASES[0] in str(error)
    return is_out_of_memory(error) and (device_type == "cpu" or not on_host)


def describe(error: BaseException, rank: int) -> str:
    return f"Rank {rank} ran out of memory ({summarise(error)[:160]})"


def advice(error: BaseException, config: Config, rank: int) -> str:
    """Name the keys that would save memory, that leave the run as it is, and that are not set so already."""
    is_fsdp = config.engine.name == "fsdp"
    remedies = {
        "a lower train.micro_batch_tokens": True,
        "train.activation_checkpointing=true": config.train.activation_checkpointing is not True,
        "a higher engine.context_parallel": config.data.length > _LONG,
        "engine.name=fsdp": config.engine.name == "ddp",
        "engine.shard_size=auto": is_fsdp and isinstance(config.engine.shard_size, int),
        "engine.keep_gathered=auto": is_fsdp and config.engine.keep_gathered in (True, "weights"),
        "engine.replicate_frozen=auto": is_fsdp and config.engine.replicate_frozen is True,
        "objective.reference_mode=precompute": getattr(config.objective, "reference_mode", None) in ("auto", "copy"),
        "engine.name=deepspeed engine.config=zero3_offload": config.engine.config != "zero3_offload",
    }
    if config.same_bits:
        remedies = {remedy: applies for remedy, applies in remedies.items() if not _CHANGES_BITS.search(remedy)}
    return (
        f"{describe(error, rank)}. None of these changes the run: "
        f"{'; '.join(remedy for remedy, applies in remedies.items() if applies)}; more ranks. "
        "`unbroken plan` says what fits."
    )
