"""Which attempt may commit to a run directory.

Each attempt writes a lease of its own, numbered one above the last, and the highest number owns the run. No lease is
ever overwritten by another attempt, so this needs no atomic create, and one that wakes up late cannot win it back.
An attempt whose own lease has gone owns nothing: its folder was deleted or moved, and may now be another run's.
"""

import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from unbroken.errors import LeaseLost, UserError, summarise
from unbroken.resilience.repeat import repeating
from unbroken.storage import Location

log = logging.getLogger(__name__)

SECONDS_BETWEEN_BEATS = 1.0
# A lease that does not change for this long is dead. Only its content is compared, never two machines' clocks.
LEASE_SECONDS = 5.0
# A lease that was renewed lately gets several times as long, since its owner's storage may only be stalling.
_LEASES_IN_A_STALL = 6
_LATELY_SECONDS = 120
_FIELDS: dict[str, Any] = {"host": str, "pid": int, "time": (int, float), "released": bool}


@dataclass(frozen=True)
class Lease:
    run: Location
    file: Location
    job: tuple[str, int] | None

    def check(self) -> None:
        """Raise if a later attempt has taken the run over, or the lease has gone with its folder."""
        if not self.holds():
            raise LeaseLost.of(self.run)

    def __call__(self) -> None:
        """The lease itself fences a location, since a record can be sent to other ranks and a method cannot."""
        self.check()

    def holds(self) -> bool:
        leases = _leases(self.run)
        return self.file in leases and not any(_number(file) > _number(self.file) for file in leases)

    def beat(self, released: bool = False, is_new: bool = False) -> None:
        """A renewal is fenced too, or a job that was suspended just before it would bring a deleted lease back."""
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "machine": _machine(), "job": self.job}
        self.file.fenced(None if is_new else self).write_json(owner | {"time": time.time(), "released": released})


@contextmanager
def owning(
    run: Location,
    attempt: str,
    lost: Callable[[], None] = lambda: None,
    job: tuple[str, int] | None = None,
    was_used: Callable[[], bool] = lambda: True,
) -> Iterator[Lease]:
    """Take the run's lease, unless a live job holds it, and keep it alive. `lost` is called if that fails.

    A job that its scheduler has started again takes over from its earlier self, which may live on on a lost node.
    Unless the lease `was_used`, it is withdrawn at the end, and so the one before it counts again.
    """
    run = run.fenced(None)
    earlier = _leases(run)
    last_job = (_top_lease(run) or {}).get("job")
    succeeds = job and last_job and job[0] == last_job[0] and job[1] > last_job[1]
    if not succeeds and (owner := live_owner(run)):
        raise UserError(
            f"run_dir: {run} is in use by a live job (process {owner['pid']} on {owner['host']}). "
            f"Pause that with `unbroken stop {run}`, or name another run_dir."
        )
    lease = Lease(run, run / "claims" / f"{max(map(_number, earlier), default=0) + 1:08d}-{attempt}.json", job)
    lease.beat(is_new=True)
    # Of two that start together, at least the later one sees the other here.
    if any(_number(file) >= _number(lease.file) and file != lease.file for file in _leases(run)):
        lease.file.remove()
        raise UserError(f"run_dir: another job is starting in {run} at this same moment.")
    for file in earlier[:-1]:
        file.remove()

    def release() -> None:
        if not was_used():
            lease.file.remove()
            return
        lease.beat(released=True)
        for file in earlier[-1:]:
            file.remove()

    def if_held(action: Callable[[], None]) -> None:
        try:
            if lease.holds():
                action()
            else:
                lost()
        except LeaseLost:
            lost()
        except OSError as error:  # saves report an outage; until it ends, the lease merely looks dead
            log.debug("Cannot renew the lease on %s: %s", run, summarise(error))

    try:
        with repeating(lambda: if_held(lease.beat), SECONDS_BETWEEN_BEATS, "lease"):
            yield lease
    finally:
        if_held(release)


def live_owner(run: Location) -> dict[str, Any] | None:
    """The lease of the job that is running there now. Telling takes some seconds, if the job died elsewhere."""
    began = time.monotonic()
    first = owner = _top_lease(run)
    look_seconds = time.monotonic() - began
    while owner and not owner["released"] and _process_state(owner) != psutil.STATUS_DEAD:
        if owner != first:
            return owner
        age = time.time() - owner["time"]
        is_stopped = _process_state(owner) == psutil.STATUS_STOPPED
        if time.monotonic() - began > lease_seconds(age, is_stopped, look_seconds):
            return None
        time.sleep(0.1)
        looked_at = time.monotonic()
        owner = _top_lease(run)
        look_seconds = max(look_seconds, time.monotonic() - looked_at)
    return None


def lease_seconds(age: float, is_stopped: bool, look_seconds: float) -> float:
    """How long to watch a lease that does not change. A renewal takes about as long as our own slowest look at it."""
    seconds = LEASE_SECONDS
    if age < _LATELY_SECONDS and not is_stopped:
        seconds *= _LEASES_IN_A_STALL
    return max(seconds, 4 * look_seconds)


def recent_owner(run: Location) -> dict[str, Any] | None:
    """Do as `live_owner` with little or no wait. A lease that looks old by this clock gets a few beats to change."""
    owner = _top_lease(run)
    if not owner or owner["released"] or _process_state(owner) == psutil.STATUS_DEAD:
        return None
    if abs(time.time() - owner["time"]) < 60:
        return owner
    time.sleep(2.5 * SECONDS_BETWEEN_BEATS)
    return owner if _top_lease(run) != owner else None


def _top_lease(run: Location) -> dict[str, Any] | None:
    for file in _leases(run)[::-1]:
        with suppress(FileNotFoundError, ValueError):  # withdrawn since the listing, or lost with its machine
            lease = file.read_json()
            if isinstance(lease, dict) and all(isinstance(lease.get(name), kind) for name, kind in _FIELDS.items()):
                return lease | {"attempt": file.name[9:].removesuffix(".json")}
    return None


def _leases(run: Location) -> list[Location]:
    return [file for file in (run / "claims").children() if re.fullmatch(r"\d{8}-\w+\.json", file.name)]


def _number(file: Location) -> int:
    return int(file.name[:8])


def _machine() -> str | None:
    """Return a name that two processes share only if they see the same process ids, unlike a host name."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read().strip() + os.readlink("/proc/self/ns/pid")
    return None


def _process_state(owner: dict[str, Any]) -> str | None:
    """Return the state of the lease's process, or None if it is on another machine."""
    if owner.get("machine") is None or owner["machine"] != _machine():
        return None
    try:
        state = psutil.Process(owner["pid"]).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    if state == psutil.STATUS_ZOMBIE:  # a killed process, until it is collected
        return psutil.STATUS_DEAD
    return state
