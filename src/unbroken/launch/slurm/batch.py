"""The body of a batch script: start the ranks with srun, pass warnings on, and decide whether to requeue."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from unbroken.config import load_config
from unbroken.errors import UserError
from unbroken.launch.budget import FailureBudget
from unbroken.launch.slurm import task
from unbroken.launch.slurm.control import first_address, scontrol, show
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.console import warn

# How long the other ranks may outlive the first to end. `--kill-on-bad-exit` would take exit 75 for a failure.
_SECONDS_TO_FOLLOW = 30
# Whatever submitted the job may have been a rank itself; and srun refuses tasks by GPU beside tasks by node.
_NOT_INHERITED = ("RANK", "WORLD_SIZE", "SLURM_NTASKS_PER_GPU")


def run_batch(config_file: str, overrides: list[str], notices: Notices) -> int:
    """Do a batch script's work, and return its exit code."""
    if not (job := task.job()):
        raise UserError("This command is for a batch script. Submit one with `unbroken slurm`.")
    config = load_config(config_file, overrides)
    (name, restarts) = job
    saved_before = _newest_step(config.run_dir)
    code = _run_ranks([config_file, *overrides], restarts, notices)
    if code in (0, 2):
        return code
    if reason := _why_not_requeue(restarts):
        print(f"Not requeueing: {reason}.", flush=True)
        return code

    if code != Outcome.INTERRUPTED.exit_code:
        cause = f"A rank was killed by signal {code - 128}." if code > 128 else f"A rank failed with exit code {code}."
    elif "SIGUSR1" in notices.received and _newest_step(config.run_dir) == saved_before:
        cause = "The time limit's warning came before the first step; ask for a longer --time."
    else:
        cause = None
    if cause:
        budget = FailureBudget.recalled(config, name, restarts, notices.job_started)
        budget.spend(cause)
        warn(f"{cause} Each rank's output is above, after its number. This is {budget}.")
    print("Requeueing.", flush=True)
    scontrol("requeue", task.own_id())
    return code


def _newest_step(run_dir: str) -> int | None:
    with suppress(OSError):  # the ranks report an outage
        return RunDir.of(run_dir).newest_step()
    return None


def _run_ranks(arguments: list[str], restarts: int, notices: Notices) -> int:
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    counts = (os.environ.get(f"SLURM_{name}") for name in ("NTASKS_PER_NODE", "GPUS_PER_NODE", "GPUS_ON_NODE"))
    each = int(next(filter(None, counts), "1").rpartition(":")[2])
    print(f"Start {restarts + 1}: {nodes * each} ranks on {os.environ['SLURM_JOB_NODELIST']}", flush=True)
    options = [f"--nodes={nodes}", f"--ntasks={nodes * each}", f"--ntasks-per-node={each}", "--distribution=block"]
    options += ["--label", "--export=ALL", "--kill-on-bad-exit=0", f"--wait={_SECONDS_TO_FOLLOW}"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # some versions of srun do not inherit it
        options.append(f"--cpus-per-task={cpus}")
    if os.environ.keys() & {"SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"}:
        options.append("--gpu-bind=none")  # NCCL needs to see a rank's neighbours' GPUs
    meeting_point = {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or first_address(os.environ["SLURM_JOB_NODELIST"]),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_free_port()),
    }
    environment = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    srun = subprocess.Popen(
        ["srun", *options, sys.executable, "-m", "unbroken", "train", "--", *arguments],
        env=environment | meeting_point | {task.OUR_STEP: "1"},
        stdin=subprocess.DEVNULL,
    )
    told = False
    while True:
        if notices.received and not told:
            told = True
            srun.send_signal(signal.SIGUSR1)  # which it passes to the ranks; on SIGTERM it would kill them
        with suppress(subprocess.TimeoutExpired):
            code = srun.wait(0.1)
            break
    if told and code in (-signal.SIGUSR1, 128 + signal.SIGUSR1):  # before anything was listening
        return Outcome.INTERRUPTED.exit_code
    if code >= 0:
        return code
    return 128 - code


def _free_port() -> int:
    """The batch script runs on the job's first node, as rank 0 does."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _why_not_requeue(restarts: int) -> str | None:
    """Return why the job must not be requeued, if it must not.

    `scontrol requeue` would revive a cancelled job, and start a requeued one over.
    """
    job = show("job", task.own_id())
    if int(job["Restarts"]) != restarts:
        return "Slurm has done that itself"
    if job["Requeue"] == "0":
        return "the job was submitted with --no-requeue"
    if job["JobState"] != "RUNNING" and job["Reason"] != "TimeLimit":
        return "the job was cancelled, or Slurm has ended it"
    return None
