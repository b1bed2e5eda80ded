"""The batch script's view of its agents: which nodes train, and what it does when one of them fails."""

import os
import queue
import secrets
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from unbroken.checkpoint.memory import Held
from unbroken.config import Config
from unbroken.errors import Outage, RankError, RunFailed, UserError, some_of
from unbroken.launch.slurm.link import ADDRESS, SECRET, Link, Message, Switchboard
from unbroken.launch.slurm.step import NodeRange
from unbroken.launch.suspects import Crash, FailedCheck, NodeLost, Suspects, name_left_out
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.stopwatch import Stopwatch

SILENT_SECONDS = 15.0
# After the first agent has called. The others may still be fetching a container's image.
_SECONDS_TO_ASSEMBLE = 600.0
# A claim goes to a later start of the same job at once, so starts within a job are numbered between its requeues.
_STARTS_IN_A_JOB = 1_000_000
_TICK = 0.1
_ERRORS = {kind.__name__: kind for kind in (Crash, FailedCheck, RankError, Outage)}


class TooFewNodes(RunFailed):
    """The job has fewer sound nodes than the run's minimum."""


@dataclass
class Member:
    """One agent. `answer` is its reply to the last order."""

    link: Link
    node: str
    task: int
    local_rank: int
    port: int
    silence: Stopwatch = field(default_factory=Stopwatch)
    answer: Message | None = None
    is_gone: bool = False


class Crew:
    """Runs attempts on the agents of one step. All methods are for one thread.

    Args:
        nodes: How many nodes train. Any beyond the most are spares.
        agents: How many agents the step has, in all and on each node.
        job: The job's name, and how often it has been requeued.
        first_address: Where this script listens, and rank 0 too while it is on the job's first node.
    """

    def __init__(
        self,
        config: Config,
        notices: Notices,
        nodes: NodeRange,
        agents: tuple[int, int],
        job: tuple[str, int],
        first_address: str,
    ) -> None:
        self._config = config
        self._notices = notices
        self._nodes = nodes
        self._expected, self._per_node = agents
        self._job = job
        self._first_address = first_address
        self._launch = uuid.uuid4().hex[:8]
        self._inbox: queue.Queue[tuple[Link, Message]] = queue.Queue()
        self._members: dict[Link, Member] = {}
        self._left_out: set[str] = set()
        self._suspects = Suspects()
        self._listed: list[Member] = []
        self.starts = 0
        self.nodes_in_use = 0
        secret = secrets.token_hex(32)
        switchboard = Switchboard(first_address, secret, lambda *news: self._inbox.put(news))
        self.environment = {ADDRESS: switchboard.address, SECRET: secret}

    def assemble(self, has_ended: Callable[[], bool]) -> bool:
        """Wait for the agents, and return whether there is a start to be made."""
        waited = Stopwatch()
        while len(self._members) < self._expected and waited.seconds() < _SECONDS_TO_ASSEMBLE:
            if has_ended() or (self._members and self._notices.pending()):
                return False
            if not self._members:
                waited = Stopwatch()
            self._listen()
        return True

    def attempt(self) -> Outcome:
        """Train on the sound nodes, and return or raise as one agent does."""
        self._listen(0)
        nodes = self._sound_nodes()
        if len(nodes) < self._nodes.least:
            raise TooFewNodes(f"The job has {len(nodes)} sound nodes left, and the run needs {self._nodes.least}.")
        nodes = nodes[: self._nodes.most]
        ranks = [member for member in self._living() if member.node in nodes]
        if self.starts:
            print(f"Going on with {len(ranks)} ranks on {some_of(nodes, 8)}", flush=True)
        self.nodes_in_use = len(nodes)
        self._start(ranks)
        first = self._first_failure(ranks)
        for member in ranks:
            member.link.send("stop")
        self._await_answers(ranks)
        if first is None:
            return Outcome(self._answer(ranks[0])["outcome"])
        raise self._error(first, ranks)

    def next_job(self) -> tuple[str, int]:
        self.starts += 1
        return self._job[0], self._job[1] * _STARTS_IN_A_JOB + self.starts

    def held(self) -> list[list[Held]]:
        self._listed = self._living()
        for member in self._listed:
            self._order(member, "list")
        self._await_answers(self._listed)
        return [[Held(**held) for held in self._answer(member).get("held", [])] for member in self._listed]

    def store(self, folder: str, slots: list[list[str]]) -> None:
        writers = [(member, own) for member, own in zip(self._listed, slots, strict=True) if own]
        for member, own in writers:
            self._order(member, "store", folder=folder, slots=own)
        self._await_answers([member for member, _ in writers])
        for member, _ in writers:
            if error := self._answer(member).get("error", "it has gone"):
                raise RunFailed(f"Node {member.node} cannot write its part: {error}")

    def dismiss(self) -> None:
        """Send away all agents that have called."""
        self._listen(0)
        for link in self._members:
            link.hang_up()

    def _start(self, ranks: list[Member]) -> None:
        leader = ranks[0]
        is_here = leader.task < self._per_node
        shared = {
            "MASTER_ADDR": self._first_address if is_here else leader.link.peer,
            "MASTER_PORT": os.environ.get("MASTER_PORT") or str(leader.port),
            "WORLD_SIZE": str(len(ranks)),
            "LOCAL_WORLD_SIZE": str(self._per_node),
        }
        job = self.next_job()
        for rank, member in enumerate(ranks):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(member.local_rank)}
            self._order(member, "start", environment=environment, job=job, began=self._notices.attempt_started)

    def _first_failure(self, ranks: list[Member]) -> Member | None:
        """Wait for the first agent that fails, or until all have an outcome."""
        while not all(member.answer for member in ranks):
            self._listen()
            failed = [m for m in ranks if (m.answer is None and m.is_gone) or "error" in self._answer(m)]
            if failed:
                return failed[0]
        return next((member for member in ranks if "error" in self._answer(member)), None)

    def _error(self, first: Member, ranks: list[Member]) -> Exception:
        answer = self._answer(first)
        if answer.get("is_final"):
            return UserError(answer["message"])
        if lost := sorted({member.node for member in ranks if member.is_gone}):
            for node in lost:
                self._leave_out(node, "its agent has gone or is silent")
            return NodeLost(f"Lost node {some_of(lost)}.")
        error = _ERRORS.get(answer["error"], RunFailed)(answer["message"])
        if isinstance(error, RankError):
            can_be_spared = len(self._sound_nodes()) > self._nodes.least
            if reason := self._suspects.reason_to_leave_out(first.node, error, time.monotonic(), can_be_spared):
                self._leave_out(first.node, reason)
        return error

    def _leave_out(self, node: str, reason: str) -> None:
        self._left_out.add(node)
        name_left_out(self._config.run_dir, node, reason)

    def _living(self) -> list[Member]:
        return sorted((member for member in self._members.values() if not member.is_gone), key=lambda m: m.task)

    def _sound_nodes(self) -> list[str]:
        """Return the nodes that have all their agents, in the job's order."""
        agents = Counter(member.node for member in self._living())
        return [node for node, count in agents.items() if count == self._per_node and node not in self._left_out]

    def _order(self, member: Member, kind: str, **details: object) -> None:
        member.answer = None
        member.link.send(kind, **details)

    def _answer(self, member: Member) -> Message:
        return member.answer or {}

    def _await_answers(self, members: list[Member]) -> None:
        while not all(member.answer or member.is_gone for member in members):
            self._listen()

    def _listen(self, seconds: float = _TICK) -> None:
        """Take in messages until one is an answer, or none is left. Only then can an agent be called silent."""
        with suppress(queue.Empty):
            while self._take(*self._inbox.get(timeout=seconds)) == "beat" or not seconds:
                seconds = min(seconds, 0.001)
            return
        for member in self._living():
            if member.silence.seconds() > SILENT_SECONDS:
                member.is_gone = True
                member.link.hang_up()

    def _take(self, link: Link, message: Message) -> str:
        kind: str = message["kind"]
        if kind == "hello":
            self._members[link] = Member(link, message["node"], message["task"], message["local_rank"], message["port"])
            link.send("welcome", launch=self._launch)
        if member := self._members.get(link):
            member.silence = Stopwatch()
            member.port = message.get("port", member.port)
            if kind == "gone":
                member.is_gone = True
            elif kind in ("ended", "held", "stored"):
                member.answer = message
            # A notice that has reached only the agents must end the restarts too.
            if message.get("notices") and not self._notices.received:
                self._notices.received.append("a signal to an agent")
        return kind
