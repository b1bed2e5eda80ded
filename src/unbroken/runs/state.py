"""What decides a run's course besides its config and its checkpoints. The logs only tell of it, and may be lost."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from unbroken.config.schema import Earlier, Tuning

_SAVES_REMEMBERED = 16
_ATTEMPTS_REMEMBERED = 16


@dataclass(frozen=True)
class Conditions:
    """What a deterministic run's bits have depended on after a step, besides its config: devices and libraries."""

    after_step: int
    values: dict[str, str]


@dataclass(frozen=True)
class DirectoryState:
    """The content of state.json, which only the holder of the run's lease writes.

    Attributes:
        first_attempt: The id of the run's first start, by which trackers know it.
        directory: Where the run was last started, or failing that its parent. Relative paths count from there.
        is_a_fork: Whether its first checkpoint is another run's, so that it cannot go back to the beginning.
        launch: The command that made the last start.
        attempts_of_launch: That command's last few starts. Only their snapshots and kernel checks still hold.
        saved_steps: The first step that has had a checkpoint and the last few, less those that a rollback has undone.
        tunings: What the `auto` keys of speed and memory have stood for, in the order of their steps.
        kernels: The result of the last check of the kernels, with its `attempt` and its `nodes`.
        conditions: In the order of their steps.
        doubted_after: A node has computed wrongly, and the checkpoints after this step are still to be set aside.
        to_replay: The run's history at that time, until it has taken those steps again.
    """

    first_attempt: str | None = None
    directory: str | None = None
    is_a_fork: bool = False
    launch: str | None = None
    attempts_of_launch: list[str] = field(default_factory=list)
    saved_steps: list[int] = field(default_factory=list)
    tunings: list[Tuning] = field(default_factory=list)
    kernels: dict[str, Any] | None = None
    conditions: list[Conditions] = field(default_factory=list)
    doubted_after: int | None = None
    to_replay: list[Earlier] = field(default_factory=list)

    def started(self, attempt: str, launch: str | None, directory: str | None) -> Self:
        earlier = self.attempts_of_launch[-_ATTEMPTS_REMEMBERED:] if launch == self.launch else []
        return replace(
            self,
            first_attempt=self.first_attempt or attempt,
            directory=directory,
            launch=launch,
            attempts_of_launch=[*earlier, attempt],
        )

    def saved(self, step: int) -> Self:
        first, *later = sorted({*self.saved_steps, step})
        return replace(self, saved_steps=[first, *later[-_SAVES_REMEMBERED:]])

    def gone_back(self, to_step: int) -> Self:
        return replace(self, saved_steps=[step for step in self.saved_steps if step <= to_step])

    def conditions_of(self, step: int) -> dict[str, str]:
        return next((each.values for each in reversed(self.conditions) if each.after_step < step), {})

    def going_on_under(self, conditions: Conditions) -> Self:
        kept = [each for each in self.conditions if each.after_step < conditions.after_step]
        if self.conditions_of(conditions.after_step) != conditions.values:
            kept.append(conditions)
        return replace(self, conditions=kept)

    def tuned(self, tuning: Tuning) -> Self:
        """Return the state in which these settings hold from their step on, whatever was to follow on that layout."""
        kept = [each for each in self.tunings if each.layout != tuning.layout or each.after_step < tuning.after_step]
        return replace(self, tunings=[*kept, tuning])
