"""What a run does between two steps. Nothing here acts, so every rank comes to the same answers by itself."""

import math
from collections.abc import Set
from dataclasses import dataclass, replace
from enum import Enum

from unbroken.config.schema import CheckpointConfig, EvalConfig
from unbroken.errors import UserError, did_you_mean
from unbroken.runs.control import ABORT, SAVE, STOP
from unbroken.runs.outcome import Outcome
from unbroken.runs.progress import Progress

# The flags that any rank may raise, besides the user's requests. All ranks see them all.
LEAVE = "leave"  # a signal or the time limit: save and exit
WARNING = "warning"  # a cloud will take a machine: save and go on
TIMER = "timer"  # a timed save is due
SAVING = "saving"  # a save is in flight
SAVE_FAILED = "save_failed"
LEASE_LOST = "lease_lost"


class Save(Enum):
    NONE = "none"
    COLLECT = "collect"  # start none, and take the result of any that has ended
    BACKGROUND = "background"
    BLOCKING = "blocking"


@dataclass(frozen=True)
class Actions:
    """What to do before the next step, in the order of the fields.

    Attributes:
        evaluate: The step still needs its evaluation, whose result may change the rest. So ask again after it.
        outcome: How the attempt ends, if it does.
        rebuild: A fork or a replay has come to a step after which its original had other settings.
    """

    save: Save = Save.NONE
    evaluate: bool = False
    outcome: Outcome | None = None
    rebuild: bool = False


@dataclass(frozen=True)
class Schedule:
    """Which steps are evaluated, saved and kept.

    Attributes:
        steps: The run's last step.
        until: The step after which the settings change, if a run is being repeated.
        eval_fingerprint: Of the evaluation data. Results on other data are not comparable.
    """

    evaluation: EvalConfig
    checkpoint: CheckpointConfig
    epoch_size: int
    steps: int
    until: int | None = None
    eval_fingerprint: str = ""
    best_metric: str | None = None

    def evaluates(self, before: Progress, now: Progress) -> bool:
        by_epoch = self.evaluation.every_epoch and self._completes_epoch(before, now)
        return now.step == self.steps or _every(self.evaluation.every_steps, now.step) or by_epoch

    def noting_lasting(self, before: Progress, now: Progress) -> Progress:
        by_epoch = self.checkpoint.keep_every_epoch and self._completes_epoch(before, now)
        if by_epoch or _every(self.checkpoint.keep_every_steps, now.step):
            return replace(now, lasting_steps=(*now.lasting_steps, now.step))
        return now

    def noting_best(self, now: Progress, metrics: dict[str, float]) -> Progress:
        """Only an evaluation that the step owed counts against the patience, so that none does twice."""
        name = self.best_metric
        if not name:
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


def next_actions(flags: Set[str], progress: Progress, schedule: Schedule, is_evaluated: bool) -> Actions:
    """Decide what follows a step, or the start. `is_evaluated` says whether this attempt has evaluated that step."""
    ending = _ending(flags, progress, schedule)
    if (ending or progress.owes_evaluation) and not is_evaluated and LEAVE not in flags:
        # The machine may go before a long evaluation ends.
        return Actions(Save.BLOCKING if WARNING in flags and progress.step else Save.NONE, evaluate=True)

    outcome = ending
    if STOP in flags and not ending:
        outcome = Outcome.PAUSED
    elif LEAVE in flags:  # this puts off the run's own ending too, since an export takes time
        outcome = Outcome.INTERRUPTED
    rebuild = not outcome and progress.step == schedule.until

    if outcome or rebuild or flags & {SAVE, WARNING}:
        has_anything_to_save = progress.step or ending or SAVE in flags
        return Actions(Save.BLOCKING if has_anything_to_save else Save.COLLECT, outcome=outcome, rebuild=rebuild)
    if progress.step and _is_time_to_save(flags, progress, schedule):
        return Actions(Save.BACKGROUND)
    if SAVING in flags and SAVE_FAILED not in flags:
        return Actions(Save.NONE)
    return Actions(Save.COLLECT)


def _ending(flags: Set[str], progress: Progress, schedule: Schedule) -> Outcome | None:
    is_done = progress.step == schedule.steps or is_out_of_patience(schedule.evaluation, progress)
    if is_done and progress.step != schedule.until:  # there the original was made longer
        return Outcome.FINISHED
    if ABORT in flags:
        return Outcome.ABORTED
    return None


def _is_time_to_save(flags: Set[str], progress: Progress, schedule: Schedule) -> bool:
    """While steps are being skipped, a routine save would only push out the checkpoint to roll back to."""
    by_the_timer = TIMER in flags and SAVING not in flags
    is_routine = by_the_timer or _every(schedule.checkpoint.every_steps, progress.step)
    return progress.step in progress.pinned or (is_routine and not progress.health.bad_steps)


def is_out_of_patience(config: EvalConfig, now: Progress) -> bool:
    return config.patience is not None and now.stale_evaluations >= config.patience


def check_keep_best(name: str, metrics: list[str]) -> None:
    if name not in metrics:
        given = f"Evaluation gives {', '.join(metrics)}."
        raise UserError(f"checkpoint.keep_best: there is no metric {name}. {given}{did_you_mean(name, metrics)}")


def _every(interval: int | None, step: int) -> bool:
    return bool(interval and step % interval == 0)
