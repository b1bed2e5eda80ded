"""Starts the ranks again when one crashes or hangs, for as long as the run gets anywhere."""

import time
from collections.abc import Callable

from unbroken.config import Config
from unbroken.errors import Outage, RankError, RunFailed
from unbroken.launch.budget import FailureBudget
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import warn


def restarting(attempt: Callable[[], Outcome], config: Config, notices: Notices) -> Outcome:
    """Call `attempt` until it gives an outcome.

    Only a crash or an outage is retried: a wrong config never is, and a notice ends the command.
    """
    budget = FailureBudget(config)
    while True:
        try:
            return attempt()
        except (RankError, Outage) as failure:
            cause = str(failure)
        notices.attempt_started = time.time()
        if not notices.pending():
            budget.spend(cause)
            warn(f"{cause} Restarting from the latest checkpoint in {budget.pause} s ({budget}).")
            notices.attempt_started += budget.pause
            while time.time() < notices.attempt_started and not notices.pending():
                time.sleep(0.05)
        if notices.pending():
            raise RunFailed(
                f"{cause} A notice has come too, so the ranks are not restarted. "
                "The same command continues from the latest checkpoint."
            )
