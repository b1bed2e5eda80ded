"""Files and folders on any fsspec file system, with writes that are either whole or absent."""

import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from unbroken.errors import UserError, summarise


@dataclass(frozen=True)
class Location:
    """A path on a file system."""

    fs: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | Path) -> Self:
        try:
            return cls(*fsspec.url_to_fs(str(url)))
        except (ImportError, ValueError) as error:
            hint = " Install unbroken[s3]." if str(url).startswith("s3") else ""
            raise UserError(f"Cannot open {url}: {summarise(error)}.{hint}") from error

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def exists(self) -> bool:
        self.fs.invalidate_cache()  # fsspec would otherwise trust an old listing for ever
        return self.fs.exists(self.path)

    def children(self) -> list[Self]:
        """What the folder holds, by name; nothing if it does not exist."""
        if not self.exists():
            return []
        return [type(self)(self.fs, path.rstrip("/")) for path in sorted(self.fs.ls(self.path, detail=False))]

    def size(self) -> int:
        return self.fs.size(self.path)

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self.fs.cat_file(self.path, start=start, end=stop)

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Open for writing. The file appears, durably and whole, only when the block ends without an error."""
        if not self.is_local:  # an object store publishes an upload when it is committed
            upload = self.fs.open(self.path, "wb", autocommit=False)
            try:
                with upload:
                    yield upload
            except BaseException:
                upload.discard()
                raise
            upload.commit()
            return
        final = Path(self.path)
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

    def write_bytes(self, data: bytes | memoryview) -> None:
        with self.writing() as file:
            file.write(data)

    def write_json(self, value: Any, indent: int | None = 2) -> None:
        self.write_bytes(json.dumps(value, indent=indent).encode() + b"\n")

    def remove(self) -> None:
        """Delete the file, or the folder and all it holds, if it exists."""
        with suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True)


@contextmanager
def writing_folder(final: Path) -> Iterator[Path]:
    """An empty local folder that takes the place of `final`, durably, when the block ends without an error."""
    partial, replaced = (Location.of(final.with_name(f".{final.name}.{state}")) for state in ("partial", "replaced"))
    partial.remove()
    replaced.remove()
    folder = Path(partial.path)
    folder.mkdir(parents=True)
    yield folder
    for file in folder.rglob("*"):
        sync(file)
    if final.exists():
        final.rename(replaced.path)
    folder.rename(final)
    sync(final.parent)
    replaced.remove()


def sync(path: Path) -> None:
    """Flush a local file or folder to its disk, so that it outlives the machine."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def writable_folder(url: str, key: str) -> Location:
    """The folder that config key `key` names, created if need be."""
    folder = Location.of(url)
    try:
        probe = folder / f".probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.remove()
    except OSError as error:
        raise UserError(
            f"{key}: cannot write to {url} ({summarise(error)}). Name a folder that you can write to."
        ) from error
    return folder
