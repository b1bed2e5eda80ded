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
        suspect_from: Where the last applied batch began in the order. Its update may be what broke the weights.
        typical_norm: A moving average of the applied steps' gradient norms.
        rollbacks: How many of the run's rollbacks this state comes after.
    """

    bad_steps: int = 0
    suspect_from: int = 0
    typical_norm: float = 0.0
    rollbacks: int = 0

    def norm_limit(self, config: ResilienceConfig, applied_steps: int) -> float:
        """The largest gradient norm that the next step may apply."""
        if not config.spike_factor or applied_steps < _STEPS_TO_LEARN_THE_NORM or not self.typical_norm:
            return math.inf
        return float(np.float32(config.spike_factor * self.typical_norm))  # compares alike on device and host

    def after_good_step(self, position: int, norm: float) -> Self:
        typical = _NORM_MEMORY * self.typical_norm + (1 - _NORM_MEMORY) * norm if self.typical_norm else norm
        return replace(self, bad_steps=0, suspect_from=position, typical_norm=typical)

    def after_bad_step(self) -> Self:
        return replace(self, bad_steps=self.bad_steps + 1)


class Diverged(Exception):
    """Positions `start` to `stop` of the order led to a run of bad steps that ended with `step`."""

    def __init__(self, step: int, start: int, stop: int) -> None:
        super().__init__(step, start, stop)
        self.step = step
        self.start = start
        self.stop = stop
