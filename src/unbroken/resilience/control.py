"""Requests to a run, as files in its directory, so that anything that can create a file can make one."""

import time
from dataclasses import dataclass

from unbroken.errors import UserError
from unbroken.resilience.ownership import live_owner
from unbroken.storage import Location

SAVE, STOP, ABORT = "save_now", "stop", "abort"
REQUESTS = (SAVE, STOP, ABORT)


@dataclass(frozen=True)
class Control:
    run: Location

    def requested(self) -> set[str]:
        return {name for name in REQUESTS if (self.run / name).exists()}

    def answered(self, requests: set[str]) -> None:
        """An abort stays, so that the same command finishes the run again rather than continuing it."""
        for name in requests & {SAVE, STOP}:
            (self.run / name).remove()

    def ask(self, name: str) -> bool:
        """Make the request, and return whether a live job is there to see it. A save needs one."""
        if not (self.run / "events.jsonl").exists():
            raise UserError(f"{self.run} is not a run directory: it has no events.jsonl.")
        live = live_owner(self.run) is not None
        if name == SAVE and not live:
            raise UserError(f"No job is running in {self.run}, so there is nothing to save.")
        (self.run / name).write_bytes(b"")
        return live

    def wait(self, name: str) -> bool:
        """Wait until a save is committed, or a job that was asked to end has. False if it ended without answering."""
        while (name != SAVE or name in self.requested()) and live_owner(self.run):
            time.sleep(0.1)
        return (self.run / "train_results.json").exists() if name == ABORT else name not in self.requested()
