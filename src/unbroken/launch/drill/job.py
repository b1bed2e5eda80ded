"""A real `unbroken train` in a scratch folder, seen from outside: by its processes and its files."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from unbroken.config import Config, dump_config
from unbroken.errors import RunFailed, UserError
from unbroken.storage import Location
from unbroken.tracking.events import Events
from unbroken.tracking.metrics import Metrics


class DrillJob:
    def __init__(self, config: Config, ranks: int) -> None:
        self.folder = Path(config.run_dir)
        self.ranks = ranks
        self._file, self._log = self.folder.with_suffix(".yaml"), self.folder.with_suffix(".log")
        self._file.write_text(dump_config(config), encoding="utf-8")
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", "unbroken", "train", str(self._file), f"--nproc={self.ranks}"]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self, *expected: int) -> int:
        if (code := self._process.wait()) not in expected:
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-12:])
            if code == 2:
                raise UserError(ending.rpartition("error: ")[2])
            raise RunFailed(f"The drill's {self.folder.name} run exited with {code}. Its log ends:\n{ending}")
        return code

    def kill(self) -> None:
        """The ranks die with their launcher."""
        self._process.kill()
        self._process.wait()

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
