"""Which steps are evaluated, saved and kept. Every rank comes to the same answers by itself."""

import math
from dataclasses import dataclass, replace

from unbroken.config.schema import CheckpointConfig, EvalConfig
from unbroken.errors import UserError
from unbroken.training.progress import Progress


@dataclass(frozen=True)
class Cadence:
    evaluation: EvalConfig
    checkpoint: CheckpointConfig
    epoch_size: int
    steps: int

    def evaluates(self, before: Progress, now: Progress) -> bool:
        by_epoch = self.evaluation.every_epoch and self._completes_epoch(before, now)
        return now.step == self.steps or _every(self.evaluation.every_steps, now.step) or by_epoch

    def saves(self, now: Progress, timer: bool) -> bool:
        """While steps are being skipped, a routine save would only push out the checkpoint to roll back to."""
        routine = timer or _every(self.checkpoint.every_steps, now.step)
        lasting = _every(self.checkpoint.keep_every_steps, now.step) or now.step in now.pinned
        return lasting or (routine and not now.health.bad_steps)

    def noting_epoch(self, before: Progress, now: Progress) -> Progress:
        if self.checkpoint.keep_every_epoch and self._completes_epoch(before, now):
            return replace(now, epoch_steps=(*now.epoch_steps, now.step))
        return now

    def noting_best(self, now: Progress, figures: dict[str, float]) -> Progress:
        if not (name := self.checkpoint.keep_best):
            return now
        if name not in figures:
            raise UserError(f"checkpoint.keep_best: there is no figure {name}. Evaluation gives {', '.join(figures)}.")
        sign = 1 if name.endswith(("loss", "perplexity")) else -1
        improved = math.isfinite(figures[name]) and (not now.best or sign * figures[name] < sign * now.best[1])
        return replace(now, best=(now.step, figures[name])) if improved else now

    def _completes_epoch(self, before: Progress, now: Progress) -> bool:
        return now.position // self.epoch_size > before.position // self.epoch_size


def _every(interval: int | None, step: int) -> bool:
    return bool(interval and step % interval == 0)
