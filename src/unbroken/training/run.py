"""How a config becomes a run. `resolve` settles it on rank 0, and `build` makes the parts on every rank.

Training, `eval`, `plan` and the Python API all start here.
"""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast

import torch

from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.read import Checkpoint, TrainedWeights
from unbroken.checkpoint.snapshots import Snapshot
from unbroken.config import Config
from unbroken.config.data import EVAL, TRAIN
from unbroken.config.load import config_from
from unbroken.data.load.batches import Batches
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.dealing import Budget, Rechecks
from unbroken.data.load.order import Extended, Mixture, Order, Skips
from unbroken.data.prepare.write import PrepareOptions
from unbroken.distributed import World
from unbroken.engines import Engine, Frozen, Mesh, Setup
from unbroken.errors import UserError
from unbroken.memory.model import MemoryModel, Size
from unbroken.models.build.meta_model import rope_depends_on_length
from unbroken.models.build.start import StartingModel
from unbroken.objectives import Objective, objective_class
from unbroken.optim import update_rule
from unbroken.optim.groups import matching_groups
from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE
from unbroken.runs.chain import saved_config
from unbroken.runs.inputs import Inputs, build_objective, gather_inputs, locate_models, with_batch_size
from unbroken.runs.ordering import continued, order_of
from unbroken.runs.progress import Progress, Ramp
from unbroken.runs.recovery import StartingPoint
from unbroken.runs.resume import reference_fingerprint
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import Sources, check_layout, fewest_experts, why_no_expert_parallel, why_no_fast_path
from unbroken.training import same_bits
from unbroken.training.autotune import Autotuner, Settings, preferred_tokens, tile_tokens_for
from unbroken.training.hardware import Hardware, compiles, determinism, precision
from unbroken.training.kernels import Verdict, choose_kernels, conditions_of, probe_pack, proven_kernels
from unbroken.training.monitor import Monitor
from unbroken.training.placement import Placement
from unbroken.training.policy import is_out_of_patience
from unbroken.training.reference import (
    FrozenCopy,
    Reference,
    adapter_off_reference,
    no_reference,
    precompute,
    reference_mode,
)
from unbroken.training.schedule import Plan, learning_rate, ramp_for
from unbroken.training.stored_tuning import StoredTuning, check_length_fits
from unbroken.training.time_model import Work, Workload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSpec:
    """All that rank 0 has settled. It is small, and is sent to every rank.

    Attributes:
        config: The config, with the model's revision pinned.
        inputs: Where the models and the prepared data lie.
        plain_path_reason: Why the model cannot take the fast path, or None.
        identity: Fingerprints of the inputs, which a checkpoint stores. Only training takes them.
        unused: The parameters that get no gradient. They are looked for only where that matters.
        until: The step after which the config's history has other settings, if a run is being replayed.
        whole: The config with all of that history, and the settings that it ends with.
    """

    config: Config
    inputs: Inputs
    plain_path_reason: str | None
    identity: dict[str, Any] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()
    until: int | None = None
    whole: Config | None = None

    @property
    def fast(self) -> bool:
        return self.plain_path_reason is None

    def models(self) -> list[StartingModel]:
        """Return the starting model, and then the reference if that is another. So the reference is always last."""
        return self.inputs.sources.models(self.config)

    def with_a_micro_batch_size(self, data: Corpus | None, device_type: str) -> Self:
        """A deterministic run's is part of its config. Any other run's is left to the autotuner."""
        if not self.config.same_bits:
            return self
        size = Size.of(self.models()[0].meta_model())
        return replace(self, config=same_bits.with_a_size(self.config, size, self.fast, data, device_type))

    def autotuner(
        self, ranks: int, hardware: Hardware, dtype: torch.dtype, compiled: bool, mode: str | None, data: Corpus | None
    ) -> Autotuner:
        """Return what settles the `auto` keys. `mode` is the reference's, and `data` the prepared training data."""
        config = same_bits.as_laid_out(self.config)
        models = self.models()
        meta_models = [model.meta_model() for model in models]
        reference = 0
        if mode == "copy":
            reference = round(Size.of(meta_models[-1]).weight_bytes(dtype.itemsize) / dtype.itemsize)
        memory = MemoryModel.of(config, Size.of(meta_models[0]), ranks, dtype, reference, self.fast, compiled)
        teaches = objective_class(config.objective.name).uses_teacher
        if teaches:
            memory = replace(memory, teacher_head=Size.of(meta_models[-1]).head)
        workload = Workload.of(config, data, ranks, memory.context_parallel)
        length = min(workload.mean * memory.context_parallel, config.data.length)
        work = Work.of(config, meta_models[0], not models[0].saved_as.masked, length, mode)
        if teaches:  # it may be many times as large
            theirs = Work.of(config, meta_models[-1], True, length, None).forward
            work = replace(work, references=round(sum(theirs) / sum(work.forward)))
        divisible = self.fast and not why_no_expert_parallel(meta_models, 1)
        most_expert_parallel = fewest_experts(meta_models) if divisible else 1
        return Autotuner(config.train, config.engine, memory, hardware, work, workload, most_expert_parallel)


def resolve(
    config: Config,
    options: PrepareOptions | None,
    weights: bool,
    sources: Sources | None = None,
    run_dir: RunDir | None = None,
    checkpoint: Checkpoint | None = None,
    trains: bool = True,
) -> RunSpec:
    """Fetch and check the models, prepare the data, and choose between the fast path and the plain one.

    Args:
        options: How to prepare the data. With None, the data is left alone.
        weights: Whether the models' weights are needed, and not just their architectures.
        sources: Where the models lie, if the caller knows.
        run_dir: The run directory, if the caller holds its lease.
        checkpoint: Whose rules for data apply, if not those of the run's latest.
        trains: Whether `data.train` is what the run trains on, and not just a stand-in.
    """
    if options is None:
        inputs = locate_models(config, weights)
        check_layout(config, inputs.sources.models(config))
    else:
        inputs = gather_inputs(config, weights, options, sources, run_dir, checkpoint=checkpoint, trains=trains)
        unsettled = config
        config = with_batch_size(inputs.settled(config), inputs)
        if config.data.length > unsettled.data.length:
            check_layout(config, inputs.sources.models(config))
    config = config.with_revision(inputs.sources.model.revision)
    models = inputs.sources.models(config)
    check_settings(config, models[0])
    if weights:
        for model in models:
            model.check()
    plain_path_reason = None
    if config.engine.context_parallel == 1:  # otherwise the layout's check has proved the fast path already
        plain_path_reason = why_no_fast_path(config, models)
    return RunSpec(config, inputs, plain_path_reason)


def check_settings(config: Config, model: StartingModel) -> None:
    """Refuse what no machine could train. Every command that takes a config asks this, so they refuse alike."""
    if ":" not in config.optimizer.name:  # a class may be installed only where the run trains, and may be anyone's
        update_rule(config.optimizer)
    matching_groups(model.meta_model(), config.optimizer)  # building it checks the keys of `model`


def from_rank_zero(world: World, config: Config, resolving: Callable[[], RunSpec]) -> RunSpec:
    """Resolve a config on rank 0. The result has crossed the network, so it may name no code that `config` does not."""
    spec = world.on_rank_zero(resolving)
    for key in ("objective.name", "optimizer.name", "model.trust_remote_code"):
        own, theirs = map(attrgetter(key), (config, spec.config))
        if own != theirs:
            raise UserError(f"{key} is {own} on rank {world.rank}, but {theirs} on rank 0. Give all ranks one config.")
    return spec


class Rates(NamedTuple):
    """What the progress so far decides about the next step."""

    lr: float
    loss_scale: float
    norm_limit: float

    def applies(self, grad_norm: float) -> bool:
        return math.isfinite(grad_norm) and grad_norm <= self.norm_limit


@dataclass(frozen=True)
class Run:
    """One rank's parts of a run, filled and ready for the next step.

    Attributes:
        until: The step after which a fork or a replay must be built again, with other settings.
        checkpoint: What the weights were restored from, if that was in storage.
        snapshot: The same, if it was in memory.
        eval_batches: Each evaluation set, by the prefix of its metrics' names.
        conditions: What a deterministic run's bits depend on, besides its config.
        rechecks: How its ranks check each other's results, if they do.
    """

    spec: RunSpec
    setup: Setup
    start: StartingModel
    objective: Objective
    verdict: Verdict
    tuning: StoredTuning | None
    settings: Settings
    plan: Plan
    until: int | None
    progress: Progress
    checkpoint: Checkpoint | None
    snapshot: Snapshot | None
    train_batches: Batches
    eval_batches: dict[str, Batches]
    model: Frozen
    reference: Reference
    conditions: dict[str, str]
    rechecks: Rechecks | None

    @property
    def engine(self) -> Engine:
        """The model with its optimizer, in a run that was built to train."""
        return cast(Engine, self.model)

    @property
    def scales_loss(self) -> bool:
        return self.setup.dtype == torch.float16

    def rates(self, before: Progress) -> Rates:
        config = self.spec.config
        return Rates(
            lr=learning_rate(config.optimizer, before.step, self.plan.steps, before.ramp),
            loss_scale=before.loss_scale.value if self.scales_loss else 1.0,
            norm_limit=before.health.norm_limit(config.resilience, before.adam_steps),
        )

    def progress_after(self, before: Progress, metrics: dict[str, float], position: int) -> Progress:
        """Return the progress after the step with these metrics, whose batch ended at `position`."""
        applied = self.rates(before).applies(metrics["grad_norm"])
        examples = self.plan.skips.count(before.position, position)
        return before.after(metrics, position, examples, applied, self.scales_loss, self.spec.config.resilience)


@contextmanager
def build(spec: RunSpec, world: World, point: StartingPoint, monitor: Monitor, trains: bool = True) -> Iterator[Run]:
    """Make the objective, the data, the reference, the model and its optimizer, as they are at `point`.

    Every rank must call this. Unless it `trains`, the model gets no optimizer and only scores. Unless the monitor has
    the run's directory, nothing is stored.
    """
    gc.collect()  # an engine from an earlier starting point is full of cycles
    with determinism(spec.config, world.device), ExitStack() as stack:
        yield _built(spec, world, point, monitor, trains, stack)


def _built(spec: RunSpec, world: World, point: StartingPoint, monitor: Monitor, trains: bool, stack: ExitStack) -> Run:
    config = same_bits.as_laid_out(spec.config)
    run_dir = monitor.run_dir or RunDir.of(config.run_dir).read_only()
    watching = partial(monitor.watchdog.watching, FIRST_TIME_PATIENCE)
    models = spec.models()
    start = models[0]
    objective = build_objective(config, start)
    checkpoint = world.run_and_sync(lambda: Checkpoint(point.checkpoint) if point.checkpoint else None)

    # The steps that are left.
    corpora = spec.inputs.corpora(config)
    sizes = corpora[TRAIN].sizes
    progress = continued(point.progress, config, sizes, checkpoint)
    skips = Skips([*config.data.skip, *point.skips])
    plan = Plan.of(config.train, config.batch_size, len(corpora[TRAIN]), progress, skips)
    if trains and (restored := point.snapshot or checkpoint):
        progress = replace(progress, ramp=_ramp(config, plan, restored.manifest, point.progress, sizes))
    dtype = precision(config.train, world.device)
    if trains and checkpoint and (plan.steps == progress.step or is_out_of_patience(config.eval, progress)):
        dtype = precision(saved_config(checkpoint).train, world.device)  # no step is left to take another
    mode = reference_mode(config, start, repeats=plan.stop / len(corpora[TRAIN]))

    # The layout, the micro-batch size and the ways to save memory, and the kernels that pass their checks with them.
    hardware = Hardware.of(world, config.engine.network_gbps)
    proven = None
    if monitor.run_dir:
        proven = world.on_rank_zero(lambda: proven_kernels(run_dir.state(), monitor.nodes))

    def settled(compiled: bool) -> tuple[StoredTuning | None, Settings, int | None]:
        if not trains:
            return None, _settings_to_score(spec, models, world.size, hardware, dtype), None
        tuning = StoredTuning(spec.autotuner(world.size, hardware, dtype, compiled, mode, corpora[TRAIN]), run_dir)
        if not monitor.run_dir:
            return tuning, world.on_rank_zero(tuning.autotuner.choose), None
        return tuning, *world.on_rank_zero(partial(tuning.settings, progress.step))

    def setup_for(settings: Settings) -> Setup:
        engine = settings.engine_config(config.engine)
        return Setup(engine, config.optimizer, dtype, config.batch_size, world, spec.unused, config.same_bits)

    def checked(settings: Settings, compiled: bool) -> Verdict:
        setup = setup_for(settings)
        conditions = conditions_of(setup, spec.fast, compiled, settings.tile_tokens)
        if proven and proven.conditions == conditions:
            return proven
        with watching():
            report = monitor.report_fallback
            kernels = choose_kernels(config, models, setup, spec.fast, compiled, report, settings.tile_tokens)
        return Verdict(kernels, conditions)

    compiled = compiles(config.train, spec.fast, world.device.type)
    tuning, settings, retuned_at = settled(compiled)
    if tuning and not progress.step:
        check_length_fits(tuning.autotuner, config, is_automatic=bool(spec.inputs.automatic_limit))
    verdict = checked(settings, compiled)
    if verdict.kernels.compiled_blocks != compiled:  # eager blocks need more memory
        tuning, settings, retuned_at = settled(compiled=False)
        if conditions_of(setup_for(settings), spec.fast, compiled, settings.tile_tokens) != verdict.conditions:
            verdict = checked(settings, compiled=False)
    setup = setup_for(settings)

    # The data.
    batches = partial(_batches, objective, _budget(spec, start, settings, setup.mesh), setup)
    train_batches = batches(corpora[TRAIN], order_of(progress, config, sizes, progress.position), True, skips)
    eval_batches = {
        _metric_prefix(key): batches(corpus, Order(len(corpus), 0, False), False, Skips())
        for key, corpus in corpora.items()
        if key != TRAIN
    }

    # From here to the run's last step, since the weights and the state may be what does not fit.
    if tuning and monitor.run_dir:
        stack.enter_context(tuning.stepping_down(settings, world, monitor.attempt))

    # The reference comes before the policy, so that two models are never held while precomputing.
    first_pack = probe_pack(config, start, setup, spec.fast) if config.same_bits and compiled else None
    placement = Placement(setup, spec.fast, verdict.kernels, watching, settings.tile_tokens, first_pack)
    reference: Reference = no_reference
    if objective.uses_reference and trains:
        log.info("Reference mode: %s", mode)
    if mode == "copy":
        reference = FrozenCopy(placement.frozen(models[-1]))
    elif mode == "precompute":
        work = [(train_batches, plan.start, plan.stop)]
        work += [(each, 0, len(each.corpus)) for each in eval_batches.values()]
        folder = run_dir.reference_scores / reference_fingerprint(config, spec.identity, dtype)
        place = partial(placement.frozen, models[-1])
        views = objective.reference_views
        reference = precompute(work, plan.batch_size, place, views, folder, world, monitor.notices, monitor.watchdog)

    # The model, with its optimizer and its weights.
    model: Frozen
    if trains:
        selective = config.train.activation_checkpointing == "selective"
        engine = placement.policy(start, settings.recomputed_blocks, selective, settings.offloads)
        stack.enter_context(closing(engine))
        placement.restore(engine, start, point.snapshot or checkpoint, progress.adam_steps)
        placement.compile_policy(engine, objective.trains_with_dropout(), mode == "adapter_off")
        if mode == "adapter_off":
            reference = adapter_off_reference(engine)
        model = engine
    else:
        model = placement.frozen(start, TrainedWeights(checkpoint, start.weights()) if checkpoint else None)
    conditions = same_bits.conditions_here(config, verdict.kernels, world)
    return Run(
        spec=spec,
        setup=setup,
        start=start,
        objective=objective,
        verdict=verdict,
        tuning=tuning,
        settings=settings,
        plan=plan,
        until=min((step for step in (spec.until, retuned_at) if step), default=None),
        progress=progress,
        checkpoint=checkpoint,
        snapshot=point.snapshot,
        train_batches=train_batches,
        eval_batches=eval_batches,
        model=model,
        reference=reference,
        conditions=conditions,
        rechecks=same_bits.rechecks_for(config, conditions, monitor.nodes),
    )


def _ramp(config: Config, plan: Plan, saved: RunState, progress: Progress, sizes: list[int]) -> Ramp | None:
    had = config_from(saved.config, (), "the checkpoint")
    epoch_size = sum(sizes[: len(had.data.sources()[TRAIN])])
    had_steps = Plan.of(had.train, saved.batch_size or had.batch_size, epoch_size, progress, Skips()).steps
    return ramp_for(config.optimizer, plan.steps, had.optimizer, had_steps, progress)


def _settings_to_score(
    spec: RunSpec, models: list[StartingModel], ranks: int, hardware: Hardware, dtype: torch.dtype
) -> Settings:
    """Return settings for forwards alone. Models that take little of a device are not sharded."""
    train = spec.config.train
    engine = same_bits.as_laid_out(spec.config).engine
    mesh = Mesh.of(engine, ranks)
    sizes = [Size.of(model.meta_model()) for model in models]
    tokens = preferred_tokens(train, sizes[0], spec.fast, hardware.device_type)
    tile_tokens = tile_tokens_for(train, spec.config.data.length // mesh.context, hardware.device_type)
    # The reference is the last model, which may also be the first.
    is_small = sum(size.weight_bytes(dtype.itemsize) for size in (sizes[0], sizes[-1])) <= hardware.capacity / 2
    is_open = engine.replicate_frozen == "auto" and engine.shard_size == "auto"
    replicates = is_small if is_open else engine.replicate_frozen is True
    return Settings(tokens, 0, tile_tokens, False, mesh.shard, mesh.expert, replicate_frozen=replicates)


def _budget(spec: RunSpec, start: StartingModel, settings: Settings, mesh: Mesh) -> Budget:
    tokens = settings.micro_batch_tokens * mesh.context
    if rope_depends_on_length(start.architecture.config.get_text_config(), spec.config.data.length):
        tokens = 1  # each example runs alone, or its neighbours would change it
    return Budget(tokens, not spec.fast, settings.long_tokens and settings.long_tokens * mesh.context)


def _batches(
    objective: Objective,
    budget: Budget,
    setup: Setup,
    corpus: Corpus,
    order: Order | Extended | Mixture,
    train: bool,
    skips: Skips,
) -> Batches:
    mesh = setup.mesh
    return Batches(
        corpus=corpus,
        order=order,
        views=objective.views,
        needs_previous=objective.needs_previous,
        budget=budget,
        rank=mesh.data_parallel_rank,
        ranks=mesh.data_parallel,
        training=train,
        skips=skips,
        repeated=mesh.context_rank > 0,
        same_bits=setup.same_bits,
    )


def _metric_prefix(key: str) -> str:
    """Turn a config key such as data.eval.code into eval_code."""
    return key.replace(EVAL, "eval", 1).replace(".", "_")
