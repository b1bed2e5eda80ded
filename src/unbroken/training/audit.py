"""What `unbroken audit` does: compute steps of a deterministic run again, and compare their bits with its record.

It takes no lease and writes nothing, so the run may be live.
"""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from unbroken.checkpoint.format import newest_first, step_of
from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.load import config_from, moved_to
from unbroken.data.load.batches import prefetched
from unbroken.data.prepare.write import PrepareOptions
from unbroken.distributed import World
from unbroken.errors import UserError
from unbroken.runs import history
from unbroken.runs.chain import refuse_stored_code
from unbroken.runs.inputs import follow_inputs
from unbroken.runs.outcome import Audit
from unbroken.runs.progress import Progress
from unbroken.runs.recovery import StartingPoint
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location
from unbroken.tracking.metrics import DIGEST, Metrics
from unbroken.training import same_bits
from unbroken.training.hardware import torch_settings
from unbroken.training.monitor import Monitor
from unbroken.training.preflight import resolve_after
from unbroken.training.run import Run, RunSpec, build, from_rank_zero
from unbroken.training.step import TrainStep

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Record:
    """The `digests` of the steps to compute, by step, and the checkpoint that they follow."""

    checkpoint: Location | None
    digests: dict[int, int]


def audit(run: str, step: int | None, world: World, trust_remote_code: bool) -> Audit:
    run_dir = RunDir.existing(run).read_only()
    config = _config_of(run_dir, trust_remote_code)
    record = world.on_rank_zero(partial(_record, run_dir, config, step))
    checkpoint = Checkpoint(record.checkpoint) if record.checkpoint else None
    progress = Progress.read(checkpoint.manifest.progress) if checkpoint else Progress()
    log.info(
        "Computing steps %d to %d again, on %d x %s",
        progress.step + 1,
        max(record.digests),
        world.size,
        world.device.type,
    )
    with run_dir.where_it_started(), torch_settings():
        spec = from_rank_zero(world, config, partial(_resolve, config, checkpoint, run_dir))
        world.on_each_node(lambda: follow_inputs(spec.config, spec.inputs, spec.identity, PrepareOptions()))
        point = StartingPoint.of(run_dir, record.checkpoint, progress, None)
        with build(spec, world, point, Monitor(world)) as built:
            differing = _first_that_differs(built, record.digests)
            recorded = run_dir.state().conditions_of(differing or max(record.digests))
            changes = same_bits.changes(recorded, built.conditions) if recorded else {}
    return Audit(progress.step + 1, differing or max(record.digests), differing is None, changes)


def _config_of(run_dir: RunDir, trust_remote_code: bool) -> Config:
    """The layout is chosen for the ranks that are here, whatever the run had."""
    saved = run_dir.saved_config()
    if saved is None:
        raise UserError(f"RUN: {run_dir.root} has no config.yaml yet.")
    if not trust_remote_code:
        refuse_stored_code(saved, "add --trust-remote-code", trains=True)
    settings = moved_to(saved.model_dump(mode="json"), str(run_dir.root))
    settings.update(engine={}, library=None)
    return config_from(settings, {"model.trust_remote_code": trust_remote_code}, str(run_dir.root))


def _record(run_dir: RunDir, config: Config, step: int | None) -> _Record:
    last = next(Metrics(run_dir.root).newest_first(), {"step": 0})["step"]
    if step is None:
        step = last
    if not 1 <= step <= last:
        taken = f"steps 1 to {last:,}" if last else "no step yet"
        raise UserError(f"--step: the run has taken {taken}, and {step} is not one of them.")
    earlier = (Checkpoint(folder) for folder in newest_first(run_dir.checkpoints) if step_of(folder) < step)
    checkpoint = next((each for each in earlier if not run_dir.is_ruled_out(each.manifest)), None)
    start = checkpoint.manifest.step if checkpoint else 0

    lines = takewhile(lambda line: line["step"] > start, Metrics(run_dir.root).newest_first())
    digests = {line["step"]: line[DIGEST] for line in lines if line["step"] <= step and line.get(DIGEST) is not None}
    for each in range(step, start, -1):
        if each not in digests:
            follows = "" if each == step else f", and no checkpoint lies between it and step {step}"
            raise UserError(f"Step {each} has no digest, because {_why_none(run_dir, config, each)}{follows}.")
    change = history.next_change(config, start)
    if change and change < step:
        raise UserError(
            f"The run's settings changed after step {change}, and it has no checkpoint of that step to start from. "
            "If it is a fork, audit its parent. Or train its config.yaml in a new run_dir, and compare the digests."
        )
    return _Record(checkpoint.folder if checkpoint else None, digests)


def _why_none(run_dir: RunDir, config: Config, step: int) -> str:
    if history.after(config, step - 1).train.deterministic is not True:
        return "it did not run with train.deterministic: true"
    return run_dir.state().conditions_of(step).get(same_bits.WHY_NOT, "its line of the metrics is lost or damaged")


def _resolve(config: Config, checkpoint: Checkpoint | None, run_dir: RunDir) -> RunSpec:
    """From the beginning there is no checkpoint to hold the inputs to, and other ones would pass for a fault."""
    spec = resolve_after(checkpoint, config, PrepareOptions(), run_dir)
    if checkpoint is None and (latest := run_dir.latest()):
        for key, value in spec.identity.items():
            may_have_grown = key.startswith(TRAIN) and spec.until
            if latest.manifest.identity.get(key) != value and not may_have_grown:
                raise UserError(f"Cannot audit {run_dir.root}: {key} no longer holds what it did.")
    return spec


def _first_that_differs(run: Run, digests: dict[int, int]) -> int | None:
    world = run.setup.world
    over_the_batch = run.spec.config.train.router_loss_over == "batch"
    train_step = TrainStep(run.engine, run.objective, run.reference, world, balances_the_batch=over_the_batch)
    progress = run.progress
    batches = prefetched(lambda span: (span[1], run.train_batches.at(*span)), run.plan.batches())
    for step, (position, micro_batches) in zip(sorted(digests), batches, strict=False):
        taken = train_step.step(micro_batches, step, *run.rates(progress))
        metrics = taken.metrics(world.table(taken.readings()))
        if metrics[DIGEST] != digests[step]:
            return step
        progress = run.progress_after(progress, metrics, position)
    return progress.step + 1 if progress.step < max(digests) else None
