"""Which nodes a run leaves out: those that fail the check at a start, and those that keep crashing."""

from collections import defaultdict

from unbroken.errors import RankError
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.console import warn

_CRASHES = 3
_WITHIN_SECONDS = 3600


class Crash(RankError):
    """A rank has died of trouble that was its own, and so may be its node's."""


class FailedCheck(RankError):
    """A rank's machine has failed the check at the start."""


class NodeLost(RankError):
    """A node has gone. That spends no budget, since there are only so many."""


class Suspects:
    def __init__(self) -> None:
        self._crashes: dict[str, list[float]] = defaultdict(list)

    def reason_to_leave_out(self, node: str, failure: RankError, now: float, can_be_spared: bool) -> str | None:
        """Take the first failure of an attempt. Crashes may be the job's fault, so they cost no node that it needs."""
        if isinstance(failure, FailedCheck):
            return "it failed the check at the start"
        if not isinstance(failure, Crash):
            return None
        recent = [time for time in self._crashes[node] if now - time < _WITHIN_SECONDS]
        self._crashes[node] = [*recent, now]
        if len(self._crashes[node]) >= _CRASHES and can_be_spared:
            return f"{len(self._crashes[node])} crashes within an hour began there"
        return None


def name_left_out(run_dir: str, node: str, reason: str) -> None:
    warn(f"Node {node} is left out: {reason}.")
    RunDir.of(run_dir).events.record(None, "left_out", node=node, message=f"node {node}: {reason}")
