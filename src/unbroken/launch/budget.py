"""The failure budget, which only failures that follow each other without a new checkpoint can use up."""

import logging
from dataclasses import dataclass

from unbroken.config import Config
from unbroken.errors import RunFailed, summarise
from unbroken.training.run_dir import RunDir

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60


@dataclass
class Budget:
    """`saved_step` is that of the newest checkpoint at the last failure. `job` is a scheduler's name for the job."""

    config: Config
    job: str | None = None
    failures: int = 0
    saved_step: int | None = None

    @classmethod
    def recalled(cls, config: Config, job: str, restarts: int) -> "Budget":
        """For a job whose launcher does not outlive a restart. Without records, each restart counts as a failure."""
        try:
            events = RunDir.of(config.run_dir).events.read()
        except OSError:
            events = []
        if not events:
            return cls(config, job, restarts)
        ours = [event for event in events if event["event"] == "failure" and event.get("job") == job]
        return cls(config, job, ours[-1]["failures"], ours[-1]["saved_step"]) if ours else cls(config, job)

    def spend(self, cause: str) -> None:
        """Record a failure, and raise `RunFailed` if it is one too many."""
        run_dir, allowed = RunDir.of(self.config.run_dir), self.config.resilience.max_restarts
        try:
            saved_step = run_dir.newest_step()
        except OSError as error:
            log.warning("Cannot tell whether the run has got any further: %s", summarise(error))
            saved_step = self.saved_step
        self.failures, self.saved_step = self.failures + 1 if saved_step == self.saved_step else 1, saved_step
        record = {"failures": self.failures, "saved_step": saved_step, "gave_up": self.failures > allowed}
        run_dir.events.record(None, "failure", message=cause, job=self.job, **record)
        if self.failures > allowed:
            raise RunFailed(f"{cause} Giving up: resilience.max_restarts ({allowed}) brought no new checkpoint.")

    @property
    def pause(self) -> int:
        """Seconds to wait before the restart."""
        return min(_LONGEST_PAUSE, 2 ** (self.failures - 1) - 1)

    def __str__(self) -> str:
        return f"restart {self.failures} of {self.config.resilience.max_restarts}"
