"""What rank 0 settles before any model is built, and tells the other ranks."""

import logging
import uuid
from dataclasses import dataclass
from typing import Any

from torch import nn

from unbroken.config import Config
from unbroken.data.prepare import Effort
from unbroken.models.fast_path import objection
from unbroken.models.start import StartingModel
from unbroken.storage import writable_folder
from unbroken.tracking import trackers
from unbroken.training.reference import reference_mode
from unbroken.training.run_dir import RunDir
from unbroken.training.shipping import hub, library
from unbroken.training.startup.inputs import Inputs, gather_inputs, log_data
from unbroken.training.startup.resume import identity, refuse_changes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preflight:
    """What every rank needs to begin. `config` has the model's revision pinned; `fast` is the scorer's path."""

    attempt: str
    config: Config
    inputs: Inputs
    identity: dict[str, Any]
    fast: bool


def preflight(config: Config, effort: Effort) -> Preflight:
    """Leaves the run directory as it was if anything is wrong."""
    run_dir = RunDir.of(config.run_dir)
    run_dir.check_ours()
    trackers.chosen(config.tracking)
    if config.export.push_to:
        hub.check_token(config.export.push_to, "export.push_to")
    if config.library:
        writable_folder(config.library.root, "library.root")
        library.Shelf(config)
    config = library.with_parent(config)
    if checkpoint := run_dir.latest():
        refuse_changes(checkpoint, config)
    inputs = gather_inputs(run_dir.pinned(config), True, effort)
    config = config.with_revision(inputs.sources.model.revision)
    now = identity(config, inputs)
    library.check_base(config, now["model.path"])
    if checkpoint:
        refuse_changes(checkpoint, config, now)
    models = [
        model for model in (inputs.sources.starting_model(config), inputs.sources.named_reference(config)) if model
    ]
    for model in models:
        model.check()
    reference_mode(config, models[0], repeats=1)
    log_data(config, inputs)
    if reason := plain_path_reason(config, models):
        log.info("The model takes the plain path, one padded forward for each micro-batch: %s.", reason)
    writable_folder(config.run_dir, "run_dir")
    return Preflight(uuid.uuid4().hex[:8], config, inputs, now, not reason)


def plain_path_reason(config: Config, models: list[StartingModel]) -> str | None:
    """Policy and reference score the same packs, so both must be fit for the fast path."""
    if not config.model.fast_path:
        return "model.fast_path is off"
    if models[0].adaptation and not isinstance(models[0].skeleton().get_output_embeddings(), nn.Linear):
        return "its output head has an adapter"
    return next(filter(None, (objection(model.architecture, config.data.max_length) for model in models)), None)
