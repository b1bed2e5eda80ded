"""What rank 0 logs and records about a run's data and its start."""

import logging
from dataclasses import asdict, dataclass

from unbroken import clock
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.data.load.dataset import Dataset
from unbroken.data.prepare import report
from unbroken.engines import Mesh
from unbroken.runs.data_settings import positions_of
from unbroken.runs.inputs import Inputs
from unbroken.runs.recorder import Recorder
from unbroken.runs.resume import EVALUATION_KEYS, recorded_changes
from unbroken.runs.run_dir import RunDir
from unbroken.training.run import Run
from unbroken.training.schedule import passes, warmup_steps
from unbroken.training.stored_tuning import CHOSEN, StoredTuning

log = logging.getLogger(__name__)


# What a run's data holds and what was left out of it, as `train`, `eval` and `prepare` say it.


@dataclass(frozen=True)
class Described:
    """One source, under its config key. `notes` say what was done to its rows, and `warnings` what was lost."""

    key: str
    dataset: Dataset
    label: str
    summary: str
    notes: list[str]
    warnings: list[str]


def described(config: Config, inputs: Inputs) -> list[Described]:
    corpora = inputs.corpora(config)
    positions = positions_of(inputs.sources.models(config))
    found = []
    for key, sources in config.data.sources().items():
        why_missing = "kept apart for evaluation" if key == TRAIN else "left out, which the run trains on"
        for source, dataset in zip(sources, corpora[key].datasets, strict=True):
            label = f"{key}, {source}" if len(sources) > 1 else key
            notes, warnings = report.remarks(dataset.stats, inputs.settled(config).data.length, positions)
            found.append(Described(key, dataset, label, report.summary(dataset, why_missing), notes, warnings))
    return found


def chosen_length(config: Config, inputs: Inputs) -> str | None:
    """Say what `data.max_length: auto` stands for, if that is what the run has."""
    if not inputs.automatic_limit:
        return None
    length = inputs.settled(config).data.length
    datasets = [dataset for corpus in inputs.corpora(config).values() for dataset in corpus.datasets]
    longest = max(dataset.stats.longest for dataset in datasets)
    why = "the longest row" if longest == length else "the model's positions" if longest > length else "a window"
    return f"data.max_length: auto is {length}, {why}"


def log_data(config: Config, inputs: Inputs, trains: bool = True) -> None:
    for source in described(config, inputs):
        if source.key == TRAIN and not trains:
            continue
        for line in (source.summary, *source.notes):
            log.info("%s: %s", source.label, line)
        for warning in source.warnings:
            log.warning("%s: %s", source.label, warning)
    if trains and (length := chosen_length(config, inputs)):
        log.info("%s", length)


# What rank 0 logs and records when a run is ready, and when it turns out to take a step or none.


# The keys that decide where a run ends, and so take effect even if no step follows.
_LENGTH_KEYS = ("train.max_steps", "train.epochs", "eval.patience")


def announce(run: Run, tuning: StoredTuning, recorder: Recorder, began: float, nodes: list[str]) -> None:
    """Log and record the start. `began` is when this start-up did. Only the lease's holder may call this."""
    config = run.spec.config
    world = run.setup.world
    step = run.progress.step
    counts = parameter_counts(tuning)
    log.info(
        f"Training {counts['trainable_parameters']:,} of {counts['total_parameters']:,} parameters "
        f"to step {run.plan.steps:,}, {run.plan.batch_size} examples a step: {config.engine.name} on "
        f"{world.size} x {world.device.type}, {str(run.setup.dtype).removeprefix('torch.')}"
    )
    mesh = run.setup.mesh
    for departure in Mesh.of(config.engine, world.size).departures(config.engine):
        log.warning("%s The run stays the same.", departure)
    if mesh.context > 1:
        log.info("Context parallelism is %d", mesh.context)
    warmup = warmup_steps(config.optimizer, run.plan.steps)
    after = f", after a warm-up of {warmup:,} step{'s' * (warmup > 1)}" if warmup else ""
    log.info("The peak rate is %g%s, on the %s schedule", config.optimizer.peak_lr, after, config.optimizer.schedule)
    if (ramp := run.progress.ramp) and ramp.step == step:
        rate = config.optimizer.peak_lr * ramp.share
        log.info("The run is now longer, so the rate moves to the new schedule gradually, from %.3g", rate)
    if not run.eval_batches:
        log.info("There is no evaluation, so nothing will show whether training helps. Set data.holdout or data.eval")
    log.info("Running %s", tuning.describe(run.settings))
    if step == run.plan.steps:
        log.info("The run has taken all its steps already. To train on, raise train.max_steps or train.epochs")
    if run.until:
        log.info("Following the config's history: its settings change after step %d", run.until)
    if blend := run.progress.blend:
        log.info("That makes %s", passes(config, run.train_batches.corpus, blend, run.plan))
    if run.snapshot:
        recorder.restored(step, run.snapshot.manifest.useful_seconds, run.snapshot.source)
    else:
        recorder.restored(step, run.checkpoint.manifest.useful_seconds if run.checkpoint else 0.0, "storage")
    recorder.track(step, counts)
    if warmup >= run.plan.steps > step:
        log.warning("The warm-up outlasts the run, so the rate never reaches optimizer.lr.")
    recorder.event(CHOSEN, layout=tuning.layout, **asdict(run.settings))
    recorder.summarise_events()
    recorder.event(
        "ready",
        seconds=clock.now() - began,
        steps=run.plan.steps,
        dtype=str(run.setup.dtype),
        layout_matters=_layout_matters(run),
        context_parallel=mesh.context,
        expert_parallel=mesh.expert,
        kernels=asdict(run.verdict.kernels),
        nodes=sorted(set(nodes)),
        **counts,
    )


def parameter_counts(tuning: StoredTuning) -> dict[str, int]:
    size = tuning.autotuner.memory.size
    return {"trainable_parameters": size.trained, "total_parameters": size.total}


def before_first_step(run: Run, run_dir: RunDir, recorder: Recorder) -> None:
    """Set aside the results of an earlier ending, and record the settings that change from here on."""
    run_dir.reopen(evaluates=bool(run.eval_batches))
    announce_changes(run, recorder, goes_on=True)


def _layout_matters(run: Run) -> bool:
    """Return whether the run has dropout or a router loss for each micro-batch, which differ with the layout."""
    if run.setup.same_bits:
        return False
    dropout = run.objective.trains_with_dropout() and run.start.has_dropout()
    return dropout or (run.model.scorer.has_router_loss and run.spec.config.train.router_loss_over == "micro_batch")


def announce_changes(run: Run, recorder: Recorder, goes_on: bool) -> None:
    """Record what differs from the checkpoint's config. Unless a step follows, warn that most of it does nothing."""
    if run.checkpoint is None:
        return
    step = run.progress.step
    for key, (old, new) in recorded_changes(run.checkpoint, run.spec.config).items():
        if goes_on or key.startswith((*_LENGTH_KEYS, *EVALUATION_KEYS)):
            log.info("%s changes from %r to %r from here on", key, old, new)
            recorder.event("change", step=step, key=key, old=old, new=new)
        else:
            advice = "Raise eval.patience." if step < run.plan.steps else "Name a new run_dir, or make this run longer."
            log.warning("No step is left, so %s=%r changes nothing: it trained with %r. %s", key, new, old, advice)
