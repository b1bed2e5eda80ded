"""Requeues a job that has lost the node of its batch script.

Under `--no-kill` Slurm keeps such a job running, with nothing left to train or to requeue it, until its time limit.
So a step of its own watches from the job's other nodes, outside any container. It ends with the job.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from unbroken.errors import RunFailed, UserError
from unbroken.launch.slurm import task
from unbroken.launch.slurm.control import ask, hostnames, job_record
from unbroken.launch.slurm.job import BatchJob, Record, Standing, address, standing
from unbroken.tracking.console import warn

# Two, so that one is left if another node was lost earlier.
_GUARDS = 2
# Slurm itself takes 300 seconds by default to find a node down.
_SECONDS_BETWEEN_LOOKS = 20


@contextmanager
def guarded(job: BatchJob, nodes: int) -> Iterator[None]:
    """Keep the guards running for as long as the batch script is in this context."""
    if nodes == 1:
        yield
        return
    guards = min(_GUARDS, nodes - 1)
    command = ["srun", "--job-name=guard", f"--nodes={guards}", f"--ntasks={guards}", "--ntasks-per-node=1"]
    command += [f"--exclude={job.request['BatchHost']}", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
    command += ["--overlap", "--cpus-per-task=1", "--mem=0", "--gres=none", "--mpi=none", "--export=ALL"]
    srun = subprocess.Popen([*command, sys.executable, "-m", __name__], stdin=subprocess.DEVNULL)
    try:
        yield
    finally:
        srun.kill()
        srun.wait()


def remedy(record: Record, restarts: int, nodes: list[str]) -> list[str] | None:
    """Return the command that ends a start whose script's node is no longer among the job's `nodes`."""
    if standing(record, restarts) is not Standing.RUNNING or record["BatchHost"] in nodes:
        return None
    if record["Requeue"] == "0":
        return ["scancel", address(record)]
    return ["scontrol", "requeue", address(record)]


def _watch() -> None:
    job = task.job()
    assert job is not None
    _, restarts = job
    time.sleep(task.place()["task"] * _SECONDS_BETWEEN_LOOKS / _GUARDS)  # so that they take turns
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        try:
            record = job_record(os.environ["SLURM_JOB_ID"])
            if command := remedy(record, restarts, hostnames(record["NodeList"])):
                ask(*command)
        except (RunFailed, UserError) as error:
            warn(f"Cannot check on the batch script's node: {error}")


if __name__ == "__main__":
    _watch()
