"""How an attempt ends, when it does not raise."""

from enum import Enum


class Outcome(Enum):
    FINISHED = "finished"
    ABORTED = "aborted"
    PAUSED = "paused"
    INTERRUPTED = "interrupted"

    @property
    def exit_code(self) -> int:
        """The command's exit code. 75 asks a scheduler to start the job again."""
        if self is Outcome.INTERRUPTED:
            return 75
        return 0
