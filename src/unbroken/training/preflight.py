"""What is checked before training, around `resolve`: the run directory, the outputs, and what has changed."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.data.prepare.write import PrepareOptions
from unbroken.data.read.files import Pins, pin_name
from unbroken.distributed import World
from unbroken.errors import UserError
from unbroken.exporting import hub, registry
from unbroken.models.flops import active_parameters
from unbroken.models.self_check import unused_parameters
from unbroken.objectives import objective_class
from unbroken.runs import history, probe
from unbroken.runs.base_files import BaseFiles
from unbroken.runs.chain import ModelFinder, saved_config
from unbroken.runs.resume import identity, refuse_changes, refuse_other_data
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import CONVERSATIONS, Sources, locate_sources, needs_base_weights
from unbroken.storage import writable_folder
from unbroken.tracking import trackers
from unbroken.training import same_bits
from unbroken.training.announce import log_data
from unbroken.training.auto_rate import with_a_rate, with_the_saved_rate
from unbroken.training.new_run import check_new_run
from unbroken.training.reference import reference_mode
from unbroken.training.run import RunSpec, resolve

log = logging.getLogger(__name__)


def check_shared(run_dir: str, world: World) -> None:
    if world.sum({"nodes": world.local_rank == 0})["nodes"] == 1:
        return
    with ExitStack() as stack:
        name = world.on_rank_zero(lambda: stack.enter_context(probe.planted(run_dir)))
        world.on_each_node(lambda: probe.look_for(run_dir, name, "rank 0"))


def check_before_leasing(config: Config) -> None:
    """Make the checks that cost nothing, so that a job with a wrong config takes no run over."""
    run_dir = RunDir.of(config.run_dir)
    run_dir.check_ours()
    trackers.chosen(config.tracking)
    if config.export.push_to:
        hub.check_access(config.export.push_to, config.export.private, "export.push_to")
    if config.library:
        writable_folder(config.library.root, "library.root")
        registry.AdapterRegistry(config)
    elif checkpoint := run_dir.latest():  # a library may yet change the config
        refuse_changes(checkpoint, config)


def preflight(config: Config, options: PrepareOptions, run_dir: RunDir) -> RunSpec:
    """Resolve the config for training, under the run's lease, so that no checkpoint can appear meanwhile."""
    checkpoint = run_dir.latest()
    config = _with_what_is_to_replay(run_dir.pinned(registry.with_parent(config)), checkpoint, run_dir)
    spec = resolve_after(checkpoint, config, options, run_dir)
    if checkpoint is None and run_dir.state().doubted_after == 0 and (doubted := run_dir.newest_manifest()):
        check_same_beginning(doubted.identity, spec, has_other_data=spec.until is not None)
    log_data(spec.config, spec.inputs)
    if reason := spec.plain_path_reason:
        log.info("The model takes the plain path, one padded forward for each micro-batch: %s.", reason)
    return spec


def check_same_beginning(held: dict[str, Any], spec: RunSpec, has_other_data: bool) -> None:
    """Refuse to go back to inputs that have changed. The earlier steps of a replay may have had fewer sources."""
    for key, value in spec.identity.items():
        if held.get(key, value) != value and not (has_other_data and key.startswith("data.")):
            raise UserError(f"Cannot go back to the beginning: {key} no longer holds what it did. Put that back.")


def _with_what_is_to_replay(config: Config, checkpoint: Checkpoint | None, run_dir: RunDir) -> Config:
    """Steps that a wrong result has undone are taken again with the settings that they had."""
    to_replay = run_dir.state().to_replay
    if not to_replay:
        return config
    if checkpoint and checkpoint.manifest.step > to_replay[-1].until_step:
        run_dir.update_state(lambda state: replace(state, to_replay=[]))
        return config
    return config.model_copy(update={"history": config.history or to_replay})


def resolve_after(checkpoint: Checkpoint | None, config: Config, options: PrepareOptions, run_dir: RunDir) -> RunSpec:
    """Resolve the config for the steps that follow one of the run's checkpoints, or its beginning."""
    step = checkpoint.manifest.step if checkpoint else 0
    whole = config
    config = history.after(whole, step)
    pins = run_dir.pins()
    sources = None
    if checkpoint:
        refuse_changes(checkpoint, config)
        sources = _without_the_base(config, checkpoint, run_dir, pins)
        saved = saved_config(checkpoint)
        config = same_bits.with_the_saved_size(with_the_saved_rate(config, saved), saved)

    spec = resolve(config, options, weights=True, sources=sources, run_dir=run_dir, checkpoint=checkpoint)
    spec.models()[0].check_trainable()
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    spec = spec.with_a_micro_batch_size(spec.inputs.corpora(spec.config)[TRAIN], device_type)
    if checkpoint:
        spec = replace(spec, config=history.continuing(spec.config, saved, step))
    else:
        spec = _as_a_new_run(spec)
    spec = replace(spec, identity=identity(spec.config, spec.inputs))
    registry.check_base(spec.config, spec.identity["model.path"])
    if checkpoint:
        may_add = config.data.add_sources or history.next_change(whole, step - 1) == step
        refuse_other_data(checkpoint, spec.config, spec.inputs, spec.identity, may_add)
    spec = replace(spec, whole=history.with_future(spec.config, whole, step), until=history.next_change(whole, step))
    reference_mode(spec.config, spec.models()[0], repeats=1)
    if config.optimizer.decays or config.same_bits:
        spec = replace(spec, unused=unused_parameters(spec.models()[0], config.data.length))
    return spec


def _as_a_new_run(spec: RunSpec) -> RunSpec:
    """Settle what a run then keeps, and refuse one that would give the wrong model."""
    start = spec.models()[0]
    spec = replace(spec, config=with_a_rate(spec.config, active_parameters(start.meta_model()), start.saved_as.masked))
    if _trains_vocabulary(spec):
        spec = replace(spec, inputs=replace(spec.inputs, sources=replace(spec.inputs.sources, trains_vocabulary=True)))
    check_new_run(spec)
    return spec


def _trains_vocabulary(spec: RunSpec) -> bool:
    """Return whether the embeddings and the head must train beside the adapter. A run keeps its first answer."""
    start = spec.models()[0]
    if objective_class(spec.config.objective.name).kind != "causal" or not start.cannot_learn_to_stop():
        return False
    log.info("The base never learnt %s, so its embeddings and head train beside the adapter.", start.stops.after_text)
    return True


def _without_the_base(config: Config, checkpoint: Checkpoint, run_dir: RunDir, pins: Pins) -> Sources | None:
    """Return the run's own copy of its base's files, if the config still names that base and needs no more of it."""
    before = checkpoint.manifest.config["model"]
    now = config.public()["model"]
    revision = pins.get(pin_name("model.path", config.model.path, now["revision"]), [now["revision"]])[0]
    is_renamed = any(before[key] != now[key] for key in ("path", "tokenizer", "weights", "adapter"))
    if is_renamed or revision not in (None, before["revision"]) or needs_base_weights(config):
        return None
    held = checkpoint.manifest.identity
    if not (kept := BaseFiles(run_dir).find(held)):
        return None
    sources = locate_sources(config, ModelFinder(config, run_dir, pins), pins, True, held[CONVERSATIONS], kept)
    return sources.as_in(checkpoint.manifest)
