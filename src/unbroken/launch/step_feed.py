"""Carries each step's metrics from rank 0 to the launcher's process, where the caller's `on_step` lives.

So that function need not be picklable. The feed is a file, which never makes a rank wait for a slow reader.
"""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path


def append_step(file: Path, metrics: dict[str, float]) -> None:
    with file.open("a") as feed:
        feed.write(json.dumps(metrics) + "\n")


class StepFeed:
    def __init__(self, file: Path, on_step: Callable[[dict[str, float]], None]) -> None:
        self.file = file
        self._on_step = on_step
        self._offset = 0
        file.touch()

    def deliver(self, seconds: float = math.inf) -> None:
        """Call `on_step` for each whole line that is new, but start no call after `seconds`."""
        deadline = time.monotonic() + seconds
        with self.file.open("rb") as feed:
            feed.seek(self._offset)
            for line in feed:
                if not line.endswith(b"\n") or time.monotonic() > deadline:
                    return
                self._offset += len(line)
                self._on_step(json.loads(line))
