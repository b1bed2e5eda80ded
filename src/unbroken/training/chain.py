"""Lets a config name another run, or one of its checkpoints, wherever it names a model.

The checkpoint is written into the new run's directory as an ordinary model, once. From then on the new run does not
depend on the old one, which may go on training, prune that checkpoint, or be deleted.
"""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unbroken.checkpoint.format import MANIFEST, committed
from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.schema import ModelConfig
from unbroken.errors import UserError
from unbroken.models.files import ModelFiles, locate
from unbroken.storage import Location, writing_folder
from unbroken.training.export import TrainedWeights
from unbroken.training.run_dir import RunDir
from unbroken.training.sources import CONVERSATIONS, locate_sources

log = logging.getLogger(__name__)

_COPIES = {"model.path": "starting_model", "objective.reference": "reference_model"}
_ORIGIN = "origin.json"


def locate_model(config: Config, key: str, name: str, revision: str | None, weights: bool) -> ModelFiles:
    run_dir, path = RunDir.of(config.run_dir), Path(name).expanduser()
    copy = run_dir.path(_COPIES[key])
    origin = _origin(copy)
    # Until this run has a checkpoint of its own it has nothing to stay true to, and follows the other.
    if origin.get("name") == name and (committed(run_dir.checkpoints) or not path.exists()):
        return ModelFiles(copy, from_run=True)
    if not (checkpoint := _checkpoint_at(path, key)):
        return locate(name, key, revision, weights)
    if path.resolve().is_relative_to(run_dir.path("").resolve()):
        raise UserError(f"{key}: {name} belongs to this same run. Give the new stage a run_dir of its own.")
    if key == "model.path":
        _refuse_overwriting(config.model, checkpoint, path)
    # A file's name carries its attempt, and its header's checksum covers all its values.
    wanted = {"name": name, "files": [file.model_dump() for file in checkpoint.manifest.files]}
    if origin.get("files") != wanted["files"]:
        if committed(run_dir.checkpoints):
            raise UserError(f"Cannot continue {config.run_dir}: {key} names another model now. Use a new run_dir.")
        log.info("%s: copying the model of %s", key, checkpoint.folder)
        with writing_folder(copy) as folder:
            _write_model(checkpoint, RunDir.of(str(Path(checkpoint.folder.path).parents[1])), config, folder, key)
            (folder / _ORIGIN).write_text(json.dumps(wanted))
    return ModelFiles(copy, from_run=True)


def _refuse_overwriting(model: ModelConfig, checkpoint: Checkpoint, path: Path) -> None:
    """Settings left over from the other run's config would undo or repeat what it learnt."""
    its_adapter = model.adapter and (
        model.adapter == checkpoint.manifest.config["model"].get("adapter")
        or Path(model.adapter).expanduser().resolve().is_relative_to(path.resolve())
    )
    clashes = {
        "model.init=pretrained": model.init == "scratch",
        "model.weights=null": model.weights,
        "model.adapter=null": its_adapter,
    }
    if fixes := [fix for fix, clash in clashes.items() if clash]:
        raise UserError(
            f"model.path: {path} holds trained weights, with any adapter merged in. "
            f"To start from them, add {' '.join(fixes)}"
        )


def _origin(copy: Path) -> dict[str, Any]:
    return json.loads((copy / _ORIGIN).read_text()) if (copy / _ORIGIN).exists() else {}


def _checkpoint_at(path: Path, key: str) -> Checkpoint | None:
    path = path.parent if path.name == "checkpoints" and (path.parent / "events.jsonl").exists() else path
    if (path / MANIFEST).is_file() and not (path / "config.json").exists():
        return Checkpoint(Location.of(path))
    if not ((path / "events.jsonl").exists() or (path / "checkpoints").is_dir()) or (path / "config.json").exists():
        return None
    if not (latest := RunDir.of(str(path)).latest()):
        raise UserError(f"{key}: the run {path} has no checkpoint yet.")
    return latest


def _write_model(checkpoint: Checkpoint, its_dir: RunDir, ours: Config, folder: Path, key: str) -> None:
    """Rebuild the other run's model from its config, as its own export would, with any adapter merged."""
    theirs, identity = Config.model_validate(checkpoint.manifest.config), checkpoint.manifest.identity
    model = theirs.model.model_copy(update={"trust_remote_code": ours.model.trust_remote_code})
    theirs = theirs.model_copy(update={"run_dir": its_dir.root.path, "model": model, "data": ours.data})

    def their_locator(config: Config, their_key: str, name: str, revision: str | None, weights: bool) -> ModelFiles:
        copy = its_dir.path(_COPIES[their_key])
        if their_key != "model.path" or _origin(copy).get("name") == name:
            return ModelFiles(copy, from_run=True)
        return locate(name, their_key, revision, weights)

    try:
        sources = replace(locate_sources(theirs, their_locator, True, identity[CONVERSATIONS]), reference=None)
        for name, value in sources.identity(theirs).items():
            if name.startswith("model.") and identity[name] != value:
                raise UserError(f"{name} no longer holds what it did.")
    except UserError as error:
        raise UserError(f"{key}: cannot rebuild the model of {checkpoint.folder}, whose {error}") from error
    start = sources.starting_model(theirs)
    start.write_merged(TrainedWeights(checkpoint, start.weights()), folder, torch.float32)
