"""The controller's back end for nodes that come and go by themselves."""

import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from unbroken.config import Config
from unbroken.errors import RunFailed, UserError, describe, some_of, summarise
from unbroken.launch.agent_pool import AgentPool, Failure, NodeLost, RemoteAgent
from unbroken.launch.controller import Assignment, Controller, growing_pays
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.launch.node.election import Election, Record
from unbroken.launch.restarts import try_to_save
from unbroken.launch.rpc import ONLY_ON_MASTER_ADDR, SECONDS_BETWEEN_BEATS
from unbroken.resilience.notices import Notices
from unbroken.resilience.repeat import repeating
from unbroken.runs.control import ABORT, STOP, Control
from unbroken.runs.outcome import Outcome
from unbroken.runs.run_dir import RunDir
from unbroken.storage import without_retries
from unbroken.tracking.console import warn

# Nodes that lose their controller all call the next within this time of each other, and bring their snapshots.
_SECONDS_FOR_MORE_TO_CALL = 2.0
_SECONDS_BETWEEN_ESTIMATES = 5.0
# Growing costs a save and a start. This stands for what of that the last start's own time does not show.
_SECONDS_TO_SAVE_AND_LEAVE = 5.0
_SECONDS_BETWEEN_LOOKS_AT_THE_RUN = 2.0
# A node that comes after a pause or a failure may be a straggler, or the first of another try.
MINUTES_FOR_ANOTHER_TRY = 15


class _Superseded(Exception):
    """Another node has been elected."""


@dataclass
class _Ended(Exception):
    """The run has ended while it had too few nodes."""

    code: int
    message: str


class OpenNodes(Controller):
    """Each agent's `place` has its number of `ranks`, and the time `since` which it has been ready.

    Attributes:
        record: What this controller says of itself.
    """

    def __init__(
        self, config: Config, notices: Notices, nodes: NodeRange, agents: AgentPool, election: Election, record: Record
    ) -> None:
        super().__init__(config, notices, agents, (f"node-{election.launch}", record.term))
        self.record = record
        self._nodes = nodes
        self._election = election
        self._changing = threading.Lock()
        self._is_superseded = False
        self._in_use: list[RemoteAgent] = []
        self._sound_count = 0
        # Once so many are here, no other is about to call with a snapshot.
        self._expected = record.followers if record.has_run and record.followers else nodes.most
        self._growing_pays = False
        self._estimated_at = -math.inf
        self._looked_at = -math.inf
        self._began = time.monotonic()

    def control(self) -> None:
        """Run the job until it ends or another node must take over, and leave a record that says which."""
        ending: dict[str, Any] = {"state": "resigned"}
        try:
            with (
                repeating(self._renew, SECONDS_BETWEEN_BEATS, "election"),
                repeating(self._estimate_growth, SECONDS_BETWEEN_BEATS, "growth"),
                suppress(_Superseded),
            ):
                ending = self._to_the_end()
        finally:
            self._say(**ending)
            self._leave_the_last_record()
            self.agents.server.close()

    @property
    def has_ended_the_run(self) -> bool:
        return self.record.state == "ended" and not self._is_superseded

    def place(self) -> Assignment | None:
        if not self._wait_for_nodes():
            return None
        self._in_use = self._sound()[: self._nodes.most]
        self._expected = 0
        self._growing_pays = False
        ranks = sum(agent.place["ranks"] for agent in self._in_use)
        print(f"Starting {ranks} ranks on {some_of([agent.node for agent in self._in_use], 8)}", flush=True)
        first = self._in_use[0]
        shared = {"MASTER_ADDR": first.link.peer, "MASTER_PORT": str(first.port), "WORLD_SIZE": str(ranks)}
        shared[ONLY_ON_MASTER_ADDR] = "1"
        assignment: Assignment = {}
        rank = 0
        for agent in self._in_use:
            count = agent.place["ranks"]
            own = shared | {"LOCAL_WORLD_SIZE": str(count)}
            assignment[agent] = [own | {"RANK": str(rank + local), "LOCAL_RANK": str(local)} for local in range(count)]
            rank += count
        return assignment

    def lost_nodes(self, failure: Failure) -> NodeLost | None:
        if gone := [*failure.lost, *self._signalled()]:
            return NodeLost(f"Lost node {some_of(gone)}.")
        return None

    def can_spare(self, node: str) -> bool:
        return len(self._sound()) > self._nodes.least

    def watch(self) -> None:
        super().watch()
        self._heed_the_election()
        self._dismiss_leavers(among=[agent for agent in self.agents.living() if agent not in self._in_use])
        self._sound_count = len(self._sound())
        self._say(followers=max(0, self._sound_count - 1))
        if self._growing_pays:
            self.grow()

    def check_interruption(self, assignment: Assignment) -> None:
        if leaving := self._signalled():
            raise NodeLost(f"Node {some_of(leaving)} has had a signal, and leaves.")

    def _to_the_end(self) -> dict[str, Any]:
        try:
            outcome = self.run()
            ending = {"code": outcome.exit_code, "message": f"The run is {outcome.value}."}
        except _Ended as ended:
            return {"state": "ended", "code": ended.code, "message": ended.message}
        except (UserError, RunFailed, OSError) as error:
            message = describe(error) if isinstance(error, OSError) else str(error)
            outcome = None
            ending = {"code": 2 if isinstance(error, UserError) else 1, "message": message}
        if self.notices.pending() and outcome in (None, Outcome.INTERRUPTED):  # it is only this node that must go
            return {"state": "resigned"}
        return ending | {"state": "ended"}

    def _leave_the_last_record(self) -> None:
        """The others learn the run's exit code from it. A resignation they find out by themselves."""
        if self.record.state != "ended":
            self._renew()
            return
        try:
            self._is_superseded |= not self._election.renew(self.record)
        except OSError as error:
            warn(f"Cannot tell the other nodes that the run has ended: {summarise(error)}")

    def _wait_for_nodes(self) -> bool:
        """Wait until no more nodes are to be expected, and return False if a notice has come first."""
        self._in_use = []
        count = -1
        changed_at = 0.0
        has_saved = False
        while not self.notices.pending():
            self._heed_the_election()
            self.agents.listen()
            if any(agent.notices for agent in self.agents.living()):  # it may hold the only copy of a snapshot
                try_to_save(self.save_snapshot)
            self._dismiss_leavers(among=self.agents.living())
            if len(self._sound()) != count:
                count = len(self._sound())
                changed_at = time.monotonic()
                has_saved = False
            is_settled = time.monotonic() - changed_at > _SECONDS_FOR_MORE_TO_CALL
            has_enough = count >= self._nodes.least and (is_settled or count >= min(self._expected, self._nodes.most))
            if is_settled and not has_enough and not has_saved:
                self._begin_to_wait(count)
                has_saved = True
            if has_enough or (has_saved and self._has_only_to_end() and count):
                self._say(state="running", has_run=True, code=0, message="")
                return True
        return False

    def _begin_to_wait(self, count: int) -> None:
        self._say(state="short")
        self._expected = self._nodes.most  # new machines come in batches
        if count:  # or else this node's own agent is still starting
            folder = self._election.folder
            print(f"Waiting for nodes that share {folder}: {count} of the {self._nodes.least} needed.", flush=True)
            try_to_save(self.save_snapshot)  # before more of them go

    def _has_only_to_end(self) -> bool:
        """Return whether a run with too few nodes has no step left to take. Raise `_Ended` if it needs no ranks."""
        if time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS_AT_THE_RUN:
            return False
        self._looked_at = time.monotonic()
        if self.record.message and time.monotonic() - self._began > 60 * MINUTES_FOR_ANOTHER_TRY:
            raise _Ended(self.record.code, self.record.message)
        run_dir = RunDir.of(self.config.run_dir)
        control = Control(run_dir.root)
        with suppress(OSError), without_retries():
            requests = control.requested()
            if STOP in requests and ABORT not in requests:
                control.answered({STOP})
                raise _Ended(Outcome.PAUSED.exit_code, f"The run is {Outcome.PAUSED.value}.")
            # The last controller may have gone between the run's end and its own last record.
            return ABORT in requests or (self.record.has_run and run_dir.is_finished())
        return False

    def _sound(self) -> list[RemoteAgent]:
        """Return the agents that may train. The oldest come first, since they hold the snapshots."""
        sound = [agent for agent in self.agents.living() if not self._is_leaving(agent)]
        return sorted(sound, key=lambda agent: agent.place["since"])

    def _is_leaving(self, agent: RemoteAgent) -> bool:
        return bool(agent.notices) or agent.node in self.excluded

    def _signalled(self) -> list[str]:
        return [agent.node for agent in self._in_use if agent.was_signalled]

    def _dismiss_leavers(self, among: list[RemoteAgent]) -> None:
        for agent in filter(self._is_leaving, among):
            self._say(excluded=sorted(self.excluded))
            self.agents.dismiss(agent)

    def _heed_the_election(self) -> None:
        if self._is_superseded:
            raise _Superseded

    def _say(self, **changes: Any) -> None:
        with self._changing:
            self.record = self.record.model_copy(update=changes)

    # On threads of their own, so that a store that hangs holds up neither the other nor the agents.

    def _renew(self) -> None:
        self._say(beat=self.record.beat + 1)
        with suppress(OSError), without_retries():  # while the store is down, no other node can be elected either
            self._is_superseded |= not self._election.renew(self.record)

    def _estimate_growth(self) -> None:
        running = len(self._in_use)
        possible = min(self._sound_count, self._nodes.most)
        if not 0 < running < possible or time.monotonic() - self._estimated_at < _SECONDS_BETWEEN_ESTIMATES:
            return
        self._estimated_at = time.monotonic()
        run_dir = RunDir.of(self.config.run_dir)
        with suppress(OSError, UserError), without_retries():
            ready = run_dir.events.summary().latest.get("ready")
            if ready and ready["time"] > self.notices.attempt_started and len(self._in_use) == running:
                cost = ready["seconds"] + _SECONDS_TO_SAVE_AND_LEAVE
                self._growing_pays = growing_pays(run_dir.status().seconds_left or 0.0, running, possible, cost)
