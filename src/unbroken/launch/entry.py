"""Where a run starts: `start` chooses its processes, and each becomes a rank in `run_rank`.

Nothing here imports torch until signals are being listened for.

torchrun dies of SIGUSR1 unless that is in its `--signals-to-handle`. Under it, a restart with leaner settings takes one
of its `--max-restarts`.
"""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Literal, NoReturn

from unbroken.config import Config
from unbroken.errors import UserError, summarise
from unbroken.launch.agent_pool import FailedCheck, NodeLost
from unbroken.launch.restarts import restarting
from unbroken.launch.slurm import task
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import warn

if TYPE_CHECKING:
    from unbroken.distributed import World
    from unbroken.launch.agent import Agent
    from unbroken.runs.recorder import OnStep
    from unbroken.training.checkpoints import AgentHandle


def start(
    config: Config,
    nproc: int | None,
    notices: Notices,
    supervised: bool,
    on_step: Callable[[dict[str, float]], object] | None = None,
) -> Outcome:
    """Train on `nproc` ranks, or as a rank that another launcher started. If `supervised`, one rank gets a process."""
    observer = partial(_observe, on_step) if on_step else None
    method = start_method()
    gpus = count_gpus()
    from unbroken.launch.agent import Agent
    from unbroken.launch.rendezvous import world_here
    from unbroken.runs.recovery import save_snapshot

    notices.job = task.job()
    if adopt_scheduler():
        if task.is_rank() and int(os.environ.get("LOCAL_WORLD_SIZE", gpus)) < gpus and is_rank_zero():
            warn(f"A node has {gpus} GPUs but fewer tasks, and each task uses one.")
        if nproc not in (None, 1):
            raise UserError("--nproc: another launcher has started this process as a rank already. Leave it out.")
        return run_rank(config, notices, world_here(launched=True), observer)
    ranks = rank_count(nproc, gpus)
    if ranks == 1 and not supervised:
        return run_rank(config, notices, world_here(launched=False), observer)
    # The agent starts a process for each rank, which calls `run_rank`, and outlives them.
    with Agent(run_rank, config, method, socket.gethostname()) as agent:
        save = partial(save_snapshot, config.run_dir, agent, notices.job)
        return restarting(_ThisMachine(agent, notices, observer, ranks, gpus).attempt, config, notices, save)


def run_rank(
    config: Config,
    notices: Notices,
    joining: AbstractContextManager["World"],
    on_step: "OnStep | None" = None,
    agent: "AgentHandle | None" = None,
) -> Outcome:
    """Be one rank, whatever has started this process: join the others, check the device, and run an attempt."""
    import torch

    from unbroken.launch.gpus import check_gpus_usable
    from unbroken.resilience import health
    from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE, GRACE_SECONDS, Heartbeat, deadline
    from unbroken.training.attempt import run_attempt

    # The launcher's check only counts GPUs. A rank must learn if CUDA can start, which a driver too old prevents.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    limit = config.resilience.hang_seconds
    with ExitStack() as stack:
        with deadline(limit and FIRST_TIME_PATIENCE * limit + GRACE_SECONDS):
            world = stack.enter_context(joining)
            health.check(world)
        if limit and world.size > 1:
            stack.enter_context(Heartbeat(world, limit, warn).running())
        world.run_and_sync(lambda: check_gpus_usable(is_rank_zero=world.is_rank_zero))
        devices = [world.device] if world.device.type == "cuda" else []
        stack.enter_context(torch.random.fork_rng(devices))  # every step seeds it, and it may be a caller's
        return run_attempt(config, world, notices, on_step, agent)


class _ThisMachine:
    """Runs attempts on this machine's devices. There is no other node to go to, so a bad device is left out alone."""

    def __init__(self, agent: "Agent", notices: Notices, on_step: "OnStep | None", ranks: int, gpus: int) -> None:
        self._agent = agent
        self._notices = notices
        self._on_step = on_step
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") if gpus else None
        self._devices = visible.split(",")[:ranks] if visible else list(map(str, range(ranks)))
        self._has_gpus = bool(gpus)
        self._environment: dict[str, str] = {}

    def attempt(self) -> Outcome:
        try:
            return self._agent.run(self._notices, [self._environment] * len(self._devices), self._on_step)
        except FailedCheck as failure:
            if len(self._devices) == 1:
                raise
            device = self._devices.pop(failure.rank)
            if self._has_gpus:
                self._environment = {"CUDA_VISIBLE_DEVICES": ",".join(self._devices)}
            raise NodeLost(f"{failure} {'GPU' if self._has_gpus else 'Rank'} {device} is left out.") from failure


def rank_count(nproc: int | None, gpus: int) -> int:
    if nproc is not None and (nproc < 1 or 0 < gpus < nproc):
        raise UserError(f"--nproc: cannot start {nproc} ranks here" + (f", on {gpus} GPUs." if gpus else "."))
    return nproc or gpus or 1


def start_method() -> Literal["fork", "spawn"]:
    """Return how ranks can start. A fork is safe only before torch has used a GPU or a thread pool."""
    is_untouched = "torch" not in sys.modules
    if not count_gpus() and is_untouched:
        return "fork"
    return "spawn"


def _observe(on_step: Callable[[dict[str, float]], object], metrics: dict[str, float]) -> None:
    """Call the user's function. It cannot change the run, so an error in it is only reported."""
    try:
        on_step(dict(metrics))
    except Exception as error:
        warn(
            f"on_step raised {type(error).__name__} at step {metrics['step']}, and the run goes on: {summarise(error)}"
        )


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
    """Count the visible GPUs. Neither this nor later imports start CUDA, until the process becomes a rank."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    return torch.cuda.device_count()


def is_rank_zero() -> bool:
    """Whether this process is the one to print an error that every rank has."""
    return os.environ.get("RANK", os.environ["SLURM_PROCID"] if task.is_rank() else "0") == "0"
