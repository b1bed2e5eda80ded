"""The controller of a run on several nodes: it starts attempts, restarts them, and leaves bad nodes out.

A back end subclasses `Controller`, and says only where its scheduler's nodes are. On each it runs `remote_agent.serve`,
with `agents.environment`.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict

from unbroken import clock
from unbroken.config import Config
from unbroken.errors import RankError, UserError
from unbroken.launch.agent_pool import AgentPool, Crash, FailedCheck, Failure, NodeLost, RemoteAgent
from unbroken.launch.restarts import FailureBudget, restarting
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.console import warn

# For each agent that takes part, the environment of each of its ranks: RANK, MASTER_ADDR and the rest of torchrun's.
Assignment = dict[RemoteAgent, list[dict[str, str]]]

_CRASHES = 3
_WITHIN_SECONDS = 3600
# A lease goes to a later start of the same job at once, so starts within a job are numbered between its requeues.
_STARTS_IN_A_JOB = 1_000_000
_GROWTH = "room for more workers"


def growing_pays(seconds_left: float, nodes: int, more: int, cost_seconds: float) -> bool:
    """Return whether the rest of the run would gain more than twice what it costs to go on with `more` nodes."""
    return seconds_left * (1 - nodes / more) > 2 * cost_seconds


class Controller(ABC):
    """All methods are for one thread.

    Args:
        job: The job's name, and how often it has been requeued.

    Attributes:
        excluded: The nodes that the run no longer trains on, by the names that their agents give.
        faulty: Those of them that have failed a check or kept crashing, and were not just lost.
        told: Why the running ranks have been told to save or to leave.
    """

    def __init__(self, config: Config, notices: Notices, agents: AgentPool, job: tuple[str, int]) -> None:
        self.config = config
        self.notices = notices
        self.agents = agents
        self.excluded: set[str] = set()
        self.faulty: set[str] = set()
        self.told: set[str] = set()
        self._job = job
        self._starts = 0
        self._crashes = RecentCrashes()

    def run(self, budget: FailureBudget | None = None) -> Outcome:
        """Train until there is an outcome, or restarts have not helped."""
        try:
            return restarting(self._train_and_grow, self.config, self.notices, self.save_snapshot, budget)
        finally:
            self.agents.dismiss_all()

    # What a back end says.

    @abstractmethod
    def place(self) -> Assignment | None:
        """Wait for enough nodes that are not excluded, and place the ranks on them. Return None after a notice."""

    @abstractmethod
    def lost_nodes(self, failure: Failure) -> NodeLost | None:
        """Return the error for a failure that the loss of nodes explains."""

    @abstractmethod
    def can_spare(self, node: str) -> bool:
        """Whether enough nodes would be left without this one."""

    def watch(self) -> None:
        """Is called often while ranks run. Extend it to `tell` them the scheduler's news, or to `grow`."""
        if self.notices.pending():
            self.tell("leave", self.notices.received[0])

    def check_interruption(self, assignment: Assignment) -> None:  # noqa: B027  (optional)
        """Raise `RankError` if ranks that have left with no notice to the controller are to be restarted."""

    def release(self) -> None:  # noqa: B027  (optional)
        """Give the nodes back to the scheduler, since the next attempt needs others."""

    # What a back end may ask for.

    def tell(self, kind: str, reason: str) -> None:
        """Tell the running ranks to `leave`, or to `save` and go on, once for each reason."""
        if reason not in self.told:
            self.told.add(reason)
            self.agents.tell(kind, reason)

    def grow(self) -> None:
        """Have the ranks save and leave, and then place them again. That is no failure."""
        self.tell("leave", _GROWTH)

    @property
    def is_growing(self) -> bool:
        return _GROWTH in self.told

    def exclude(self, node: str, reason: str) -> None:
        self.excluded.add(node)
        warn(f"Node {node} is left out: {reason}.")
        RunDir.of(self.config.run_dir).events.record(None, "left_out", node=node, message=f"node {node}: {reason}")

    def save_snapshot(self) -> int | None:
        from unbroken.runs.recovery import save_snapshot  # which imports torch

        return save_snapshot(self.config.run_dir, self.agents, self._next_start())

    def _train_and_grow(self) -> Outcome:
        while True:
            outcome = self._attempt()
            if outcome is not Outcome.INTERRUPTED or not self.is_growing or self.notices.pending():
                return outcome
            self.notices.attempt_started = clock.now()
            self.release()

    def _attempt(self) -> Outcome:
        self.told = set()
        assignment = self.place()
        if assignment is None:
            return Outcome.INTERRUPTED
        ending = self.agents.run(assignment, self._next_start(), self.notices.attempt_started, self.watch)
        if isinstance(ending, Failure):
            raise self._error(ending)
        if ending is Outcome.INTERRUPTED and not self.notices.pending():
            self.check_interruption(assignment)
        return ending

    def _error(self, failure: Failure) -> Exception:
        """Return what to raise for a failure, and exclude the node that is behind it if that is due."""
        error = failure.error
        if isinstance(error, UserError):
            return error
        if lost := self.lost_nodes(failure):
            return lost
        if isinstance(error, RankError):
            node = failure.node
            if reason := self._crashes.reason_to_leave_out(node, error, time.monotonic(), self.can_spare(node)):
                self.faulty.add(node)
                self.exclude(node, reason)
                self.release()
        return error

    def _next_start(self) -> tuple[str, int]:
        name, requeues = self._job
        self._starts += 1
        return name, requeues * _STARTS_IN_A_JOB + self._starts


class RecentCrashes:
    """The recent crashes of each node."""

    def __init__(self) -> None:
        self._crashes: dict[str, list[float]] = defaultdict(list)

    def reason_to_leave_out(self, node: str, failure: RankError, now: float, can_be_spared: bool) -> str | None:
        """Take the first failure of an attempt. Crashes may be the job's fault, so they cost no node that it needs."""
        if isinstance(failure, FailedCheck):
            return "it computes wrongly"
        if not isinstance(failure, Crash):
            return None
        recent = [then for then in self._crashes[node] if now - then < _WITHIN_SECONDS]
        self._crashes[node] = [*recent, now]
        if len(self._crashes[node]) >= _CRASHES and can_be_spared:
            return f"{len(self._crashes[node])} crashes within an hour began there"
        return None
