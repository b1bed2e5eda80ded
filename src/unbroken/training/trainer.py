"""The training loop. `Trainer.train` is all of it: decide, act, take a step, and record it."""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NoReturn

from unbroken.checkpoint.format import folder_of, read_manifest
from unbroken.data.fingerprint import fingerprint
from unbroken.data.load.batches import MicroBatch, prefetched
from unbroken.errors import LeaseLost, RankError, Unhealthy, UserError, some_of
from unbroken.resilience.divergence import Diverged
from unbroken.resilience.trust import Trust
from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE
from unbroken.runs.control import REQUESTS, SAVE, STOP, Control
from unbroken.runs.outcome import Outcome
from unbroken.runs.progress import Baseline, Progress
from unbroken.runs.recorder import Recorder
from unbroken.tracking.metrics import DIGEST
from unbroken.training.accumulator import reported
from unbroken.training.announce import before_first_step
from unbroken.training.checkpoints import CheckpointManager, EmergencyCheckpoint
from unbroken.training.compile_cache import CompileCache
from unbroken.training.evaluation_state import EvaluationTotals, StoredEvaluation
from unbroken.training.meter import Meter, Profiler
from unbroken.training.monitor import TIMING_DUE, Monitor
from unbroken.training.policy import LEASE_LOST, LEAVE, WARNING, Actions, Save, Schedule, check_keep_best, next_actions
from unbroken.training.recheck import Mismatch
from unbroken.training.run import Run
from unbroken.training.samples import Sampler
from unbroken.training.step import StepResult, TrainStep

log = logging.getLogger(__name__)

_STEPS_BETWEEN_FULL_COLLECTIONS = 1000
# A rank's readings: how many of its micro-batches a second rank has computed too, and whether any was left.
_CHECKED = "rechecks/checked"
_UNCHECKED = "rechecks/unchecked"


class WrongResult(Unhealthy):
    """This rank has been outvoted on the result of a micro-batch."""


class Disagreement(RankError):
    """Another rank has, or the vote was a tie."""


class SettingsChange(Exception):
    """A fork or a replay has reached and saved a step after which its original had other settings."""


class Trainer:
    """Trains one built run, on one rank. All ranks make the same calls in the same order.

    Attributes:
        progress: The state at the end of the last step. It is replaced whole, so other threads may read it.
    """

    def __init__(
        self,
        run: Run,
        monitor: Monitor,
        checkpoints: CheckpointManager,
        recorder: Recorder,
        meter: Meter,
        compile_cache: CompileCache | None,
    ) -> None:
        self.run = run
        self.monitor = monitor
        self.checkpoints = checkpoints
        self.recorder = recorder
        self.meter = meter
        self.compile_cache = compile_cache
        self.config = config = run.spec.config
        self.world = world = run.setup.world
        self.progress = run.progress
        if run.rechecks and not run.progress.trust and run.progress.step < run.plan.steps:
            self.progress = replace(run.progress, trust=Trust(run.progress.step))

        eval_data = fingerprint([batches.corpus.fingerprint for batches in run.eval_batches.values()])
        epoch_size = len(run.train_batches.corpus)
        self.schedule = Schedule(
            config.eval, config.checkpoint, epoch_size, run.plan.steps, run.until, eval_data, config.best_metric
        )
        self.train_step = TrainStep(
            run.engine,
            run.objective,
            run.reference,
            world,
            monitor.watchdog.beat,
            meter.count,
            run.train_batches,
            balances_the_batch=config.train.router_loss_over == "batch",
            before_update=checkpoints.snapshots.before_update,
        )
        arguments = config.data.chat_template_kwargs
        self.sampler = Sampler(run.engine, run.objective, config.eval, run.start, arguments, world)
        root = checkpoints.run_dir.root
        self.control = Control(root)
        self.profiler = Profiler(config.tracking.profile_steps if world.is_rank_zero else None, root / "profiles")

        # An evaluation that a notice cut short goes on where it was.
        settings = fingerprint(
            eval_data, config.objective.model_dump(mode="json"), config.batch_size, str(run.setup.dtype)
        )
        start = fingerprint(run.spec.identity, config.public()["model"], config.seed)
        self._stored_evaluation = StoredEvaluation(checkpoints.run_dir.unfinished_evaluation, settings, start)
        self._evaluation_totals: EvaluationTotals = {}
        if run.eval_batches and (run.checkpoint or not run.progress.step):
            manifest = run.checkpoint.manifest if run.checkpoint else None
            self._evaluation_totals = world.on_rank_zero(partial(self._stored_evaluation.read, manifest))
        if self.progress.baseline and self.progress.baseline.data != eval_data:
            self.progress = replace(self.progress, baseline=None)
            recorder.event("baseline", metrics={})  # or `status` would compare two different sets

        self._evaluated_step: int | None = None
        self._unrecorded: dict[str, float] | None = None
        self._compile_failures: set[str] = set()

    def train(self) -> Outcome:
        """Train until something ends the attempt. An error is raised only once the steps before it are saved."""
        run = self.run
        self._check_keep_best()
        batches = prefetched(self._read, run.plan.batches())
        with self.recorder.showing(run.progress.step, run.plan.steps), self._saving_on_errors(), _manual_collection():
            flags = self._agree()
            while True:
                actions = next_actions(flags, self.progress, self.schedule, self._evaluated_step == self.progress.step)
                if actions.evaluate:
                    flags = self._evaluate_late(actions, flags)
                    continue
                self._act(actions, flags)
                if actions.outcome:
                    return actions.outcome
                if self._owes_a_baseline():
                    self._evaluate_baseline()
                    flags = self._agree()  # a notice may have cut it short
                    continue

                before = self.progress
                try:
                    with self._timed_step():
                        position, micro_batches = next(batches)
                        flags = self._step(position, micro_batches)
                except Mismatch as mismatch:
                    self._leave_out(mismatch)
                evaluates = self.schedule.evaluates(before, self.progress)
                self._record_step(self._evaluate() if evaluates else None)
                inspected = self._inspect(micro_batches[0])
                if self.progress.health.has_diverged(self.config.resilience, self.progress.step == run.plan.steps):
                    self._go_back()
                if evaluates or inspected:  # a notice may have come meanwhile
                    flags = self._agree()

    # A step.

    def _read(self, span: tuple[int, int]) -> tuple[int, list[MicroBatch]]:
        """Return where a batch ends, and this rank's share of it. A start's first step and the last are checked."""
        start, stop = span
        rechecks = self.run.rechecks
        if rechecks and (start == self.run.plan.start or stop == self.run.plan.stop):
            rechecks = replace(rechecks, fewest_rounds=1)
        return stop, self.run.train_batches.at(start, stop, rechecks)

    def _step(self, position: int, micro_batches: list[MicroBatch]) -> set[str]:
        """Take a step, keep its metrics until `_record_step`, and return the flags that are raised after it."""
        self.meter.got_data()
        before = self.progress
        rates = self.run.rates(before)
        taken = self.train_step.step(micro_batches, before.step + 1, *rates)
        rechecks = self.run.rechecks
        if rechecks and rechecks.share < 1 and not rates.applies(taken.grad_norm):
            # Skipping is for bad data and bad weights. A bad device must not cost the step, so all of it is checked.
            self.train_step.updating.clear()
            micro_batches = self.run.train_batches.at(before.position, position, replace(rechecks, share=1))
            taken = self.train_step.step(micro_batches, before.step + 1, *rates)
            if rates.applies(taken.grad_norm):
                message = f"A device erred in step {before.step + 1}, and not when that was computed again."
                self.recorder.event(
                    "wrong_result", step=before.step + 1, to_step=before.step, ranks=[], message=message
                )
                log.warning(message)
        _collect_garbage(before.step + 1)
        if self._is_warm or not self.compile_cache:  # compiling says nothing of later steps
            seconds = self.meter.seconds() + self.checkpoints.saver.seconds
            self.monitor.notices.reserve = 2 * seconds + 1  # a save may be in flight
        table, flags = self._exchange(taken, micro_batches)
        metrics = taken.metrics(table)
        speed = self.meter.metrics(table, metrics["tokens"])

        now = self.run.progress_after(before, metrics, position)
        now = replace(now, trust=self._trust_after(now, table))
        owes_evaluation = bool(self.run.eval_batches) and self.schedule.evaluates(before, now)
        self.progress = replace(self.schedule.noting_lasting(before, now), owes_evaluation=owes_evaluation)
        self._evaluation_totals = {}
        if now.health.bad_steps > before.health.bad_steps:
            log.warning("Skipped step %d, whose gradient norm was %.3g.", now.step, metrics["grad_norm"])

        if self.run.scales_loss:
            metrics["loss_scale"] = rates.loss_scale
        if not metrics["examples"]:
            metrics = {name: metrics[name] for name in ("lr", "tokens", "examples", DIGEST) if name in metrics}
        elif not rates.applies(taken.grad_norm):
            metrics["skipped"] = 1
        place = {"step": now.step, "epoch": position / self.run.train_batches.order.size, "position": position}
        self._unrecorded = place | reported(metrics) | speed
        # From here on, an emergency checkpoint holds this step. So the objective's own code comes after.
        self.train_step.updating.clear()
        if metrics["examples"]:
            self._unrecorded |= self.run.objective.derived(metrics, training=True)
        return flags

    def _exchange(self, taken: StepResult, micro_batches: list[MicroBatch]) -> tuple[dict[str, list[float]], set[str]]:
        """Return all ranks' readings of a step, and the flags. The GPUs are idle meanwhile, so it is one all-reduce."""
        snapshots = self.checkpoints.snapshots
        own_checks = [batch.is_checked for batch in micro_batches if batch.is_counted]
        readings = taken.readings() | {_CHECKED: sum(own_checks), _UNCHECKED: not all(own_checks)}
        flags = self._flags()
        table = self.world.table(readings | self.meter.readings() | snapshots.readings(self.meter.seconds()) | flags)
        snapshots.after_step(table)
        return table, {name for name in flags if any(table[name])}

    def _trust_after(self, now: Progress, table: dict[str, list[float]]) -> Trust | None:
        if now.trust is None or now.step == self.run.plan.steps or not self.run.setup.same_bits:
            return None  # no check is left that could send the run back
        unchecked = {node for node, flag in zip(self.monitor.nodes, table[_UNCHECKED], strict=True) if flag}
        return now.trust.after(now.step, unchecked, fmean(table[_CHECKED]), self.checkpoints.saved_step)

    @contextmanager
    def _timed_step(self) -> Iterator[None]:
        """The first step of a start may compile and connect, and only it shows how much host memory is left."""
        is_warm = self._is_warm
        if is_warm:
            self.checkpoints.saver.get_ready()
        else:
            self.world.on_rank_zero(partial(before_first_step, self.run, self.checkpoints.run_dir, self.recorder))
        self.profiler.before(self.progress.step + 1)
        with self.checkpoints.watching(1 if is_warm else FIRST_TIME_PATIENCE):
            self.meter.start()
            yield
        if self.compile_cache and not is_warm:
            self.compile_cache.save()
        for reason in set(self.run.engine.scorer.compile_failures()) - self._compile_failures:
            self._compile_failures.add(reason)
            self.monitor.report_fallback(f"Part of the model runs eagerly on rank {self.world.rank}: {reason}")

    def _record_step(self, evaluation: dict[str, float] | None) -> None:
        metrics = self._unrecorded
        self._unrecorded = None
        if metrics:
            self.recorder.step(metrics, evaluation)

    @property
    def _is_warm(self) -> bool:
        return self.progress.step > self.run.progress.step

    # Between steps.

    def _flags(self) -> dict[str, bool]:
        requested = self.control.noticed() if self.world.is_rank_zero else set()
        return self.monitor.flags() | self.checkpoints.flags() | {name: name in requested for name in REQUESTS}

    def _agree(self) -> set[str]:
        """Return the flags that are raised on any rank."""
        flags = self._flags()
        with self.checkpoints.watching():
            return self.world.any(**flags)

    def _act(self, actions: Actions, flags: set[str]) -> None:
        step = self.progress.step
        self._answer_notices(flags)
        if actions.outcome in (Outcome.FINISHED, Outcome.ABORTED) and step:
            self._check_the_ending()  # before the save, which could push out the checkpoint to go back to
        if actions.outcome is Outcome.FINISHED and step < self.run.plan.steps:
            message = f"{self.config.best_metric} has not improved in {self.progress.stale_evaluations} evaluations"
            self.recorder.event("patience", step=step, message=message)
            log.info("Finishing early: %s.", message)
        self._save(actions.save)
        if flags & {SAVE, STOP}:
            self.world.on_rank_zero(partial(self.control.answered, flags))
        if actions.outcome or actions.rebuild:
            self.checkpoints.finish()
        if actions.rebuild:
            raise SettingsChange
        if TIMING_DUE in flags and not actions.outcome:
            with self.checkpoints.watching():
                self.monitor.look_for_stragglers(step, self.recorder)
        if self._is_warm and not actions.outcome:
            self.checkpoints.snapshot_if_due(self.progress, flags)

    def _answer_notices(self, flags: set[str]) -> None:
        if LEASE_LOST in flags:
            raise LeaseLost.of(self.checkpoints.run_dir.root)
        if not flags & {LEAVE, WARNING}:
            return
        notices = self.monitor.notices
        with self.checkpoints.watching():
            by_rank = self.world.collect(notices.take_warnings() + notices.received)
        reasons = sorted({reason for reasons in by_rank for reason in reasons})
        self.recorder.event("notice", step=self.progress.step, reasons=reasons)
        log.info("Notice at step %d: %s", self.progress.step, ", ".join(reasons))

    def _save(self, how: Save) -> None:
        self.checkpoints.save(how, self.progress)
        if how is Save.BLOCKING and self._evaluation_totals:
            self.world.on_rank_zero(self._store_evaluation)

    # Evaluation.

    def _check_keep_best(self) -> None:
        """Refuse a metric that does not exist now, and not at the first evaluation."""
        name = self.config.checkpoint.keep_best
        sets = self.run.eval_batches
        if name and name not in (f"{prefix}_loss" for prefix in sets):
            with self.checkpoints.watching(FIRST_TIME_PATIENCE):
                check_keep_best(name, self.train_step.metric_names(sets, self.run.plan.batch_size))

    def _scores(self) -> dict[str, float] | None:
        """Return the metrics of every evaluation set, or None if a notice has come first."""
        patience = FIRST_TIME_PATIENCE if self._evaluated_step is None else 1
        with self.recorder.timing("evaluation", self.progress.step), self.checkpoints.watching(patience):
            return self.train_step.evaluate(
                self.run.eval_batches, self.run.plan.batch_size, self.monitor.notices.urgent, self._evaluation_totals
            )

    def _evaluate(self) -> dict[str, float] | None:
        step = self.progress.step
        metrics = self._scores() if self.run.eval_batches else {}
        if metrics is None:
            self.progress = replace(self.progress, owes_evaluation=True)
            return None
        if metrics and self.compile_cache and self._evaluated_step is None:
            self.compile_cache.save()
        if self.config.eval.prompts:
            with self.recorder.timing("evaluation", step), self.checkpoints.watching(FIRST_TIME_PATIENCE):
                self.recorder.table(step, self.sampler.answers(self.monitor.notices.urgent))
        if metrics:
            self.progress = self.schedule.noting_best(self.progress, metrics)
        self.progress = replace(self.progress, owes_evaluation=False)
        self._evaluated_step = step
        return metrics

    def _evaluate_late(self, actions: Actions, flags: set[str]) -> set[str]:
        """Evaluate a step whose line is written already, and return the flags that are left to answer."""
        self._answer_notices(flags)
        self._save(actions.save)
        metrics = self._evaluate()
        if metrics is None:
            return self._agree()
        if metrics:
            self.world.on_rank_zero(partial(self.recorder.late_evaluation, self.progress.step, metrics))
        return flags - {WARNING}

    def _owes_a_baseline(self) -> bool:
        is_wanted = self.config.eval.baseline and bool(self.run.eval_batches)
        return is_wanted and not self.progress.step and not self.progress.baseline

    def _evaluate_baseline(self) -> None:
        metrics = self._scores()
        if metrics is None:
            self.world.on_rank_zero(partial(self._stored_evaluation.write, None, self._evaluation_totals))
            return
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.progress = replace(self.progress, baseline=Baseline(finite, self.schedule.eval_fingerprint))
        self.recorder.baseline(finite)

    def _store_evaluation(self) -> None:
        manifest = read_manifest(folder_of(self.checkpoints.run_dir.checkpoints, self.progress.step))
        self._stored_evaluation.write(manifest, self._evaluation_totals)

    def _inspect(self, batch: MicroBatch) -> bool:
        """Show the model's predictions if that is due, and say whether it was."""
        every = self.config.tracking.inspect_every_steps
        if not every or self.progress.step % every:
            return False
        with self.checkpoints.watching(FIRST_TIME_PATIENCE):
            self.recorder.table(self.progress.step, self.sampler.predictions(batch.examples[0]))
        return True

    # When things go wrong.

    def _check_the_ending(self) -> None:
        """Let no run end with the model that it began with, or with one that has diverged."""
        progress = self.progress
        if progress.empty_steps == progress.step:
            raise UserError(
                f"data.exclude: it names every example of the {progress.step} steps, so nothing has been trained. "
                "Exclude fewer rows in a new run_dir, or make this run longer."
            )
        best_step = progress.best[0] if progress.best else progress.step
        exports_this_step = self.config.export.checkpoint != "best" or best_step == progress.step
        if not progress.adam_steps or (exports_this_step and not self._has_sound_weights()):
            self._go_back()

    def _has_sound_weights(self) -> bool:
        """No later step can show whether the last update has broken the weights, so try them on one example."""
        batches = self.run.train_batches
        with self.checkpoints.watching(FIRST_TIME_PATIENCE):
            loss, norm = self.train_step.probe(batches.share_of(batches.stand_in())[0])
        # After skipped steps, guessing tokens far worse than uniformly counts as diverged too.
        if self.progress.health.bad_steps and not self.run.start.head:
            return math.isfinite(norm) and loss < 2 * math.log(self.run.start.vocabulary.size)
        return math.isfinite(loss) and (math.isfinite(norm) or self.run.scales_loss)

    def _go_back(self) -> NoReturn:
        now = self.progress
        self.checkpoints.finish()
        raise Diverged(now.step, now.health.suspect_from, now.position, now.adam_steps, now.health.rollbacks)

    def _leave_out(self, mismatch: Mismatch) -> NoReturn:
        """Rule out what the wrong ranks' nodes may have spoilt, and end the attempt so that the launcher names them."""
        now = self.progress
        assert now.trust is not None
        nodes = self.monitor.nodes
        sound_step = now.trust.last_sound_step({nodes[rank] for rank in mismatch.ranks}, now.step)
        history = (self.run.spec.whole or self.config).history
        if sound_step == now.step > 0:
            self.checkpoints.save(Save.BLOCKING, now)
        else:  # at once, or a kill during the wait below would leave the spoilt checkpoints in use
            self.checkpoints.doubt(sound_step, now.trust.step, history)
        self.checkpoints.finish()
        to_step = self.checkpoints.doubt(sound_step, now.trust.step, history)
        names = [f"rank {rank} on {nodes[rank]}" for rank in mismatch.ranks]
        message = f"In step {now.step + 1}, {some_of(names)} computed a wrong result."
        if not mismatch.is_decided:
            message = f"In step {now.step + 1}, {some_of(names)} got different results, and no other rank can decide."
        message += f" The run goes back to step {to_step}."
        if to_step > sound_step:
            message += " That may be spoilt already, but nothing older is left."
        self.recorder.event("wrong_result", step=now.step + 1, to_step=to_step, ranks=mismatch.ranks, message=message)
        self.world.on_rank_zero(self.recorder.flush)
        if mismatch.is_decided and self.world.rank in mismatch.ranks:
            raise WrongResult(message)
        raise Disagreement(message)

    @contextmanager
    def _saving_on_errors(self) -> Iterator[None]:
        """Save the last good step if this rank or another fails in the block."""
        emergency = EmergencyCheckpoint(
            self.world, lambda: self.progress.step, self._save_after_an_error, self.monitor.watchdog.beat
        )
        with emergency.listening():
            try:
                yield
            except (Diverged, LeaseLost, SettingsChange, WrongResult, Disagreement):
                raise
            except Exception:
                is_between_steps = not self.train_step.updating.is_set()
                if self._is_warm and is_between_steps and not self.checkpoints.saver.has_failed():
                    emergency.call()
                raise
            finally:
                self.profiler.close()

    def _save_after_an_error(self, waiting: Callable[[], None]) -> None:
        with self.train_step.holding_update:  # a rank may have sent its last gradient before it failed
            if self.train_step.updating.is_set():
                raise RankError(f"rank {self.world.rank} has begun to change its weights.")
            self._record_step(None)
            self.checkpoints.save_alone(self.progress, waiting)


@contextmanager
def _manual_collection() -> Iterator[None]:
    """Turn Python's collector off, or some rank would run it at most steps and hold the others up."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _collect_garbage(step: int) -> None:
    """Free the cycles that this step made, which may hold tensors and are cheap to find."""
    gc.collect(1 if step % _STEPS_BETWEEN_FULL_COLLECTIONS else 2)
