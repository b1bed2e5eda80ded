"""Restarts this machine's ranks when one crashes or hangs, for as long as the run gets anywhere."""

import gc
import sys
import time
from importlib import import_module
from importlib.util import find_spec

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from unbroken.checkpoint.format import committed
from unbroken.config import Config
from unbroken.errors import RankError, RunFailed
from unbroken.launch.local import Group
from unbroken.resilience.notices import Notices
from unbroken.tracking.files import record_event
from unbroken.training.outcome import Outcome
from unbroken.training.run_dir import RunDir

_LONGEST_PAUSE = 60


def supervise(group: Group, notices: Notices) -> Outcome:
    """A wrong config is never retried, and a notice ends the command without spending the budget."""
    config, run_dir = group.config, RunDir.of(group.config.run_dir)
    if group.method == "fork":
        _warm_up(config)
    failures, newest_before = 0, ""
    while True:
        try:
            return group.run(notices)
        except RankError as failure:
            cause = str(failure)
        notices.attempt_started = time.time()
        newest = max((folder.name for folder in committed(run_dir.checkpoints)), default="")
        failures, newest_before = 1 if newest != newest_before else failures + 1, newest
        record_event(run_dir.events, None, "failure", message=cause, failures=failures)
        if not notices.pending():
            if failures > config.resilience.max_restarts:
                raise RunFailed(
                    f"{cause} Giving up: resilience.max_restarts ({failures - 1}) brought no new checkpoint."
                )
            pause = min(_LONGEST_PAUSE, 2 ** (failures - 1) - 1)
            budget = f"restart {failures} of {config.resilience.max_restarts}"
            print(f"warning: {cause} Restarting from the latest checkpoint in {pause} s ({budget}).", file=sys.stderr)
            while time.time() < notices.attempt_started + pause and not notices.pending():
                time.sleep(0.05)
            notices.attempt_started += pause
        if notices.pending():
            print(f"warning: {cause} A notice has come too, so the ranks are not restarted.", file=sys.stderr)
            return Outcome.INTERRUPTED


def _warm_up(config: Config) -> None:
    """Do once, before the first fork, what every rank of every restart would otherwise wait for."""
    if config.engine.name == "deepspeed" and find_spec("deepspeed"):
        import_module("unbroken.engines.zero")
    if config.model.lora or config.model.adapter:
        import_module("unbroken.models.adaptation")
    get_checkpoint_conversion_mapping("legacy")
    gc.freeze()  # or each rank's collector would walk, and so copy, all that has been imported
