"""Which attempt may commit to a run directory.

Each attempt writes a claim of its own, numbered one above the last, and the highest number owns the run. No claim is
ever overwritten by another attempt, so this needs no atomic create, and one that wakes up late cannot win it back.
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

from unbroken.errors import UserError, summarise
from unbroken.resilience.repeat import repeating
from unbroken.storage import Location

log = logging.getLogger(__name__)

SECONDS_BETWEEN_BEATS = 1.0
# A claim that does not change for this long is dead. Only its content is compared, never two machines' clocks.
LEASE_SECONDS = 5.0


@dataclass(frozen=True)
class Claim:
    run: Location
    file: Location
    job: tuple[str, int] | None

    def check(self) -> None:
        """Raise if a later attempt has taken the run over."""
        if not self.holds():
            raise UserError(f"Another job has taken over {self.run}, so this one stops without saving.")

    def holds(self) -> bool:
        return not any(_number(file) > _number(self.file) for file in _claims(self.run))

    def beat(self, released: bool = False) -> None:
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "machine": _machine(), "job": self.job}
        self.file.write_json(owner | {"time": time.time(), "released": released})


@contextmanager
def owning(
    run: Location, attempt: str, lost: Callable[[], None] = lambda: None, job: tuple[str, int] | None = None
) -> Iterator[Claim]:
    """Claim the run, unless a live job holds it, and keep the claim alive. `lost` is called if that fails.

    A job that its scheduler has started again takes over from its earlier self, which may live on on a lost node.
    """
    earlier = _claims(run)
    last_job = (_top_claim(run) or {}).get("job")
    succeeds = job and last_job and job[0] == last_job[0] and job[1] > last_job[1]
    if not succeeds and (owner := live_owner(run)):
        raise UserError(
            f"run_dir: {run} is in use by a live job (process {owner['pid']} on {owner['host']}). "
            f"Pause that with `unbroken stop {run}`, or name another run_dir."
        )
    claim = Claim(run, run / "claims" / f"{max(map(_number, earlier), default=0) + 1:08d}-{attempt}.json", job)
    claim.beat()
    # Of two that start together, at least the later one sees the other here.
    if any(_number(file) >= _number(claim.file) and file != claim.file for file in _claims(run)):
        claim.file.remove()
        raise UserError(f"run_dir: another job is starting in {run} at this same moment.")
    for file in earlier:
        file.remove()

    def beat(released: bool = False) -> None:
        try:
            if claim.holds():
                claim.beat(released)
            else:
                lost()
        except OSError as error:  # saves report an outage; until it ends, the claim merely looks dead
            log.debug("Cannot renew the claim on %s: %s", run, summarise(error))

    try:
        with repeating(beat, SECONDS_BETWEEN_BEATS, "claim"):
            yield claim
    finally:
        beat(released=True)


def live_owner(run: Location) -> dict[str, Any] | None:
    """The claim of the job that is running there now. Telling takes up to a lease, if the job died elsewhere."""
    first = _top_claim(run)
    deadline = time.monotonic() + LEASE_SECONDS
    while (owner := _top_claim(run)) and not owner["released"] and not _has_ended(owner):
        if owner != first:
            return owner
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    return None


def recent_owner(run: Location) -> dict[str, Any] | None:
    """Do as `live_owner` without the wait, at the price of trusting two machines' clocks to within a minute."""
    owner = _top_claim(run)
    if owner and not (owner["released"] or _has_ended(owner) or time.time() - owner["time"] > 60):
        return owner
    return None


def _top_claim(run: Location) -> dict[str, Any] | None:
    for file in _claims(run)[::-1]:
        with suppress(FileNotFoundError, ValueError):  # withdrawn since the listing, or lost with its machine
            return file.read_json()
    return None


def _claims(run: Location) -> list[Location]:
    return [file for file in (run / "claims").children() if re.fullmatch(r"\d{8}-\w+\.json", file.name)]


def _number(file: Location) -> int:
    return int(file.name[:8])


def _machine() -> str | None:
    """Return a name that two processes share only if they see the same process ids, unlike a host name."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read().strip() + os.readlink("/proc/self/ns/pid")
    return None


def _has_ended(owner: dict[str, Any]) -> bool:
    if owner["machine"] is None or owner["machine"] != _machine():
        return False
    try:
        with open(f"/proc/{owner['pid']}/stat", "rb") as stat:  # a killed process is a zombie until it is collected
            return stat.read().rpartition(b")")[2].split()[0] == b"Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
