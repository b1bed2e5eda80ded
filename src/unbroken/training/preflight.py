"""What rank 0 checks before training, around `resolve`: the run directory, the outputs, and what has changed."""

import logging
from dataclasses import replace

from unbroken.config import Config
from unbroken.data.prepare import PrepareOptions
from unbroken.exporting import hub, registry
from unbroken.runs.inputs import log_data
from unbroken.runs.resume import identity, refuse_changes
from unbroken.runs.run_dir import RunDir
from unbroken.storage import writable_folder
from unbroken.tracking import trackers
from unbroken.training.reference import reference_mode
from unbroken.training.run import RunSpec, resolve

log = logging.getLogger(__name__)


def preflight(config: Config, options: PrepareOptions) -> RunSpec:
    """Resolve the config for training, with cheap checks first. If one fails, the run directory stays as it was."""
    run_dir = RunDir.of(config.run_dir)
    run_dir.check_ours()
    trackers.chosen(config.tracking)
    if config.export.push_to:
        hub.check_token(config.export.push_to, "export.push_to")
    if config.library:
        writable_folder(config.library.root, "library.root")
        registry.AdapterRegistry(config)
    config = registry.with_parent(config)
    checkpoint = run_dir.latest()
    if checkpoint:
        refuse_changes(checkpoint, config)

    spec = resolve(run_dir.pinned(config), options, weights=True)
    spec = replace(spec, identity=identity(spec.config, spec.inputs))
    registry.check_base(spec.config, spec.identity["model.path"])
    if checkpoint:
        refuse_changes(checkpoint, spec.config, spec.identity)
    reference_mode(spec.config, spec.models()[0], repeats=1)
    log_data(spec.config, spec.inputs)
    if reason := spec.plain_path_reason:
        log.info("The model takes the plain path, one padded forward for each micro-batch: %s.", reason)
    writable_folder(config.run_dir, "run_dir")
    return spec
