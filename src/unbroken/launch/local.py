"""One group of ranks on this machine, under torch elastic: started, told of notices, watched, and never left behind."""

import gc
import multiprocessing.resource_tracker
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from unbroken.config import Config
from unbroken.distributed import share_cores
from unbroken.errors import RankError, RunFailed, StorageError, UserError, describe, without_secrets
from unbroken.launch.rank import keep_to_loopback, run_rank
from unbroken.launch.slurm import task
from unbroken.launch.step_feed import StepFeed, append_step
from unbroken.processes import die_with
from unbroken.resilience.notices import SIGNALS, Notices, ignore_notices
from unbroken.runs.outcome import Outcome
from unbroken.runs.recorder import OnStep
from unbroken.storage.retries import is_full
from unbroken.tracking.console import forgiving_console

StartMethod = Literal["fork", "spawn"]

_TICK = 0.02


@dataclass(frozen=True)
class Group:
    config: Config
    ranks: int
    method: StartMethod

    def warm_up(self) -> None:
        """Do once, before the first fork, what every rank of every restart would otherwise wait for."""
        if self.method != "fork":
            return
        if self.config.engine.name == "deepspeed" and find_spec("deepspeed"):
            import_module("unbroken.engines.zero")
        if self.config.model.lora or self.config.model.adapter:
            import_module("unbroken.models.adaptation")
        get_checkpoint_conversion_mapping("legacy")
        gc.freeze()  # or each rank's collector would walk, and so copy, all that has been imported

    def run(self, notices: Notices, on_step: OnStep | None = None) -> Outcome:
        """Start the ranks and wait for their outcome.

        Raises `RankError` if a rank crashed or hung, and otherwise whatever all ranks raised.
        """
        with (
            tempfile.TemporaryDirectory(prefix="unbroken-") as logs,
            _nameless_file() as store,
            _nameless_file() as steps,
        ):
            feed = StepFeed(steps, on_step) if on_step else None
            context = self._start(logs, store, notices, feed.file if feed else None)
            try:
                result = self._watch(context, notices, feed)
            finally:
                for pid in _living(context):
                    os.kill(pid, signal.SIGKILL)
                context.close(signal.SIGKILL)
                if feed:
                    feed.deliver()
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self, logs: str, store: Path, notices: Notices, feed: Path | None) -> PContext:
        multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock our signals
        # Elastic would answer a signal by killing the ranks, which need their time to save.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
        times = (notices.job_started, notices.attempt_started)
        arguments = {rank: (self, str(store), rank, os.getpid(), times, feed) for rank in range(self.ranks)}
        environments: dict[int, dict[str, str]] = {rank: {} for rank in arguments}
        # A rank inherits the mask, so a signal that comes while it starts waits for its handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            return start_processes(
                "rank", _rank, arguments, environments, DefaultLogsSpecs(logs), start_method=self.method
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _watch(self, context: PContext, notices: Notices, feed: StepFeed | None) -> Outcome | Exception:
        limit = self.config.resilience.hang_seconds
        stopped_for = 0.0
        told = False
        while True:
            # No rank exits before all have answered. Elastic would give the survivors of one that did 30 seconds.
            for rank, pid in context.pids().items():
                if ended := _status(pid, os.WEXITED):
                    killed = ended.si_code != os.CLD_EXITED
                    how = f"was killed by {signal.Signals(ended.si_status).name}" if killed else "failed"
                    raise RankError(f"Rank {rank} {how}.")
            if result := context.wait(0):
                if result.failures:
                    raise RankError(f"Rank {min(result.failures)} failed.")
                return result.return_values[0]
            if notices.pending() and not told:
                told = True
                for pid in _living(context):
                    os.kill(pid, signal.SIGTERM)
            # A stopped process has no watchdog, and the others' may be off while they wait for it.
            stopped = [rank for rank, pid in context.pids().items() if _status(pid, os.WSTOPPED)]
            stopped_for = stopped_for + _TICK if stopped else 0.0
            if limit and stopped_for > 2 * limit + 2:
                raise RankError(f"Rank {stopped[0]} has been stopped for longer than resilience.hang_seconds.")
            if feed:
                feed.deliver(_TICK)  # a backlog must not hold up a notice
            time.sleep(_TICK)


@contextmanager
def _nameless_file() -> Iterator[Path]:
    """A file in memory that this user's processes can open, and that no cleaning of TMPDIR can take away."""
    with open(os.memfd_create("unbroken"), "rb") as file:
        os.fchmod(file.fileno(), 0o600)
        yield Path(f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}")


def _status(pid: int, change: int) -> os.waitid_result | None:
    """A child's exit or stop, left in place for elastic to collect."""
    try:
        return os.waitid(os.P_PID, pid, change | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # collected already
        return None


def _living(context: PContext) -> list[int]:
    children = {child.pid for child in multiprocessing.active_children()}
    return [pid for pid in context.pids().values() if pid in children]


def _rank(
    group: Group, store: str, rank: int, launcher: int, times: tuple[float, float], feed: Path | None
) -> Outcome | Exception:
    die_with(launcher)
    notices = Notices(*times).listen()
    forgiving_console()
    notices.job = task.job()
    keep_to_loopback()
    share_cores(group.ranks)
    on_step = partial(append_step, feed) if feed else None
    try:
        return run_rank(group.config, notices, dist.FileStore(store, -1), rank, group.ranks, rank, on_step)
    except (UserError, RunFailed) as error:
        return error
    except Exception as error:
        # A rank whose peer has died fails too. Waiting lets the launcher end it before it adds its own traceback.
        time.sleep(5 if isinstance(error, RankError) and not error.__cause__ else 0.2)
        report = traceback.format_exc()
        if isinstance(error, OSError) and (isinstance(error, StorageError) or is_full(error)):
            report = describe(error)
        print(f"Rank {rank}: {without_secrets(report)}", file=sys.stderr, flush=True)
        os._exit(1)
    finally:
        ignore_notices()
