"""What the drill does to a job. All of it is done from outside, with signals and files."""

import random
import signal
from collections.abc import Callable

from unbroken.checkpoint.format import MANIFEST, committed, folders
from unbroken.launch.drill.job import DrillJob
from unbroken.storage import Location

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
        shard = max(checkpoints[-1].children(), key=lambda file: file.name.endswith(".safetensors") * file.size())
        with open(shard.path, "r+b") as file:
            place = file.seek(rng.randrange(shard.size()))
            flipped = bytes([file.read(1)[0] ^ 0x10])
            file.seek(place)
            file.write(flipped)
    job.start()
    if len(checkpoints) > 1:
        return None
    return "there was no earlier checkpoint, so nothing was corrupted"


def another_rank_count(job: DrillJob, rng: random.Random) -> None:
    if _preempt(job, rng):
        job.ranks = job.ranks // 2 or 2
        job.start()


def _preempt(job: DrillJob, rng: random.Random) -> bool:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGTERM)
    return job.wait(0, 75) == 75


FAULTS: dict[str, Fault] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (notice, kill_in_a_step, kill_in_a_save, stopped_rank, corrupted_shard, another_rank_count)
}
