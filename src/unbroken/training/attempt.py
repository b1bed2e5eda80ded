"""One rank's part in one attempt at a run: take its lease, train until something ends that, and export."""

import logging
import os
import socket
import threading
import uuid
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial

from unbroken import clock
from unbroken.checkpoint.format import DamagedCheckpoint, folder_of, read_manifest
from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.data.prepare.write import PrepareOptions
from unbroken.distributed import World
from unbroken.engines import Setup, check_engine
from unbroken.errors import Interrupted, RankError, RunFailed, UserError, summarise
from unbroken.exporting.publish import upload, write_export
from unbroken.models.flops import Flops
from unbroken.resilience.divergence import Diverged
from unbroken.resilience.notices import Notices
from unbroken.runs.base_files import BaseFiles
from unbroken.runs.chain import with_saved_template
from unbroken.runs.inputs import follow_inputs
from unbroken.runs.outcome import Outcome
from unbroken.runs.progress import Progress
from unbroken.runs.recorder import LeadRecorder, OnStep, Recorder
from unbroken.runs.recovery import StartingPoint
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location, sweep_staged, without_retries
from unbroken.tracking.console import forgiving_console, show_log
from unbroken.training import out_of_memory, same_bits
from unbroken.training.announce import announce, announce_changes, parameter_counts
from unbroken.training.checkpoints import AgentHandle, CheckpointManager
from unbroken.training.compile_cache import CompileCache
from unbroken.training.hardware import compiles, precision, torch_settings
from unbroken.training.meter import Meter
from unbroken.training.monitor import Monitor
from unbroken.training.preflight import check_before_leasing, check_same_beginning, check_shared, preflight
from unbroken.training.run import Run, RunSpec, build, from_rank_zero
from unbroken.training.stored_tuning import SteppedDown
from unbroken.training.trainer import SettingsChange, Trainer

log = logging.getLogger(__name__)


def run_attempt(
    config: Config, world: World, notices: Notices, on_step: OnStep | None = None, agent: AgentHandle | None = None
) -> Outcome:
    with forgiving_console(), torch_settings():
        show_log(is_rank_zero=world.is_rank_zero)
        dtype = precision(config.train, world.device)
        check_engine(Setup(config.engine, config.optimizer, dtype, config.batch_size, world))
        notices.time_limit = config.resilience.time_limit_seconds
        try:
            check_shared(config.run_dir, world)
            world.on_rank_zero(lambda: check_before_leasing(config))
            return Attempt(config, world, notices, on_step, agent).run()
        except Interrupted:
            log.info("Interrupted, with no step unsaved. The same command continues.")
            return Outcome.INTERRUPTED


class Attempt:
    def __init__(
        self, config: Config, world: World, notices: Notices, on_step: OnStep | None, agent: AgentHandle | None
    ) -> None:
        self._agent = agent
        self._config = config
        self._world = world
        self._notices = notices
        self._on_step = on_step
        self._id = world.on_rank_zero(lambda: uuid.uuid4().hex[:8])
        self._monitor = Monitor(world, notices, self._id)
        self._run_dir = RunDir.of(config.run_dir)
        self._recorder = Recorder()
        self._has_begun = threading.Event()

    def run(self) -> Outcome:
        world = self._world
        with ExitStack() as stack:
            self._run_dir = world.on_rank_zero(lambda: self._lease(stack))
            spec = self._resolve()
            processes = world.collect((socket.gethostname(), os.getpid()))
            hosts = world.on_rank_zero(lambda: self._begin(stack, spec, processes))
            nodes = world.all_gather(self._agent.slots.node) if self._agent else hosts
            has_agent = self._agent is not None
            stack.enter_context(self._monitor.running(self._config.resilience, self._run_dir, hosts, nodes, has_agent))
            try:
                outcome, step = self._train(spec)
            except Exception as error:
                if out_of_memory.is_out_of_memory(error):
                    self._out_of_memory(error)
                if isinstance(error, RunFailed):  # a new owner sweeps away what this job was writing
                    with suppress(OSError), without_retries():
                        self._run_dir.root.check_fence()
                self._recorder.event("end", outcome=type(error).__name__, message=summarise(error))
                raise
            self._recorder.event("end", outcome=outcome.value, step=step)
            done = outcome in (Outcome.FINISHED, Outcome.ABORTED)
            if done:  # with no later attempt to record it, `status` would call the run dead for ever
                world.on_rank_zero(self._recorder.flush)
        sequel = f"The model is in {self._run_dir.export}" if done else "The same command continues."
        log.info("%s at step %d. %s", outcome.value.capitalize(), step, sequel)
        return outcome

    def _lease(self, stack: ExitStack) -> RunDir:
        owned = self._run_dir.owned(self._id, self._monitor.lease_lost.set, self._notices.job, self._has_begun.is_set)
        return stack.enter_context(owned)

    def _resolve(self) -> RunSpec:
        options = PrepareOptions(workers=self._config.data.workers, interrupted=self._notices.pending)
        spec = from_rank_zero(self._world, self._config, partial(preflight, self._config, options, self._run_dir))
        self._world.on_each_node(lambda: follow_inputs(spec.config, spec.inputs, spec.identity, options))
        return spec

    def _train(self, spec: RunSpec) -> tuple[Outcome, int]:
        """Train from the best checkpoint there is, and go back to an earlier one if it is damaged or diverges."""
        checkpoints = CheckpointManager(self._run_dir, self._world, self._monitor, self._recorder, self._agent)
        began = self._notices.attempt_started
        compile_cache = None
        if compiles(self._config.train, spec.fast, self._world.device.type):
            compile_cache = CompileCache(self._run_dir.root, self._world)
            compile_cache.load()
        while True:
            point = checkpoints.starting_point(spec.identity)
            being_read = point.checkpoint
            try:
                outcome, progress, facts = self._train_from(spec, point, checkpoints, compile_cache, began)
                if outcome in (Outcome.FINISHED, Outcome.ABORTED):
                    is_the_best = spec.config.export.checkpoint == "best"
                    exported = progress.best[0] if is_the_best and progress.best else progress.step
                    being_read = folder_of(self._run_dir.checkpoints, exported)
                    self._finish(spec, being_read, outcome, progress, facts)
                return outcome, progress.step
            except SettingsChange:
                began = clock.now()
                spec = self._resolve()
                continue
            except SteppedDown as stepped_down:
                if self._world.size > 1:  # the other ranks are stuck in a collective, so it takes a restart
                    raise
                log.warning(str(stepped_down))
            except DamagedCheckpoint as damage:
                checkpoints.discard(being_read, point.snapshot, damage)
            except Diverged as diverged:
                checkpoints.roll_back(diverged, spec.config.resilience)
            began = clock.now()
            spec = self._resolve_again(spec)

    def _resolve_again(self, earlier: RunSpec) -> RunSpec:
        """Another starting point may need the base where this one did not, or the other way round."""
        spec = self._resolve()
        check_same_beginning(earlier.identity, spec, has_other_data=spec.until != earlier.until)
        return spec

    def _train_from(
        self,
        spec: RunSpec,
        point: StartingPoint,
        checkpoints: CheckpointManager,
        compile_cache: CompileCache | None,
        began: float,
    ) -> tuple[Outcome, Progress, dict[str, float]]:
        world = self._world
        nodes = self._monitor.nodes
        with build(spec, world, point, self._monitor) as run:
            run = self._under_its_conditions(run)
            tuning = run.tuning
            assert tuning is not None
            flops = Flops(run.start.meta_model(), causal=not run.start.saved_as.masked)
            meter = Meter(flops, world, spec.config.tracking.peak_tflops, self._run_dir.root)
            with checkpoints.holding(run, meter):
                trainer = Trainer(run, self._monitor, checkpoints, self._recorder, meter, compile_cache)
                world.on_rank_zero(partial(self._settle_base, run))
                world.on_rank_zero(partial(self._store_choices, run, nodes))
                world.on_rank_zero(partial(announce, run, tuning, self._recorder, began, nodes))
                outcome = trainer.train()
            if outcome is Outcome.FINISHED and trainer.progress.step == run.progress.step:
                world.on_rank_zero(partial(announce_changes, run, self._recorder, goes_on=False))
            epochs = trainer.progress.position / trainer.schedule.epoch_size
            return outcome, trainer.progress, {"epochs": epochs, **parameter_counts(tuning)}

    def _under_its_conditions(self, run: Run) -> Run:
        """Record what a deterministic run goes on under. Keep a step where that changes, for audits to start at."""
        step = run.progress.step
        if not run.conditions or step == run.plan.steps:
            return run
        record = partial(same_bits.record_conditions, run.conditions, step, self._run_dir, self._recorder)
        has_other_conditions = self._world.on_rank_zero(record)
        has_other_settings = any(entry.until_step == step for entry in run.spec.config.history)
        if step and run.setup.same_bits and (has_other_conditions or has_other_settings):
            return replace(run, progress=replace(run.progress, lasting_steps=(*run.progress.lasting_steps, step)))
        return run

    def _store_choices(self, run: Run, nodes: list[str]) -> None:
        kernels = {"attempt": self._id, "nodes": sorted(set(nodes)), "verdict": asdict(run.verdict)}
        self._run_dir.update_state(lambda state: replace(state, kernels=kernels))
        self._run_dir.write_config(run.spec.whole or run.spec.config, run.spec.inputs.pins)

    def _settle_base(self, run: Run) -> None:
        """Keep what a checkpoint lacks of the base, and make sure that the base was not replaced while it loaded."""
        spec = run.spec
        check = partial(spec.inputs.sources.check, spec.config, spec.identity)
        check()
        if not spec.inputs.sources.kept:
            BaseFiles(self._run_dir).keep(spec.inputs.sources, run.start, spec.identity, check)

    def _begin(self, stack: ExitStack, spec: RunSpec, processes: list[tuple[str, int]]) -> list[str]:
        self._run_dir.root.check_fence()
        self._has_begun.set()
        sweep_staged(self._run_dir.root, keep_folders=True)
        self._recorder = stack.enter_context(closing(LeadRecorder(spec.config, self._run_dir, self._id, self._on_step)))
        layout = {"ranks": len(processes), "engine": self._config.engine.name, "fast_path": spec.fast}
        place = {"processes": processes, "directory": os.getcwd()}
        launch = self._agent.slots.launch if self._agent else self._id
        self._recorder.event("start", began=self._notices.attempt_started, launch=launch, **layout, **place)
        self._recorder.flush()  # from here on the folder is a run
        self._run_dir.begin(spec.config, self._id, launch)
        self._run_dir.write_config(spec.whole or spec.config, spec.inputs.pins)
        return [host for host, _ in processes]

    def _out_of_memory(self, error: Exception) -> None:
        """Record and raise the error. The other ranks cannot be reached, so the launcher reads the report."""
        message = out_of_memory.advice(error, self._config, self._world.rank)
        self._run_dir.report_out_of_memory(message, None)
        self._run_dir.events.record(self._id, "out_of_memory", message=message)
        raise (UserError if self._world.size == 1 else RankError)(message) from error

    def _finish(
        self, spec: RunSpec, folder: Location, outcome: Outcome, progress: Progress, facts: dict[str, float]
    ) -> None:
        world = self._world
        export = self._run_dir.export
        aborted = outcome is Outcome.ABORTED
        last = Checkpoint(folder, world.on_rank_zero(partial(read_manifest, folder)))
        sources = spec.inputs.sources
        if kept := world.run_and_sync(lambda: BaseFiles(self._run_dir).find(spec.identity)):
            sources = replace(sources, model=kept.model, tokenizer=kept.tokenizer, kept=kept)
        sources = replace(sources, reference=None)
        config = with_saved_template(spec.config, last)
        with self._recorder.timing("export", progress.step):
            write_export(sources, config, [last], aborted, export, world, interrupted=self._notices.pending)
        ending = {"aborted_at": progress.step if aborted else None}
        world.on_rank_zero(lambda: self._recorder.results(progress, last.manifest.step, facts | ending))
        world.on_rank_zero(self._run_dir.unfinished_evaluation.remove)
        if config.export.push_to and world.any(notice=self._notices.pending()):
            raise Interrupted
        world.on_rank_zero(lambda: upload(config.export, export, last.manifest.step))
