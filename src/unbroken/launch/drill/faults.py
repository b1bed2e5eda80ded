"""What the drill does to a job. All of it is done from outside, with signals and files."""

import random
import signal
from collections.abc import Callable
from pathlib import Path

from unbroken.checkpoint.format import MANIFEST, committed, folder_of, folders
from unbroken.launch.drill.job import DrillJob
from unbroken.storage import Location

SAVE_EVERY = 3
# The first step's snapshot is known to be on another node once the second's has begun.
_STEPS_TO_A_COPY = 3

# A fault returns a remark if it did not land as its name says.
Fault = Callable[[DrillJob, random.Random], str | None]


def notice(job: DrillJob, rng: random.Random) -> None:
    if _preempt(job, rng):
        job.start()


def kill_in_a_step(job: DrillJob, rng: random.Random) -> None:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGKILL)


def kill_in_a_save(job: DrillJob, rng: random.Random) -> str | None:
    root = Location.of(job.folder / "checkpoints")
    newest = max(folders(root), default=0)
    if not job.until(lambda: max(folders(root), default=0) > newest):
        return "no save came"
    job.signal_rank(0, signal.SIGKILL)  # the rank that would commit
    if (list(folders(root).values())[-1] / MANIFEST).exists():
        return "the save had just committed"
    return None


def stopped_rank(job: DrillJob, rng: random.Random) -> None:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGSTOP)


def corrupted_shard(job: DrillJob, rng: random.Random) -> str | None:
    if not _preempt(job, rng):
        return None
    checkpoints = committed(Location.of(job.folder / "checkpoints"))
    if len(checkpoints) > 1:
        shard = max((file for file in checkpoints[-1].children() if file.name != MANIFEST), key=Location.size)
        with open(shard.path, "r+b") as file:
            place = file.seek(rng.randrange(shard.size()))
            flipped = bytes([file.read(1)[0] ^ 0x10])
            file.seek(place)
            file.write(flipped)
    job.start()
    if len(checkpoints) > 1:
        return None
    return "there was no earlier checkpoint, so nothing was corrupted"


def closed_console(job: DrillJob, rng: random.Random) -> None:
    job.close_console()
    notice(job, rng)


def storage_outage(job: DrillJob, rng: random.Random) -> str | None:
    """Put files in the place of the next checkpoints' folders, until a save has failed."""
    root = Location.of(job.folder / "checkpoints")
    failures = len(job.events("save_failed"))
    first = job.step() + SAVE_EVERY
    obstacles = [Path(folder_of(root, step).path) for step in range(first, first + 2 * SAVE_EVERY)]
    obstacles = [path for path in obstacles if not path.exists()]
    for path in obstacles:
        path.touch()
    has_failed = job.until(lambda: len(job.events("save_failed")) > failures)
    for path in obstacles:
        if path.is_file():
            path.unlink()
    if has_failed:
        return None
    return "no save came"


def damaged_data(job: DrillJob, rng: random.Random) -> str | None:
    """Zero the prepared tokens, which are the drill's own copy."""
    sizes = {file: file.stat().st_size for file in job.cache.glob("prepared/*/*.tokens")}
    for file, size in sizes.items():
        file.write_bytes(bytes(size))
    if job.until(lambda: any(file.read_bytes().strip(b"\0") for file in sizes)):
        return None
    return "the tokens were not prepared again"


def lost_node(job: DrillJob, rng: random.Random) -> None:
    job.kill_last_node()


def spread_over_nodes(job: DrillJob, rng: random.Random) -> None:
    """Start the job again as a cluster with a spare node, and let it take snapshots."""
    readies = len(job.events("ready"))
    if _preempt(job, rng):
        step = job.step()
        job.start(spare_nodes=1, overrides=["checkpoint.snapshot_every_steps=1"])
        job.until(lambda: len(job.events("ready")) > readies and job.step() >= step + _STEPS_TO_A_COPY)


def another_rank_count(job: DrillJob, rng: random.Random) -> None:
    if _preempt(job, rng):
        job.ranks = job.ranks // 2 or 2
        job.start()


def _preempt(job: DrillJob, rng: random.Random) -> bool:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGTERM)
    return job.wait(0, 75) == 75


FAULTS: dict[str, Fault] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        notice,
        closed_console,
        kill_in_a_step,
        kill_in_a_save,
        stopped_rank,
        corrupted_shard,
        storage_outage,
        damaged_data,
        lost_node,
        another_rank_count,
    )
}
# What must be done before a fault can strike. It is no part of the recovery's time.
PREPARATIONS = {"lost-node": spread_over_nodes}
# The faults that the ranks live through.
WITHOUT_A_RESTART = ("storage-outage", "damaged-data")
