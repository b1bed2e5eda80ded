"""Starts the ranks again after a failure, for as long as the failure budget lasts."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from unbroken import clock
from unbroken.config import Config
from unbroken.errors import Outage, RankError, RunFailed, UserError, summarise
from unbroken.launch.agent_pool import NodeLost
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.runs.run_dir import RunDir
from unbroken.storage import checksummed_json, read_checksummed, without_retries
from unbroken.tracking.console import warn

log = logging.getLogger(__name__)


# The failure budget, which only failures that follow each other without a new checkpoint can use up.


_LONGEST_PAUSE = 60


class BudgetSpent(RunFailed):
    """Restarts have not helped, so there will be no more."""


@dataclass
class FailureBudget:
    """A count of the failures since the last new checkpoint.

    `saved_step` is that of the newest checkpoint at the last failure. `job` is a scheduler's name for the job.
    A report that memory ran out counts only if it is newer than `began`, which each failure moves on.
    """

    config: Config
    job: str | None = None
    failures: int = 0
    saved_step: int | None = None
    began: float = field(default_factory=clock.now)
    # What to take for the earlier failures, if they may have gone unrecorded.
    unrecorded: int = 0
    # A restart with leaner settings or without a lost node is free: it differs from the last, and there are few such.
    stepped_down: bool = False
    lost_a_node: bool = False

    @classmethod
    def recalled(cls, config: Config, job: str, restarts: int, began: float) -> "FailureBudget":
        """Read the budget back, for a job whose launcher does not outlive a restart."""
        try:
            last = read_checksummed(RunDir.of(config.run_dir).failures) or {}
        except OSError as error:
            log.warning("Cannot read the run's earlier failures: %s", summarise(error))
            last = {}
        if last.get("job") != job:
            last = {}
        began = max(began, last.get("time", began))
        return cls(config, job, last.get("failures", 0), last.get("saved_step"), began, unrecorded=restarts)

    def spend(self, cause: str, lost_a_node: bool = False) -> None:
        """Record a failure, and raise `BudgetSpent` if it is one too many, or `UserError` if memory ran out."""
        run_dir = RunDir.of(self.config.run_dir)
        allowed = self.config.resilience.max_restarts
        self.stepped_down = False
        self.lost_a_node = lost_a_node
        try:
            saved_step = run_dir.newest_step()
            report = read_checksummed(run_dir.out_of_memory)
            if report and report["time"] >= self.began:
                if not report["leaner"]:
                    raise UserError(report["message"])
                self.stepped_down = True
        except OSError as error:
            log.warning("Cannot tell whether the run has got any further: %s", summarise(error))
            saved_step = self.saved_step
        if saved_step != self.saved_step:
            self.failures = 0
        if not self.stepped_down and not lost_a_node:
            self.failures += 1
        self.saved_step = saved_step
        self.began = clock.now()
        record = {"job": self.job, "failures": self.failures, "saved_step": saved_step}
        run_dir.events.record(None, "failure", message=cause, gave_up=self.failures > allowed, **record)
        if not self._store(run_dir, record):
            self.failures = max(self.failures, self.unrecorded + 1)
        if self.failures > allowed:
            raise BudgetSpent(f"{cause} Giving up: resilience.max_restarts ({allowed}) brought no new checkpoint.")

    def _store(self, run_dir: RunDir, record: dict[str, str | int | None]) -> bool:
        try:
            if not run_dir.has_begun():  # the folder may be anyone's
                return False
            run_dir.failures.write_bytes(checksummed_json(record | {"time": self.began}))
        except OSError:
            return False
        return True

    @property
    def pause(self) -> int:
        """Seconds to wait before the restart."""
        return min(_LONGEST_PAUSE, 2 ** max(0, self.failures - 1) - 1)

    def __str__(self) -> str:
        if self.stepped_down:
            return "with settings that need less memory"
        if self.lost_a_node:
            return "on what is left"
        return f"restart {self.failures} of {self.config.resilience.max_restarts}"


# What is tried again, and what is saved when nothing more will be.


def restarting(
    attempt: Callable[[], Outcome],
    config: Config,
    notices: Notices,
    save_snapshot: Callable[[], int | None] = lambda: None,
    budget: FailureBudget | None = None,
) -> Outcome:
    """Call `attempt` until it gives an outcome. If there is to be none, save the newest snapshot before raising.

    Only a crash or an outage is retried: a wrong config never is, and a notice ends the command.
    """
    restarts: list[str] = []
    try:
        outcome = _until_an_outcome(attempt, config, notices, budget or FailureBudget(config), restarts)
    except RunFailed:
        try_to_save(save_snapshot)
        raise
    # Ranks that get a notice while they start again leave before they have read the snapshot.
    if outcome is Outcome.INTERRUPTED and restarts and not try_to_save(save_snapshot):
        raise RunFailed("The same command continues from the latest checkpoint.")
    return outcome


def try_to_save(save_snapshot: Callable[[], int | None]) -> bool:
    """Save the newest snapshot unless a checkpoint is as new. If that fails, warn and return False."""
    try:
        if step := save_snapshot():
            print(f"Saved step {step}, from the snapshot that the ranks left in memory.", flush=True)
    except (OSError, RunFailed, UserError) as error:
        warn(f"Cannot save the newest snapshot: {summarise(error)}")
        return False
    return True


def _until_an_outcome(
    attempt: Callable[[], Outcome], config: Config, notices: Notices, budget: FailureBudget, restarts: list[str]
) -> Outcome:
    """Add the cause of each restart to `restarts`."""
    while True:
        try:
            return attempt()
        except (RankError, Outage) as failure:
            cause = str(failure)
            lost_a_node = isinstance(failure, NodeLost)
        notices.attempt_started = clock.now()
        if not notices.pending():
            budget.spend(cause, lost_a_node)
            restarts.append(cause)
            warn(f"{cause} Restarting in {budget.pause} s ({budget}).")
            notices.attempt_started += budget.pause
            while clock.now() < notices.attempt_started and not notices.pending():
                time.sleep(0.05)
        if notices.pending():
            with without_retries():  # what time is left is for the snapshot
                RunDir.of(config.run_dir).events.record(None, "notice", reasons=notices.received, message=cause)
            raise RunFailed(
                f"{cause} A notice has come too, so the ranks are not restarted. "
                "The same command continues from the latest checkpoint."
            )
