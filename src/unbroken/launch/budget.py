"""The failure budget, which only failures that follow each other without a new checkpoint can use up."""

import logging
import time
from dataclasses import dataclass, field

from unbroken.config import Config
from unbroken.errors import RunFailed, UserError, summarise
from unbroken.runs.run_dir import RunDir

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60


class BudgetSpent(RunFailed):
    """Restarts have not helped, so there will be no more."""


@dataclass
class FailureBudget:
    """A count of the failures since the last new checkpoint.

    `saved_step` is that of the newest checkpoint at the last failure. `job` is a scheduler's name for the job.
    """

    config: Config
    job: str | None = None
    failures: int = 0
    saved_step: int | None = None
    began: float = field(default_factory=time.time)
    # What to take for the earlier failures, if they may have gone unrecorded.
    unrecorded: int = 0
    # A restart with leaner settings or without a lost node is free: it differs from the last, and there are few such.
    stepped_down: bool = False
    lost_a_node: bool = False

    @classmethod
    def recalled(cls, config: Config, job: str, restarts: int, began: float) -> "FailureBudget":
        """Rebuild the budget from the run's events, for a job whose launcher does not outlive a restart."""
        try:
            last = RunDir.of(config.run_dir).events.summary().last_ever.get("failure", {})
        except OSError as error:
            log.warning("Cannot read the run's earlier failures: %s", summarise(error))
            last = {}
        if last.get("job") != job:
            last = {}
        return cls(config, job, last.get("failures", 0), last.get("saved_step"), began, unrecorded=restarts)

    def spend(self, cause: str, lost_a_node: bool = False) -> None:
        """Record a failure, and raise `BudgetSpent` if it is one too many, or `UserError` if memory ran out."""
        run_dir = RunDir.of(self.config.run_dir)
        allowed = self.config.resilience.max_restarts
        self.stepped_down = False
        self.lost_a_node = lost_a_node
        try:
            saved_step = run_dir.newest_step()
            last = run_dir.events.summary().latest
            if "out_of_memory" in last and last["out_of_memory"]["time"] >= self.began:
                raise UserError(last["out_of_memory"]["message"])
            if "step_down" in last and "failure" not in last:  # one rank steps down in place, and is ready again
                self.stepped_down = last["step_down"]["time"] >= last.get("ready", {}).get("time", 0)
        except OSError as error:
            log.warning("Cannot tell whether the run has got any further: %s", summarise(error))
            saved_step = self.saved_step
        if saved_step != self.saved_step:
            self.failures = 0
        if not self.stepped_down and not lost_a_node:
            self.failures += 1
        self.saved_step = saved_step
        record = {"failures": self.failures, "saved_step": saved_step, "gave_up": self.failures > allowed}
        if not run_dir.events.record(None, "failure", message=cause, job=self.job, **record):
            self.failures = max(self.failures, self.unrecorded + 1)
        if self.failures > allowed:
            raise BudgetSpent(f"{cause} Giving up: resilience.max_restarts ({allowed}) brought no new checkpoint.")

    @property
    def pause(self) -> int:
        """Seconds to wait before the restart."""
        return min(_LONGEST_PAUSE, 2 ** max(0, self.failures - 1) - 1)

    def __str__(self) -> str:
        if self.stepped_down:
            return "with settings that need less memory"
        if self.lost_a_node:
            return "on the nodes that are left"
        return f"restart {self.failures} of {self.config.resilience.max_restarts}"
