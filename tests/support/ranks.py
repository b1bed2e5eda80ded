"""Runs any function on several gloo ranks, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from unbroken.distributed import join
from unbroken.resilience.watchdog import HUNG
from unbroken.storage import Location

TIMEOUT = 240
KILLED = 9  # the exit code of a rank that a test has made die on the spot
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.warm"])


def on_ranks(ranks, function, *arguments):
    """What `function(world, *arguments)` returns on each rank. If it raises on any, that is raised here."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        processes = [
            FORKS.Process(target=_rank, args=(folder, rank, ranks, function, arguments)) for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        for process in processes:
            process.join(0 if KILLED in [p.exitcode for p in processes] else 2)
            process.kill()
            process.join()
        results = [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("result-*"))]
        silent = [process for rank, process in enumerate(processes) if not (folder / f"result-{rank}").exists()]
    for result in results:  # a rank whose peer has died raises too, but that is not the news
        if isinstance(result, Exception) and not {KILLED, HUNG} & {p.exitcode for p in silent}:
            raise result
    if len(results) < ranks:
        raise ChildProcessError(f"the ranks hung or died: exit codes {[p.exitcode for p in processes]}")
    return results


def _rank(folder, rank, ranks, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    file = Location.of(folder / f"result-{rank}")
    try:
        with join(rank, ranks, rank, dist.FileStore(str(folder / "store"), -1)) as world:
            result = function(world, *arguments)
    except Exception as error:
        file.write_bytes(pickle.dumps(error))
        traceback.print_exc()
        os._exit(1)  # as a real rank does: a thread may be stuck
    file.write_bytes(pickle.dumps(result))
