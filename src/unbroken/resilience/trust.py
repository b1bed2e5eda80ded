"""How far back a run must go if a node turns out to compute wrongly.

A node may have erred in any micro-batch that no second rank has computed. So the run goes back to before the node's
first such one. In a long run that could be weeks, so a checkpoint is trusted once every rank has passed enough checks
after it. A device that errs in a tenth of its micro-batches passes that many once in two hundred times.
"""

from dataclasses import dataclass, field, replace
from typing import Self

CHECKS_TO_TRUST = 50


@dataclass(frozen=True)
class Trust:
    """It is saved with each checkpoint.

    Attributes:
        step: No fault sends the run back past this step, whose checkpoint is kept.
        candidate: The step that will be trusted next. Its checkpoint is kept too.
        checks: Those that a rank has passed since then, on average.
        unchecked_from: For each node, the first step in which some of its work went unchecked.
    """

    step: int
    candidate: int | None = None
    checks: float = 0.0
    unchecked_from: dict[str, int] = field(default_factory=dict)

    @property
    def kept_steps(self) -> set[int]:
        return {step for step in (self.step, self.candidate) if step}

    def after(self, step: int, unchecked: set[str], checks: float, saved_step: int | None) -> Self:
        """Take in a step: the nodes with `unchecked` work in it, and each rank's `checks`."""
        now = replace(self, unchecked_from=dict.fromkeys(sorted(unchecked), step) | self.unchecked_from)
        if now.candidate is None and saved_step and saved_step > now.step:
            now = replace(now, candidate=saved_step)
        if now.candidate is None:
            return now
        if now.checks + checks < CHECKS_TO_TRUST:
            return replace(now, checks=now.checks + checks)
        return replace(now, step=now.candidate, candidate=None, checks=0.0)

    def last_sound_step(self, nodes: set[str], step: int) -> int:
        """Return the last of the steps up to `step` that these nodes cannot have spoilt."""
        first_in_doubt = min(self.unchecked_from.get(node, step + 1) for node in nodes)
        return max(self.step, first_in_doubt - 1)
