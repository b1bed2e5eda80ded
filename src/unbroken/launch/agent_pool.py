"""The controller's view of its agents on other machines: it gives them orders, and finds those that have gone."""

import queue
import secrets
import signal
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from unbroken.checkpoint.memory import Held
from unbroken.clock import Silence
from unbroken.errors import Outage, RankError, RunFailed, UserError
from unbroken.launch.rpc import ADDRESS, SECRET, Connection, Message, RpcServer
from unbroken.runs.outcome import Outcome

SILENT_SECONDS = 15.0
# A cold import of torch holds Python's lock for long stretches, in which an agent cannot beat.
_SILENT_SECONDS_WHILE_STARTING = 600.0
_TICK = 0.1


class Crash(RankError):
    """A rank has died of trouble that was its own, and so may be its node's."""


class FailedCheck(RankError):
    """A rank's device has computed wrongly, at the start or in a step. Only its own agent knows the `rank`."""

    rank = 0


class NodeLost(RankError):
    """A node has gone. That spends no budget, since there are only so many."""


_ERRORS = {kind.__name__: kind for kind in (Crash, FailedCheck, RankError, Outage)}


@dataclass(eq=False)
class RemoteAgent:
    """One agent.

    Attributes:
        place: The numbers by which the controller tells it from others.
        port: A free port on its node.
        answer: Its reply to the last order, or nothing yet.
        notices: Those that have reached it directly.
    """

    link: Connection
    node: str
    place: dict[str, int]
    port: int
    messages: int = 0
    silence: Silence = field(default_factory=Silence)
    answer: Message = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    is_starting: bool = False
    is_gone: bool = False

    @property
    def was_signalled(self) -> bool:
        return any(notice in signal.Signals.__members__ for notice in self.notices)


@dataclass(frozen=True)
class PoolOptions:
    """What a pool's agents must agree on. By default it is new, and they learn it from the pool.

    Attributes:
        launch: The name under which they hold snapshots.
        silent_seconds: For how long one may be silent, if not for the usual time.
    """

    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    launch: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    port: int = 0
    silent_seconds: float | None = None


@dataclass(frozen=True)
class Failure:
    """How an attempt has failed: its first `error`, the `node` of that, and the nodes whose agents were `lost`."""

    error: Exception
    node: str
    lost: list[str]


class AgentPool:
    """The agents that have called `address`, given `environment`. All methods are for one thread.

    Args:
        on_notice: Is called for as long as an agent has a notice.
    """

    def __init__(
        self, address: str, on_notice: Callable[[], None] = lambda: None, options: PoolOptions | None = None
    ) -> None:
        self._on_notice = on_notice
        self._options = options = options or PoolOptions()
        self._inbox: queue.Queue[tuple[Connection, Message]] = queue.Queue()
        self._agents: dict[Connection, RemoteAgent] = {}
        self._listed: list[RemoteAgent] = []
        self.server = RpcServer(address, options.secret, lambda *news: self._inbox.put(news), options.port)
        self.environment = {ADDRESS: self.server.address, SECRET: options.secret}

    @property
    def callers(self) -> int:
        return len(self._agents)

    def living(self) -> list[RemoteAgent]:
        return [agent for agent in self._agents.values() if not agent.is_gone]

    def run(
        self,
        ranks: dict[RemoteAgent, list[dict[str, str]]],
        job: tuple[str, int],
        began: float,
        each_tick: Callable[[], None] = lambda: None,
    ) -> Outcome | Failure:
        """Have each agent start a rank for each of its environments, and return once all ranks have ended."""
        agents = list(ranks)
        for agent, environments in ranks.items():
            self._order(agent, "start", environments=environments, job=job, began=began)
        try:
            while not (failed := list(filter(_has_failed, agents))) and not all(each.answer for each in agents):
                each_tick()
                self.listen()
        finally:
            for agent in agents:
                agent.link.send("stop")
            self._await_answers(agents)
        if not failed:
            return Outcome(agents[0].answer["outcome"])
        lost = sorted({agent.node for agent in agents if agent.is_gone})
        return Failure(_error(failed[0]), failed[0].node, lost)

    def tell(self, kind: str, reason: str) -> None:
        """Pass a notice to the ranks that are running: to `leave`, or to `save` and go on."""
        for agent in self.living():
            agent.link.send(kind, reason=reason)

    def held(self) -> list[list[Held]]:
        self._listed = self.living()
        for agent in self._listed:
            self._order(agent, "list")
        self._await_answers(self._listed)
        return [[Held(**held) for held in agent.answer.get("held", [])] for agent in self._listed]

    def store(self, folder: str, slots: list[list[str]]) -> None:
        writers = [(agent, own) for agent, own in zip(self._listed, slots, strict=True) if own]
        for agent, own in writers:
            self._order(agent, "store", folder=folder, slots=own)
        self._await_answers([agent for agent, _ in writers])
        for agent, _ in writers:
            if error := agent.answer.get("error", "it has gone"):
                raise RunFailed(f"Node {agent.node} cannot write its part: {error}")

    def dismiss(self, agent: RemoteAgent) -> None:
        agent.is_gone = True
        agent.link.hang_up()

    def dismiss_all(self) -> None:
        self.listen(0)
        for agent in self._agents.values():
            self.dismiss(agent)

    def listen(self, seconds: float = _TICK) -> None:
        """Take in messages until one is an answer, or none is left. Only then can an agent be called silent."""
        with suppress(queue.Empty):
            while self._take(*self._inbox.get(timeout=seconds)) == "beat" or not seconds:
                seconds = min(seconds, 0.001)
            return
        for agent in self.living():
            allowed = self._options.silent_seconds or SILENT_SECONDS
            if agent.is_starting:
                allowed = _SILENT_SECONDS_WHILE_STARTING
            if agent.silence.seconds(agent.messages) > allowed:
                self.dismiss(agent)

    def _order(self, agent: RemoteAgent, kind: str, **details: object) -> None:
        agent.answer = {}
        agent.link.send(kind, **details)

    def _await_answers(self, agents: list[RemoteAgent]) -> None:
        while not all(agent.answer or agent.is_gone for agent in agents):
            self.listen()

    def _take(self, link: Connection, message: Message) -> str:
        kind: str = message["kind"]
        if kind == "hello":
            for earlier in self.living():  # it has lost its line and called again
                if (earlier.node, earlier.place) == (message["node"], message["place"]):
                    self.dismiss(earlier)
            self._agents[link] = RemoteAgent(link, message["node"], message["place"], message["port"])
            link.send("welcome", launch=self._options.launch)
        if agent := self._agents.get(link):
            agent.messages += 1
            agent.is_starting = message.get("is_starting", False)
            agent.port = message.get("port", agent.port)
            agent.notices = message.get("notices", agent.notices)
            if kind == "gone":
                agent.is_gone = True
            elif kind in ("ended", "held", "stored"):
                agent.answer = message
            if agent.notices:
                self._on_notice()
        return kind


def _has_failed(agent: RemoteAgent) -> bool:
    return "error" in agent.answer or (agent.is_gone and not agent.answer)


def _error(agent: RemoteAgent) -> Exception:
    answer = agent.answer
    if not answer:
        return Crash(f"The agent on {agent.node} has gone or is silent.")
    if answer.get("is_final"):
        return UserError(answer["message"])
    return _ERRORS.get(answer["error"], RunFailed)(answer["message"])
