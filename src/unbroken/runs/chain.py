"""Takes a model or a config from another run."""

import json
import logging
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from unbroken.checkpoint.format import MANIFEST, committed, step_of
from unbroken.checkpoint.read import Checkpoint, TrainedWeights
from unbroken.config import Config
from unbroken.config.documents import flatten
from unbroken.config.load import STORED_INPUT, config_from
from unbroken.config.objectives import CausalConfig, MlmConfig
from unbroken.config.schema import ModelConfig
from unbroken.data.read.files import Pins
from unbroken.distributed import World
from unbroken.errors import UserError, some_of, without_secrets
from unbroken.models.build.files import ModelFiles, on_this_node
from unbroken.models.build.save import save_merged
from unbroken.models.build.start import rounding_again
from unbroken.runs.base_files import BaseFiles
from unbroken.runs.run_dir import RunDir, pins_of
from unbroken.runs.sources import (
    CONVERSATIONS,
    REFERENCE,
    TEACHER,
    Sources,
    locate_pinned,
    locate_sources,
    needs_base_weights,
)
from unbroken.storage import Location, writing_folder

log = logging.getLogger(__name__)


# A run's directory may be anyone's, so the code that its config names runs only on the caller's word.


_TORCH_OPTIMIZERS = "torch.optim:"


def own_classes(config: Config, trains: bool) -> dict[str, str]:
    """Return the classes that using this config would import, by key. Only training needs the optimizer's."""
    named = {"objective.name": config.objective.name}
    if trains and not config.optimizer.name.startswith(_TORCH_OPTIMIZERS):
        named["optimizer.name"] = config.optimizer.name
    return {key: name for key, name in named.items() if ":" in name}


def refuse_stored_code(
    config: Config, remedy: str, overrides: Mapping[str, Any] | None = None, trains: bool = False
) -> None:
    """Refuse a config from a run's directory that names a class, unless the caller's `overrides` name it too."""
    given = dict(flatten(dict(overrides or {})))
    for key, name in own_classes(config, trains).items():
        if given.get(key) != name:
            raise UserError(f"The run's {key} is {name}, and importing that runs its code. If you trust it, {remedy}.")


# Lets a config name another run, or one of its checkpoints, wherever it names a model.
# The checkpoint is written into the new run's directory as an ordinary model, once. From then on the new run does not
# depend on the old one, which may go on training, prune that checkpoint, or be deleted.
# Making the copy needs the old run's own base, unless that run has kept what it needs in base_files/.


COPIES = {"model.path": "starting_model", REFERENCE: "reference_model", TEACHER: "reference_model"}
_ORIGIN = "origin.json"
_STARRED_URL = re.compile(r"://(\*\*\*@|\S*\?\*\*\*)")
_PATHS = ("tokenizer", "chat_template", "weights", "adapter")


@dataclass(frozen=True)
class ModelFinder:
    """Finds the models that a config names, and copies one that is another run's.

    Attributes:
        run_dir: Unless it is owned already, its lease is taken for as long as a copy is being written.
        follows: Whether rank 0 has done this already, so that its copy is to be used as it is.
    """

    config: Config
    run_dir: RunDir
    pins: Pins
    follows: bool = False

    def __call__(self, key: str, name: str, revision: str | None, weights: bool) -> ModelFiles:
        place = Location.of(name)
        copy = self.run_dir.root / COPIES[key]
        origin = _origin(copy)
        has_saved = self.run_dir.newest_step() is not None
        # Until this run has a checkpoint of its own it has nothing to stay true to, and follows the other.
        if _is_copy_of(copy, name) and (has_saved or self.follows or not place.exists()):
            return _copied(copy, weights)
        if not (checkpoint := checkpoint_at(place, key)):
            return locate_pinned(self.pins, key, name, revision, weights)
        if is_within(place, self.run_dir.root):
            raise UserError(f"{key}: {name} belongs to this same run. Give the new stage a run_dir of its own.")
        if key == "model.path":
            _refuse_overwriting(self.config.model, checkpoint, place)
        # A file's name carries its attempt, and its header's checksum covers all its values.
        wanted = {"name": without_secrets(name), "files": [file.model_dump() for file in checkpoint.manifest.files]}
        if (origin or {}).get("files") != wanted["files"]:
            if copy.is_local and copy.exists() and origin is None:
                problem = f"{copy} is not a run's own copy of a model, and would be lost"
                raise UserError(f"run_dir: {problem}. Name another folder.")
            with ExitStack() as stack:
                run_dir = self.run_dir
                if not run_dir.root.fence:
                    run_dir = stack.enter_context(run_dir.owned(uuid.uuid4().hex[:8]))
                self._copy(key, checkpoint, run_dir, wanted)
        return _copied(copy, weights)

    def _copy(self, key: str, checkpoint: Checkpoint, run_dir: RunDir, origin: dict[str, Any]) -> None:
        if run_dir.newest_step() is not None:
            raise UserError(f"Cannot continue {run_dir.root}: {key} names another model now. Use a new run_dir.")
        log.info("%s: copying the model of %s", key, checkpoint.folder)
        theirs, sources = rebuild(checkpoint, self.config.model.trust_remote_code, key)
        start = sources.starting_model(theirs)
        with writing_folder(run_dir.root / COPIES[key]) as folder:
            save_merged(start, [TrainedWeights(checkpoint, start.weights())], folder, torch.float32, World.alone())
            sources.check(theirs, checkpoint.manifest.identity)
            (folder.path / _ORIGIN).write_text(json.dumps(origin))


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


def kept_checkpoint(run_dir: RunDir, step: int | str, option: str) -> Checkpoint:
    """Return the checkpoint of a step, or raise an error that lists the steps which have one."""
    kept = {str(step_of(folder)): folder for folder in committed(run_dir.checkpoints)}
    if str(step) not in kept:
        raise UserError(f"{option}: {step} is not one of the steps kept: {some_of(kept, 30) or 'none yet'}.")
    checkpoint = Checkpoint(kept[str(step)])
    if run_dir.is_ruled_out(checkpoint.manifest):
        raise UserError(f"{option}: the run diverged and went back to before step {step}, so that is ruled out.")
    return checkpoint


def saved_config(checkpoint: Checkpoint) -> Config:
    """Return the config that a checkpoint holds. Keys that were added since get their defaults."""
    return config_from(checkpoint.manifest.config, (), str(checkpoint.folder / MANIFEST))


def rebuild(
    checkpoint: Checkpoint, trust_remote_code: bool, key: str, scored_under: Config | None = None
) -> tuple[Config, Sources]:
    """The config of a checkpoint's run, and as much as is needed of what it started from.

    That must not have changed since. A second model is found only for a config that the run is to be `scored_under`.
    The run's own objective is never imported.
    """
    saved = saved_config(checkpoint)
    identity = checkpoint.manifest.identity
    run_dir = RunDir(checkpoint.folder.parent.parent)
    started_in = run_dir.state().directory

    def found(name: str) -> str:
        """Look for a relative path here and then where training was started, and for a stored input in the run."""
        if (stored := STORED_INPUT.search(name)) and (moved := run_dir.root / "inputs" / stored[1]).exists():
            return str(moved)
        there = os.path.join(started_in or "", name)
        if os.path.exists(there) and not os.path.exists(name):
            return there
        return name

    paths = {key: found(name) for key in _PATHS if (name := getattr(saved.model, key))}
    model = saved.model.model_copy(update=paths | {"trust_remote_code": trust_remote_code})
    # The run's own cache may be out of reach from here.
    data = saved.data.model_copy(update={"cache": None})
    config = with_saved_template(saved.model_copy(update={"model": model, "data": data}), checkpoint)
    wanted = config
    if not scored_under:
        alone = config.objective.model_copy(update={"reference": None, "teacher": None})
        wanted = config.model_copy(update={"objective": alone})
    pins = pins_of(checkpoint.manifest)

    def their_locator(its_key: str, name: str, revision: str | None, weights: bool) -> ModelFiles:
        if _is_copy_of(copy := run_dir.root / COPIES[its_key], name):
            return _copied(copy, weights)
        return locate_pinned(pins, its_key, found(name), revision, weights)

    kept = None
    if not (scored_under and needs_base_weights(scored_under)):
        kept = BaseFiles(run_dir).find(identity)
    try:
        sources = locate_sources(wanted, their_locator, pins, True, identity[CONVERSATIONS], kept)
        sources = sources.as_in(checkpoint.manifest)
        if own_classes(config, trains=False):
            config = _with_a_built_in_objective(config, sources)
        for name, value in replace(sources, reference=None).identity(config).items():
            if name.startswith("model.") and identity[name] != value:
                raise UserError(f"{name} no longer holds what it did.")
    except UserError as error:
        raise UserError(f"{key}: cannot rebuild the model of {checkpoint.folder}, whose {error}") from error
    return config, sources


def _with_a_built_in_objective(config: Config, sources: Sources) -> Config:
    """Return a config that builds the same model. All that takes from the objective is whether it is masked."""
    causal = config.model_copy(update={"objective": CausalConfig()})
    if sources.starting_model(causal).saved_as.is_an_encoder:
        return config.model_copy(update={"objective": MlmConfig(name="mlm")})
    return causal


def with_saved_template(config: Config, checkpoint: Checkpoint) -> Config:
    """Return the config with the very text of the chat template that the checkpoint was trained with."""
    if text := checkpoint.manifest.chat_template:
        return config.model_copy(update={"model": config.model.model_copy(update={"chat_template": text})})
    if _STARRED_URL.search(config.model.chat_template or ""):
        raise UserError(
            f"{checkpoint.folder} holds its chat template with part of a URL starred out, as the first release saved "
            "it. Use the run's own export, or train one more step."
        )
    return config


def _copied(copy: Location, weights: bool) -> ModelFiles:
    return ModelFiles(on_this_node(copy, weights), private=True)


def _refuse_overwriting(model: ModelConfig, checkpoint: Checkpoint, place: Location) -> None:
    """Refuse settings that are left over from the other run, and would undo or repeat what it learnt."""
    if model.quantize and saved_config(checkpoint).model.quantize:
        raise rounding_again(model.path)
    its_adapter = model.adapter and (
        model.adapter == checkpoint.manifest.config["model"].get("adapter")
        or is_within(Location.of(model.adapter), place)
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


def _origin(copy: Location) -> dict[str, Any] | None:
    """What a folder is a copy of. None if it is no copy, and empty if the record is damaged."""
    if not ((copy / _ORIGIN).exists() and (copy / "config.json").exists()):
        return None
    try:
        return dict((copy / _ORIGIN).read_json())
    except (ValueError, TypeError):
        return {}


def _is_copy_of(copy: Location, name: str) -> bool:
    """A copy whose record is damaged is taken for it too, since a resume compares the copy's content anyway."""
    origin = _origin(copy)
    if origin is not None and "name" not in origin:
        return RunDir(copy.parent).newest_step() is not None
    return origin is not None and origin["name"] == without_secrets(name)


def is_within(inner: Location, outer: Location) -> bool:
    inside, around = (os.path.realpath(place.path) if place.is_local else str(place) for place in (inner, outer))
    return f"{inside}/".startswith(f"{around}/")
