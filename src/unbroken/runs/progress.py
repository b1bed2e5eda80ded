"""How far a run has come. Beside the tensors, this is all that a checkpoint needs: there is no loader or RNG state."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from unbroken.checkpoint.format import DamagedCheckpoint
from unbroken.config.schema import ResilienceConfig
from unbroken.data.load.order import Addition, Blend
from unbroken.errors import summarise
from unbroken.resilience.divergence import Health
from unbroken.resilience.trust import Trust

_STEPS_BEFORE_DOUBLING = 1000


@dataclass(frozen=True)
class LossScale:
    """What fp16 multiplies the loss by, and the steps since its gradient last overflowed."""

    value: float = 2.0**16
    good_steps: int = 0

    def after(self, grad_norm: float) -> "LossScale":
        if not math.isfinite(grad_norm):
            return LossScale(max(1.0, self.value / 2))
        doubles = (self.good_steps + 1) % _STEPS_BEFORE_DOUBLING == 0
        return LossScale(self.value * (2 if doubles else 1), self.good_steps + 1)


@dataclass(frozen=True)
class Ramp:
    """How the rate gets onto a longer run's schedule: after `step`, from this share of the peak, over `steps`."""

    step: int
    share: float
    steps: int


@dataclass(frozen=True)
class Baseline:
    """The evaluation before the first step, and the fingerprint of the data that it was on."""

    metrics: dict[str, float]
    data: str


@dataclass(frozen=True)
class Progress:
    """A run's state at the end of a step.

    Attributes:
        step: Steps taken, skipped ones included.
        examples: Examples consumed, with those that were excluded.
        position: Where the next batch starts in the order, which is further on if any data was skipped.
        adam_steps: Steps that were applied.
        best: The step with the best evaluation so far, its metric, and what that metric measures.
        lasting_steps: The steps whose checkpoints are kept for ever, even if the rule that chose them is dropped.
        owes_evaluation: A notice cut this step's evaluation short.
        blend: How weighted sources have been mixed since their weights last changed.
        earlier_blends: How they were mixed before that.
        began_unweighted: Whether the first of them was at first the only source, with no weight.
        additions: The sources that have joined a run without weights.
        stale_evaluations: The scheduled evaluations since the best.
        empty_steps: Those whose examples were all excluded.
        ramp: Set when the run was last made longer.
        trust: Set while ranks check each other's results.
    """

    step: int = 0
    examples: int = 0
    position: int = 0
    tokens: int = 0
    adam_steps: int = 0
    loss_scale: LossScale = field(default_factory=LossScale)
    health: Health = field(default_factory=Health)
    best: tuple[int, float, str] | None = None
    lasting_steps: tuple[int, ...] = ()
    owes_evaluation: bool = False
    blend: Blend | None = None
    earlier_blends: tuple[Blend, ...] = ()
    began_unweighted: bool = False
    additions: tuple[Addition, ...] = ()
    stale_evaluations: int = 0
    empty_steps: int = 0
    ramp: Ramp | None = None
    baseline: Baseline | None = None
    trust: Trust | None = None

    @classmethod
    def read(cls, saved: dict[str, Any]) -> Self:
        try:
            return TypeAdapter(cls).validate_python(saved)
        except ValidationError as error:
            raise DamagedCheckpoint(f"A manifest's progress is damaged: {summarise(error)}.") from error

    @property
    def pinned(self) -> set[int]:
        """The steps whose checkpoints are kept whatever their age."""
        steps = set(self.lasting_steps)
        if self.best:
            steps.add(self.best[0])
        if self.trust:
            steps |= self.trust.kept_steps
        return steps

    @property
    def positions_jumped(self) -> int:
        return sum(addition.start - addition.position for addition in self.additions)

    def after(
        self,
        metrics: dict[str, float],
        position: int,
        examples: int,
        applied: bool,
        scaled: bool,
        config: ResilienceConfig,
    ) -> Self:
        """Return the progress after the step with these metrics, whose batch of `examples` ended at `position`."""
        moved = replace(self, step=self.step + 1, examples=self.examples + examples, position=position)
        if not metrics["examples"]:
            return replace(moved, empty_steps=self.empty_steps + 1)
        norm = metrics["grad_norm"]
        health = self.health
        # An overflow that a smaller loss scale can cure is part of fp16, and no sign of trouble.
        curable = scaled and self.loss_scale.value > 1 and math.isfinite(metrics["loss"]) and not math.isfinite(norm)
        if applied:
            health = health.after_good_step(self.position, norm, config)
        elif not curable:
            health = health.after_bad_step(norm)
        return replace(
            moved,
            tokens=self.tokens + int(metrics["tokens"]),
            adam_steps=self.adam_steps + applied,
            loss_scale=self.loss_scale.after(norm) if scaled else self.loss_scale,
            health=health,
        )
