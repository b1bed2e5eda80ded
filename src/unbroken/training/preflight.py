"""What rank 0 settles before any model is built, and tells the other ranks."""

import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from unbroken.config import Config
from unbroken.data.dataset import Dataset
from unbroken.models.fast_path import objection
from unbroken.storage import Location
from unbroken.training.inputs import Inputs, describe, gather_inputs
from unbroken.training.resume import identity, refuse_changes
from unbroken.training.run_dir import RunDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preflight:
    """Attributes:
    config: With the model's revision pinned.
    checkpoint: The one to continue from, if there is one.
    """

    attempt: str
    config: Config
    inputs: Inputs
    identity: dict[str, str]
    checkpoint: Location | None
    fast: bool


def preflight(config: Config, interrupted: Callable[[], bool]) -> Preflight:
    """Leaves the run directory as it was if anything is wrong."""
    run_dir = RunDir.of(config.run_dir)
    run_dir.check_ours()
    if checkpoint := run_dir.latest():
        refuse_changes(checkpoint, config)
    inputs = gather_inputs(run_dir.pinned(config), weights=True, interrupted=interrupted)
    config = config.with_revision(inputs.model.revision)
    now = identity(config, inputs)
    if checkpoint:
        refuse_changes(checkpoint, config, now)
    start = inputs.starting_model(config)
    start.check_weights()
    for key, folder in inputs.data.items():
        log.info("%s", describe(key, Dataset(folder)))
    reason = (
        objection(start.architecture, config.data.max_length) if config.model.fast_path else "model.fast_path is off"
    )
    if reason:
        log.info("The model takes the plain path, one padded forward for each micro-batch: %s.", reason)
    run_dir.create()
    return Preflight(uuid.uuid4().hex[:8], config, inputs, now, checkpoint.folder if checkpoint else None, not reason)
