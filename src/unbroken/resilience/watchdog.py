"""Tells a rank that is slow from one that is stuck, frozen or cut off."""

import faulthandler
import json
import os
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from torch.distributed import DistError

from unbroken.clock import Silence, Stopwatch
from unbroken.distributed import World, collectives_started, flight_record
from unbroken.errors import some_of
from unbroken.resilience.repeat import repeating
from unbroken.resilience.sentinel import Sentinel
from unbroken.storage import Location, without_retries

# Ends an attempt whose steps have stopped, after writing down what each rank was doing.


HUNG = 1
# For work that is slow the first time: connecting the ranks, and compiling.
FIRST_TIME_PATIENCE = 10
SECONDS_TO_EXPLAIN = 60.0
# Where a rank's innermost frame lies while it is waiting for the others.
_COLLECTIVES = ("/distributed/", "distributed.py", "/deepspeed/comm/", "/autograd/")


class Watchdog:
    """A timer that ends a hung process. It runs only inside `watching`, so other work may take any time.

    Every rank beats at the same places, so the one with the fewest beats is the one that the others wait for.
    A host runs ahead of a GPU that is stuck, so there the collectives that each GPU has reached count first.
    """

    def __init__(
        self, limit: float | None, folder: Location, rank: int, hosts: list[str], report: Callable[[str], None]
    ) -> None:
        self._limit = limit
        self._folder = folder
        self._rank = rank
        self._hosts = hosts
        self._report = report
        self._tick = min(1.0, (limit or 4) / 4)
        self._watched_thread = threading.get_ident()
        self._beats = 0
        self._silence = Silence(self._tick)
        self._allowed: float | None = None
        self._sentinel: Sentinel | None = None

    @classmethod
    def off(cls) -> "Watchdog":
        """Return one with no limit, for work that has no run directory."""
        return cls(None, Location.of("memory://"), 0, [], print)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._limit:
                self._sentinel = stack.enter_context(closing(Sentinel(self._tick)))
            stack.enter_context(repeating(self._check, self._tick, "watchdog"))
            yield

    @contextmanager
    def watching(self, patience: float = 1) -> Iterator[None]:
        """Expect a beat within `patience` times the limit."""
        self._beats += 1
        self._allowed = self._limit and self._limit * patience
        self._tell_sentinel()
        try:
            yield
        finally:
            self._allowed = None
            self._tell_sentinel()

    def beat(self) -> None:
        self._beats += 1
        self._tell_sentinel()

    def _tell_sentinel(self) -> None:
        """Our own thread cannot end a hang that holds the interpreter's lock, or that keeps it from writing stacks."""
        if self._sentinel:
            self._sentinel.expect(2 * self._allowed + SECONDS_TO_EXPLAIN if self._allowed else 0)

    def _check(self) -> None:
        allowed = self._allowed  # first: `watching` beats before it sets this, so no earlier silence can count
        quiet = self._silence.seconds(self._beats)
        if (allowed and quiet > allowed) or self._another_has_given_up(quiet):
            try:
                self._explain()
            except OSError:  # the storage may be the very cause
                faulthandler.dump_traceback(sys.__stderr__ or 2)
            os._exit(HUNG)

    def _another_has_given_up(self, quiet: float) -> bool:
        """Look for another rank's stacks, but only once this one waits too, so that a healthy run makes no requests."""
        try:
            with without_retries():
                return self._limit is not None and quiet > self._limit / 2 and self._folder.exists()
        except OSError:
            return False

    def _explain(self) -> None:
        """Write this rank's stacks and name the one that lags. It uses files, since the network may be what hangs."""
        frames = sys._current_frames()
        innermost = frames[self._watched_thread].f_code.co_filename
        place = {"rank": self._rank, "beats": self._beats, "waiting": any(part in innermost for part in _COLLECTIVES)}
        if record := flight_record():
            (self._folder / f"nccl-{self._rank:05d}.json").write_bytes(record)
            place["collectives"] = collectives_started(record)
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [f"\n{names.get(ident)}:\n{''.join(traceback.format_stack(frame))}" for ident, frame in frames.items()]
        (self._folder / f"rank-{self._rank:05d}.txt").write_bytes("\n".join([json.dumps(place), *stacks]).encode())

        until = time.monotonic() + 5 * self._tick
        while len(files := self._dumps()) < len(self._hosts) and time.monotonic() < until:
            time.sleep(self._tick / 10)
        if files[0].name == f"rank-{self._rank:05d}.txt":
            self._report(self._verdict([json.loads(file.read_bytes().partition(b"\n")[0]) for file in files]))
        else:
            time.sleep(5 * self._tick)  # the first exit ends every rank, so leave it to the one that reports

    def _dumps(self) -> list[Location]:
        return [file for file in self._folder.children() if file.name.startswith("rank-")]

    def _verdict(self, places: list[dict[str, Any]]) -> str:
        lagging = sorted(set(range(len(self._hosts))) - {place["rank"] for place in places})
        how = "not answering at all"
        if not lagging:
            lagging = furthest_behind(places)
            how = "furthest behind"
        named = some_of(f"rank {rank} on {self._hosts[rank]}" for rank in lagging)
        return f"No progress within resilience.hang_seconds ({self._limit:g}): {named} is {how}. Stacks: {self._folder}"


def furthest_behind(places: list[dict[str, Any]]) -> list[int]:
    progress = {place["rank"]: (place.get("collectives", 0), place["beats"], place["waiting"]) for place in places}
    least = min(progress.values())
    return [rank for rank, reached in progress.items() if reached == least]


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """End this process with its stacks if the block outlasts `seconds`. It serves until there is a `Watchdog`."""
    waited = Stopwatch()

    def check() -> None:
        if seconds and waited.seconds() > seconds:
            faulthandler.dump_traceback(sys.__stderr__ or 2)
            os._exit(HUNG)

    with repeating(check, 0.5, "deadline"):
        yield


# Notices a rank that is frozen or cut off during work that may take any time, such as preparing or loading.


# Beyond twice the limit, so that the watchdog, which explains more, comes first wherever it is watching.
GRACE_SECONDS = 90.0
_TICKS = 20


class Heartbeat:
    """A ring of heartbeats.

    Each rank raises a counter in the store and watches the next rank's, so the store's load is even and small.
    """

    def __init__(self, world: World, limit: float, report: Callable[[str], None]) -> None:
        self._world = world
        self._report = report
        self._seconds = 2 * limit + GRACE_SECONDS
        self._neighbour = (world.rank + 1) % world.size
        self._heard = 0
        self._failure = ""
        self._silence = Silence(self._seconds / _TICKS)

    @contextmanager
    def running(self) -> Iterator[None]:
        # Two threads, because a request to a store whose host is frozen never returns.
        tick = self._seconds / _TICKS
        with repeating(self._check, tick, "heartbeat check"), repeating(self._exchange, tick / 2, "heartbeat"):
            yield

    def _exchange(self) -> None:
        try:
            self._world.store.add(f"heartbeat/{self._world.rank}", 1)
            self._heard = self._world.store.add(f"heartbeat/{self._neighbour}", 0)
        except DistError:
            self._failure = " The rendezvous store cannot be reached."

    def _check(self) -> None:
        if self._silence.seconds(self._heard) > self._seconds:
            silence = f"Rank {self._neighbour} has given no sign of life for {self._seconds:g} s."
            self._report(silence + self._failure)
            os._exit(HUNG)


# Tells an agent that its rank is stuck in a step or between two while a notice is running out.


LEAST_PATIENCE = 10.0
_STEPS_OF_PATIENCE = 3
_SIGN = struct.Struct("<qd")


class StepHeartbeat:
    """A few bytes that a rank writes and its agent reads: which wait it is in, and how long that may take."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._entered = 0
        self._silence = Silence()

    def enter(self, step_seconds: float) -> None:
        """Begin a wait that a notice would end within about a step."""
        self._entered += 1
        self._write(self._entered, max(LEAST_PATIENCE, _STEPS_OF_PATIENCE * step_seconds))

    def leave(self) -> None:
        self._write(0, 0.0)

    def is_stuck(self) -> bool:
        """Return whether every call so far, for longer than the rank has allowed, has found it in the same wait."""
        wait, patience = _SIGN.unpack(self._path.read_bytes().ljust(_SIGN.size, b"\0"))
        return self._silence.seconds(wait) > patience and wait > 0

    def _write(self, wait: int, patience: float) -> None:
        with self._path.open("r+b") as file:
            file.write(_SIGN.pack(wait, patience))
