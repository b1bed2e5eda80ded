"""Tells a bad step from a good one, and a run of bad steps from bad luck."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from unbroken.config.schema import ResilienceConfig

_STEPS_TO_LEARN_THE_NORM = 10
_NORM_MEMORY = 0.9


@dataclass(frozen=True)
class Health:
    """The divergence guard's state.

    It is saved with each checkpoint, so that a replay judges every step as it was judged before.

    Attributes:
        bad_steps: Steps skipped in a row.
        spikes: Those of them whose gradient was finite.
        suspect_from: Where the last applied batch began in the order. Its update may be what broke the weights.
        typical_norm: A moving average of the applied steps' gradient norms.
        rollbacks: How many of the run's rollbacks this state comes after.
    """

    bad_steps: int = 0
    suspect_from: int = 0
    typical_norm: float = 0.0
    rollbacks: int = 0
    spikes: int = 0

    def norm_limit(self, config: ResilienceConfig, applied_steps: int) -> float:
        """The largest gradient norm that the next step may apply."""
        if not config.spike_factor or applied_steps < _STEPS_TO_LEARN_THE_NORM or not self.typical_norm:
            return math.inf
        if self.bad_steps >= config.max_bad_steps:  # the weights have moved, and only more steps can bring them back
            return math.inf
        return float(np.float32(config.spike_factor * self.typical_norm))  # compares alike on device and host

    def has_diverged(self, config: ResilienceConfig, at_last_step: bool) -> bool:
        """Return whether the run must go back. Spikes lead to a rollback while one is left, but never end a run.

        At the last step two bad ones are enough, since no later step can show that the weights are sound.
        """
        most = config.max_bad_steps
        if at_last_step:
            most = min(2, most)
        if self.rollbacks < config.max_rollbacks:
            return self.bad_steps >= most
        return self.bad_steps - self.spikes >= most

    def after_good_step(self, position: int, norm: float, config: ResilienceConfig) -> Self:
        typical = norm
        if self.typical_norm and self.bad_steps < config.max_bad_steps:
            typical = _NORM_MEMORY * self.typical_norm + (1 - _NORM_MEMORY) * norm
        return replace(self, bad_steps=0, spikes=0, suspect_from=position, typical_norm=typical)

    def after_bad_step(self, norm: float) -> Self:
        return replace(self, bad_steps=self.bad_steps + 1, spikes=self.spikes + math.isfinite(norm))


@dataclass
class Diverged(Exception):
    """Positions `start` to `stop` of the order led to a run of bad steps that ended with `step`.

    By then the run had applied `applied_steps` steps and made `rollbacks` rollbacks.
    """

    step: int
    start: int
    stop: int
    applied_steps: int
    rollbacks: int
