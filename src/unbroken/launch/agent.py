"""The process that outlives some ranks."""

import gc
import json
import math
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from unbroken.checkpoint import memory
from unbroken.config import Config
from unbroken.distributed import World, join, share_cores
from unbroken.errors import RankError, RunFailed, StorageError, Unhealthy, UserError, describe, without_secrets
from unbroken.launch.agent_pool import Crash, FailedCheck
from unbroken.launch.rendezvous import keep_to_loopback, world_here
from unbroken.processes import die_with
from unbroken.resilience.clouds import SECONDS_NEAR, watching_the_cloud
from unbroken.resilience.notices import SIGNALS, Notices, ignore_notices
from unbroken.resilience.repeat import repeating
from unbroken.resilience.sentinel import LAST_RESORT
from unbroken.resilience.watchdog import StepHeartbeat
from unbroken.runs.outcome import Outcome
from unbroken.runs.recorder import OnStep
from unbroken.storage.retries import is_full
from unbroken.tracking.console import forgiving_console
from unbroken.training.checkpoints import AgentHandle

# Carries JSON between an agent and its ranks in a file, so that a writer never waits for a slow reader.


def append(file: Path, entry: Any) -> None:
    with file.open("a") as lines:
        lines.write(json.dumps(entry) + "\n")


class StepQueue:
    def __init__(self, file: Path, take: Callable[[Any], None]) -> None:
        self.file = file
        self._take = take
        self._offset = 0

    def deliver(self, seconds: float = math.inf) -> None:
        """Call `take` with each whole line that is new, but start no call after `seconds`."""
        deadline = time.monotonic() + seconds
        with self.file.open("rb") as lines:
            lines.seek(self._offset)
            for line in lines:
                if not line.endswith(b"\n") or time.monotonic() > deadline:
                    return
                self._offset += len(line)
                self._take(json.loads(line))


# The process that outlives some ranks: it starts, warns and watches them, and holds their snapshots and spares.
# It hears signals, the time limit and a cloud's notices itself. It can save a snapshot for stuck ranks only if the
# machine outlasts the notice by the wait that their heartbeat allows, and a save.


StartMethod = Literal["fork", "spawn"]
# What the ranks are to do, which is to `leave` or to `save` and go on, and why.
Notice = tuple[str, str]
RankMain = Callable[[Config, Notices, AbstractContextManager[World], OnStep | None, AgentHandle], Outcome]

# The spares' imports would slow the ranks' own start.
SECONDS_BEFORE_SPARES = 30.0
_TICK = 0.02
_SECONDS_BETWEEN_LOOKS = 0.1
_DEVICES = "CUDA_VISIBLE_DEVICES"
# A rank's exit codes for trouble of its own. Any other may be the result of another rank's.
_UNFIT = 69
_CRASHED = 70


@dataclass(frozen=True)
class _WorkerSpec:
    """What a waiting process needs to become a rank.

    Attributes:
        steps: The queue of each step's metrics, so that the caller's `on_step` need not be picklable.
        mail: The queue of notices other than the signals that the agent gets.
    """

    main: RankMain
    config: Config
    job: tuple[str, int] | None
    times: tuple[float, float]
    agent_handles: list[AgentHandle]
    store: str
    steps: Path | None
    mail: Path
    environments: list[dict[str, str]]


class Agent:
    """Runs ranks on this machine, as often as it is asked to. It is a context manager.

    Args:
        main: What each rank's process calls.
        method: Forked ranks share this process's imports. Spawned ones make their own, so spares do that ahead.
        launch: The name of the command that has started this agent, if it has started others too.
    """

    def __init__(
        self, main: RankMain, config: Config, method: StartMethod, node: str, launch: str | None = None
    ) -> None:
        self.memory = memory.NodeMemory(launch or uuid.uuid4().hex[:8], node)
        self._main = main
        self._config = config
        self._method = method
        self._spares: _Processes | None = None

    def __enter__(self) -> "Agent":
        if self._method == "fork":
            _import_ahead(self._config)
        return self

    def __exit__(self, *_: object) -> None:
        if self._spares:
            self._spares.end()
        self.memory.close()

    def held(self) -> list[list[memory.Held]]:
        return [self.memory.held()]

    def store(self, folder: str, slots: list[list[str]]) -> None:
        self.memory.store(folder, slots[0])

    def run(
        self,
        notices: Notices,
        environments: list[dict[str, str]],
        on_step: OnStep | None = None,
        each_tick: Callable[[], Notice | None] = lambda: None,
        meanwhile: AbstractContextManager[object] | None = None,
    ) -> Outcome:
        """Start the ranks and wait for their outcome.

        Raises `RankError` if a rank crashed or hung, and otherwise whatever all ranks raised.

        Args:
            environments: For each rank, RANK and the other variables that torch reads. The numbers have no gaps.
                Without RANK, these ranks are all there are.
            each_tick: Is called many times a second, and may return a notice. If it raises, the ranks are killed.
            meanwhile: Is entered once the ranks have been forked, and left once they have ended.
        """
        notices.time_limit = self._config.resilience.time_limit_seconds  # a stuck rank would not see it
        ranks = len(environments)
        if _DEVICES in environments[0]:  # CUDA reads it once, which may be as a spare does its imports
            os.environ[_DEVICES] = environments[0][_DEVICES]
        with ExitStack() as stack:
            store, steps, mail, *signs = (stack.enter_context(_nameless_file()) for _ in range(3 + ranks))
            queue = StepQueue(Path(steps), on_step) if on_step else None
            if queue:
                stack.callback(queue.deliver)
            processes = self._take_spares(ranks)
            stack.enter_context(meanwhile or nullcontext())
            stack.callback(processes.end)
            agent_handles = list(map(AgentHandle, self.memory.slots(ranks), signs))
            times = (notices.job_started, notices.attempt_started)
            steps_file = queue.file if queue else None
            order = _WorkerSpec(
                self._main, self._config, notices.job, times, agent_handles, store, steps_file, Path(mail), environments
            )
            processes.become(order)
            watch = _Watch(processes, order, signs, notices)
            stack.enter_context(watching_the_cloud(self._config.resilience, partial(watch.tell, "save")))
            began = time.monotonic()
            while (result := watch.look()) is None:
                if self._method == "spawn" and not self._spares and time.monotonic() - began > SECONDS_BEFORE_SPARES:
                    self._spares = _Processes(ranks, self._method)
                if queue:
                    queue.deliver(_TICK)  # a backlog must not hold up a notice
                if notice := each_tick():
                    watch.tell(*notice)
                time.sleep(_TICK)
        if isinstance(result, Exception):
            raise result
        return result

    def _take_spares(self, ranks: int) -> "_Processes":
        spares = self._spares
        self._spares = None
        if spares and spares.can_become(ranks):
            return spares
        if spares:
            spares.end()
        return _Processes(ranks, self._method)


class _Processes:
    """Processes under torch elastic that do their imports, touch no GPU, and wait for an order to become ranks."""

    def __init__(self, count: int, method: StartMethod) -> None:
        self._count = count
        self._devices = os.environ.get(_DEVICES)
        self._files = ExitStack()
        self._order = self._files.enter_context(_nameless_file())
        no_logs = DefaultLogsSpecs(os.devnull)  # a killed agent would leave their folder behind
        multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock our signals
        # Elastic would answer a signal by killing the ranks, which need their time to save.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
        arguments = {number: (self._order, number, os.getpid()) for number in range(count)}
        environments: dict[int, dict[str, str]] = {number: {} for number in arguments}
        # A rank inherits the mask, so a signal that comes while it starts waits for its handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            self.context = start_processes("rank", _await_order, arguments, environments, no_logs, start_method=method)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def can_become(self, ranks: int) -> bool:
        return len(self.living()) == self._count == ranks and self._devices == os.environ.get(_DEVICES)

    def become(self, order: _WorkerSpec) -> None:
        memory.publish(self._order, 0, pickle.dumps(order).hex().encode())

    def living(self) -> list[int]:
        children = {child.pid for child in multiprocessing.active_children()}
        return [pid for pid in self.context.pids().values() if pid in children]

    def end(self) -> None:
        with self._files:
            living = self.living()
            for pid in living:
                os.kill(pid, signal.SIGKILL)
            for pid in living:  # or elastic would warn of each
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            self.context.close(signal.SIGKILL)


class _Watch:
    """Looks after running ranks."""

    def __init__(self, processes: _Processes, order: _WorkerSpec, signs: list[str], notices: Notices) -> None:
        self._processes = processes
        self._mail = order.mail
        self._first = int(order.environments[0].get("RANK", 0))
        self._pids = {self._first + number: pid for number, pid in processes.context.pids().items()}
        self._signs = list(map(StepHeartbeat, signs))
        self._notices = notices
        self._limit = order.config.resilience.hang_seconds
        self._stopped_for = 0.0
        self._must_leave = False
        self._warned_at = -math.inf

    def look(self) -> Outcome | Exception | None:
        """Return what the ranks have answered, or None while they run."""
        # No rank exits before all have answered. Elastic would give the survivors of one that did 30 seconds.
        for rank, pid in self._pids.items():
            if ended := _status(pid, os.WEXITED):
                raise _failure(rank, ended)
        if result := self._processes.context.wait(0):
            if result.failures:
                raise RankError(f"Rank {self._first + min(result.failures)} failed.")
            return result.return_values[0]
        if self._notices.pending() and not self._must_leave:
            self._pass_on(self._notices.received[0])
        is_urgent = self._must_leave or time.monotonic() - self._warned_at < SECONDS_NEAR
        if is_urgent and any(sign.is_stuck() for sign in self._signs):
            raise RankError("The ranks are stuck.")
        # A stopped process has no watchdog, and the others' may be off while they wait for it.
        stopped = [rank for rank, pid in self._pids.items() if _status(pid, os.WSTOPPED)]
        self._stopped_for = self._stopped_for + _TICK if stopped else 0.0
        if self._limit and self._stopped_for > 2 * self._limit + 2:
            raise RankError(f"Rank {stopped[0]} has been stopped for longer than resilience.hang_seconds.")
        return None

    def tell(self, kind: str, reason: str) -> None:
        append(self._mail, (kind, reason))
        if kind == "leave":
            self._must_leave = True
        else:
            self._warned_at = time.monotonic()

    def _pass_on(self, reason: str) -> None:
        if reason not in signal.Signals.__members__:
            self.tell("leave", reason)
            return
        self._must_leave = True
        for pid in self._processes.living():
            os.kill(pid, signal.SIGUSR1 if reason == "SIGUSR1" else signal.SIGTERM)


def _failure(rank: int, ended: os.waitid_result) -> RankError:
    """Return the error for a rank that has ended without an answer."""
    if ended.si_code != os.CLD_EXITED:
        return _killed(rank, ended.si_status)
    if ended.si_status == _UNFIT:
        failure = FailedCheck(f"Rank {rank} failed the check of its machine.")
        failure.rank = rank
        return failure
    if ended.si_status == _CRASHED:
        return Crash(f"Rank {rank} failed.")
    return RankError(f"Rank {rank} failed.")


def _killed(rank: int, number: int) -> RankError:
    if number == LAST_RESORT:  # like any hang, it may be another node's fault
        return RankError(f"Rank {rank} has hung. Its stacks are above.")
    names = {known.value: known.name for known in signal.Signals}  # most real-time signals have none
    name = names.get(number, f"signal {number}")
    return Crash(f"Rank {rank} was killed by {name}.")


def _status(pid: int, change: int) -> os.waitid_result | None:
    """Return a child's exit or stop, and leave it in place for elastic to collect."""
    try:
        return os.waitid(os.P_PID, pid, change | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # collected already
        return None


@contextmanager
def _nameless_file() -> Iterator[str]:
    with open(memory.nameless_file(), "rb") as file:
        yield memory.path_of(file.fileno())


def _import_ahead(config: Config) -> None:
    """Do once, before the first fork, what every rank of every restart would otherwise wait for."""
    import_module("unbroken.training.attempt")
    if config.engine.name == "deepspeed" and find_spec("deepspeed"):
        from unbroken.engines import zero_engine

        zero_engine()
    if config.model.lora or config.model.adapter:
        import_module("unbroken.models.lora.adapter")
    get_checkpoint_conversion_mapping("legacy")
    gc.freeze()  # or each rank's collector would walk, and so copy, all that has been imported


def _await_order(file: str, number: int, agent: int) -> Outcome | Exception:
    die_with(agent)
    import_module("unbroken.training.attempt")
    get_checkpoint_conversion_mapping("legacy")
    while not (record := memory.read_record(file)):
        time.sleep(_TICK)
    order: _WorkerSpec = pickle.loads(bytes.fromhex(record))
    notices = Notices(*order.times).listen()
    notices.job = order.job
    forgiving_console()
    try:
        with repeating(StepQueue(order.mail, partial(_post, notices)).deliver, _SECONDS_BETWEEN_LOOKS, "mail"):
            return _be_a_rank(order, number, notices)
    except (UserError, RunFailed) as error:
        return error
    except Exception as error:
        _report_and_exit(error, int(order.environments[number].get("RANK", number)))
    finally:
        ignore_notices()


def _post(notices: Notices, notice: Notice) -> None:
    kind, reason = notice
    if kind == "save":
        notices.warn(reason)
    elif reason not in notices.received:
        notices.received.append(reason)


def _be_a_rank(order: _WorkerSpec, number: int, notices: Notices) -> Outcome:
    on_step = partial(append, order.steps) if order.steps else None
    handle = order.agent_handles[number]
    environment = order.environments[number]
    if "RANK" in environment:
        os.environ.update(environment)
        return order.main(order.config, notices, world_here(launched=True), on_step, handle)
    ranks = len(order.agent_handles)
    keep_to_loopback()
    share_cores(ranks)
    joining = join(number, ranks, number, dist.FileStore(order.store, -1))
    return order.main(order.config, notices, joining, on_step, handle)


def _report_and_exit(error: Exception, rank: int) -> NoReturn:
    if isinstance(error, Unhealthy):
        print(f"Rank {rank}: {error}", file=sys.stderr, flush=True)
        os._exit(_UNFIT)
    # A rank whose peer has died fails too. Waiting lets the agent end it before it adds its own traceback.
    time.sleep(5 if isinstance(error, RankError) and not error.__cause__ else 0.2)
    report = traceback.format_exc()
    if isinstance(error, OSError) and (isinstance(error, StorageError) or is_full(error)):
        report = describe(error)
    print(f"Rank {rank}: {without_secrets(report)}", file=sys.stderr, flush=True)
    os._exit(1 if isinstance(error, RankError | OSError) else _CRASHED)
