"""The precision that a device computes in, and torch's process-wide switches for the length of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from unbroken.config.schema import TrainConfig
from unbroken.distributed import World
from unbroken.engines import DTYPES
from unbroken.errors import UserError


def precision(config: TrainConfig, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return gpu_precision(config, torch.cuda.is_bf16_supported(including_emulation=False))
    return DTYPES.get(config.precision, torch.float32)


def gpu_precision(config: TrainConfig, has_bf16: bool) -> torch.dtype:
    if config.precision == "auto":
        if has_bf16:
            return torch.bfloat16
        return torch.float16
    if config.precision == "bf16" and not has_bf16:
        raise UserError("train.precision: this GPU has no bf16. Use fp16 or fp32.")
    return DTYPES[config.precision]


def smallest_gpu_bytes(world: World) -> float | None:
    """The memory of the smallest GPU among the ranks, or None on CPUs. Every rank must call this."""
    if world.device.type != "cuda":
        return None
    return min(world.table({"bytes": torch.cuda.get_device_properties(world.device).total_memory})["bytes"])


def compiles(config: TrainConfig, fast: bool, device_type: str) -> bool:
    if config.compile != "auto":
        return config.compile
    return device_type == "cuda" and fast and config.activation_checkpointing != "selective"


@contextmanager
def kernel_settings(config: TrainConfig) -> Iterator[None]:
    """Set torch's choice of kernels for this run, and restore the caller's afterwards."""
    used_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes about a second to plan for each new length
    turns_on = config.deterministic and not was_deterministic
    if turns_on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(used_cudnn)
        if turns_on:
            torch.use_deterministic_algorithms(False)
