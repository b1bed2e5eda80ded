"""Builds the loop's parts for one starting point, and takes them down again."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.read import Checkpoint
from unbroken.checkpoint.saver import Hooks, Saver
from unbroken.config.data import TRAIN
from unbroken.data.corpus import Corpus
from unbroken.data.fingerprint import fingerprint
from unbroken.data.mixture import Blend
from unbroken.data.skips import Skips
from unbroken.engines import Setup
from unbroken.models.flops import Flops
from unbroken.models.scorer import Kernels
from unbroken.models.settings import router_weight
from unbroken.resilience.control import ABORT, STOP, Control
from unbroken.resilience.notices import Notices
from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE, Watchdog
from unbroken.training.cadence import Cadence
from unbroken.training.compile_cache import CompileCache
from unbroken.training.device import smallest_gpu_bytes
from unbroken.training.feeds import Feeds
from unbroken.training.garbage import collected_by_step
from unbroken.training.loop import Loop
from unbroken.training.meter import Meter
from unbroken.training.placement import Placement
from unbroken.training.planning.auto import Chooser
from unbroken.training.planning.footprint import MemoryModel, Size
from unbroken.training.precompute import precompute
from unbroken.training.profiler import Profiler
from unbroken.training.progress import Progress
from unbroken.training.recorder import Recorder
from unbroken.training.recovery import StartingPoint
from unbroken.training.reference import Reference, adapter_off_reference, no_reference, reference_mode, score_sequences
from unbroken.training.run_dir import RunDir
from unbroken.training.samples import Sampler
from unbroken.training.schedule import Plan, passes, spans, warmup_steps
from unbroken.training.sizing import CHOSEN, Sizing
from unbroken.training.startup.inputs import build_objective
from unbroken.training.startup.preflight import Preflight
from unbroken.training.startup.resume import recorded_changes, reference_fingerprint
from unbroken.training.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    """What lasts for a whole attempt, however often it goes back to a checkpoint."""

    recorder: Recorder
    notices: Notices
    watchdog: Watchdog
    hooks: Hooks
    compile_cache: CompileCache | None


class Assembly:
    def __init__(
        self, ready: Preflight, setup: Setup, services: Services, kernels: Kernels, point: StartingPoint
    ) -> None:
        gc.collect()  # an engine from an earlier starting point is full of cycles
        config = self._config = ready.config
        if weights := config.data.weights:
            blend = Blend.of(weights, point.progress.position, point.progress.blend)
            point = replace(point, progress=replace(point.progress, blend=blend))
        self._ready, self._setup, self._world, self._services, self._point = ready, setup, setup.world, services, point
        self._run_dir = RunDir.of(config.run_dir)
        self._start = ready.inputs.sources.starting_model(config)
        self._size = Size.of(self._start.skeleton())
        self._objective = build_objective(config, self._start)
        self._placement = Placement(
            setup, ready.fast, kernels, partial(services.watchdog.watching, FIRST_TIME_PATIENCE)
        )

        corpora = ready.inputs.corpora(config)
        skips = Skips([*config.data.skip, *point.skips])
        self._plan = Plan.of(config.train, config.batch_size, len(corpora[TRAIN]), point.progress, skips)
        self._reference_model = ready.inputs.sources.named_reference(config) or self._start
        self._reference_mode = reference_mode(config, self._start, repeats=self._plan.stop / len(corpora[TRAIN]))
        self.sizing = Sizing(self._chooser(corpora[TRAIN]), self._run_dir.events, ready.attempt)
        self.settings = self._world.lead(lambda: self.sizing.recorded() or self.sizing.chooser.choose())
        model = self._start.architecture.config.get_text_config()
        tokens = self.settings.micro_batch_tokens
        feeds = Feeds(config, corpora, self._objective, model, ready.fast, tokens, setup.world)
        self._train = feeds.training(point.progress.blend, skips)
        self._evals = feeds.evaluations()

    def _chooser(self, corpus: Corpus) -> Chooser:
        world = self._world
        reference = Size.of(self._reference_model.skeleton()).total if self._reference_mode == "copy" else 0
        compiled = self._placement.kernels.compiled_blocks
        memory = MemoryModel.of(
            self._config, self._size, world.size, self._setup.dtype, reference, self._ready.fast, compiled
        )
        return Chooser.of(self._config, memory, corpus, smallest_gpu_bytes(world))

    @contextmanager
    def loop(self, began: float) -> Iterator[tuple[Loop, dict[str, int]]]:
        """The loop, restored and ready, and the model's size. `began` is when this start-up did."""
        config, world, services, point = self._config, self._world, self._services, self._point
        checkpoint = world.each(lambda: Checkpoint(point.checkpoint) if point.checkpoint else None)
        reference = self._reference()
        selective = config.train.activation_checkpointing == "selective"
        engine = self._placement.policy(self._start, self.settings.recomputed_blocks, selective)
        sizes = {"trainable_parameters": self._size.trained, "total_parameters": self._size.total}
        saver = Saver(self._run_dir.checkpoints, config.checkpoint, engine, world, self._ready.attempt, services.hooks)
        flops = Flops(self._start.skeleton(), causal=not self._start.masked)
        meter = Meter(flops, world, config.tracking.peak_tflops, self._run_dir.root)
        profiler = Profiler(config.tracking.profile_steps if world.is_leader else None, self._run_dir.root / "profiles")
        with closing(engine), closing(saver), closing(profiler):
            self._placement.restore(engine, self._start, checkpoint, point.progress.adam_steps)
            world.lead(lambda: self._announce(checkpoint, sizes, began))
            reference = reference or adapter_off_reference(engine)
            loop = Loop(
                config=config,
                plan=self._plan,
                cadence=Cadence(
                    config.eval,
                    config.checkpoint,
                    len(self._train.corpus),
                    self._plan.steps,
                    fingerprint([batches.corpus.fingerprint for batches in self._evals.values()]),
                ),
                progress=point.progress,
                train_batches=self._train,
                evaluations=self._evals,
                stepper=Stepper(engine, self._objective, reference, world, services.watchdog.beat, meter.count),
                sampler=Sampler(engine, self._objective, config.eval, self._start.conversations, world),
                meter=meter,
                profiler=profiler,
                saver=saver,
                state_of=self._state,
                recorder=services.recorder,
                notices=services.notices,
                control=Control(self._run_dir.root),
                watchdog=services.watchdog,
                compile_cache=services.compile_cache,
                scales_loss=self._setup.dtype == torch.float16,
                saved_step=point.progress.step if checkpoint else None,
            )
            with services.recorder.showing(point.progress.step, self._plan.steps), collected_by_step():
                yield loop, sizes

    def _reference(self) -> Reference | None:
        """None if the policy serves as its own. Precomputing comes first, so that two models are never held."""
        config, mode = self._config, self._reference_mode
        if mode is None:
            return no_reference
        log.info("Reference mode: %s", mode)
        if mode == "adapter_off":
            return None
        place = partial(self._placement.frozen, self._reference_model)
        if mode == "copy":
            return partial(score_sequences, place())
        work = [(self._train, self._plan.batches())]
        work += [(each, spans(0, len(each.corpus), self._plan.batch_size, Skips())) for each in self._evals.values()]
        name = reference_fingerprint(config, self._ready.identity, self._setup.dtype)
        folder, views = self._run_dir.root / "reference_scores" / name, self._objective.reference_views
        services = self._services
        return precompute(work, place, views, folder, self._world, services.notices.pending, services.watchdog)

    def _state(self, progress: Progress) -> RunState:
        settings = self._config.public()
        return RunState(step=progress.step, progress=asdict(progress), config=settings, identity=self._ready.identity)

    def _announce(self, checkpoint: Checkpoint | None, sizes: dict[str, int], began: float) -> None:
        recorder, step, dtype = self._services.recorder, self._point.progress.step, str(self._setup.dtype)
        log.info(
            f"Training {sizes['trainable_parameters']:,} of {sizes['total_parameters']:,} parameters "
            f"to step {self._plan.steps:,}, {self._plan.batch_size} examples a step: {self._config.engine.name} on "
            f"{self._world.size} x {self._world.device.type}, {dtype.removeprefix('torch.')}"
        )
        log.info("Running %s", self.sizing.describe(self.settings))
        if blend := self._point.progress.blend:
            log.info("That makes %s", passes(self._config, self._train.corpus, blend, self._plan))
        self._services.hooks.may_commit()
        recorder.restored(step)
        recorder.track(step, sizes)
        if step < self._plan.steps and not {STOP, ABORT} & Control(self._run_dir.root).requested():
            self._run_dir.reopen(evaluates=bool(self._evals))
        if warmup_steps(self._config.optimizer, self._plan.steps) >= self._plan.steps > step:
            log.warning("The warm-up outlasts the run, so the rate never reaches optimizer.lr.")
        self._announce_changes(recorded_changes(checkpoint, self._config) if checkpoint else {})
        dropout = not self._objective.uses_reference and self._start.has_dropout()
        routed = bool(router_weight(self._start.architecture.config.get_text_config()))
        facts: dict[str, Any] = {"steps": self._plan.steps, "dtype": dtype, "layout_matters": dropout or routed}
        facts["kernels"] = asdict(self._placement.kernels)
        recorder.event(CHOSEN, layout=self.sizing.layout, **asdict(self.settings))
        recorder.flush()  # or it could land after another rank's step down
        recorder.event("ready", seconds=time.time() - began, **facts, **sizes)

    def _announce_changes(self, changes: dict[str, tuple[Any, Any]]) -> None:
        step = self._point.progress.step
        for key, (old, new) in changes.items():
            if step < self._plan.steps or key in ("train.max_steps", "train.epochs"):
                log.info("%s changes from %r to %r from here on", key, old, new)
                self._services.recorder.event("change", step=step, key=key, old=old, new=new)
            else:
                advice = "Name a new run_dir, or make this run longer."
                log.warning("No step is left, so %s=%r changes nothing: it trained with %r. %s", key, new, old, advice)
