"""How an attempt or an audit ends, when it does not raise."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Audit:
    """What an audit has found.

    Attributes:
        first_step: The first that it computed again.
        step: The last. Unless it `matches`, this is the first whose bits differ from the record.
        changes: The devices and libraries that the run had at that step and the audit did not, as (then, now).
    """

    first_step: int
    step: int
    matches: bool
    changes: dict[str, tuple[str, str]]

    def __str__(self) -> str:
        if self.matches and self.step == self.first_step:
            return f"Step {self.step:,} matches the record in every bit."
        if self.matches:
            return f"Steps {self.first_step:,} to {self.step:,} match the record in every bit."
        text = f"Step {self.step:,} is the first that differs from the record, of those from {self.first_step:,} on."
        if not self.changes:
            return f"{text} The devices and libraries are of the same kinds, so the run or this audit computed wrongly."
        changes = "; ".join(f"{name} was {then} and is {now} here" for name, (then, now) in self.changes.items())
        return f"{text} That need not be a fault: {changes}."
