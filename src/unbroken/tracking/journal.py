"""A log of JSON lines that can be written through a kill, a full disk or an outage.

On a disk it is one file. An object store cannot append, so there it is a folder of segments, each with one writer.
Lines are stored only while the fence of the log's location allows it.
"""

import json
import logging
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from unbroken.errors import LeaseLost, summarise, without_secrets
from unbroken.storage import Location, with_retries, without_retries

log = logging.getLogger(__name__)

Line = dict[str, Any]

SEGMENT_BYTES = 1 << 18
SECONDS_BETWEEN_UPLOADS = 2.0
_TAIL_BYTES = 1 << 18


class Journal(Protocol):
    def append(self, line: Mapping[str, Any]) -> None:
        """Add a line, without raising or waiting for a network. One that cannot be written yet is kept."""

    def sync(self) -> None:
        """Raise unless every line is stored."""

    def close(self) -> None: ...


class FileJournal:
    def __init__(self, place: Location) -> None:
        self._place = place
        self._lock = threading.Lock()
        self._file = with_retries(lambda: open(place.path, "ab", buffering=0), place)  # noqa: SIM115
        self._unwritten = b""
        if place.read_bytes(max(0, self._file.tell() - 1)) not in (b"", b"\n"):
            self._unwritten = b"\n"

    def append(self, line: Mapping[str, Any]) -> None:
        with self._lock:
            was_behind = len(self._unwritten) > 1
            self._unwritten += encode(line)
            try:
                with without_retries():
                    self._write()
            except (OSError, LeaseLost) as error:
                if not was_behind:
                    _report(self._place, error)

    def replace_from(self, offset: int, lines: list[Line]) -> None:
        """Put these lines in the place of all from this byte on. They come first, so that a kill cannot lose them."""
        data = b"".join(map(encode, lines))

        def replace() -> None:
            self._place.check_fence()
            with open(self._place.path, "r+b") as file:
                file.seek(offset)
                file.write(data)
                file.truncate()

        with_retries(replace, self._place)
        self._unwritten = b""

    def sync(self) -> None:
        def store() -> None:
            with self._lock:
                self._write()
                os.fsync(self._file.fileno())

        with_retries(store, self._place)

    def close(self) -> None:
        self._file.close()

    def _write(self) -> None:
        if self._unwritten:
            self._place.check_fence()
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]


class SegmentJournal:
    """Writes `<writer>-<number>.jsonl`. A thread uploads the newest segment afresh until it is full."""

    def __init__(self, folder: Location, writer: str) -> None:
        self._folder = folder
        self._writer = writer
        self._number = 0
        self._stored = b""
        self._unwritten = bytearray()
        self._lock = threading.Lock()
        self._uploading = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_up, name="journal", daemon=True).start()

    def append(self, line: Mapping[str, Any]) -> None:
        with self._lock:
            self._unwritten += encode(line)

    def sync(self) -> None:
        with self._uploading:
            with self._lock:
                fresh = bytes(self._unwritten)
            if not fresh:
                return
            (self._folder / f"{self._writer}-{self._number:06d}.jsonl").write_bytes(self._stored + fresh)
            with self._lock:
                del self._unwritten[: len(fresh)]
            self._stored += fresh
            if len(self._stored) >= SEGMENT_BYTES:
                self._number += 1
                self._stored = b""

    def close(self) -> None:
        self._closed.set()
        self._try_to_sync()

    def _keep_up(self) -> None:
        while not self._closed.wait(SECONDS_BETWEEN_UPLOADS):
            self._try_to_sync()

    def _try_to_sync(self) -> None:
        try:
            self.sync()
        except (OSError, LeaseLost) as error:
            _report(self._folder, error)


def is_segment(name: str) -> bool:
    return name.endswith(".jsonl") and name[0].isdigit()


def read_lines(file: Location) -> Iterator[Line]:
    """The whole lines of one file, if it exists."""
    try:
        if file.is_local:
            with file.reading() as lines:
                yield from decode(lines)
        else:
            yield from decode(file.read_bytes().splitlines())
    except FileNotFoundError:
        return


def read_backwards(file: Location) -> Iterator[tuple[int, Line]]:
    """The whole lines of one file from its last, each with its offset."""
    try:
        stop = file.size()
    except FileNotFoundError:
        return
    rest = b""
    while stop:
        start = max(0, stop - _TAIL_BYTES)
        data = file.read_bytes(start, stop) + rest
        offset = start + len(data) + 1
        raws = data.split(b"\n")
        if start:
            rest = raws.pop(0)
        for raw in reversed(raws):
            offset -= len(raw) + 1
            yield from ((offset, line) for line in decode([raw]))
        stop = start


def decode(lines: Iterable[bytes]) -> Iterator[Line]:
    for raw in lines:
        try:
            line = json.loads(raw)
        except (ValueError, RecursionError):
            continue  # what a kill left of a line
        if isinstance(line, dict):
            yield line


def encode(line: Mapping[str, Any]) -> bytes:
    return json.dumps(without_secrets(finite(line))).encode() + b"\n"


def finite(metrics: Mapping[str, Any]) -> Line:
    """Replace NaN and infinity with null, since JSON has neither."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in metrics.items()}


def _report(where: object, error: Exception) -> None:
    if not isinstance(error, LeaseLost):  # which ends the attempt with a message of its own
        log.warning("Cannot write to %s (%s); keeping its lines until that works.", where, summarise(error))
