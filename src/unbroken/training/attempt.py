"""One rank's part in one attempt at a run: claim it, train until something ends that, and export."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from unbroken.checkpoint.format import DamagedCheckpoint
from unbroken.checkpoint.saver import Hooks
from unbroken.config import Config
from unbroken.data.prepare import Effort
from unbroken.distributed import World
from unbroken.engines import Setup, check_engine
from unbroken.errors import Interrupted, RankError, UserError, summarise
from unbroken.models.scorer import Kernels
from unbroken.resilience.clouds import SECONDS_BETWEEN_POLLS, CloudWatcher
from unbroken.resilience.divergence import Diverged
from unbroken.resilience.notices import Notices
from unbroken.resilience.ownership import Claim, owning
from unbroken.resilience.repeat import repeating
from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE, Watchdog
from unbroken.tracking.console import show_log, warn
from unbroken.training import device, memory
from unbroken.training.assembly import Assembly, Services
from unbroken.training.compile_cache import CompileCache
from unbroken.training.kernels import choose_kernels
from unbroken.training.outcome import Outcome
from unbroken.training.progress import Progress
from unbroken.training.recorder import LeadRecorder, Recorder
from unbroken.training.recovery import Recovery
from unbroken.training.run_dir import RunDir
from unbroken.training.shipping.ship import upload, write_export
from unbroken.training.sizing import SteppedDown
from unbroken.training.startup.inputs import follow_inputs
from unbroken.training.startup.preflight import Preflight, preflight
from unbroken.training.startup.visibility import check_shared

log = logging.getLogger(__name__)


def run_attempt(config: Config, world: World, notices: Notices) -> Outcome:
    show_log(speaks=world.is_leader)
    dtype = device.precision(config.train, world.device)
    setup = Setup(config.engine, config.optimizer, dtype, config.batch_size, world)
    check_engine(setup)
    notices.time_limit = config.resilience.time_limit_minutes and 60 * config.resilience.time_limit_minutes
    try:
        check_shared(config.run_dir, world)
        effort = Effort(workers=config.data.workers, interrupted=notices.pending)
        ready = world.lead(lambda: preflight(config, effort))
        world.each_node(lambda: follow_inputs(ready.config, ready.inputs, effort))
        with device.kernel_settings(config.train):
            return Attempt(ready, setup, notices).run()
    except Interrupted:
        log.info("Interrupted before the first step. The same command continues.")
        return Outcome.INTERRUPTED


class Attempt:
    def __init__(self, ready: Preflight, setup: Setup, notices: Notices) -> None:
        self._ready, self._setup, self._notices = ready, setup, notices
        self._config, self._world = ready.config, setup.world
        self._run_dir = RunDir.of(ready.config.run_dir)
        self._compiles = device.compiles(ready.config.train, ready.fast, setup.world.device.type)
        self._recorder = Recorder()
        self._claim: Claim | None = None

    def run(self) -> Outcome:
        with self._services() as services:
            try:
                outcome, progress, facts = self._train(services)
                if outcome in (Outcome.FINISHED, Outcome.ABORTED):
                    self._finish(outcome, progress, facts)
            except Exception as error:
                if memory.is_out_of_memory(error):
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
        recovery, began = Recovery(self._run_dir, self._recorder, self._may_commit), self._notices.attempt_started
        kernels = self._choose_kernels(services)
        while True:
            point = self._world.lead(recovery.starting_point)
            try:
                return self._run_loop(Assembly(self._ready, self._setup, services, kernels, point), began)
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

    def _choose_kernels(self, services: Services) -> Kernels:
        config, sources = self._config, self._ready.inputs.sources
        models = [model for model in (sources.starting_model(config), sources.named_reference(config)) if model]
        if services.compile_cache:
            services.compile_cache.load()
        with services.watchdog.watching(FIRST_TIME_PATIENCE):
            report = partial(self._alarm, "fallback")
            return choose_kernels(config, models, self._setup, self._ready.fast, self._compiles, report)

    def _run_loop(self, assembly: Assembly, began: float) -> tuple[Outcome, Progress, dict[str, float]]:
        with assembly.loop(began) as (loop, sizes):
            try:
                outcome = loop.run()
            except Exception as error:
                if memory.is_out_of_memory(error):
                    cause = memory.describe(error, self._world.rank)
                    if stepped_down := assembly.sizing.step_down(assembly.settings, cause):
                        raise stepped_down from error
                raise
            return outcome, loop.progress, {"epochs": loop.progress.position / loop.cadence.epoch_size, **sizes}

    @contextmanager
    def _services(self) -> Iterator[Services]:
        """The claim on the run, its records, and the threads that watch over it."""
        world, resilience = self._world, self._config.resilience
        with ExitStack() as stack:
            processes = world.collect((socket.gethostname(), os.getpid()))
            hosts = world.lead(lambda: self._take_over(stack, processes))
            stacks = self._run_dir.root / "hangs" / self._ready.attempt
            watchdog = Watchdog(resilience.hang_seconds, stacks, world.rank, hosts, partial(self._alarm, "hang"))
            stack.enter_context(watchdog.running())
            if resilience.cloud and world.local_rank == 0:
                watcher = CloudWatcher(resilience.cloud, resilience.cloud_address, self._notices.warn)
                stack.enter_context(repeating(watcher.poll, SECONDS_BETWEEN_POLLS, "cloud"))
            hooks = Hooks(self._may_commit, self._committed, partial(self._alarm, "save_failed"))
            compile_cache = CompileCache(self._run_dir.root, world) if self._compiles else None
            yield Services(self._recorder, self._notices, watchdog, hooks, compile_cache)

    def _take_over(self, stack: ExitStack, processes: list[tuple[str, int]]) -> list[str]:
        # The warning leads to a save, which finds that it may not commit, and so ends the attempt on every rank.
        lost = partial(self._notices.warn, "the claim on the run was lost")
        self._claim = stack.enter_context(owning(self._run_dir.root, self._ready.attempt, lost, self._notices.job))
        self._recorder = stack.enter_context(
            closing(LeadRecorder(self._config, self._ready.attempt, self._claim.holds))
        )
        layout = {"ranks": len(processes), "engine": self._config.engine.name, "fast_path": self._ready.fast}
        place = {"processes": processes, "directory": os.getcwd()}
        self._recorder.event("start", began=self._notices.attempt_started, **layout, **place)
        self._recorder.flush()  # from here on the folder is a run
        self._run_dir.write_config(self._config, self._ready.inputs.pins)
        return [host for host, _ in processes]

    def _may_commit(self) -> None:
        assert self._claim is not None
        self._recorder.flush()
        self._claim.check()

    def _committed(self, step: int, seconds: float) -> None:
        self._recorder.event("save", step=step, save_seconds=seconds)
        log.info("Saved step %d", step)

    def _alarm(self, event: str, message: str) -> None:
        """From whichever rank knows, since rank 0 may be the trouble."""
        warn(message)
        self._run_dir.events.record(self._ready.attempt, event, message=message)

    def _out_of_memory(self, error: Exception) -> None:
        """Only this rank knows, and the others cannot be reached, so the launcher learns it from the events."""
        message = memory.advice(error, self._config, self._world.rank)
        self._run_dir.events.record(self._ready.attempt, "out_of_memory", message=message)
        raise (UserError if self._world.size == 1 else RankError)(message) from error

    def _finish(self, outcome: Outcome, progress: Progress, facts: dict[str, float]) -> None:
        world, export = self._world, self._run_dir.export
        aborted = outcome is Outcome.ABORTED
        world.lead(self._may_commit)
        last = world.lead(self._run_dir.latest)
        assert last is not None
        with self._recorder.timing("export", progress.step):
            write_export(self._ready.inputs.sources, self._config, last, self._setup.dtype, aborted, export, world)
        world.lead(lambda: self._recorder.results(progress, facts | {"aborted_at": progress.step if aborted else None}))
        world.lead(lambda: upload(self._config.export, export, progress.step))
