"""What the drill does to a job. All of it is done from outside, with signals and files."""

import random
import signal
from collections.abc import Callable

from unbroken.checkpoint.format import MANIFEST, committed, folders
from unbroken.launch.drill.job import Job
from unbroken.storage import Location

# A fault returns a remark if it did not land as its name says.
Fault = Callable[[Job, random.Random], str | None]


def notice(job: Job, rng: random.Random) -> None:
    if _preempt(job, rng):
        job.start()


def kill_in_a_step(job: Job, rng: random.Random) -> None:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGKILL)


def kill_in_a_save(job: Job, rng: random.Random) -> str | None:
    root = Location.of(job.folder / "checkpoints")
    newest = max(folders(root), default=0)
    if not job.until(lambda: max(folders(root), default=0) > newest):
        return "no save came"
    job.signal_rank(0, signal.SIGKILL)  # the rank that would commit
    return "the save had just committed" if (list(folders(root).values())[-1] / MANIFEST).exists() else None


def stopped_rank(job: Job, rng: random.Random) -> None:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGSTOP)


def corrupted_shard(job: Job, rng: random.Random) -> str | None:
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
    return None if len(checkpoints) > 1 else "there was no earlier checkpoint, so nothing was corrupted"


def another_rank_count(job: Job, rng: random.Random) -> None:
    if _preempt(job, rng):
        job.ranks = job.ranks // 2 or 2
        job.start()


def _preempt(job: Job, rng: random.Random) -> bool:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGTERM)
    return job.wait(0, 75) == 75


FAULTS: dict[str, Fault] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (notice, kill_in_a_step, kill_in_a_save, stopped_rank, corrupted_shard, another_rank_count)
}
