"""How an attempt ends, when it does not raise."""

from enum import Enum


class Outcome(Enum):
    FINISHED = "finished"
    ABORTED = "aborted"
    PAUSED = "paused"
    INTERRUPTED = "interrupted"

    @property
    def exit_code(self) -> int:
        """75 asks a scheduler to start the job again."""
        return 75 if self is Outcome.INTERRUPTED else 0
