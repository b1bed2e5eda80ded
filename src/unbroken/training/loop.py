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
from unbroken.resilience.watchdog import Watchdog
from unbroken.training import garbage
from unbroken.training.cadence import Cadence
from unbroken.training.meter import Meter
from unbroken.training.outcome import Outcome
from unbroken.training.profiler import Profiler
from unbroken.training.progress import Progress
from unbroken.training.recorder import Recorder
from unbroken.training.samples import Sampler
from unbroken.training.schedule import Plan, learning_rate
from unbroken.training.step import Stepper

log = logging.getLogger(__name__)

# The first step and the first evaluation compile kernels and warm up connections.
_FIRST_TIME_PATIENCE = 10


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
    scales_loss: bool
    saved_step: int | None
    evaluated_step: int | None = None
    sampled_step: int | None = None
    warm: bool = False

    def run(self) -> Outcome:
        batches = prefetched(lambda span: (span[1], self.train_batches.at(*span)), self.plan.batches())
        while not (outcome := self._act(self._agree())):
            before = self.progress
            with self._measured() as figures:
                position, micro_batches = next(batches)
                figures |= self._step(position, micro_batches)
            self.progress = self.cadence.noting_lasting(before, self.progress)
            self.recorder.step(figures, self._evaluate() if self.cadence.evaluates(before, self.progress) else None)
            self._inspect(micro_batches[0])
            self._check_health()
        return outcome

    def _agree(self) -> set[str]:
        """What is due, on any rank."""
        world = self.stepper.world
        requested = self.control.noticed() if world.is_leader else set()
        warnings = self.notices.take_warnings()
        with self.watchdog.watching():
            due = world.any(
                leave=self.notices.pending(),
                warning=bool(warnings),
                timer=self.saver.timer_due(),
                saving=self.saver.busy(),
                save_failed=self.saver.has_failed(),
                **{name: name in requested for name in REQUESTS},
            )
        if due & {"leave", "warning"}:
            reasons = sorted({r for rank in world.collect(warnings + self.notices.received) for r in rank})
            self.recorder.event("notice", step=self.progress.step, reasons=reasons)
            log.info("Notice at step %d: %s", self.progress.step, ", ".join(reasons))
        return due

    def _act(self, due: set[str]) -> Outcome | None:
        """Save if that is due, and say how the attempt ends if it does."""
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
    def _measured(self) -> Iterator[dict[str, float]]:
        """Watch and time the step in the block, and add its speed to the figures that the block gives."""
        figures: dict[str, float] = {}
        self.saver.get_ready()
        self.profiler.before(self.progress.step + 1)
        with self.watchdog.watching(1 if self.warm else _FIRST_TIME_PATIENCE):
            self.meter.start()
            yield figures
            garbage.collect(self.progress.step)
            figures |= self.meter.figures(figures["tokens"])
        if self.warm or not self.config.train.compile:  # compiling says nothing of later steps
            self.notices.reserve = 2 * (figures["step_seconds"] + self.saver.seconds) + 1  # a save may be in flight
        self.warm = True

    def _step(self, position: int, micro_batches: list[MicroBatch]) -> dict[str, float]:
        self.meter.got_data()
        before = self.progress
        lr = learning_rate(self.config.optimizer, before.step, self.plan.steps)
        loss_scale = before.loss_scale.value if self.scales_loss else 1.0
        limit = before.health.norm_limit(self.config.resilience, before.adam_steps)
        figures = self.stepper.step(micro_batches, before.step + 1, lr, loss_scale, limit)
        applied = math.isfinite(figures["grad_norm"]) and figures["grad_norm"] <= limit
        now = self.progress = before.after(figures, position, applied, self.scales_loss)
        if now.health.bad_steps > before.health.bad_steps:
            log.warning("Skipped step %d, whose gradient norm was %.3g.", now.step, figures["grad_norm"])
        place = {"step": now.step, "epoch": position / self.train_batches.order.size, "position": position}
        scale, skipped = {"loss_scale": loss_scale} if self.scales_loss else {}, {} if applied else {"skipped": 1}
        return place | figures | scale | skipped

    def _inspect(self, batch: MicroBatch) -> None:
        if (every := self.config.tracking.inspect_every_steps) and self.progress.step % every == 0:
            with self.watchdog.watching(_FIRST_TIME_PATIENCE):
                self.recorder.table(self.progress.step, self.sampler.predictions(batch.examples[0]))

    def _check_health(self) -> None:
        """At the last step two bad ones are enough, since no later step can show that the weights are sound."""
        now, most = self.progress, self.config.resilience.max_bad_steps
        if now.health.bad_steps >= (min(2, most) if now.step == self.plan.steps else most):
            self.saver.wait()
            raise Diverged(now.step, now.health.suspect_from, now.position)

    def _evaluate(self) -> dict[str, float] | None:
        figures, step = None, self.progress.step
        if self.evaluations:
            patience = _FIRST_TIME_PATIENCE if self.evaluated_step is None else 1
            with self.recorder.timing("evaluation", step), self.watchdog.watching(patience):
                figures = self.stepper.evaluate(self.evaluations, self.plan.batch_size, self.notices.pending)
        if (figures or not self.evaluations) and self.config.eval.prompts and self.sampled_step != step:
            with self.recorder.timing("evaluation", step), self.watchdog.watching(_FIRST_TIME_PATIENCE):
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
