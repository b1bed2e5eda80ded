"""Makes a new run that goes on from one of another's checkpoints. It only reads the other, and keeps no tie to it."""

import glob
import logging
import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from unbroken.checkpoint.format import MANIFEST, folder_of
from unbroken.checkpoint.read import Checkpoint, verify
from unbroken.config import Config
from unbroken.config.load import config_from, moved_to, overridden_keys, parse_override
from unbroken.config.section import OnResume
from unbroken.errors import RunFailed, UserError, without_secrets
from unbroken.runs import history
from unbroken.runs.chain import COPIES, is_within, kept_checkpoint, refuse_stored_code, saved_config
from unbroken.runs.history import on_resume
from unbroken.runs.inputs import gather_inputs
from unbroken.runs.resume import EVALUATION_KEYS, identity, refuse_changes, refuse_other_data
from unbroken.runs.run_dir import RunDir, pins_of
from unbroken.runs.state import DirectoryState
from unbroken.storage import Location, download, in_parallel, is_url
from unbroken.tracking.events import event_line
from unbroken.tracking.journal import encode
from unbroken.tracking.metrics import Metrics

log = logging.getLogger(__name__)

# What a run needs beside its checkpoints, if it has them.
_FOLDERS = ("base_files", "starting_model", "reference_model", "inputs", "reference_scores")
_PATHS = ["data.train", "data.eval", "data.cache", "objective.reference", "objective.teacher", "engine.config"]
_PATHS += ["model.path", "model.tokenizer", "model.chat_template", "model.weights", "model.adapter"]


def fork(
    run: str, new: str, step: int | None, overrides: Iterable[str] | Mapping[str, Any], trust_remote_code: bool
) -> RunDir:
    """Copy the checkpoint of `step`, or the latest, with all else that a run needs to go on from it."""
    parent = RunDir.existing(run)
    checkpoint = parent.latest() if step is None else kept_checkpoint(parent, step, "--step")
    if checkpoint is None:
        raise UserError(f"RUN: {parent.root} has no checkpoint yet. `unbroken save` makes a live run write one.")
    child = RunDir.of(new)
    if is_within(child.root, parent.root):
        raise UserError(f"NEW: {child.root} lies inside the run, and would go with it. Name a folder beside it.")
    if child.root.exists() and (not child.root.is_folder() or child.root.children()):
        raise UserError(f"NEW: {child.root} exists already. Name a new folder.")
    changes = dict(overrides) if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    config = _config_of_the_fork(parent, checkpoint, changes, trust_remote_code)

    with child.owned(uuid.uuid4().hex[:8]) as owned:
        try:
            _copy_run(
                parent,
                checkpoint,
                config_from(moved_to(config.model_dump(mode="json"), str(child.root)), (), "fork"),
                owned,
            )
        except BaseException:
            for made in owned.root.children():
                if made.name != "claims":
                    made.remove()
            raise
    return child


def _config_of_the_fork(parent: RunDir, checkpoint: Checkpoint, changes: dict[str, Any], trusts: bool) -> Config:
    """Return the parent's config with these changes from the checkpoint's step on, if a resume would take them."""
    if "run_dir" in changes:
        raise UserError("run_dir: a fork's is its NEW folder. Leave the override out.")
    step = checkpoint.manifest.step
    settings = (parent.saved_config() or saved_config(checkpoint)).model_dump(mode="json")
    settings["run_dir"] = str(parent.root)
    # With these the fork would publish over its parent, or write into its parent's curves.
    settings["export"]["push_to"] = None
    settings["library"] = None
    for tracker in filter(None, (settings["tracking"]["wandb"], settings["tracking"]["trackio"])):
        tracker["name"] = None
    _make_paths_absolute(settings, parent)
    if settings["model"]["trust_remote_code"] and not trusts and "model.trust_remote_code" not in changes:
        log.info("The fork does not take over its parent's model.trust_remote_code. --trust-remote-code would.")
        settings["model"]["trust_remote_code"] = False
    config = config_from(settings, changes, "fork").from_here_on(overridden_keys(changes), step)
    if not trusts:  # training the fork would import them
        refuse_stored_code(config, "add --trust-remote-code", changes, trains=True)
    now = history.after(config, step)
    refuse_changes(checkpoint, now, verb="fork")
    _refuse_without_a_step(parent, config, changes, step)
    if any(key.startswith("data") or on_resume(key) is OnResume.BY_CONTENT for key in changes):
        may_add = now.data.add_sources or history.next_change(config, step - 1) == step
        with parent.where_it_started():
            inputs = gather_inputs(now, weights=True, pins=pins_of(checkpoint.manifest), checkpoint=checkpoint)
            refuse_other_data(checkpoint, inputs.settled(now), inputs, identity(now, inputs), may_add, verb="fork")
    for entry in config.history:
        if entry.until_step > step:
            log.info("Like its parent, it will change %s after step %d", ", ".join(entry.settings), entry.until_step)
    return history.with_future(history.continuing(now, saved_config(checkpoint), step), config, step)


def _make_paths_absolute(settings: dict[str, Any], parent: RunDir) -> None:
    """The parent's relative paths count from where it was started, and the fork may be started anywhere."""
    directory = parent.state().directory

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(absolute, value))
        if isinstance(value, dict) and "path" in value:
            return value | {"path": absolute(value["path"])}
        if isinstance(value, dict):
            return {name: absolute(inner) for name, inner in value.items()}
        if not isinstance(value, str) or not directory or "\0" in value or is_url(value):
            return value
        there = os.path.join(directory, value)
        return there if os.path.exists(there) or glob.glob(os.path.join(glob.escape(directory), value)) else value

    for key in _PATHS:
        section, _, name = key.partition(".")
        is_a_copy = key in COPIES and (parent.root / COPIES[key]).exists()  # which goes by the name that it was given
        if name in settings[section] and not is_a_copy:
            settings[section][name] = absolute(settings[section][name])


def _refuse_without_a_step(parent: RunDir, config: Config, changes: dict[str, Any], step: int) -> None:
    """Refuse a change to the training that no step would follow."""
    last = config.train.max_steps
    if last is None and not any(key.startswith(("train", "data")) for key in changes):
        last = parent.status().steps
    training = [key for key in changes if on_resume(key) is OnResume.RECORDED and not key.startswith(EVALUATION_KEYS)]
    if last is not None and last <= step and training:
        advice = "Fork an earlier --step, or raise train.max_steps."
        raise UserError(f"The run ends at step {last}, so a fork at step {step} has no step to change. {advice}")


def _copy_run(parent: RunDir, checkpoint: Checkpoint, config: Config, child: RunDir) -> None:
    """The folder becomes a run only with the last manifest, so a fork that is cut short cannot be trained."""
    manifest = checkpoint.manifest
    saved = [checkpoint]
    best = manifest.progress["best"]
    if best and best[0] != manifest.step and (folder_of(parent.checkpoints, best[0]) / MANIFEST).exists():
        saved.append(Checkpoint(folder_of(parent.checkpoints, best[0])))
    try:
        manifests = {each.folder.name: (each.folder / MANIFEST).read_bytes() for each in saved}
        # The shards come first, since a live parent may soon prune them.
        _copy([each.folder / file.name for each in saved for file in each.manifest.files], parent.root, child.root)
    except FileNotFoundError as error:
        raise RunFailed(f"{checkpoint.folder} was pruned while it was being copied. Fork a later step.") from error
    _copy([file for name in _FOLDERS for file in _files_under(parent.root / name)], parent.root, child.root)
    if rollbacks := parent.rollbacks(manifest.progress["health"]["rollbacks"]):
        (child.root / "rollbacks.json").write_json(rollbacks)
    with (child.root / "metrics.jsonl").writing() as file:
        file.writelines(encode(line) for line in Metrics(parent.root).read() if line["step"] <= manifest.step)
    parents = parent.state()
    # With other settings than its parent's, the fork would add in another order and draw other dropout masks.
    state = DirectoryState(
        directory=parents.directory, is_a_fork=True, tunings=parents.tunings, conditions=parents.conditions
    )
    child.update_state(lambda _: state.saved(manifest.step))
    child.write_config(config, pins_of(manifest))
    for name, content in manifests.items():
        (child.checkpoints / name / MANIFEST).write_bytes(content)
    for _, finding, is_damaged in verify(child.root):
        if is_damaged:
            raise UserError(f"The copy of {checkpoint.folder} does not check out, so fork another step: {finding}")

    lineage = {
        "step": manifest.step,
        "parent": without_secrets(str(parent.root)),
        "parent_id": parents.first_attempt,
        "inherited_seconds": manifest.useful_seconds or 0.0,
        "directory": parents.directory,
    }
    with closing(child.events.journal()) as journal:
        journal.append(event_line(None, "fork", lineage))
        journal.append(event_line(None, "save", {"step": manifest.step}))
        journal.sync()


def _files_under(folder: Location) -> list[Location]:
    """Leave out what a live run is still writing."""
    files = folder.files() if folder.exists() else []
    return [file for file in files if "/." not in file.path.removeprefix(folder.path)]


def _copy(files: list[Location], old: Location, new: Location) -> None:
    def copy(file: Location) -> None:
        target = new / file.path.removeprefix(f"{old.path}/")
        if file.is_object_store and file.fs is target.fs:
            file.copy_to(target)
        else:
            download(file, target)

    in_parallel(copy, files)
