"""What has happened to a run, across all its attempts. Several processes may write here at once."""

import logging
import re
import time
import uuid
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbroken.errors import summarise
from unbroken.storage import Location, in_parallel
from unbroken.tracking.journal import FileJournal, Journal, Line, SegmentJournal, read_lines, segments

log = logging.getLogger(__name__)

_BEGINNING = re.compile(rb'{"time": [\d.]+, "attempt": ')


@dataclass(frozen=True)
class Events:
    run: Location

    def exist(self) -> bool:
        return any(map(_is_ours, self._files()[:1]))

    def foreign(self) -> list[str]:
        """The name of a log that lies where ours would, but that another program has written."""
        return [file.path.removeprefix(f"{self.run.path}/") for file in self._files()[:1] if not _is_ours(file)]

    def read(self) -> list[Line]:
        """Return all events, oldest first."""
        files = self._files()
        lines = [line for lines in in_parallel(lambda file: list(read_lines(file)), files) for line in lines]
        if len(files) > 1:
            return sorted(lines, key=lambda line: line["time"])
        return lines

    def journal(self) -> Journal:
        if self.run.is_local:
            return FileJournal(Path(self.run.path, "events.jsonl"))
        return SegmentJournal(self.run / "events", f"{time.time_ns()}-{uuid.uuid4().hex[:8]}")

    def record(self, attempt: str | None, event: str, **details: Any) -> bool:
        """Add one event from outside rank 0's recorder. False if the run has not begun or its storage fails."""
        try:
            if self.exist():
                with closing(self.journal()) as journal:
                    journal.append(event_line(attempt, event, details))
                    journal.sync()
                return True
        except OSError as error:
            log.warning("Cannot add to the events of %s: %s", self.run, summarise(error))
        return False

    def _files(self) -> list[Location]:
        return [*filter(Location.exists, [self.run / "events.jsonl"]), *segments(self.run / "events")]


def _is_ours(file: Location) -> bool:
    """Tell our log by how its first lines begin. It is also ours if a kill came before any was written."""
    start = file.read_bytes(0, 4096)
    return bool(_BEGINNING.search(start)) or not start.strip(b"\0\n")


def since_last_start(events: list[Line]) -> dict[str, Line]:
    """The latest event of each kind, from the start of the latest attempt on."""
    began = max((place for place, event in enumerate(events) if event["event"] == "start"), default=0)
    return {event["event"]: event for event in events[began:]}


def event_line(attempt: str | None, event: str, details: Mapping[str, Any]) -> Line:
    return {"time": round(time.time(), 3), "attempt": attempt, "event": event, **details}
