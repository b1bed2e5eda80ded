"""One rank's part in one attempt at a run: claim it, train until something ends that, and export."""

import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from unbroken.checkpoint.format import DamagedCheckpoint
from unbroken.checkpoint.saver import Hooks
from unbroken.config import Config
from unbroken.data.prepare import PrepareOptions
from unbroken.distributed import World
from unbroken.engines import Setup, check_engine
from unbroken.errors import Interrupted, RankError, UserError, summarise
from unbroken.exporting.publish import upload, write_export
from unbroken.resilience.clouds import SECONDS_BETWEEN_POLLS, CloudWatcher
from unbroken.resilience.divergence import Diverged
from unbroken.resilience.notices import Notices
from unbroken.resilience.repeat import repeating
from unbroken.resilience.watchdog import Watchdog
from unbroken.runs.claim import Claim, owning
from unbroken.runs.inputs import follow_inputs
from unbroken.runs.outcome import Outcome
from unbroken.runs.progress import Progress
from unbroken.runs.recorder import LeadRecorder, OnStep, Recorder
from unbroken.runs.recovery import Recovery, StartingPoint
from unbroken.runs.run_dir import RunDir
from unbroken.runs.visibility import check_shared
from unbroken.tracking.console import show_log, warn
from unbroken.training import device, out_of_memory
from unbroken.training.announce import announce, parameter_counts
from unbroken.training.compile_cache import CompileCache
from unbroken.training.loop import Loop, Services
from unbroken.training.preflight import preflight
from unbroken.training.run import RunSpec, Supervision, build
from unbroken.training.sizing import SteppedDown

log = logging.getLogger(__name__)


def run_attempt(config: Config, world: World, notices: Notices, on_step: OnStep | None = None) -> Outcome:
    show_log(is_rank_zero=world.is_leader)
    dtype = device.precision(config.train, world.device)
    check_engine(Setup(config.engine, config.optimizer, dtype, config.batch_size, world))
    notices.time_limit = config.resilience.time_limit_minutes and 60 * config.resilience.time_limit_minutes
    try:
        check_shared(config.run_dir, world)
        options = PrepareOptions(workers=config.data.workers, interrupted=notices.pending)
        spec = world.lead(lambda: preflight(config, options))
        world.each_node(lambda: follow_inputs(spec.config, spec.inputs, options))
        with device.kernel_settings(config.train):
            return Attempt(spec, world, notices, on_step).run()
    except Interrupted:
        log.info("Interrupted before the first step. The same command continues.")
        return Outcome.INTERRUPTED


class Attempt:
    def __init__(self, spec: RunSpec, world: World, notices: Notices, on_step: OnStep | None) -> None:
        self._spec = spec
        self._config = spec.config
        self._world = world
        self._notices = notices
        self._on_step = on_step
        self._id = world.lead(lambda: uuid.uuid4().hex[:8])
        self._run_dir = RunDir.of(spec.config.run_dir)
        self._recorder = Recorder()
        self._claim: Claim | None = None

    def run(self) -> Outcome:
        with self._services() as services:
            try:
                outcome, progress, facts = self._train(services)
                if outcome in (Outcome.FINISHED, Outcome.ABORTED):
                    self._finish(outcome, progress, facts)
            except Exception as error:
                if out_of_memory.is_out_of_memory(error):
                    self._out_of_memory(error)
                self._recorder.event("end", outcome=type(error).__name__, message=summarise(error))
                raise
            self._recorder.event("end", outcome=outcome.value, step=progress.step)
        done = outcome in (Outcome.FINISHED, Outcome.ABORTED)
        sequel = f"The model is in {self._run_dir.export}" if done else "The same command continues."
        log.info("%s at step %d. %s", outcome.value.capitalize(), progress.step, sequel)
        return outcome

    def _train(self, services: Services) -> tuple[Outcome, Progress, dict[str, float]]:
        """Train from the best checkpoint there is, and go back to an earlier one if it is damaged or diverges."""
        recovery = Recovery(self._run_dir, self._recorder, self._may_commit)
        supervision = Supervision(services.watchdog, self._notices.pending, services.report_fallback)
        began = self._notices.attempt_started
        if services.compile_cache:
            services.compile_cache.load()
        while True:
            point = self._world.lead(recovery.starting_point)
            try:
                return self._train_from(point, services, supervision, began)
            except SteppedDown as stepped_down:
                if self._world.size > 1:  # the other ranks are stuck in a collective, so it takes a restart
                    raise
                log.warning(str(stepped_down))
            except DamagedCheckpoint as damage:
                assert point.checkpoint is not None
                self._world.lead(partial(recovery.discard, point.checkpoint, damage))
            except Diverged as diverged:
                self._world.lead(partial(recovery.roll_back, diverged, self._config.resilience))
            began = time.time()

    def _train_from(
        self, point: StartingPoint, services: Services, supervision: Supervision, began: float
    ) -> tuple[Outcome, Progress, dict[str, float]]:
        with build(self._spec, self._world, point, supervision) as run, closing(Loop(run, services)) as loop:
            sizing = run.sizing
            assert sizing is not None
            self._world.lead(self._may_commit)
            self._world.lead(partial(announce, run, sizing, self._recorder, began))
            try:
                outcome = loop.run()
            except Exception as error:
                if out_of_memory.is_on_device(error, self._world.device.type):
                    cause = out_of_memory.describe(error, self._world.rank)
                    if stepped_down := sizing.step_down(run.settings, self._id, cause):
                        raise stepped_down from error
                raise
            epochs = loop.progress.position / loop.cadence.epoch_size
            return outcome, loop.progress, {"epochs": epochs, **parameter_counts(sizing)}

    @contextmanager
    def _services(self) -> Iterator[Services]:
        """The claim on the run, its records, and the threads that watch over it."""
        world = self._world
        resilience = self._config.resilience
        with ExitStack() as stack:
            processes = world.collect((socket.gethostname(), os.getpid()))
            hosts = world.lead(lambda: self._take_over(stack, processes))
            stacks = self._run_dir.root / "hangs" / self._id
            watchdog = Watchdog(resilience.hang_seconds, stacks, world.rank, hosts, partial(self._alarm, "hang"))
            stack.enter_context(watchdog.running())
            if resilience.cloud and world.local_rank == 0:
                watcher = CloudWatcher(resilience.cloud, resilience.cloud_address, self._notices.warn)
                stack.enter_context(repeating(watcher.poll, SECONDS_BETWEEN_POLLS, "cloud"))
            hooks = Hooks(self._may_commit, self._committed, partial(self._alarm, "save_failed"))
            compile_cache = None
            if device.compiles(self._config.train, self._spec.fast, world.device.type):
                compile_cache = CompileCache(
                    self._run_dir.root, world, lambda: bool(self._claim and self._claim.holds())
                )
            report_fallback = partial(self._alarm, "fallback")
            yield Services(self._id, self._recorder, self._notices, watchdog, hooks, compile_cache, report_fallback)

    def _take_over(self, stack: ExitStack, processes: list[tuple[str, int]]) -> list[str]:
        # The warning leads to a save, which finds that it may not commit, and so ends the attempt on every rank.
        lost = partial(self._notices.warn, "the claim on the run was lost")
        self._claim = stack.enter_context(owning(self._run_dir.root, self._id, lost, self._notices.job))
        self._recorder = stack.enter_context(
            closing(LeadRecorder(self._config, self._id, self._claim.holds, self._on_step))
        )
        layout = {"ranks": len(processes), "engine": self._config.engine.name, "fast_path": self._spec.fast}
        place = {"processes": processes, "directory": os.getcwd()}
        self._recorder.event("start", began=self._notices.attempt_started, **layout, **place)
        self._recorder.flush()  # from here on the folder is a run
        self._run_dir.write_config(self._config, self._spec.inputs.pins)
        return [host for host, _ in processes]

    def _may_commit(self) -> None:
        assert self._claim is not None
        self._recorder.flush()
        self._claim.check()

    def _committed(self, step: int, seconds: float) -> None:
        self._recorder.event("save", step=step, save_seconds=seconds)
        log.info("Saved step %d", step)

    def _alarm(self, event: str, message: str) -> None:
        """Print and record a message from whichever rank knows, since rank 0 may be the trouble."""
        warn(message)
        self._run_dir.events.record(self._id, event, message=message)

    def _out_of_memory(self, error: Exception) -> None:
        """Record and raise the error. The other ranks cannot be reached, so the launcher learns it from the events."""
        message = out_of_memory.advice(error, self._config, self._world.rank)
        self._run_dir.events.record(self._id, "out_of_memory", message=message)
        raise (UserError if self._world.size == 1 else RankError)(message) from error

    def _finish(self, outcome: Outcome, progress: Progress, facts: dict[str, float]) -> None:
        world = self._world
        export = self._run_dir.export
        aborted = outcome is Outcome.ABORTED
        world.lead(self._may_commit)
        last = world.lead(self._run_dir.latest)
        assert last is not None
        dtype = device.precision(self._config.train, world.device)
        with self._recorder.timing("export", progress.step):
            write_export(self._spec.inputs.sources, self._config, last, dtype, aborted, export, world)
        world.lead(lambda: self._recorder.results(progress, facts | {"aborted_at": progress.step if aborted else None}))
        world.lead(lambda: upload(self._config.export, export, progress.step))
