"""How far a run has come. Beside the tensors, this is all that a checkpoint needs: there is no loader or RNG state."""

import math
from dataclasses import dataclass, replace
from typing import Self

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 1000


@dataclass(frozen=True)
class Progress:
    """Attributes:
    step: Steps taken, skipped ones included.
    examples: Examples consumed, which is the position in the order.
    adam_steps: Steps whose gradient was finite and applied.
    loss_scale: What fp16 multiplies the loss by.
    streak: Applied steps in a row if positive; skipped steps in a row if negative.
    owes_evaluation: A notice cut this step's evaluation short.
    """

    step: int = 0
    examples: int = 0
    tokens: int = 0
    adam_steps: int = 0
    loss_scale: float = _FIRST_LOSS_SCALE
    streak: int = 0
    owes_evaluation: bool = False

    def after(self, examples: int, tokens: int, grad_norm: float, scaled: bool) -> Self:
        applied = math.isfinite(grad_norm)
        streak = max(self.streak, 0) + 1 if applied else min(self.streak, 0) - 1
        loss_scale = self.loss_scale
        if scaled and not applied:
            loss_scale = max(1.0, loss_scale / 2)
        elif scaled and streak % _STEPS_BEFORE_DOUBLING == 0:
            loss_scale *= 2
        return replace(
            self,
            step=self.step + 1,
            examples=self.examples + examples,
            tokens=self.tokens + tokens,
            adam_steps=self.adam_steps + applied,
            loss_scale=loss_scale,
            streak=streak,
        )
