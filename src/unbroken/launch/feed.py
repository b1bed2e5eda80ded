"""Carries JSON between an agent and its ranks in a file, so that a writer never waits for a slow reader."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def append(file: Path, entry: Any) -> None:
    with file.open("a") as feed:
        feed.write(json.dumps(entry) + "\n")


class Feed:
    def __init__(self, file: Path, take: Callable[[Any], None]) -> None:
        self.file = file
        self._take = take
        self._offset = 0

    def deliver(self, seconds: float = math.inf) -> None:
        """Call `take` with each whole line that is new, but start no call after `seconds`."""
        deadline = time.monotonic() + seconds
        with self.file.open("rb") as feed:
            feed.seek(self._offset)
            for line in feed:
                if not line.endswith(b"\n") or time.monotonic() > deadline:
                    return
                self._offset += len(line)
                self._take(json.loads(line))
