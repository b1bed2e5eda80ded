"""A real `unbroken train` in a scratch folder, seen from outside: by its processes and its files."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from unbroken.config import Config, dump_config
from unbroken.errors import RunFailed, UserError
from unbroken.storage import Location
from unbroken.tracking.events import Events
from unbroken.tracking.metrics import Metrics


class DrillJob:
    def __init__(self, config: Config, ranks: int, spare_nodes: int | None = None) -> None:
        self.folder = Path(config.run_dir)
        self.cache = Path(config.data.cache_url)
        self.ranks = ranks
        self._file = self.folder.with_suffix(".yaml")
        self._log = self.folder.with_suffix(".log")
        self._file.write_text(dump_config(config), encoding="utf-8")
        self.start(spare_nodes)

    def start(self, spare_nodes: int | None = None, overrides: Sequence[str] = ()) -> None:
        """Start the job. With a number of `spare_nodes`, each rank is a node of a cluster on this machine."""
        command = [sys.executable, "-m", "unbroken", "train", str(self._file), f"--nproc={self.ranks}"]
        if spare_nodes is not None:
            command[2:] = ["unbroken.launch.drill.cluster", str(self.ranks), str(spare_nodes), str(self._file)]
        command += overrides
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._console_closed = threading.Event()
        self._tee = threading.Thread(target=self._copy_to_log, args=(self._process.stdout, self._console_closed))
        self._tee.start()

    def close_console(self) -> None:
        """Stop reading the job's output, as `tee` does on Ctrl+C."""
        self._console_closed.set()
        self._tee.join()

    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self, *expected: int) -> int:
        code = self._process.wait()
        self.close_console()
        if code not in expected:
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-12:])
            if code == 2:
                raise UserError(ending.rpartition("error: ")[2])
            raise RunFailed(f"The drill's {self.folder.name} run exited with {code}. Its log ends:\n{ending}")
        return code

    def kill(self) -> None:
        """The ranks die with their launcher."""
        self._process.kill()
        self._process.wait()
        self.close_console()

    def until(self, condition: Callable[[], object]) -> bool:
        """Wait for something to be so. False if the job ends first."""
        while self.running():
            if condition():
                return True
            time.sleep(0.003)
        return False

    def step(self) -> int:
        metrics = self.folder / "metrics.jsonl"
        if metrics.exists():
            return metrics.read_bytes().count(b"\n")
        return 0

    def metrics(self) -> list[dict[str, Any]]:
        return list(Metrics(Location.of(self.folder)).read())

    def events(self, name: str) -> list[dict[str, Any]]:
        return [event for event in Events(Location.of(self.folder)).read() if event["event"] == name]

    def signal_rank(self, rank: int, number: int) -> None:
        with suppress(ProcessLookupError):  # it has just finished
            os.kill(self.events("start")[-1]["processes"][rank][1], number)

    def kill_last_node(self) -> None:
        """Kill the last rank's agent, which takes the rank and the node's memory with it."""
        with suppress(psutil.NoSuchProcess):  # it has just finished
            os.kill(psutil.Process(self.events("start")[-1]["processes"][-1][1]).ppid(), signal.SIGKILL)

    def _copy_to_log(self, console: IO[bytes], closed: threading.Event) -> None:
        with console, self._log.open("ab", buffering=0) as log:
            while True:
                is_last_look = closed.is_set()
                if select.select([console], [], [], 0.05)[0] and (text := os.read(console.fileno(), 1 << 20)):
                    log.write(text)
                elif is_last_look:
                    return
                else:
                    closed.wait(0.01)
