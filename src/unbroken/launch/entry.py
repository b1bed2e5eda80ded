"""Chooses how a run starts. Nothing here imports torch until signals are being listened for."""

import os
import sys
from typing import NoReturn

from unbroken.config import Config
from unbroken.errors import UserError
from unbroken.launch.restarts import restarting
from unbroken.launch.slurm import task
from unbroken.resilience.notices import Notices
from unbroken.tracking.console import warn
from unbroken.training.outcome import Outcome


def train(config: Config, nproc: int | None = None) -> Outcome:
    """Start the run, or continue it from its latest checkpoint.

    `nproc` is the number of ranks on this machine: by default one for each visible GPU, or one on the CPU. A single
    rank runs in this process; several are spawned, so a script must call this under `if __name__ == "__main__":`.
    Under `srun`, `torchrun` or `accelerate launch`, this process is already one of the ranks.

    Raises `UserError` if the config or the data is wrong, and `RunFailed` if restarts or retries did not help.
    """
    with Notices() as notices:
        return start(config, nproc, notices, supervised=False)


def start(config: Config, nproc: int | None, notices: Notices, supervised: bool) -> Outcome:
    """`train`, for a caller that is listening for signals already. If `supervised`, even one rank gets a process."""
    untouched = "torch" not in sys.modules
    gpus = count_gpus()
    from unbroken.launch import local, rank

    notices.job = task.job()
    if adopt_scheduler():
        if task.is_rank() and int(os.environ.get("LOCAL_WORLD_SIZE", gpus)) < gpus and speaks():
            warn(f"A node has {gpus} GPUs but fewer tasks, and each task uses one.")
        if nproc not in (None, 1):
            raise UserError("--nproc: another launcher has started this process as a rank already. Leave it out.")
        return rank.run_here(config, notices, launched=True)
    if nproc is not None and (nproc < 1 or 0 < gpus < nproc):
        raise UserError(f"--nproc: cannot start {nproc} ranks here" + (f", on {gpus} GPUs." if gpus else "."))
    ranks = nproc or gpus or 1
    if ranks == 1 and not supervised:
        return rank.run_here(config, notices, launched=False)
    # Forked ranks share this process's imports, but a fork is safe only before torch has used a GPU or a thread pool.
    group = local.Group(config, ranks, "fork" if untouched and not gpus else "spawn")
    group.warm_up()
    return restarting(lambda: group.run(notices), config, notices)


def adopt_scheduler() -> bool:
    """Whether this process is one of ranks that something else has started."""
    if not _launched() and task.is_rank():
        task.adopt_rank()
    return _launched()


def leave(code: int) -> NoReturn:
    """End the command. A rank skips Python's teardown, in which gloo's threads can abort it and so change its code."""
    if not _launched():
        sys.exit(code)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def count_gpus() -> int:
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # without starting CUDA
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def speaks() -> bool:
    """Whether this process is the one to print an error that every rank has."""
    return os.environ.get("RANK", os.environ["SLURM_PROCID"] if task.is_rank() else "0") == "0"
