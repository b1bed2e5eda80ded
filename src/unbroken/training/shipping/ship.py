"""Gets a model out of a run: at its end, or from any of its checkpoints."""

import json
import logging

import torch

from unbroken.checkpoint.format import committed, step_of
from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.outputs import ExportConfig
from unbroken.errors import UserError, some_of
from unbroken.storage import Location
from unbroken.training.run_dir import RunDir
from unbroken.training.shipping import hub
from unbroken.training.shipping.card import figures_at, model_card
from unbroken.training.shipping.export import export
from unbroken.training.shipping.library import METADATA, Shelf
from unbroken.training.startup.chain import checkpoint_at, rebuild
from unbroken.training.startup.sources import Sources
from unbroken.training.tuning import DTYPES

log = logging.getLogger(__name__)

_CARD = "README.md"


def write_export(
    sources: Sources, config: Config, checkpoint: Checkpoint, trained_in: torch.dtype, aborted: bool, final: Location
) -> None:
    """The export with its card, and the library's version if the config has a library."""
    dtype, figures = DTYPES.get(config.export.dtype or "", trained_in), figures_at(checkpoint)

    def write(folder: Location, merge: bool, more: dict[str, str]) -> None:
        files = {_CARD: model_card(config, figures, merge, aborted)} | more
        export(sources, config, checkpoint, dtype, folder, merge, files)

    write(final, config.export.merge, {})
    if config.library and (place := Shelf(config).place_for(checkpoint, figures)):
        write(place[0], False, {METADATA: json.dumps(place[1], indent=2)})
        log.info("Filed the adapter as %s", place[0])


def upload(settings: ExportConfig, folder: Location, step: int) -> None:
    if settings.push_to:
        log.info("Uploaded to %s", hub.push(folder, settings.push_to, settings.private, step))


def export_run(run: str, which: str, settings: ExportConfig, output: str | None, trust_remote_code: bool) -> Location:
    """`which` is latest, best or a step."""
    checkpoint = choose_checkpoint(run, which)
    root, step = checkpoint.folder.parent.parent, checkpoint.manifest.step
    final = Location.of(output) if output else root / "exports" / f"step-{step:08d}{'-merged' * settings.merge}"
    if settings.push_to:
        hub.check_token(settings.push_to, "--push")
    config, sources = rebuild(checkpoint, trust_remote_code, "RUN")
    events = RunDir(root).events.read()
    precision = next((event["dtype"] for event in events[::-1] if event["event"] == "ready"), "torch.float32")
    endings = [event["outcome"] for event in events if event["event"] == "end" and event.get("step") == step]
    config = config.model_copy(update={"export": settings, "library": None})
    aborted, card = "aborted" in endings[-1:], final / _CARD
    if not (output and final.exists() and (final.children() or not final.is_folder())):
        write_export(sources, config, checkpoint, getattr(torch, precision.partition(".")[2]), aborted, final)
    # The user's folder is never replaced. It may hold this very export, if an upload is being repeated.
    elif (
        not card.exists()
        or card.read_bytes() != model_card(config, figures_at(checkpoint), settings.merge, aborted).encode()
    ):
        raise UserError(f"--output: {final} holds something other than this export, which would be lost. Name another.")
    upload(settings, final, step)
    return final


def choose_checkpoint(run: str, which: str) -> Checkpoint:
    if not (latest := checkpoint_at(Location.of(run), "RUN")):
        raise UserError(f"{run} is neither a run directory nor one of its checkpoints.")
    if which == "latest":
        return latest
    if which == "best":
        # The last evaluation may have come after the last save.
        results = latest.folder.parent.parent / "train_results.json"
        best = results.read_json()["best_step"] if results.exists() else (latest.manifest.progress["best"] or [None])[0]
        if best is None:
            raise UserError("--checkpoint: this run has kept no best one. That takes checkpoint.keep_best.")
        which = str(best)
    kept = {str(step_of(folder)): folder for folder in committed(latest.folder.parent)}
    if which not in kept:
        raise UserError(f"--checkpoint: {which} is not latest, best or one of the steps kept: {some_of(kept, 30)}.")
    return Checkpoint(kept[which])
