"""One rank's part in one attempt at a run: assemble the parts, restore, loop, export."""

import logging
from functools import partial

import torch

from unbroken.checkpoint.read import Checkpoint
from unbroken.checkpoint.saver import Saver
from unbroken.config import Config
from unbroken.data.batches import Batches
from unbroken.data.dataset import Dataset
from unbroken.data.deal import Budget
from unbroken.data.order import Order
from unbroken.distributed import World
from unbroken.engines import Setup, check_engine
from unbroken.errors import Interrupted, summarise
from unbroken.models.fast_path import rope_depends_on_length
from unbroken.objectives import Objective
from unbroken.resilience.notices import Notices
from unbroken.tracking.console import show_log
from unbroken.training import tuning
from unbroken.training.export import export
from unbroken.training.inputs import build_objective, gather_inputs
from unbroken.training.loop import Loop
from unbroken.training.outcome import Outcome
from unbroken.training.placement import Placement
from unbroken.training.precompute import precompute
from unbroken.training.preflight import Preflight, preflight
from unbroken.training.progress import Progress
from unbroken.training.recorder import LeadRecorder, Recorder
from unbroken.training.reference import Reference, adapter_off_reference, no_reference, reference_mode, score_sequences
from unbroken.training.resume import recorded_changes, reference_fingerprint
from unbroken.training.run_dir import RunDir
from unbroken.training.schedule import Plan, spans
from unbroken.training.step import Stepper

log = logging.getLogger(__name__)


def run_attempt(config: Config, world: World, notices: Notices) -> Outcome:
    show_log(speaks=world.is_leader)
    setup = Setup(
        config.engine, config.optimizer, tuning.precision(config.train, world.device), config.batch_size, world
    )
    check_engine(setup)
    try:
        ready = world.lead(lambda: preflight(config, notices.pending))
        world.each_node(lambda: gather_inputs(ready.config, weights=True, interrupted=notices.pending))
    except Interrupted:
        log.info("Interrupted while preparing. The same command continues.")
        return Outcome.INTERRUPTED
    return Attempt(ready, setup, notices).run()


class Attempt:
    def __init__(self, ready: Preflight, setup: Setup, notices: Notices) -> None:
        self._ready, self._setup, self._notices = ready, setup, notices
        self._config, self._world = ready.config, setup.world
        self._run_dir = RunDir.of(ready.config.run_dir)
        self._start = ready.inputs.sources.starting_model(ready.config)
        self._checkpoint = self._world.each(lambda: Checkpoint(ready.checkpoint) if ready.checkpoint else None)
        self._progress = Progress(**self._checkpoint.manifest.progress) if self._checkpoint else Progress()
        self._recorder = self._world.each(self._open_records)

    def run(self) -> Outcome:
        try:
            return self._train()
        except Interrupted:
            return self._interrupted(self._progress.step)
        except Exception as error:
            self._recorder.event("failure", error=type(error).__name__, message=summarise(error))
            raise

    def _train(self) -> Outcome:
        config, world = self._config, self._world
        objective = build_objective(config, self._start)
        budget = self._budget()
        train_batches = self._batches("data.train", objective, budget)
        eval_batches = self._batches("data.eval", objective, budget) if config.data.eval else None
        plan = Plan.of(config.train, config.batch_size, len(train_batches.dataset), self._progress)

        placement = Placement(self._setup, self._ready.fast)
        reference = self._reference_before_policy(placement, plan, train_batches, eval_batches)
        engine, sizes = placement.policy(self._start, config.train, max(budget.tokens, config.data.max_length))
        placement.restore(engine, self._start, self._checkpoint, self._progress.adam_steps)
        self._announce(plan, sizes)

        loop = Loop(
            config,
            self._ready.identity,
            plan,
            self._progress,
            train_batches,
            eval_batches,
            Stepper(engine, objective, reference or adapter_off_reference(engine), world),
            Saver(self._run_dir.checkpoints, config.checkpoint, world, self._ready.attempt),
            self._recorder,
            self._notices,
            scales_loss=self._setup.dtype == torch.float16,
        )
        with self._recorder.showing(self._progress.step, plan.steps):
            outcome = loop.run()
        if outcome is Outcome.INTERRUPTED:
            return self._interrupted(loop.progress.step)
        epochs = loop.progress.examples / len(train_batches.dataset)
        world.lead(lambda: self._finish(loop.progress, {"epochs": epochs, **sizes}))
        return outcome

    def _reference_before_policy(
        self, placement: Placement, plan: Plan, train_batches: Batches, eval_batches: Batches | None
    ) -> Reference | None:
        """None if the policy serves as its own. Precomputing comes first, so that two models are never held."""
        config, mode = self._config, reference_mode(self._config, self._start)
        if mode is None:
            return no_reference
        log.info("The reference: %s", mode)
        if mode == "adapter_off":
            return None
        model = self._ready.inputs.sources.named_reference(config) or self._start
        if mode == "copy":
            return partial(score_sequences, placement.frozen(model))
        work = [(train_batches, plan.batches())]
        if eval_batches:
            work.append((eval_batches, spans(0, len(eval_batches.dataset), plan.batch_size)))
        folder = (
            self._run_dir.root
            / "reference_scores"
            / reference_fingerprint(config, self._ready.identity, self._setup.dtype)
        )
        return precompute(work, lambda: placement.frozen(model), folder, self._world, self._notices.pending)

    def _open_records(self) -> Recorder:
        if not self._world.is_leader:
            return Recorder()
        recorder = LeadRecorder(self._run_dir, self._ready.attempt, self._progress.step)
        recorder.event("start", ranks=self._world.size, engine=self._config.engine.name, fast_path=self._ready.fast)
        self._run_dir.write_config(self._config)
        return recorder

    def _budget(self) -> Budget:
        model = self._start.architecture.config.get_text_config()
        if rope_depends_on_length(model, self._config.data.max_length):  # an example's neighbours would change it
            return Budget(1, padded=True)
        return Budget(tuning.micro_batch_tokens(self._config.train, model, self._world.device), not self._ready.fast)

    def _batches(self, key: str, objective: Objective, budget: Budget) -> Batches:
        dataset, training = Dataset(self._ready.inputs.data[key]), key == "data.train"
        order = Order(len(dataset), self._config.seed, shuffle=training and self._config.data.shuffle)
        return Batches(
            dataset,
            order,
            objective.views,
            objective.needs_previous,
            budget,
            self._world.rank,
            self._world.size,
            training,
        )

    def _announce(self, plan: Plan, sizes: dict[str, int]) -> None:
        log.info(
            f"Training {sizes['trainable_parameters']:,} of {sizes['total_parameters']:,} parameters "
            f"to step {plan.steps:,}, {plan.batch_size} examples a step: {self._config.engine.name} on "
            f"{self._world.size} x {self._world.device.type}, {str(self._setup.dtype).removeprefix('torch.')}"
        )
        self._recorder.event("ready", **sizes)
        if self._checkpoint:
            log.info("Continuing from step %d", self._progress.step)
            self._recorder.event("restore", step=self._progress.step)
            for key, (old, new) in recorded_changes(self._checkpoint, self._config).items():
                log.info("%s changes from %r to %r from here on", key, old, new)
                self._recorder.event("change", step=self._progress.step, key=key, old=old, new=new)

    def _interrupted(self, step: int) -> Outcome:
        self._recorder.event("notice", step=step, signals=self._notices.received)
        log.info("Interrupted at step %d, with nothing lost. The same command continues.", step)
        return Outcome.INTERRUPTED

    def _finish(self, progress: Progress, facts: dict[str, float]) -> None:
        last = self._run_dir.latest()
        assert last is not None
        export(self._ready.inputs.sources, self._config, last, self._setup.dtype, self._run_dir.path("export"))
        self._recorder.results(progress, facts)
        self._recorder.event("finish", step=progress.step)
        log.info("Finished at step %d. The model is in %s", progress.step, self._run_dir.path("export"))
