"""Notices a job that was given GPUs which torch cannot use, and so would train on CPUs in silence."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from unbroken.errors import UserError
from unbroken.tracking.console import warn

# Where Slurm, Ray and container runtimes name a job's GPUs, and the values that mean none.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "NVIDIA_VISIBLE_DEVICES")
_NONE = ("", "-1", "none", "void", "NoDevFiles")
_DRIVER = Path("/dev/nvidiactl")


def check_gpus_usable(is_rank_zero: bool) -> None:
    """Refuse if the job names GPUs and the node has a driver. With only one of those signs, warn."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES", "0") in _NONE:
        return
    variable = allocated_by(os.environ)
    has_driver = _DRIVER.exists()
    if variable and has_driver:
        raise UserError(f"{variable} gives this job GPUs, but {_cause()}")
    if is_rank_zero and (variable or has_driver):
        sign = f"{variable} names GPUs" if variable else "This machine has an NVIDIA driver"
        warn(f"Training on CPUs. {sign}, but {_cause()}")


def allocated_by(environment: Mapping[str, str]) -> str | None:
    """The first variable that names GPUs for this job."""
    return next((name for name in _VARIABLES if environment.get(name, "") not in _NONE), None)


def _cause() -> str:
    escape = "To train on CPUs, set CUDA_VISIBLE_DEVICES to an empty value."
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build. {escape}"
    return (
        f"torch cannot start CUDA {torch.version.cuda}. Check `nvidia-smi`: CUDA 13 needs driver 580 or later, "
        f"and an older driver needs a torch that is built for CUDA 12. {escape}"
    )
