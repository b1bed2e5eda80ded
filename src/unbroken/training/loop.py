"""The training loop."""

import logging
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.saver import Saver
from unbroken.config import Config
from unbroken.data.batches import Batches, MicroBatch, prefetched
from unbroken.errors import UserError
from unbroken.resilience.notices import Notices
from unbroken.training.outcome import Outcome
from unbroken.training.progress import Progress
from unbroken.training.recorder import Recorder
from unbroken.training.schedule import Plan, learning_rate
from unbroken.training.step import Stepper

log = logging.getLogger(__name__)

# More than it takes fp16's loss scale to fall from its first value to 1.
_MOST_SKIPS_IN_A_ROW = 25


@dataclass
class Loop:
    config: Config
    identity: dict[str, Any]
    plan: Plan
    progress: Progress
    train_batches: Batches
    eval_batches: Batches | None
    stepper: Stepper
    saver: Saver
    recorder: Recorder
    notices: Notices
    scales_loss: bool

    def run(self) -> Outcome:
        world = self.stepper.world
        if not self._settle_evaluation() or world.any(notice=self.notices.pending()):
            return Outcome.INTERRUPTED
        started = time.perf_counter()
        for micro_batches in prefetched(lambda span: self.train_batches.at(*span), self.plan.batches()):
            before = self.progress
            figures = self._step(micro_batches) | {"step_seconds": time.perf_counter() - started}
            self.recorder.step(figures, self._evaluate() if self._evaluation_due(before) else None)
            self._stop_if_diverged()

            due = world.any(save=self.saver.due(self.progress.step), notice=self.notices.pending())
            if due or self.progress.step == self.plan.steps:
                self._save()
            if "notice" in due:
                return Outcome.INTERRUPTED
            started = time.perf_counter()
        return Outcome.FINISHED

    def _step(self, micro_batches: list[MicroBatch]) -> dict[str, float]:
        lr = learning_rate(self.config.optimizer, self.progress.step, self.plan.steps)
        loss_scale = self.progress.loss_scale if self.scales_loss else 1.0
        figures = self.stepper.step(micro_batches, self.progress.step + 1, lr, loss_scale)
        examples, tokens = int(figures.pop("examples")), int(figures["tokens"])
        self.progress = self.progress.after(examples, tokens, figures["grad_norm"], self.scales_loss)
        place = {"step": self.progress.step, "epoch": self.progress.examples / self.train_batches.order.size}
        return place | figures | ({"loss_scale": loss_scale} if self.scales_loss else {})

    def _evaluation_due(self, before: Progress) -> bool:
        now, config, epoch = self.progress, self.config.eval, self.train_batches.order.size
        return (
            now.step == self.plan.steps
            or bool(config.every_steps and now.step % config.every_steps == 0)
            or (config.every_epoch and now.examples // epoch > before.examples // epoch)
        )

    def _evaluate(self) -> dict[str, float] | None:
        if not self.eval_batches:
            return None
        figures = self.stepper.evaluate(self.eval_batches, self.plan.batch_size, self.notices.pending)
        self.progress = replace(self.progress, owes_evaluation=figures is None)
        return figures

    def _settle_evaluation(self) -> bool:
        """Evaluate the restored step if a notice cut that short, or if it is the last. False if cut short again."""
        if not self.eval_batches:
            self.progress = replace(self.progress, owes_evaluation=False)
        elif (self.progress.owes_evaluation or self.progress.step == self.plan.steps) and (figures := self._evaluate()):
            self.recorder.late_evaluation(self.progress.step, figures)
        return not self.progress.owes_evaluation

    def _stop_if_diverged(self) -> None:
        if self.progress.streak < 0 and not self.scales_loss:
            log.warning("Skipped step %d, because its gradient was not finite.", self.progress.step)
        if self.progress.streak <= -_MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"The run has diverged: the {_MOST_SKIPS_IN_A_ROW} steps up to {self.progress.step} had no finite "
                "gradient. Lower optimizer.lr, or use a wider train.precision."
            )

    def _save(self) -> None:
        started, engine, step = time.perf_counter(), self.stepper.engine, self.progress.step
        settings = self.config.model_dump(mode="json")
        state = RunState(step=step, progress=asdict(self.progress), config=settings, identity=self.identity)
        self.recorder.flush()
        self.saver.save(engine.shards(), engine.replica, engine.replicas, state)
        self.recorder.event("save", step=step, seconds=time.perf_counter() - started)
        log.info("Saved step %d", step)
