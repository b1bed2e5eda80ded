"""A mounted file system: writes that outlive the machine, and reads that take no error for absence."""

import errno
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from unbroken.storage.transfers import in_parallel


@contextmanager
def replacing(final: Path, may_publish: Callable[[], None]) -> Iterator[IO[bytes]]:
    """Open a file that replaces `final` when the block ends, unless that fails or `may_publish` raises."""
    for folder in [folder for folder in final.parents if not folder.exists()][::-1]:
        folder.mkdir(exist_ok=True)
        sync(folder.parent)  # or a power cut could take the folder, with all that is safely in it
    partial = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        may_publish()
        partial.replace(final)
        sync(final.parent)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say to what
            error.filename = str(final)
        raise
    finally:
        partial.unlink(missing_ok=True)


def read(path: str, start: int, stop: int | None) -> bytes:
    """Read a range and no more. A buffered file would fetch a whole block, which is megabytes on Lustre."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if stop is None:
            stop = os.fstat(descriptor).st_size
        pieces = []
        while start < stop and (piece := os.pread(descriptor, stop - start, start)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)
    finally:
        os.close(descriptor)


def info(path: str) -> dict[str, Any]:
    """Describe a file or a folder as fsspec does, but through links."""
    try:
        found = os.stat(path)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENAMETOOLONG:
            raise
        raise FileNotFoundError(errno.ENOENT, "No file can have such a name", path) from None
    return {"type": "directory" if stat.S_ISDIR(found.st_mode) else "file", "size": found.st_size}


def entries(path: str) -> list[dict[str, Any]]:
    """List a folder as fsspec does, but through links and with no look-up of each entry."""
    with os.scandir(path) as found:
        return [{"name": entry.path, "type": "directory" if entry.is_dir() else "file"} for entry in found]


def files(path: str) -> list[str]:
    """List every file under a folder. `os.walk` would pass over a folder that it cannot read."""
    found = []
    for entry in entries(path):
        if entry["type"] == "directory":
            found += files(entry["name"])
        else:
            found.append(entry["name"])
    return found


def write_in_parallel(file: IO[bytes], parts: list[bytes | memoryview]) -> None:
    """Write the parts end to end into an empty file. One thread cannot keep a cluster's file system busy."""

    def write(placed: tuple[int, bytes | memoryview]) -> None:
        offset, part = placed
        rest = memoryview(part)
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
