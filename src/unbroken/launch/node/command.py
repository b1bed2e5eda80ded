"""One node's life: start the agent, then follow whichever controller there is, or become it, until the run ends."""

import multiprocessing
import os
import random
import signal
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe

from unbroken import clock
from unbroken.clock import Silence, Stopwatch
from unbroken.config import Config
from unbroken.errors import RunFailed, UserError, summarise
from unbroken.launch.agent_pool import AgentPool, PoolOptions
from unbroken.launch.entry import count_gpus, rank_count, run_rank, start_method
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.launch.node.election import Election, Record
from unbroken.launch.node.network import own_address
from unbroken.launch.node.open_nodes import MINUTES_FOR_ANOTHER_TRY, OpenNodes
from unbroken.launch.remote_agent import Session
from unbroken.launch.rpc import LOOPBACK, Connection
from unbroken.processes import die_with
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.runs.run_dir import RunDir
from unbroken.storage import without_retries, writable_folder
from unbroken.tracking.console import warn

# Of an agent to its controller, or the other way round. A mistake costs only a restart, since the agent calls again.
SILENT_SECONDS = 4.0
# A controller whose record stands still for this long is dead.
_SECONDS_TO_TAKE_OVER = 2.5
# A node that differs from the last controller waits longer, so that one of the run's own nodes comes first.
_SECONDS_FOR_A_STRANGER = 20.0
# A controller that has too few nodes may be on the smaller side of a partition.
_SECONDS_TO_REPLACE_A_SHORT_ONE = 15.0
_SECONDS_TO_CONNECT = 1.0
_SECONDS_TO_WARN = 8.0
_SECONDS_BETWEEN_LOOKS = 0.5
# Whoever can read the run directory can try guesses against its records.
_SHORTEST_SECRET = 16
_LEAVES = Outcome.INTERRUPTED.exit_code


@dataclass(frozen=True)
class NodeOptions:
    """With a `port`, the controller listens there, and rank 0's store on the next."""

    nodes: NodeRange
    address: str | None = None
    nproc: int | None = None
    port: int = 0


def run_node(config: Config, options: NodeOptions, notices: Notices) -> int:
    """Return the run's exit code, or 75 if this node has been told to leave."""
    secret = os.environ.get("UNBROKEN_SECRET", "")
    if len(secret) < _SHORTEST_SECRET:
        problem = f"has fewer than {_SHORTEST_SECRET} characters" if secret else "is not set"
        raise UserError(f"UNBROKEN_SECRET {problem}. Give all nodes the same one, such as from `openssl rand -hex 32`.")
    notices.time_limit = config.resilience.time_limit_seconds
    address, interface = own_address(options.address or (LOOPBACK if options.nodes.most == 1 else None))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    node = Node(config, options, notices, Election.of(config, options.nodes, secret), address)
    return node.run()


class Node:
    def __init__(
        self, config: Config, options: NodeOptions, notices: Notices, election: Election, address: str
    ) -> None:
        self.config = config
        self.options = options
        self.notices = notices
        self.election = election
        self.address = address
        # A machine that is replaced may keep its name, and must not pass for the one that held the snapshots.
        self.name = f"{socket.gethostname()}-{uuid.uuid4().hex[:4]}"
        self._controller: OpenNodes | None = None
        self._controlling: threading.Thread | None = None
        self._silence = Silence()
        self._first_seen: tuple[int, int] | None = None
        self._has_seen_the_run_live = False
        self._out_of_reach: Stopwatch | None = None
        self._apart_from_a_short_one: Stopwatch | None = None
        self._with_a_stranger: Stopwatch | None = None
        self._warning = ""

    def run(self) -> int:
        # The agent is forked before any thread exists here, and forks the ranks in turn.
        self._pipe, agents_end = multiprocessing.Pipe()
        self._agent = multiprocessing.get_context("fork").Process(target=_be_the_agent, args=(self, agents_end))
        self._agent.start()
        agents_end.close()
        try:
            RunDir.of(self.config.run_dir).check_ours()
            writable_folder(self.config.run_dir, "run_dir")
            print(f"This is node {self.name}, at {self.address}.", flush=True)
            while (code := self._turn()) is None:
                time.sleep(random.uniform(0.5, 1.0) * _SECONDS_BETWEEN_LOOKS)
            return code
        finally:
            self.notices.received.append("this node's end")  # which makes a controller here resign
            self._agent.kill()
            self._agent.join()
            if self._controlling:
                self._controlling.join()

    def _turn(self) -> int | None:
        """Take one look at the election and act on it. Return an exit code if this node is done."""
        is_controlling = self._controlling is not None and self._controlling.is_alive()
        if self._controller and not is_controlling and self._controller.has_ended_the_run:
            return self._exit_code(self._controller.record)
        if self.notices.pending():
            if self._controlling:
                self._controlling.join()  # it may still need this node's agent, to save a snapshot
            print(f"Leaving because of {self.notices.received[0]}. The same command joins again.", flush=True)
            return _LEAVES
        if self._controller and is_controlling:
            return self._follow(self._controller.record)
        try:
            with without_retries():
                return self._answer(self.election.latest())
        except OSError as error:
            self._silence = Silence()  # the controller cannot write meanwhile either
            self._warn_once(f"Waiting for {self.election.folder}: {summarise(error)}")
            return None

    def _answer(self, record: Record | None) -> int | None:
        if record is None:
            self._stand(record)
            return None
        silent_for = self._silence.seconds(hash((record.term, record.beat)))
        if difference := self.election.difference(record):
            self._answer_a_stranger(record, difference, silent_for)
            return None
        self._with_a_stranger = None
        if record.state == "ended":
            if self._has_seen_the_run_live or (record.code == 0 and RunDir.of(self.config.run_dir).is_finished()):
                return self._exit_code(record)
            warn(f"{record.message} It goes on if enough nodes come within {MINUTES_FOR_ANOTHER_TRY} minutes.")
            self._stand(record)
            return None
        self._has_seen_the_run_live = True
        if record.state != "short":
            self._apart_from_a_short_one = None
        elif self._out_of_reach:
            self._apart_from_a_short_one = self._apart_from_a_short_one or Stopwatch()
        is_cut_off = _seconds(self._apart_from_a_short_one) > _SECONDS_TO_REPLACE_A_SHORT_ONE
        if record.state == "resigned" or silent_for > _SECONDS_TO_TAKE_OVER or is_cut_off:
            self._stand(record)
            return None
        return self._follow(record)

    def _answer_a_stranger(self, record: Record, difference: str, silent_for: float) -> None:
        """Yield to nodes that have trained and still live. With any others take turns, until one side is enough."""
        if record.state == "ended":
            if silent_for > _SECONDS_TO_TAKE_OVER:  # by then its own nodes have read that
                self._stand(record)
            return
        self._first_seen = self._first_seen or (record.term, record.beat)
        if record.has_run and record.state != "resigned" and self._first_seen != (record.term, record.beat):
            raise UserError(
                f"This node is refused, because it differs in {difference} from {record.node}, which is running "
                f"{self.config.run_dir}. Start it as the others were, or stop those first."
            )
        self._warn_once(f"This node differs in {difference} from {record.node}. It takes over unless that one trains.")
        self._with_a_stranger = self._with_a_stranger or Stopwatch()
        if self._with_a_stranger.seconds() > _SECONDS_FOR_A_STRANGER:
            self._stand(record)

    def _stand(self, after: Record | None) -> None:
        options = PoolOptions(self.election.secret, self.election.launch, self.options.port, SILENT_SECONDS)
        try:
            agents = AgentPool(self.address, options=options)
        except OSError as error:
            raise UserError(
                f"--port: cannot listen at {self.address}:{self.options.port}: {error.strerror}."
            ) from error
        record = None
        try:
            record = self.election.stand(after, self.name, agents.server.address)
        finally:
            if record is None:
                agents.server.close()
        if record is None:
            return
        print("This node is now the controller.", flush=True)
        self._has_seen_the_run_live = True
        self._out_of_reach = self._apart_from_a_short_one = self._with_a_stranger = self._first_seen = None
        self.notices.attempt_started = clock.now()
        self._controller = OpenNodes(self.config, self.notices, self.options.nodes, agents, self.election, record)
        self._controlling = threading.Thread(target=self._controller.control, name="controller", daemon=True)
        self._controlling.start()

    def _follow(self, record: Record) -> int | None:
        """Have the agent serve a controller, until that has gone or has dismissed it."""
        if self.name in record.excluded:
            raise RunFailed(
                f"This node has been left out of the run. `unbroken status {self.config.run_dir}` says why."
            )
        try:
            self._pipe.send(record.address)
            has_passed_it_on = False
            while not self._pipe.poll(0.1):
                if self.notices.pending() and not has_passed_it_on and self._agent.pid:
                    has_passed_it_on = True
                    os.kill(self._agent.pid, signal.SIGTERM)
            news = self._pipe.recv()
        except (EOFError, OSError):
            raise RunFailed("This node's agent has died.") from None
        if isinstance(news, UserError):
            raise news
        if isinstance(news, RunFailed):
            self._out_of_reach = self._out_of_reach or Stopwatch()
            if self._out_of_reach.seconds() > _SECONDS_TO_WARN:
                self._warn_once(str(news))
            return None
        self._out_of_reach = self._apart_from_a_short_one = None
        self.notices.received.extend(news)
        return None

    def _exit_code(self, record: Record) -> int:
        if record.code in (0, _LEAVES):
            print(record.message, flush=True)
            return record.code
        raise (UserError if record.code == 2 else RunFailed)(record.message)

    def _warn_once(self, message: str) -> None:
        if message != self._warning:
            self._warning = message
            warn(message)


def _seconds(stopwatch: Stopwatch | None) -> float:
    return stopwatch.seconds() if stopwatch else 0.0


def _be_the_agent(node: Node, pipe: Pipe) -> None:
    """Serve each controller whose address comes through the pipe. Answer with an error, or with any notices."""
    die_with(os.getppid())
    notices = node.notices  # this process's own copy, whose handlers it has inherited
    method = start_method()
    try:
        ranks = rank_count(node.options.nproc, count_gpus())
    except UserError as error:
        pipe.send(error)
        signal.pause()
        return
    from unbroken.launch.agent import Agent

    with Agent(run_rank, node.config, method, node.name, node.election.launch) as agent, suppress(EOFError):
        place = {"ranks": ranks, "since": time.time_ns()}
        store_port = node.options.port and node.options.port + 1
        while True:
            address = pipe.recv()
            try:
                link = Connection.to(address, node.election.secret, _SECONDS_TO_CONNECT, node.address)
            except (RunFailed, multiprocessing.AuthenticationError) as error:
                pipe.send(RunFailed(str(error)))
                continue
            session = Session(agent, link, notices, SILENT_SECONDS, store_port)
            session.introduce(node.name, place)
            session.obey()
            link.hang_up()
            pipe.send(notices.received)
