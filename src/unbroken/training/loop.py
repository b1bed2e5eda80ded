"""The training loop: take a step, record it, agree on what is due, act."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.saver import Saver
from unbroken.config import Config
from unbroken.data.batches import Batches, MicroBatch, prefetched
from unbroken.resilience.control import ABORT, REQUESTS, SAVE, STOP, Control
from unbroken.resilience.divergence import Diverged
from unbroken.resilience.notices import Notices
from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE, Watchdog
from unbroken.training import garbage
from unbroken.training.cadence import Cadence
from unbroken.training.compile_cache import CompileCache
from unbroken.training.meter import Meter
from unbroken.training.outcome import Outcome
from unbroken.training.profiler import Profiler
from unbroken.training.progress import Progress
from unbroken.training.recorder import Recorder
from unbroken.training.samples import Sampler
from unbroken.training.schedule import Plan, learning_rate
from unbroken.training.step import Stepper, Taken

log = logging.getLogger(__name__)


@dataclass
class Loop:
    config: Config
    plan: Plan
    cadence: Cadence
    progress: Progress
    train_batches: Batches
    evaluations: dict[str, Batches]
    stepper: Stepper
    sampler: Sampler
    meter: Meter
    profiler: Profiler
    saver: Saver
    state_of: Callable[[Progress], RunState]
    recorder: Recorder
    notices: Notices
    control: Control
    watchdog: Watchdog
    compile_cache: CompileCache | None
    scales_loss: bool
    saved_step: int | None
    evaluated_step: int | None = None
    sampled_step: int | None = None
    warm: bool = False

    def run(self) -> Outcome:
        batches = prefetched(lambda span: (span[1], self.train_batches.at(*span)), self.plan.batches())
        due = self._agree()
        while not (outcome := self._act(due)):
            before = self.progress
            with self._watched_step():
                position, micro_batches = next(batches)
                figures, due = self._step(position, micro_batches)
            self.progress = self.cadence.noting_lasting(before, self.progress)
            evaluates = self.cadence.evaluates(before, self.progress)
            self.recorder.step(figures, self._evaluate() if evaluates else None)
            inspected = self._inspect(micro_batches[0])
            self._check_health()
            if evaluates or inspected:  # a notice may have come meanwhile
                due = self._agree()
        return outcome

    def _flags(self) -> dict[str, bool]:
        """What is due, as this rank sees it."""
        requested = self.control.noticed() if self.stepper.world.is_leader else set()
        return {
            "leave": self.notices.pending(),
            "warning": self.notices.warned(),
            "timer": self.saver.timer_due(),
            "saving": self.saver.busy(),
            "save_failed": self.saver.has_failed(),
            **{name: name in requested for name in REQUESTS},
        }

    def _agree(self) -> set[str]:
        """What is due, on any rank."""
        flags = self._flags()
        with self.watchdog.watching():
            return self.stepper.world.any(**flags)

    def _record_notice(self) -> None:
        with self.watchdog.watching():
            by_rank = self.stepper.world.collect(self.notices.take_warnings() + self.notices.received)
        reasons = sorted({reason for reasons in by_rank for reason in reasons})
        self.recorder.event("notice", step=self.progress.step, reasons=reasons)
        log.info("Notice at step %d: %s", self.progress.step, ", ".join(reasons))

    def _act(self, due: set[str]) -> Outcome | None:
        """Save if that is due, and say how the attempt ends if it does."""
        if due & {"leave", "warning"}:
            self._record_notice()
        step = self.progress.step
        ending = Outcome.FINISHED if step == self.plan.steps else Outcome.ABORTED if ABORT in due else None
        if (ending or self.progress.owes_evaluation) and self.evaluated_step != step and "leave" not in due:
            self._evaluate_late()
        leaving = Outcome.INTERRUPTED if "leave" in due or self.progress.owes_evaluation else None
        outcome = Outcome.PAUSED if STOP in due and not ending else leaving or ending

        if outcome or due & {SAVE, "warning"}:
            self._save(background=False, needed=bool(step or ending or SAVE in due))
        elif self.cadence.saves(self.progress, timer="timer" in due and "saving" not in due):
            self._save(background=True, needed=bool(step))
        elif "save_failed" in due or "saving" not in due:
            self.saver.wait()
        if self.stepper.world.is_leader:
            self.control.answered(due)
        return outcome

    @contextmanager
    def _watched_step(self) -> Iterator[None]:
        self.saver.get_ready()
        self.profiler.before(self.progress.step + 1)
        with self.watchdog.watching(1 if self.warm else FIRST_TIME_PATIENCE):
            self.meter.start()
            yield
        if self.compile_cache and not self.warm:
            self.compile_cache.save()
        self.warm = True

    def _step(self, position: int, micro_batches: list[MicroBatch]) -> tuple[dict[str, float], set[str]]:
        """Take a step, and return its figures and what is due after it."""
        self.meter.got_data()
        before = self.progress
        lr = learning_rate(self.config.optimizer, before.step, self.plan.steps)
        loss_scale = before.loss_scale.value if self.scales_loss else 1.0
        limit = before.health.norm_limit(self.config.resilience, before.adam_steps)
        taken = self.stepper.step(micro_batches, before.step + 1, lr, loss_scale, limit)
        garbage.collect(before.step + 1)
        if self.warm or not self.compile_cache:  # compiling says nothing of later steps
            self.notices.reserve = 2 * (self.meter.seconds() + self.saver.seconds) + 1  # a save may be in flight
        figures, speed, due = self._exchange(taken)
        applied = math.isfinite(figures["grad_norm"]) and figures["grad_norm"] <= limit
        now = self.progress = before.after(figures, position, applied, self.scales_loss)
        if now.health.bad_steps > before.health.bad_steps:
            log.warning("Skipped step %d, whose gradient norm was %.3g.", now.step, figures["grad_norm"])
        place = {"step": now.step, "epoch": position / self.train_batches.order.size, "position": position}
        scale, skipped = {"loss_scale": loss_scale} if self.scales_loss else {}, {} if applied else {"skipped": 1}
        return place | figures | scale | skipped | speed, due

    def _exchange(self, taken: Taken) -> tuple[dict[str, float], dict[str, float], set[str]]:
        """The step's figures, its speed, and what is due. The GPUs are idle meanwhile, so it is one all-reduce."""
        sums = taken.tally.local()
        flags = self._flags()
        table = self.stepper.world.table(sums | self.meter.readings() | flags)
        figures = self.stepper.figures(taken, {name: sum(table[name]) for name in sums})
        return figures, self.meter.figures(table, figures["tokens"]), {name for name in flags if any(table[name])}

    def _inspect(self, batch: MicroBatch) -> bool:
        """Show the model's predictions if that is due, and say whether it was."""
        every = self.config.tracking.inspect_every_steps
        if not every or self.progress.step % every:
            return False
        with self.watchdog.watching(FIRST_TIME_PATIENCE):
            self.recorder.table(self.progress.step, self.sampler.predictions(batch.examples[0]))
        return True

    def _check_health(self) -> None:
        """At the last step two bad ones are enough, since no later step can show that the weights are sound."""
        now, most = self.progress, self.config.resilience.max_bad_steps
        if now.health.bad_steps >= (min(2, most) if now.step == self.plan.steps else most):
            self.saver.wait()
            raise Diverged(now.step, now.health.suspect_from, now.position)

    def _evaluate(self) -> dict[str, float] | None:
        figures, step = None, self.progress.step
        if self.evaluations:
            patience = FIRST_TIME_PATIENCE if self.evaluated_step is None else 1
            with self.recorder.timing("evaluation", step), self.watchdog.watching(patience):
                figures = self.stepper.evaluate(self.evaluations, self.plan.batch_size, self.notices.pending)
            if self.compile_cache and self.evaluated_step is None:
                self.compile_cache.save()
        if (figures or not self.evaluations) and self.config.eval.prompts and self.sampled_step != step:
            with self.recorder.timing("evaluation", step), self.watchdog.watching(FIRST_TIME_PATIENCE):
                self.recorder.table(step, self.sampler.answers(self.notices.pending))
            self.sampled_step = step
        if figures:
            self.progress, self.evaluated_step = self.cadence.noting_best(self.progress, figures), step
        self.progress = replace(self.progress, owes_evaluation=bool(self.evaluations) and not figures)
        return figures

    def _evaluate_late(self) -> None:
        if figures := self._evaluate():
            self.recorder.late_evaluation(self.progress.step, figures)

    def _save(self, background: bool, needed: bool) -> None:
        progress = self.progress
        if needed and self.saved_step != progress.step:
            with self.recorder.timing("stall", progress.step):
                self.saver.save(self.state_of(progress), progress.pinned, background)
            self.saved_step = progress.step
        elif not background:
            self.saver.wait()
