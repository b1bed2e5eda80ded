"""Which nodes a run leaves out: those that fail the check at a start, and those that keep crashing."""

import time
from collections import defaultdict
from collections.abc import Callable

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
    """The recent crashes of each node."""

    def __init__(self) -> None:
        self._crashes: dict[str, list[float]] = defaultdict(list)

    def reason_to_leave_out(self, node: str, failure: RankError, now: float, can_be_spared: bool) -> str | None:
        """Take the first failure of an attempt. Crashes may be the job's fault, so they cost no node that it needs."""
        if isinstance(failure, FailedCheck):
            return "it failed the check at the start"
        if not isinstance(failure, Crash):
            return None
        recent = [then for then in self._crashes[node] if now - then < _WITHIN_SECONDS]
        self._crashes[node] = [*recent, now]
        if len(self._crashes[node]) >= _CRASHES and can_be_spared:
            return f"{len(self._crashes[node])} crashes within an hour began there"
        return None


class LeftOut:
    """The `nodes` that a launcher no longer trains on. `name_of` gives a node's name for messages."""

    def __init__(self, run_dir: str, name_of: Callable[[str], str] = str) -> None:
        self.nodes: set[str] = set()
        self._run_dir = run_dir
        self._name_of = name_of
        self._suspects = Suspects()

    def add(self, node: str, reason: str) -> None:
        self.nodes.add(node)
        name = self._name_of(node)
        warn(f"Node {name} is left out: {reason}.")
        RunDir.of(self._run_dir).events.record(None, "left_out", node=name, message=f"node {name}: {reason}")

    def add_if_to_blame(self, node: str, error: Exception, can_be_spared: bool) -> bool:
        """Take an attempt's first error and its node, and return whether that node is now left out."""
        if not isinstance(error, RankError):
            return False
        reason = self._suspects.reason_to_leave_out(node, error, time.monotonic(), can_be_spared)
        if reason:
            self.add(node, reason)
        return bool(reason)
