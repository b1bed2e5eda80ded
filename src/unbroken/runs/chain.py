"""Lets a config name another run, or one of its checkpoints, wherever it names a model.

The checkpoint is written into the new run's directory as an ordinary model, once. From then on the new run does not
depend on the old one, which may go on training, prune that checkpoint, or be deleted.
"""

import json
import logging
import os
from typing import Any

import torch

from unbroken.checkpoint.format import MANIFEST
from unbroken.checkpoint.read import Checkpoint, TrainedWeights
from unbroken.config import Config
from unbroken.config.load import config_from
from unbroken.config.schema import ModelConfig
from unbroken.distributed import World
from unbroken.errors import UserError, without_secrets
from unbroken.models.files import ModelFiles, locate, on_this_node
from unbroken.runs.in_memory import STORED_INPUT
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import CONVERSATIONS, Sources, locate_sources
from unbroken.storage import Location, writing_folder
from unbroken.tracking.events import since_last_start

log = logging.getLogger(__name__)

_COPIES = {"model.path": "starting_model", "objective.reference": "reference_model"}
_ORIGIN = "origin.json"
_PATHS = ("tokenizer", "chat_template", "weights", "adapter")


def locate_model(config: Config, key: str, name: str, revision: str | None, weights: bool) -> ModelFiles:
    run_dir = RunDir.of(config.run_dir)
    place = Location.of(name)
    copy = run_dir.root / _COPIES[key]
    origin = _origin(copy)
    has_saved = run_dir.newest_step() is not None
    # Until this run has a checkpoint of its own it has nothing to stay true to, and follows the other.
    if origin.get("name") == without_secrets(name) and (has_saved or not place.exists()):
        return _copied(copy, weights)
    if not (checkpoint := checkpoint_at(place, key)):
        return locate(name, key, revision, weights)
    if _is_within(place, run_dir.root):
        raise UserError(f"{key}: {name} belongs to this same run. Give the new stage a run_dir of its own.")
    if key == "model.path":
        _refuse_overwriting(config.model, checkpoint, place)
    # A file's name carries its attempt, and its header's checksum covers all its values.
    wanted = {"name": without_secrets(name), "files": [file.model_dump() for file in checkpoint.manifest.files]}
    if origin.get("files") != wanted["files"]:
        if has_saved:
            raise UserError(f"Cannot continue {config.run_dir}: {key} names another model now. Use a new run_dir.")
        if copy.is_local and copy.exists() and not origin:
            raise UserError(
                f"run_dir: {copy} is not a run's own copy of a model, and would be lost. Name another folder."
            )
        log.info("%s: copying the model of %s", key, checkpoint.folder)
        theirs, sources = rebuild(checkpoint, config.model.trust_remote_code, key)
        start = sources.starting_model(theirs)
        with writing_folder(copy) as folder:
            start.write_merged(TrainedWeights(checkpoint, start.weights()), folder, torch.float32, World.alone())
            (folder.path / _ORIGIN).write_text(json.dumps(wanted))
    return _copied(copy, weights)


def checkpoint_at(place: Location, key: str) -> Checkpoint | None:
    """The checkpoint that a path stands for, if it names a run or a checkpoint rather than a model."""
    if not place.is_folder() or (place / "config.json").exists():
        return None
    if (place / MANIFEST).exists():
        return Checkpoint(place)
    run_dir = RunDir(place.parent if place.name == "checkpoints" else place)
    if not run_dir.has_begun():
        return None
    if not (latest := run_dir.latest()):
        raise UserError(f"{key}: the run {run_dir.root} has no checkpoint yet.")
    return latest


def saved_config(checkpoint: Checkpoint) -> Config:
    """Return the config that a checkpoint holds. Keys that were added since get their defaults."""
    return config_from(checkpoint.manifest.config, (), str(checkpoint.folder / MANIFEST))


def rebuild(
    checkpoint: Checkpoint, trust_remote_code: bool, key: str, reference: bool = False
) -> tuple[Config, Sources]:
    """The config of a checkpoint's run, and what it started from, which must not have changed since."""
    saved = saved_config(checkpoint)
    identity = checkpoint.manifest.identity
    run_dir = RunDir(checkpoint.folder.parent.parent)
    started_in = since_last_start(run_dir.events.read() if run_dir.events.exist() else []).get("start", {})

    def found(name: str) -> str:
        """Look for a relative path here and then where training was started, and for a stored input in the run."""
        if (stored := STORED_INPUT.search(name)) and (moved := run_dir.root / "inputs" / stored[1]).exists():
            return str(moved)
        there = os.path.join(started_in.get("directory", ""), name)
        if os.path.exists(there) and not os.path.exists(name):
            return there
        return name

    paths = {key: found(name) for key in _PATHS if (name := getattr(saved.model, key))}
    model = saved.model.model_copy(update=paths | {"trust_remote_code": trust_remote_code})
    config = saved.model_copy(update={"model": model})
    without_reference = config.model_copy(update={"objective": config.objective.model_copy(update={"reference": None})})

    def their_locator(config: Config, its_key: str, name: str, revision: str | None, weights: bool) -> ModelFiles:
        if _origin(copy := run_dir.root / _COPIES[its_key]).get("name") == name:
            return _copied(copy, weights)
        return locate(found(name), its_key, revision, weights)

    try:
        sources = locate_sources(
            config if reference else without_reference, their_locator, True, identity[CONVERSATIONS]
        )
        for name, value in sources.identity(config).items():
            if name.startswith("model.") and identity[name] != value:
                raise UserError(f"{name} no longer holds what it did.")
    except UserError as error:
        raise UserError(f"{key}: cannot rebuild the model of {checkpoint.folder}, whose {error}") from error
    return config, sources


def _copied(copy: Location, weights: bool) -> ModelFiles:
    return ModelFiles(on_this_node(copy, weights), private=True)


def _refuse_overwriting(model: ModelConfig, checkpoint: Checkpoint, place: Location) -> None:
    """Refuse settings that are left over from the other run, and would undo or repeat what it learnt."""
    its_adapter = model.adapter and (
        model.adapter == checkpoint.manifest.config["model"].get("adapter")
        or _is_within(Location.of(model.adapter), place)
    )
    clashes = {
        "model.init=pretrained": model.init == "scratch",
        "model.weights=null": model.weights,
        "model.adapter=null": its_adapter,
    }
    if fixes := [fix for fix, clash in clashes.items() if clash]:
        raise UserError(
            f"model.path: {place} holds trained weights, with any adapter merged in. "
            f"To start from them, add {' '.join(fixes)}"
        )


def _origin(copy: Location) -> dict[str, Any]:
    if (copy / _ORIGIN).exists() and (copy / "config.json").exists():
        return (copy / _ORIGIN).read_json()
    return {}


def _is_within(inner: Location, outer: Location) -> bool:
    inside, around = (os.path.realpath(place.path) if place.is_local else str(place) for place in (inner, outer))
    return f"{inside}/".startswith(f"{around}/")
