"""What has happened to a run, across all its attempts.

No file is written from two machines, since appends over NFS can overwrite each other. On a disk, rank 0's machine
appends to events.jsonl. Every other writer, and each one on a store, has segments of its own under events/.
"""

import logging
import re
import socket
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from unbroken import clock
from unbroken.errors import LeaseLost, summarise
from unbroken.storage import Location, checksummed_json, in_parallel, read_checksummed
from unbroken.tracking.journal import FileJournal, Journal, Line, SegmentJournal, decode, is_segment, read_lines

log = logging.getLogger(__name__)


# All that `status` and the goodput need from a run's events, in a size that does not grow with the run.


# The events that each account for a stretch of time, under `seconds`.
_PARTS = {
    "restore": "replayed_seconds",
    "stall": "save_stall_seconds",
    "snapshot_stalls": "snapshot_stall_seconds",
    "ready": "start_up_seconds",
    "evaluation": "evaluation_seconds",
    "export": "export_seconds",
}
# What snapshots took from the steps that ran beside them.
_SLOWDOWN = "snapshot_slowdown_seconds"
_SECONDS_BETWEEN_CLOCKS = 10


def finishes(event: Line) -> bool:
    """Whether the run waits for nothing after this event. It may still be made longer."""
    return event["event"] == "end" and event.get("outcome") in ("finished", "aborted")


@dataclass
class Summary:
    """The events so far, added up.

    Attributes:
        latest: The last event of each kind since the last start.
        last_ever: The last event of each kind.
        seconds: Each part of the goodput, the times at which the run `began`, last spoke and `finished`, and how long
            it lay `idle` before it was made longer.
        seconds_at_export: The same when `exported_step` was first exported. Exporting again is no part of its cost.
    """

    attempts: int = 0
    latest: dict[str, Line] = field(default_factory=dict)
    last_ever: dict[str, Line] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    seconds_at_export: dict[str, float] | None = None
    exported_step: int | None = None

    @classmethod
    def of(cls, events: Iterable[Line]) -> Self:
        summary = cls()
        for event in events:
            summary.add(event)
        return summary

    def add(self, event: Line) -> None:
        name = event["event"]
        if name == "start":
            self.attempts += 1
            self.latest = {}
        elif name == "snapshots_off":
            self.latest.pop("snapshots", None)
        self.latest[name] = event
        self.last_ever[name] = event
        self._count_time(event)

    def goodput(self) -> dict[str, float]:
        """The share of time spent in steps that were kept, and the seconds in each part. Waiting is what is left."""
        seconds = self.seconds_at_export or self.seconds
        parts = {name: seconds.get(name, 0.0) for name in ("useful_seconds", *_PARTS.values(), _SLOWDOWN)}
        inherited = self.last_ever.get("fork", {}).get("inherited_seconds", 0.0)
        parts["useful_seconds"] = max(0.0, parts["useful_seconds"] - inherited - parts[_SLOWDOWN])
        wall = 0.0
        if "began" in seconds:
            wall = seconds["ended"] - seconds["began"] - seconds.get("idle", 0.0)
        share = parts["useful_seconds"] / wall if wall else 0.0
        waiting = max(0.0, wall - sum(parts.values()))
        return {"goodput": share, "wall_seconds": wall, **parts, "waiting_seconds": waiting}

    def _count_time(self, event: Line) -> None:
        seconds = self.seconds
        if event["event"] == "start":
            seconds.setdefault("began", event["began"])
            if event["time"] < seconds.get("ended", 0.0) - _SECONDS_BETWEEN_CLOCKS:  # a clock was set back meanwhile
                seconds["began"] -= seconds["ended"] - event["began"]
                seconds["ended"] = event["began"]
            if "finished" in seconds:
                idle = event["began"] - seconds.pop("finished")
                seconds["idle"] = seconds.get("idle", 0.0) + max(0.0, idle)
        if finishes(event):
            seconds["finished"] = event["time"]
        seconds["ended"] = max(seconds.get("ended", 0.0), event["time"])
        if "useful_seconds" in event:
            seconds["useful_seconds"] = event["useful_seconds"]
        if part := _PARTS.get(event["event"]):
            seconds[part] = seconds.get(part, 0.0) + event["seconds"]
        if event["event"] == "snapshot_stalls":
            seconds[_SLOWDOWN] = seconds.get(_SLOWDOWN, 0.0) + event.get("slowdown_seconds", 0.0)
        if event["event"] == "save" and event["step"] > (self.exported_step or 0):
            self.seconds_at_export = None
        if event["event"] == "export" and event["step"] != self.exported_step:
            self.exported_step = event["step"]
            self.seconds_at_export = dict(seconds)


# The log itself.


_LOG = "events.jsonl"
_SUMMARY = "events.summary.json"
_BEGINNING = re.compile(rb'{"time": [\d.]+, "attempt": ')
_NUMBER = (int, float)
_SETTINGS = {"layout": str, "micro_batch_tokens": int, "recomputed_blocks": int}
# The fields that readers rely on. A line that lacks one has been edited or damaged, and is passed over.
_FIELDS: dict[str, dict[str, Any]] = {
    "start": {"began": _NUMBER, "processes": list},
    "restore": {"step": int, "seconds": _NUMBER, "useful_seconds": _NUMBER},
    "export": {"step": int, "seconds": _NUMBER},
    "rollback": dict.fromkeys(("step", "to_step", "start", "stop"), int),
    "fork": {"step": int, "parent": str, "inherited_seconds": _NUMBER},
    "notice": {"reasons": list},
    "failure": {"message": str, "failures": int},
    "end": {"outcome": str},
    **{name: {"seconds": _NUMBER} for name in ("ready", "stall", "snapshot_stalls", "evaluation")},
    **{name: {"step": int} for name in ("save", "damage")},
    **{name: {"message": str} for name in ("hang", "out_of_memory", "stragglers", "left_out", "patience")},
    "snapshots_off": {"message": str},
    **dict.fromkeys(("auto", "step_down"), _SETTINGS),
}
_OPTIONAL_NUMBERS = ("useful_seconds", "slowdown_seconds", "step_seconds", "snapshots")


@dataclass(frozen=True)
class Events:
    run: Location

    def exist(self) -> bool:
        return any(_is_ours(self.run / name) for name in list(self._sizes())[:1])

    def foreign(self) -> list[str]:
        """The name of a log that lies where ours would, but that another program has written."""
        return [name for name in list(self._sizes())[:1] if not _is_ours(self.run / name)]

    def read(self) -> list[Line]:
        """Return all events, oldest first."""
        return _merged(in_parallel(lambda name: list(read_lines(self.run / name)), self._sizes()))

    def summary(self) -> Summary:
        """Add up the events. Only those are read that have come since the summary was last stored."""
        return self._summarised()[0]

    def store_summary(self) -> None:
        """Spare later readers the events so far. They can do without, so a failure is only reported."""
        try:
            summary, covered = self._summarised()
            (self.run / _SUMMARY).write_bytes(checksummed_json({"summary": asdict(summary), "covered": covered}))
        except OSError as error:
            log.warning("Cannot write %s: %s", _SUMMARY, summarise(error))

    def journal(self) -> Journal:
        """Open the log for the run's owner."""
        if self.run.is_local:
            return FileJournal(self.run / _LOG)
        return self._own_segments()

    def record(self, attempt: str | None, event: str, **details: Any) -> bool:
        """Add one event from outside rank 0's recorder. False if the run has not begun or its storage fails."""
        try:
            if not self.exist():
                return False
            with closing(self.journal() if self._is_on_rank_zeros_machine() else self._own_segments()) as journal:
                journal.append(event_line(attempt, event, details))
                journal.sync()
        except (OSError, LeaseLost) as error:
            log.warning("Cannot add to the events of %s: %s", self.run, summarise(error))
            return False
        return True

    def _own_segments(self) -> Journal:
        return SegmentJournal(self.run / "events", f"{time.time_ns()}-{uuid.uuid4().hex[:8]}")

    def _is_on_rank_zeros_machine(self) -> bool:
        if not self.run.is_local:
            return False
        processes = self.summary().latest.get("start", {}).get("processes", [])
        return bool(processes) and processes[0][0] == socket.gethostname()

    def _sizes(self) -> dict[str, int]:
        """The size of each of the log's files, by its path within the run."""
        sizes = {}
        if (self.run / _LOG).exists():
            sizes[_LOG] = (self.run / _LOG).size()
        segments = sorted((self.run / "events").sizes().items())
        return sizes | {f"events/{name}": size for name, size in segments if is_segment(name)}

    def _summarised(self) -> tuple[Summary, dict[str, int]]:
        """The summary, and the bytes of each file that it covers."""
        stored = read_checksummed(self.run / _SUMMARY)
        sizes = self._sizes()
        summary = Summary()
        covered: dict[str, int] = {}
        if stored and all(sizes.get(name, 0) >= size for name, size in stored["covered"].items()):
            summary = Summary(**{field.name: stored["summary"][field.name] for field in fields(Summary)})
            covered = stored["covered"]

        def news_in(name: str) -> list[Line]:
            start = covered.get(name, 0)
            data = (self.run / name).read_bytes(start, sizes[name])
            whole_lines = data[: data.rfind(b"\n") + 1]
            covered[name] = start + len(whole_lines)
            return list(decode(whole_lines.splitlines()))

        for event in _merged(in_parallel(news_in, [name for name in sizes if sizes[name] > covered.get(name, 0)])):
            summary.add(event)
        return summary, covered


def event_line(attempt: str | None, event: str, details: Mapping[str, Any]) -> Line:
    return {"time": round(clock.now(), 3), "attempt": attempt, "event": event, **details}


def _merged(files: list[list[Line]]) -> list[Line]:
    events = [line for lines in files for line in lines if _is_sound(line)]
    if len(files) > 1:
        events.sort(key=lambda line: line["time"])
    return events


def _is_sound(line: Line) -> bool:
    if not isinstance(line.get("event"), str):
        return False
    if not all(isinstance(line.get(name, 0), _NUMBER) for name in _OPTIONAL_NUMBERS):
        return False
    needed = {"time": _NUMBER, **_FIELDS.get(line["event"], {})}
    return all(isinstance(line.get(name), kind) for name, kind in needed.items())


def _is_ours(file: Location) -> bool:
    """Tell our log by how its first lines begin. It is also ours if a kill came before any was written."""
    start = file.read_bytes(0, 4096)
    return bool(_BEGINNING.search(start)) or not start.strip(b"\0\n")
