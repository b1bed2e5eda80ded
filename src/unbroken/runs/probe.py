"""Finds out, before anything slow is done, whether another node or a container sees the same run directory."""

import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unbroken.errors import UserError
from unbroken.storage import Location, writable_folder

SECONDS_TO_APPEAR = 10.0


@contextmanager
def planted(run_dir: str) -> Iterator[str]:
    """Keep a new file in the run directory, and give its name."""
    was_there = Location.of(run_dir).exists()
    root = writable_folder(run_dir, "run_dir")
    probe = root / f".probe-{uuid.uuid4().hex}"
    probe.write_bytes(b"")
    try:
        yield probe.name
    finally:
        with suppress(OSError):  # above all, the folder may hold a run by now
            probe.remove()
            if root.is_local and not was_there:
                Path(root.path).rmdir()


def look_for(run_dir: str, name: str, writer: str) -> None:
    probe = Location.of(run_dir) / name
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not probe.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"run_dir: {socket.gethostname()} cannot see what {writer} writes to {probe.parent}. "
                "Name a folder that every node and container mounts, or a URL such as s3://bucket/run."
            )
        time.sleep(0.2)
