"""The controller's back end for Ray: Ray Train places the workers, and each node's agent runs a rank for each.

A rank that fails is replaced on the same workers. Only a change of nodes takes a new group of them.
"""

import math
import os
import time
import uuid
from collections.abc import Callable

import ray

from unbroken.config import Config
from unbroken.errors import RankError, some_of
from unbroken.launch.agent_pool import AgentPool, Failure, NodeLost
from unbroken.launch.controller import Assignment, Controller
from unbroken.launch.ray.agents import AgentHosts
from unbroken.launch.ray.cluster import is_there, node_name
from unbroken.launch.ray.mailbox import WorkerPlacement, open_mailbox
from unbroken.launch.ray.reservation import Reservation, WorkerRange
from unbroken.launch.restarts import FailureBudget, try_to_save
from unbroken.launch.rpc import LOOPBACK
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import warn

# Ray Train looks for new nodes every 20 seconds.
_SECONDS_UNTIL_TRAIN_KNOWS = 25
_SECONDS_BEFORE_ANOTHER_TRY = 1800
_SECONDS_FOR_THE_LAST_REPORT = 15
# The cluster has room, so other jobs must be using it.
_SECONDS_OF_A_LONG_WAIT = 120
_TICK = 0.2
_LOST_WORKER = "Ray Train has lost a worker"


class Driver(Controller):
    """Reserves workers, places ranks on their nodes, and follows the cluster's size."""

    def __init__(self, config: Config, workers: WorkerRange, notices: Notices) -> None:
        self._name = f"unbroken-{uuid.uuid4().hex[:8]}"
        super().__init__(config, notices, AgentPool(ray.util.get_node_ip_address()), (self._name, 0))
        self._workers = workers
        self._mailbox = open_mailbox()
        self._hosts = AgentHosts(config, notices.job_started, self.agents)
        self._reservation: Reservation | None = None
        self._placements: list[WorkerPlacement] = []
        self._node_ids: dict[str, str] = {}
        self._lost: set[str] = set()
        self._looked_at = 0.0
        self._room_since = math.inf
        self._last_try: tuple[int, int] | None = None

    def run(self, budget: FailureBudget | None = None) -> Outcome:
        if ray.get_runtime_context().runtime_env and "RAY_JOB_STOP_WAIT_TIME_S" not in os.environ:
            warn("`ray job stop` will leave only 3 s to save. Raise RAY_JOB_STOP_WAIT_TIME_S in the runtime env.")
        self.notices.time_limit = self.config.resilience.time_limit_seconds
        try:
            return super().run(budget)
        finally:
            if self._reservation and self._placements:
                self._reservation.release()
                self._reservation.ends_within(_SECONDS_FOR_THE_LAST_REPORT)

    def place(self) -> Assignment | None:
        self._room_since = math.inf
        reservation = self._reserve()
        if self.notices.pending():
            return None
        if self._hosts.would_strand_a_snapshot(self._placements):
            try_to_save(self.save_snapshot)
        try:
            agents = self._hosts.gather(self._placements, lambda: self.notices.pending() or reservation.ends_within(0))
        except RankError as error:
            raise self._lost_node() or error from None
        if agents is None:
            if self.notices.pending():
                return None
            raise self._lost_node() or self._why_ended()
        self._node_ids |= {agent.node: placements[0].node for agent, placements in agents.items()}
        store = {"MASTER_PORT": str(next(iter(agents)).port)}
        if len(agents) == 1:  # each agent has a node
            store["MASTER_ADDR"] = LOOPBACK
        return {
            agent: [placement.environment | store for placement in placements] for agent, placements in agents.items()
        }

    def lost_nodes(self, failure: Failure) -> NodeLost | None:
        if failure.lost and (lost := self._lost_node()):
            return lost
        taken = self._held.error()
        return taken if isinstance(taken, NodeLost) else None

    def can_spare(self, node: str) -> bool:
        return self._has_room_without({self._node_ids[node]})

    def watch(self) -> None:
        super().watch()
        if time.monotonic() - self._looked_at < _TICK:
            return
        self._looked_at = time.monotonic()
        for warning in self._held.drains():
            self.tell("save", warning)
        if self._held.ends_within(0):  # so Ray may give the ranks' GPUs to another job
            self.tell("leave", _LOST_WORKER)
        elif not self.is_growing and self._may_grow(len(self._placements)):
            self.grow()

    def check_interruption(self, assignment: Assignment) -> None:
        if _LOST_WORKER in self.told:
            raise self._why_ended()
        # As when a machine shuts down. The job is the driver's to end.
        if signalled := [agent.node for agent in assignment if agent.was_signalled]:
            self.release()
            raise RankError(f"The agent on {some_of(signalled)} has had a signal.")

    def release(self) -> None:
        """If a worker's node has gone, this takes until Ray Train has found it so."""
        if reservation := self._reservation:
            reservation.release()
            self._wait_until(lambda: reservation.ends_within(0))

    @property
    def _held(self) -> Reservation:
        """The workers that the ranks have been placed on."""
        assert self._reservation is not None
        return self._reservation

    @property
    def _excluded_ids(self) -> set[str]:
        return {self._node_ids[node] for node in self.excluded}

    def _reserve(self) -> Reservation:
        """Return the workers that are held, or wait for new ones or for a notice."""
        has_room = self._has_room_without(self._lost)
        if not self._reservation or self._reservation.ends_within(0):
            avoided = self._excluded_ids
            # Ray Train would count on a lost node until Ray has given it up, and then wait for workers there.
            if has_room:
                avoided |= self._lost
            self._reservation = Reservation(self._name, self._workers, avoided, self._mailbox, self.config.run_dir)
        reservation = self._reservation
        self._placements = []
        self._lost = set()

        def is_settled() -> bool:
            return bool(reservation.placements()) or reservation.ends_within(0)

        if not self._wait_until(is_settled, _SECONDS_OF_A_LONG_WAIT if has_room else 0):
            try_to_save(self.save_snapshot)  # before more nodes go
            self._wait_until(is_settled)
        if error := reservation.error():
            raise error
        self._placements = reservation.placements()
        return reservation

    def _wait_until(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Return False if the time has run out before the condition holds or a notice comes."""
        deadline = time.monotonic() + seconds
        while not self.notices.pending() and not condition():
            if time.monotonic() >= deadline:
                return False
            self.agents.listen(_TICK)
        return True

    def _may_grow(self, running: int) -> bool:
        room = self._workers.room() if running < self._workers.most_without(self._excluded_ids) else 0
        self._room_since = min(self._room_since, time.monotonic()) if room else math.inf
        # Free resources may be of no use: split between nodes, or on one that is draining. Only a try shows it.
        needed = _SECONDS_BEFORE_ANOTHER_TRY if (running, room) == self._last_try else _SECONDS_UNTIL_TRAIN_KNOWS
        if time.monotonic() - self._room_since < max(needed, self._workers.grow_after):
            return False
        self._last_try = (running, room)
        return True

    def _why_ended(self) -> BaseException:
        return self._held.error() or RankError(f"{_LOST_WORKER}.")

    def _lost_node(self) -> NodeLost | None:
        """Give the workers back, and tell whether a node has gone or only an agent."""
        self.release()
        self._lost = {node for node in self._hosts.missing_on(self._placements) if not is_there(node)}
        if not self._lost:
            return None
        return NodeLost(f"Lost node {some_of(sorted(map(node_name, self._lost)))}.")

    def _has_room_without(self, nodes: set[str]) -> bool:
        return self._workers.capacity(self._excluded_ids | nodes) >= self._workers.least
