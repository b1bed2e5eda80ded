"""Which steps are evaluated, saved and kept. Every rank comes to the same answers by itself."""

import math
from dataclasses import dataclass, replace

from unbroken.config.schema import CheckpointConfig, EvalConfig
from unbroken.errors import UserError, did_you_mean
from unbroken.runs.progress import Progress


@dataclass(frozen=True)
class Cadence:
    evaluation: EvalConfig
    checkpoint: CheckpointConfig
    epoch_size: int
    steps: int
    eval_fingerprint: str
    best_metric: str | None

    def evaluates(self, before: Progress, now: Progress) -> bool:
        by_epoch = self.evaluation.every_epoch and self._completes_epoch(before, now)
        return now.step == self.steps or _every(self.evaluation.every_steps, now.step) or by_epoch

    def saves(self, now: Progress, timer: bool) -> bool:
        """Return whether a routine save is due.

        While steps are being skipped, a routine save would only push out the checkpoint to roll back to.
        """
        routine = timer or _every(self.checkpoint.every_steps, now.step)
        return now.step in now.pinned or (routine and not now.health.bad_steps)

    def noting_lasting(self, before: Progress, now: Progress) -> Progress:
        by_epoch = self.checkpoint.keep_every_epoch and self._completes_epoch(before, now)
        if by_epoch or _every(self.checkpoint.keep_every_steps, now.step):
            return replace(now, lasting_steps=(*now.lasting_steps, now.step))
        return now

    def noting_best(self, now: Progress, metrics: dict[str, float]) -> Progress:
        """Only an evaluation that the step owed counts against the patience, so that none does twice."""
        if not (name := self.best_metric):
            return now
        check_keep_best(name, list(metrics))
        measure = f"{name} on {self.eval_fingerprint}"
        if now.best and now.best[2] != measure:  # not comparable, so it stays and the search starts again
            now = replace(now, best=None, lasting_steps=(*now.lasting_steps, now.best[0]))
        sign = 1 if name.endswith(("loss", "perplexity")) else -1
        improved = math.isfinite(metrics[name]) and (not now.best or sign * metrics[name] < sign * now.best[1])
        if improved:
            return replace(now, best=(now.step, metrics[name], measure), stale_evaluations=0)
        return replace(now, stale_evaluations=now.stale_evaluations + now.owes_evaluation)

    def _completes_epoch(self, before: Progress, now: Progress) -> bool:
        return now.position // self.epoch_size > before.position // self.epoch_size


def is_out_of_patience(config: EvalConfig, now: Progress) -> bool:
    return config.patience is not None and now.stale_evaluations >= config.patience


def check_keep_best(name: str, metrics: list[str]) -> None:
    if name not in metrics:
        given = f"Evaluation gives {', '.join(metrics)}."
        raise UserError(f"checkpoint.keep_best: there is no metric {name}. {given}{did_you_mean(name, metrics)}")


def _every(interval: int | None, step: int) -> bool:
    return bool(interval and step % interval == 0)
