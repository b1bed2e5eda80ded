"""Writes to a mounted file system that outlive the machine."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO

from unbroken.storage.transfers import in_parallel


@contextmanager
def replacing(final: Path) -> Iterator[IO[bytes]]:
    for folder in [folder for folder in final.parents if not folder.exists()][::-1]:
        folder.mkdir(exist_ok=True)
        sync(folder.parent)  # or a power cut could take the folder, with all that is safely in it
    partial = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(final)
        sync(final.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_in_parallel(file: IO[bytes], parts: list[bytes | memoryview]) -> None:
    """Write the parts end to end into an empty file. One thread cannot keep a cluster's file system busy."""

    def write(placed: tuple[int, bytes | memoryview]) -> None:
        offset = placed[0]
        rest = memoryview(placed[1])
        while rest:
            written = os.pwrite(file.fileno(), rest, offset)
            offset += written
            rest = rest[written:]

    in_parallel(write, zip(accumulate(map(len, parts), initial=0), parts, strict=False))


def sync(path: Path) -> None:
    """Flush a file or a folder to its disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
