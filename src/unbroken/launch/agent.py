"""The process that outlives some ranks: it starts, warns and watches them, and holds their snapshots and spares."""

import gc
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from unbroken.checkpoint import memory
from unbroken.config import Config
from unbroken.distributed import share_cores
from unbroken.errors import RankError, RunFailed, StorageError, Unfit, UserError, describe, without_secrets
from unbroken.launch.rank import keep_to_loopback, run_here, run_rank, store_kept_to_loopback
from unbroken.launch.step_feed import StepFeed, append_step
from unbroken.launch.suspects import Crash, FailedCheck
from unbroken.processes import die_with
from unbroken.resilience.notices import SIGNALS, Notices, ignore_notices
from unbroken.resilience.step_sign import StepSign
from unbroken.runs.outcome import Outcome
from unbroken.runs.recorder import OnStep
from unbroken.storage.retries import is_full
from unbroken.tracking.console import forgiving_console
from unbroken.training.protection import Lodging

StartMethod = Literal["fork", "spawn"]

# The spares' imports would slow the ranks' own start.
SECONDS_BEFORE_SPARES = 30.0
_TICK = 0.02
# A rank's exit codes for trouble of its own. Any other may be the result of another rank's.
_UNFIT = 69
_CRASHED = 70


@dataclass(frozen=True)
class _Order:
    """What a waiting process needs to become a rank. With no `environment`, the agent's ranks are all there are."""

    config: Config
    job: tuple[str, int] | None
    times: tuple[float, float]
    lodgings: list[Lodging]
    store: str
    feed: Path | None
    environment: dict[str, str] = field(default_factory=dict)


class Agent:
    """Runs `ranks` ranks on this machine, as often as it is asked to. It is a context manager.

    Args:
        method: Forked ranks share this process's imports. Spawned ones make their own, so spares do that ahead.
        launch: The name of the command that has started this agent, if it has started others too.
    """

    def __init__(self, config: Config, ranks: int, method: StartMethod, node: str, launch: str | None = None) -> None:
        self.memory = memory.NodeMemory(launch or uuid.uuid4().hex[:8], node)
        self._config = config
        self._ranks = ranks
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
        on_step: OnStep | None = None,
        environment: dict[str, str] | None = None,
        each_tick: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """Start the ranks and wait for their outcome.

        Raises `RankError` if a rank crashed or hung, and otherwise whatever all ranks raised.

        Args:
            environment: For an agent of one rank among others: RANK and the other variables that torch reads.
            each_tick: Is called many times a second. If it raises, the ranks are killed.
        """
        notices.time_limit = self._config.resilience.time_limit_seconds  # a stuck rank would not see it
        with ExitStack() as stack:
            store, steps, *signs = (stack.enter_context(_nameless_file()) for _ in range(2 + self._ranks))
            feed = StepFeed(Path(steps), on_step) if on_step else None
            if feed:
                stack.callback(feed.deliver)
            processes = self._take_spares()
            stack.callback(processes.end)
            lodgings = list(map(Lodging, self.memory.slots(self._ranks), signs))
            times = (notices.job_started, notices.attempt_started)
            environment = environment or {}
            feed_file = feed.file if feed else None
            processes.become(_Order(self._config, notices.job, times, lodgings, store, feed_file, environment))
            watch = _Watch(processes, int(environment.get("RANK", 0)), signs, notices, self._config)
            began = time.monotonic()
            while (result := watch.look()) is None:
                if self._method == "spawn" and not self._spares and time.monotonic() - began > SECONDS_BEFORE_SPARES:
                    self._spares = _Processes(self._ranks, self._method)
                if feed:
                    feed.deliver(_TICK)  # a backlog must not hold up a notice
                each_tick()
                time.sleep(_TICK)
        if isinstance(result, Exception):
            raise result
        return result

    def _take_spares(self) -> "_Processes":
        spares = self._spares
        self._spares = None
        if spares and len(spares.living()) == self._ranks:
            return spares
        if spares:
            spares.end()
        return _Processes(self._ranks, self._method)


class _Processes:
    """Processes under torch elastic that do their imports, touch no GPU, and wait for an order to become ranks."""

    def __init__(self, count: int, method: StartMethod) -> None:
        self._files = ExitStack()
        self._order = self._files.enter_context(_nameless_file())
        logs = self._files.enter_context(tempfile.TemporaryDirectory(prefix="unbroken-"))
        multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock our signals
        # Elastic would answer a signal by killing the ranks, which need their time to save.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
        arguments = {number: (self._order, number, os.getpid()) for number in range(count)}
        environments: dict[int, dict[str, str]] = {number: {} for number in arguments}
        # A rank inherits the mask, so a signal that comes while it starts waits for its handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            self.context = start_processes(
                "rank", _await_order, arguments, environments, DefaultLogsSpecs(logs), start_method=method
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def become(self, order: _Order) -> None:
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
    """Looks after running ranks, the first of which has the number `first`."""

    def __init__(self, processes: _Processes, first: int, signs: list[str], notices: Notices, config: Config) -> None:
        self._processes = processes
        self._first = first
        self._pids = {first + number: pid for number, pid in processes.context.pids().items()}
        self._signs = list(map(StepSign, signs))
        self._notices = notices
        self._limit = config.resilience.hang_seconds
        self._stopped_for = 0.0
        self._has_told = False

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
        if self._notices.pending():
            self._pass_the_notice_on()
        # A stopped process has no watchdog, and the others' may be off while they wait for it.
        stopped = [rank for rank, pid in self._pids.items() if _status(pid, os.WSTOPPED)]
        self._stopped_for = self._stopped_for + _TICK if stopped else 0.0
        if self._limit and self._stopped_for > 2 * self._limit + 2:
            raise RankError(f"Rank {stopped[0]} has been stopped for longer than resilience.hang_seconds.")
        return None

    def _pass_the_notice_on(self) -> None:
        if not self._has_told:
            self._has_told = True
            number = signal.SIGUSR1 if self._notices.received[0] == "SIGUSR1" else signal.SIGTERM
            for pid in self._processes.living():
                os.kill(pid, number)
        if any(sign.is_stuck() for sign in self._signs):
            raise RankError("The ranks are stuck.")


def _failure(rank: int, ended: os.waitid_result) -> RankError:
    if ended.si_code != os.CLD_EXITED:
        return Crash(f"Rank {rank} was killed by {signal.Signals(ended.si_status).name}.")
    if ended.si_status == _UNFIT:
        return FailedCheck(f"Rank {rank} failed the check of its machine.")
    if ended.si_status == _CRASHED:
        return Crash(f"Rank {rank} failed.")
    return RankError(f"Rank {rank} failed.")


def _status(pid: int, change: int) -> os.waitid_result | None:
    """A child's exit or stop, left in place for elastic to collect."""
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
    if config.engine.name == "deepspeed" and find_spec("deepspeed"):
        import_module("unbroken.engines.zero")
    if config.model.lora or config.model.adapter:
        import_module("unbroken.models.adaptation")
    get_checkpoint_conversion_mapping("legacy")
    gc.freeze()  # or each rank's collector would walk, and so copy, all that has been imported


def _await_order(file: str, number: int, agent: int) -> Outcome | Exception:
    die_with(agent)
    get_checkpoint_conversion_mapping("legacy")
    while not (record := memory.read_record(file)):
        time.sleep(_TICK)
    order: _Order = pickle.loads(bytes.fromhex(record))
    notices = Notices(*order.times).listen()
    notices.job = order.job
    forgiving_console()
    try:
        return _be_a_rank(order, number, notices)
    except (UserError, RunFailed) as error:
        return error
    except Exception as error:
        _report_and_exit(error, int(order.environment.get("RANK", number)))
    finally:
        ignore_notices()


def _be_a_rank(order: _Order, number: int, notices: Notices) -> Outcome:
    on_step = partial(append_step, order.feed) if order.feed else None
    lodging = order.lodgings[number]
    if order.environment:
        os.environ.update(order.environment)
        with store_kept_to_loopback():
            return run_here(order.config, notices, True, on_step, lodging)
    ranks = len(order.lodgings)
    keep_to_loopback()
    share_cores(ranks)
    return run_rank(order.config, notices, dist.FileStore(order.store, -1), number, ranks, number, on_step, lodging)


def _report_and_exit(error: Exception, rank: int) -> NoReturn:
    if isinstance(error, Unfit):
        print(f"Rank {rank}: {error}", file=sys.stderr, flush=True)
        os._exit(_UNFIT)
    # A rank whose peer has died fails too. Waiting lets the agent end it before it adds its own traceback.
    time.sleep(5 if isinstance(error, RankError) and not error.__cause__ else 0.2)
    report = traceback.format_exc()
    if isinstance(error, OSError) and (isinstance(error, StorageError) or is_full(error)):
        report = describe(error)
    print(f"Rank {rank}: {without_secrets(report)}", file=sys.stderr, flush=True)
    os._exit(1 if isinstance(error, RankError | OSError) else _CRASHED)
