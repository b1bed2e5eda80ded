"""Runs a benchmark's function in fresh processes, and prints tables."""

import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path


def in_process(
    function: Callable[..., dict], *arguments: object, ranks: int = 1, variables: dict | None = None
) -> dict:
    """What the function returns, on rank 0 if there are several, with the largest process's `peak_mib`."""
    module = function.__module__
    if module == "__main__":
        module = Path(sys.modules[module].__file__).stem
    command = [sys.executable, __file__, module, function.__name__, json.dumps(arguments)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": max(1, os.cpu_count() // ranks)}
    processes = []
    with tempfile.TemporaryDirectory() as logs:  # a pipe that nobody is reading yet would stop its rank
        for rank in range(ranks):
            place = {name: str(value) for name, value in (group | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            environment = os.environ | {"PYTHONWARNINGS": "ignore"} | (variables or {})
            environment |= place if ranks > 1 else {}
            with Path(logs, str(rank)).open("wb") as log:
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
        try:
            for process in processes:
                process.wait(1800)
        finally:
            for process in processes:
                process.kill()
        outputs = [Path(logs, str(rank)).read_text(errors="replace") for rank in range(ranks)]
    if any(process.returncode for process in processes):
        raise ChildProcessError(f"{function.__name__}{arguments} failed:\n{outputs[0][-3000:]}")
    results = [json.loads(output.splitlines()[-1]) for output in outputs]
    return results[0] | {"peak_mib": max(result["peak_mib"] for result in results)}


def peak_mib() -> float:
    """Unlike getrusage, /proc does not start from the parent's size."""
    own = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


def table(heads: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    result = getattr(import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))
    print("\n" + json.dumps({"peak_mib": peak_mib()} | result), flush=True)
    os._exit(0)
