"""Gets a model out of a run: at its end, or from any of its checkpoints."""

import json
import logging
from collections.abc import Callable, Sequence

import torch

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.schema import ExportConfig
from unbroken.data.fingerprint import fingerprint
from unbroken.distributed import World
from unbroken.engines import DTYPES
from unbroken.errors import UserError
from unbroken.exporting import hub
from unbroken.exporting.folder import contents_of, export, metrics_at, model_card
from unbroken.exporting.registry import METADATA, AdapterRegistry
from unbroken.runs.chain import checkpoint_at, kept_checkpoint, rebuild, saved_config
from unbroken.runs.migrations import precision_from_events
from unbroken.runs.run_dir import RunDir, keep_as_earlier
from unbroken.runs.sources import Sources
from unbroken.storage import Location, is_unfinished

log = logging.getLogger(__name__)

_STEPS_IN_A_NAME = 8


def write_export(
    sources: Sources,
    config: Config,
    checkpoints: Sequence[Checkpoint],
    aborted: bool,
    final: Location,
    world: World,
    may_move: bool = True,
    interrupted: Callable[[], bool] = lambda: False,
) -> None:
    """Write the export with its card, and the library's version if the config has a library. Every rank calls this."""
    checkpoint = checkpoints[-1]
    steps = [each.manifest.step for each in checkpoints]
    dtype = DTYPES.get(config.export.dtype or "", DTYPES.get(_trained_in(checkpoint), torch.float32))
    metrics = world.on_rank_zero(lambda: metrics_at(checkpoint))
    origin = fingerprint(*contents_of(checkpoints), str(dtype), config.export.merge, aborted)

    def write(folder: Location, merge: bool, more: dict[str, str], writers: World) -> None:
        card = model_card(saved_config(checkpoint), sources.starting_model(config), steps, metrics, merge, aborted)
        export(sources, config, checkpoints, dtype, folder, merge, {"README.md": card} | more, writers, interrupted)

    def register() -> None:  # rank 0 does it alone, since the other nodes need not see the library
        if config.library and (place := AdapterRegistry(config).place_for(checkpoint, metrics)):
            folder, metadata = place
            write(folder, False, {METADATA: json.dumps(metadata, indent=2)}, World.alone())
            log.info("Filed the adapter as %s", folder)

    if world.on_rank_zero(lambda: _make_way(final, origin, may_move)):
        write(final, config.export.merge, {hub.STAMP: origin}, world)
    world.on_rank_zero(register)


def _trained_in(checkpoint: Checkpoint) -> str:
    manifest = checkpoint.manifest
    return manifest.precision or precision_from_events(RunDir(checkpoint.folder.parent.parent).events, manifest)


def _make_way(final: Location, origin: str, may_move: bool) -> bool:
    """Return whether the export must be written. One that is there already stays, since its card may be edited.

    Anything else in its place is kept under another name if it `may_move`, and is otherwise an error.
    """
    names = {file.name for file in final.children()}
    whole = bool(names & {"config.json", "adapter_config.json"}) and any(n.endswith(".safetensors") for n in names)
    if whole and hub.STAMP in names and (final / hub.STAMP).read_bytes() == origin.encode():
        return False
    if not may_move and final.exists() and (names or not final.is_folder()) and not is_unfinished(final):
        raise UserError(f"--output: {final} holds something other than this export. Name another folder.")
    if whole or (names and final.is_local):  # on a store, an upload that was cut short leaves a part
        keep_as_earlier(final)
    return True


def upload(settings: ExportConfig, folder: Location, step: int) -> None:
    if settings.push_to:
        log.info("Uploaded to %s", hub.push(folder, settings.push_to, settings.private, step))


def export_run(run: str, which: str, settings: ExportConfig, output: str | None, trust_remote_code: bool) -> Location:
    """Export a run's checkpoint, and return the folder. `which` is latest, best or a step, or several to average."""
    names = [name.strip() for name in which.split(",")]
    if not all(names):
        raise UserError(f"--checkpoint: got {which!r}, but it should be latest, best or steps, such as 20,40,50.")
    named = [choose_checkpoint(run, name) for name in names]
    checkpoints = sorted(named, key=lambda each: each.manifest.step)
    steps = [each.manifest.step for each in checkpoints]
    if len(set(steps)) < len(steps):
        raise UserError(f"--checkpoint: {which} names a step twice, and a mean takes each once.")
    checkpoint = checkpoints[-1]
    root = checkpoint.folder.parent.parent
    step = checkpoint.manifest.step
    name = f"step-{step:08d}" if len(steps) == 1 else _name_of_a_mean(steps)
    final = Location.of(output) if output else root / "exports" / f"{name}{'-merged' * settings.merge}"
    if settings.push_to:
        hub.check_access(settings.push_to, settings.private, "--push")
    config, sources = rebuild(checkpoint, trust_remote_code, "RUN")
    config = config.model_copy(update={"export": settings, "library": None})
    aborted = RunDir(root).results().get("aborted_at") == step
    write_export(sources, config, checkpoints, aborted, final, World.alone(), may_move=not output)
    upload(settings, final, step)
    return final


def _name_of_a_mean(steps: list[int]) -> str:
    if len(steps) > _STEPS_IN_A_NAME:
        return f"mean-{steps[0]}-to-{steps[-1]}-{fingerprint(steps)[:8]}"
    return f"mean-{'-'.join(map(str, steps))}"


def choose_checkpoint(run: str, which: str) -> Checkpoint:
    if not (latest := checkpoint_at(Location.of(run), "RUN")):
        raise UserError(f"{run} is neither a run directory nor one of its checkpoints.")
    if which == "latest":
        return latest
    run_dir = RunDir(latest.folder.parent.parent)
    if which == "best":
        best = run_dir.results().get("best_step") or (latest.manifest.progress["best"] or [None])[0]
        if best is None:
            raise UserError(
                "--checkpoint: this run has kept no best one. That takes checkpoint.keep_best or eval.patience."
            )
        which = str(best)
    return kept_checkpoint(run_dir, which, "--checkpoint")
