"""Runs several ranks on this machine, passes notices on to them, and leaves none behind."""

import ctypes
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import signal
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from unbroken.config import Config
from unbroken.distributed import share_cores
from unbroken.errors import RankError, UserError
from unbroken.launch.rank import keep_to_loopback, run_rank
from unbroken.resilience.notices import SIGNALS, Notices, ignore_notices
from unbroken.training.outcome import Outcome

_PR_SET_PDEATHSIG = 1
_WRONG_INPUT = 2


def launch(config: Config, ranks: int, notices: Notices, method: Literal["fork", "spawn"]) -> Outcome:
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock our signals
    else:
        if config.engine.name == "deepspeed" and find_spec("deepspeed"):
            import_module("unbroken.engines.zero")  # once for all ranks
        gc.freeze()  # or each rank's collector would walk, and so copy, all that has been imported
    context: Any = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        processes = [context.Process(target=_rank, args=(config, Path(scratch), rank, ranks)) for rank in range(ranks)]
        try:
            # A rank inherits the mask, so a signal that comes while it starts waits for its handler.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                for process in processes:
                    process.start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            code = _wait(processes, notices)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        if code == _WRONG_INPUT:
            raise UserError((Path(scratch) / "error").read_text(errors="surrogateescape"))
    return Outcome(code)


def _wait(processes: list[BaseProcess], notices: Notices) -> int:
    """The exit code that the ranks agree on. Raises as soon as one of them crashes."""
    told = False
    while running := [process for process in processes if process.is_alive()]:
        if notices.pending() and not told:
            told = True
            for process in running:
                process.terminate()
        multiprocessing.connection.wait([process.sentinel for process in running], timeout=0.05)
        _raise_if_crashed(processes)
    _raise_if_crashed(processes)
    return processes[0].exitcode or 0


def _raise_if_crashed(processes: list[BaseProcess]) -> None:
    for rank, process in enumerate(processes):
        if (code := process.exitcode) not in (None, _WRONG_INPUT, *Outcome) and code:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"failed with exit code {code}"
            raise RankError(f"Rank {rank} {how}. The same command continues from the latest checkpoint.")


def _rank(config: Config, scratch: Path, rank: int, ranks: int) -> None:
    if sys.platform == "linux":  # die with the launcher, even if that is killed outright
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    notices = Notices().listen()
    keep_to_loopback()
    share_cores(ranks)
    try:
        code = int(run_rank(config, notices, dist.FileStore(str(scratch / "store"), -1), rank, ranks, rank))
    except UserError as error:
        if rank == 0:
            (scratch / "error").write_text(str(error), errors="surrogateescape")
        code = _WRONG_INPUT
    except RankError:  # the rank that failed is printing its traceback, and its exit ends this one
        time.sleep(30)
        code = 1
    ignore_notices()
    sys.exit(code)
