"""The job that a batch script belongs to: what Slurm is doing with it, and how it is requeued or kept ended."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from unbroken.errors import RunFailed
from unbroken.launch.slurm.control import ask, hostnames, job_record
from unbroken.tracking.console import warn

Record = Mapping[str, str]


class Standing(Enum):
    """What Slurm has done with one start of a job."""

    RUNNING = auto()
    TIMED_OUT = auto()
    PREEMPTED = auto()
    CANCELLED = auto()
    REQUEUED = auto()


def standing(record: Record, restarts: int) -> Standing:
    """Read the standing of the start that came after `restarts` requeues."""
    if int(record["Restarts"]) != restarts:
        return Standing.REQUEUED
    if record["JobState"] == "RUNNING":
        return Standing.RUNNING
    if record["Reason"] == "TimeLimit":
        return Standing.TIMED_OUT
    # Both show as COMPLETING. A preemption ends a job at its PreemptTime, and scancel during GraceTime does so later.
    if record["JobState"] == "PREEMPTED" or record.get("PreemptTime") == record["EndTime"]:
        return Standing.PREEMPTED
    return Standing.CANCELLED


def why_not_requeue(record: Record, restarts: int) -> str | None:
    """Return why the job must not be requeued, if it must not.

    `scontrol requeue` would revive a cancelled job, and start a requeued one over.
    """
    now = standing(record, restarts)
    if now is Standing.REQUEUED:
        return "Slurm has done that itself"
    if record["Requeue"] == "0":
        return "the job was submitted with --no-requeue"
    if now is Standing.CANCELLED:
        return "the job was cancelled, or Slurm has ended it"
    return None


def command_to_keep_ended(record: Record, restarts: int) -> list[str] | None:
    """Return the command that stops Slurm from starting a job again whose run has ended, if Slurm might.

    From 24.05 on, Slurm marks a job when its GraceTime begins, and requeues a marked job whatever its exit code.
    `scontrol requeue` leaves the mark in place, and nothing shows it.
    """
    is_queued_again = int(record["Restarts"]) == restarts + 1 and record["JobState"] in ("PENDING", "COMPLETING")
    if is_queued_again:
        return ["scancel", address(record)]
    may_be_marked = restarts > 0 or record.get("PreemptTime", "None") != "None"
    if may_be_marked and record["Requeue"] != "0" and standing(record, restarts) is Standing.RUNNING:
        return ["scontrol", "update", f"JobId={address(record)}", "Requeue=0"]
    return None


def address(record: Record) -> str:
    """Return the id that means this job alone. One task of an array has the array's id, which stands for all."""
    if "ArrayJobId" in record:
        return f"{record['ArrayJobId']}_{record['ArrayTaskId']}"
    return record["JobId"]


@dataclass(frozen=True)
class BatchJob:
    """One start of a job. `request` is the job's record as that start found it."""

    request: Record
    restarts: int

    @classmethod
    def current(cls) -> Self:
        record = job_record(os.environ["SLURM_JOB_ID"])
        # Slurm sets the variable only after a requeue. Before that, it can only be the submitting job's.
        if record["Restarts"] == "0":
            return cls(record, 0)
        return cls(record, int(os.environ.get("SLURM_RESTART_COUNT", 0)))

    def record(self) -> Record:
        return job_record(self.request["JobId"])

    def barred_nodes(self) -> list[str]:
        listed = self.request.get("ExcNodeList", "(null)")
        return [] if listed == "(null)" else hostnames(listed)

    def requeue(self, faulty: set[str]) -> None:
        """Have the job start again, on other nodes than the `faulty` ones."""
        print("Requeueing.", flush=True)
        ask("scontrol", "requeue", address(self.request))
        if not faulty:
            return
        try:  # only a job that waits can be changed so
            barred = ",".join(sorted(faulty | set(self.barred_nodes())))
            ask("scontrol", "update", f"JobId={address(self.request)}", f"ExcNodeList={barred}")
        except RunFailed as error:
            warn(f"The job may get a faulty node again: {error}")

    def keep_ended(self) -> None:
        """See that Slurm does not start the job again. A failure only warns, so that the exit code stays the run's.

        Once a job has been kept ended with `Requeue=0`, `scontrol requeue` refuses it, so it must be submitted again.
        """
        try:
            if command := command_to_keep_ended(self.record(), self.restarts):
                ask(*command)
        except RunFailed as error:
            warn(f"The run has ended, but Slurm may start this job again: {error}")
