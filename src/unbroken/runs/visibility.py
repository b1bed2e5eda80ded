"""Finds out, before anything slow is done, whether every node sees the same run directory."""

import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from unbroken.distributed import World
from unbroken.errors import UserError
from unbroken.storage import Location, writable_folder

SECONDS_TO_APPEAR = 10.0


def check_shared(run_dir: str, world: World) -> None:
    if world.sum({"nodes": world.local_rank == 0})["nodes"] == 1:
        return
    root = Location.of(run_dir)
    was_there = world.is_leader and root.exists()
    name = world.lead(lambda: _plant(run_dir))
    try:
        world.each_node(lambda: _look_for(root / name))
    finally:
        if world.is_leader:
            (root / name).remove()
            if root.is_local and not was_there:
                with suppress(OSError):  # another job has put something there meanwhile
                    Path(root.path).rmdir()


def _plant(run_dir: str) -> str:
    probe = writable_folder(run_dir, "run_dir") / f".probe-{uuid.uuid4().hex}"
    probe.write_bytes(b"")
    return probe.name


def _look_for(probe: Location) -> None:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not probe.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"run_dir: {socket.gethostname()} cannot see what rank 0 writes to {probe.parent}. "
                "Name a folder that every node mounts, or a URL such as s3://bucket/run."
            )
        time.sleep(0.2)
