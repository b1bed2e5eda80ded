"""Starts the ranks again when one crashes or hangs, for as long as the run gets anywhere."""

import time
from collections.abc import Callable

from unbroken.config import Config
from unbroken.errors import Outage, RankError, RunFailed, UserError, summarise
from unbroken.launch.budget import FailureBudget
from unbroken.launch.suspects import NodeLost
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import warn


def restarting(
    attempt: Callable[[], Outcome],
    config: Config,
    notices: Notices,
    save_snapshot: Callable[[], int | None] = lambda: None,
    budget: FailureBudget | None = None,
) -> Outcome:
    """Call `attempt` until it gives an outcome. If there is to be none, save the newest snapshot before raising.

    Only a crash or an outage is retried: a wrong config never is, and a notice ends the command.
    """
    try:
        return _until_an_outcome(attempt, notices, budget or FailureBudget(config))
    except RunFailed:
        try:
            if step := save_snapshot():
                print(f"Saved step {step}, from the snapshot that the ranks left in memory.", flush=True)
        except (OSError, RunFailed, UserError) as error:
            warn(f"Cannot save the newest snapshot: {summarise(error)}")
        raise


def _until_an_outcome(attempt: Callable[[], Outcome], notices: Notices, budget: FailureBudget) -> Outcome:
    while True:
        try:
            return attempt()
        except (RankError, Outage) as failure:
            cause = str(failure)
            lost_a_node = isinstance(failure, NodeLost)
        notices.attempt_started = time.time()
        if not notices.pending():
            budget.spend(cause, lost_a_node)
            warn(f"{cause} Restarting in {budget.pause} s ({budget}).")
            notices.attempt_started += budget.pause
            while time.time() < notices.attempt_started and not notices.pending():
                time.sleep(0.05)
        if notices.pending():
            raise RunFailed(
                f"{cause} A notice has come too, so the ranks are not restarted. "
                "The same command continues from the latest checkpoint."
            )
