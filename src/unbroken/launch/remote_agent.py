"""An agent that does as the controller on another machine says, until it is dismissed."""

import os
import socket
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING

from unbroken.clock import Silence
from unbroken.config import Config
from unbroken.errors import RankError, RunFailed, UserError, summarise
from unbroken.launch.entry import run_rank, start_method
from unbroken.launch.rpc import ADDRESS, SECONDS_BETWEEN_BEATS, SECRET, Connection, Message
from unbroken.resilience.notices import Notices
from unbroken.resilience.repeat import repeating

if TYPE_CHECKING:
    from unbroken.launch.agent import Agent, Notice


# Freeing a few hundred GB of pinned memory takes half a minute. An agent that is held up for this long is lost.
_LONGEST_HOLD_UP = 600.0


class _Stopped(Exception):
    """The controller has stopped the ranks, or has gone."""


def serve(config: Config, notices: Notices, node: str, place: dict[str, int]) -> None:
    """Serve the controller that has started this process."""
    link = Connection.to(os.environ.pop(ADDRESS), os.environ.pop(SECRET))
    link.send("hello", node=node, port=_free_port(), place=place, is_starting=True)
    with ExitStack() as stack:
        # No thread may run when a rank is forked, so this one ends with the imports.
        with repeating(lambda: link.send("beat", is_starting=True), SECONDS_BETWEEN_BEATS, "beat"):
            method = start_method()
            from unbroken.launch.agent import Agent

            agent = stack.enter_context(Agent(run_rank, config, method, node, link.receive().get("launch")))
        Session(agent, link, notices).obey()


class Session:
    """An agent's time with one controller.

    Args:
        patience: For how many seconds the controller may be silent, if there is another to turn to.
        port: For the ranks' store, if this agent runs rank 0. By default it is any that is free.
    """

    def __init__(
        self, agent: "Agent", link: Connection, notices: Notices, patience: float | None = None, port: int = 0
    ) -> None:
        self._agent = agent
        self._link = link
        self._notices = notices
        self._patience = patience
        self._port = port
        self._heard = 0
        self._silence = Silence()
        self._beat_at = 0.0
        self._turns = 0

    def introduce(self, node: str, place: dict[str, int]) -> None:
        self._link.send("hello", node=node, port=self._port or _free_port(), place=place)

    def obey(self) -> None:
        while True:
            order = self._next_order(SECONDS_BETWEEN_BEATS)
            if order is None:
                continue
            if order["kind"] == "gone":
                return
            if order["kind"] == "start":
                ending = self._run(order) | {"notices": self._notices.received}
                self._link.send("ended", port=self._port or _free_port(), **ending)
            elif order["kind"] == "list":
                self._link.send("held", held=list(map(asdict, self._agent.memory.held())))
            elif order["kind"] == "store":
                self._link.send("stored", error=self._store(order))

    def _next_order(self, seconds: float) -> Message | None:
        self._turns += 1
        self._beat()
        while self._link.has_news(seconds):
            self._heard += 1
            message = self._link.receive()
            if message["kind"] not in ("welcome", "echo"):
                return message
            seconds = 0
        if self._patience and self._silence.seconds(self._heard) > self._patience:
            self._link.hang_up()
            return {"kind": "gone"}
        return None

    def _run(self, order: Message) -> Message:
        self._notices.job = (order["job"][0], order["job"][1])
        self._notices.attempt_started = order["began"]
        held_up = Silence()

        def beat_unless_stuck() -> None:
            if held_up.seconds(self._turns) < _LONGEST_HOLD_UP:
                self._beat()

        # Ending the ranks holds this thread up, and slow must not pass for lost.
        beating = repeating(beat_unless_stuck, SECONDS_BETWEEN_BEATS, "beat")
        try:
            outcome = self._agent.run(self._notices, order["environments"], each_tick=self._listen, meanwhile=beating)
        except _Stopped:
            return {"error": "RankError", "message": "Its ranks were stopped."}
        except (RankError, RunFailed, UserError) as error:
            return {"error": type(error).__name__, "message": str(error), "is_final": isinstance(error, UserError)}
        return {"outcome": outcome.value}

    def _listen(self) -> "Notice | None":
        order = self._next_order(0)
        if order is None:
            return None
        if "reason" not in order:
            raise _Stopped
        return order["kind"], order["reason"]

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at >= SECONDS_BETWEEN_BEATS / 2:
            self._beat_at = time.monotonic()
            self._link.send("beat", notices=self._notices.received, echo=bool(self._patience))

    def _store(self, order: Message) -> str | None:
        try:
            with repeating(self._beat, SECONDS_BETWEEN_BEATS, "beat"):
                self._agent.memory.store(order["folder"], order["slots"])
        except (OSError, RunFailed, UserError) as error:
            return summarise(error)
        return None


def _free_port() -> int:
    """Find a port for the ranks' store, in case this agent runs the next rank 0."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
