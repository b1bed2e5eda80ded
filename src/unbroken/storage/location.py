"""A path on any fsspec file system."""

import errno
import io
import json
import os
import posixpath
import re
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from unbroken.errors import UserError, summarise
from unbroken.storage import disk, s3
from unbroken.storage.transfers import RangeReader, in_parallel, persistently

R = TypeVar("R")

_S3 = ("s3", "s3a")
_OBJECT_STORES = (*_S3, "gs", "gcs", "az", "abfs")
# What the stores call the fields that change when a file does.
_STAMPS = (
    "size",
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "last_modified",
    "modify",
    "created",
    "Last-Modified",
)
_BYTES_PER_READ = 16 << 20
# Clients such as FTP's cannot take requests from two threads at once.
_ONE_CONNECTION = threading.RLock()


def is_url(name: str | Path) -> bool:
    return bool(re.match(r"([\w+.-]+::)*[A-Za-z][\w+.-]+://", str(name)))


@dataclass(frozen=True)
class Location:
    """Requests to a remote file system are retried for a while, and fail as `OSError`."""

    fs: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | Path) -> Self:
        if not is_url(url):  # fsspec would read `::` in a file's name as a chain of file systems
            return cls(LocalFileSystem(), str(Path(url).expanduser().absolute()))
        scheme, _, rest = str(url).partition("://")
        if scheme in _S3 and (re.match(r"[^/]*[:@]", rest) or not rest.strip("/")):
            raise UserError(
                "An S3 URL is s3://BUCKET/PATH. Credentials and the endpoint go in the environment, as "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
            )
        try:
            fs, path = fsspec.url_to_fs(url, **({"use_listings_cache": False} if scheme in _OBJECT_STORES else {}))
        except Exception as error:  # each file system's client raises its own
            hint = " Run: pip install s3fs" if scheme in _S3 else ""
            raise UserError(f"Cannot open {url}: {summarise(error)}.{hint}") from error
        return cls(fs, path.rstrip("/") or path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        host = self.fs.storage_options.get("host", "")
        if self.is_local:
            return self.path
        return self.fs.unstrip_protocol(host + self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return type(self)(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_object_store(self) -> bool:
        names = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        return any(name in _OBJECT_STORES for name in names)

    def exists(self) -> bool:
        return self._info() is not None

    def is_folder(self) -> bool:
        return (info := self._info()) is not None and info["type"] == "directory"

    def size(self) -> int:
        return self._request(self.fs.size)

    def stamp(self) -> list[str]:
        """Return a value that changes whenever the file does."""
        if self.is_local:
            stat = os.stat(self.path)
            return [str(stat.st_size), str(stat.st_mtime_ns), str(stat.st_ctime_ns)]
        info = self._request(self.fs.info)
        return [str(info[name]) for name in _STAMPS if name in info]

    def children(self, only_files: bool = False) -> list[Self]:
        """What the folder holds, by name; nothing if it does not exist."""
        try:
            entries = self._request(lambda path: self.fs.ls(path, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return []
        paths = {entry["name"].rstrip("/") for entry in entries if not (only_files and entry["type"] == "directory")}
        return [type(self)(self.fs, path) for path in sorted(paths - {self.path})]

    def files(self) -> list[Self]:
        """Every file under this folder, by name."""
        if self.is_local:  # fsspec would leave out the links that a download cache is made of
            found = (f"{folder}/{name}" for folder, _, names in os.walk(self.path, followlinks=True) for name in names)
            return [type(self)(self.fs, path) for path in sorted(found)]
        return [type(self)(self.fs, path) for path in sorted(self._request(self.fs.find))]

    def glob(self) -> list[Self]:
        """The files that this path matches as a pattern, by name."""
        found = self._request(lambda path: self.fs.glob(path, detail=True))
        return [type(self)(self.fs, path) for path in sorted(found) if found[path]["type"] != "directory"]

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Return as much of the range as the file holds."""
        if stop is not None and stop <= (start or 0):
            return b""
        try:
            return self._request(lambda path: self.fs.cat_file(path, start=start, end=stop))
        except OSError as error:
            if error.errno == errno.EINVAL and start is not None:  # a store's answer to a range past the end
                return b""
            raise

    def reading(self, seekable: bool = False) -> IO[bytes]:
        """Open as a stream. A web server need not take byte ranges unless it must be `seekable`."""
        if self.is_local:
            return open(self.path, "rb")
        if "http" in self.fs.protocol and not seekable:
            return self._request(lambda path: self.fs.open(path, "rb", block_size=0))
        return io.BufferedReader(RangeReader(self.read_bytes, self.size()), _BYTES_PER_READ)

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def writing(self) -> AbstractContextManager[IO[bytes]]:
        """Open for writing. The file appears, durably and whole, only when the block ends without an error."""
        if self.is_local:
            return disk.replacing(Path(self.path))
        if self._is_s3:
            return s3.uploading(self.fs, self.path)
        if self.is_object_store:
            return self._committing()
        return self._renaming()

    def write_parts(self, parts: list[bytes | memoryview]) -> None:
        """Write a large file that is in memory. A disk takes several parts at a time, as an upload to S3 does."""
        with self.writing() as file:
            if self.is_local:
                disk.write_in_parallel(file, parts)
            else:
                for part in parts:
                    file.write(part)

    def write_bytes(self, data: bytes) -> None:
        if self.is_object_store:
            self._request(lambda path: self.fs.pipe_file(path, data))
        else:
            with self.writing() as file:
                file.write(data)

    def write_json(self, value: Any, indent: int | None = 2) -> None:
        self.write_bytes(json.dumps(value, indent=indent).encode() + b"\n")

    def copy_to(self, other: Self) -> None:
        """One file, within an object store."""
        self._request(lambda path: self.fs.cp_file(path, other.path))

    def rename(self, other: Self) -> None:
        """A file or a folder, on any file system but an object store."""
        self._request(lambda path: self.fs.mv(path, other.path, recursive=True))

    def remove(self) -> None:
        """Delete the file, or the folder and all it holds, if it exists."""
        with suppress(FileNotFoundError):
            if self.is_object_store:  # `rm` would read `*` and `[` in a name as a pattern
                in_parallel(lambda file: file._request(self.fs.rm_file), self.files())
            elif self.exists():
                folder = self.is_folder()
                self._request(lambda path: self.fs.rm(path, recursive=folder))

    def abandon_uploads(self) -> None:
        """Make sure that no file which is now being written under this folder of an S3 bucket ever appears."""
        if self._is_s3:
            s3.abandon_uploads(self.fs, self.path)

    @property
    def _is_s3(self) -> bool:
        return "s3a" in self.fs.protocol

    def _info(self) -> dict[str, Any] | None:
        """Look the path up. `fs.exists` would take an outage for absence on most file systems."""
        if self.is_local:  # through links, and whatever the name holds
            if os.path.exists(self.path):
                return {"type": "directory" if os.path.isdir(self.path) else "file"}
            return None
        try:
            return self._request(self.fs.info)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _request(self, method: Callable[[str], R]) -> R:
        if self.is_local:
            return method(self.path)

        def request() -> R:
            with nullcontext() if self.fs.async_impl else _ONE_CONNECTION:
                self.fs.invalidate_cache()  # fsspec would otherwise trust an old listing for ever
                return method(self.path)

        return persistently(request, self)

    def _make_parent(self) -> None:
        if not self.is_object_store:
            self.parent._request(lambda path: self.fs.makedirs(path, exist_ok=True))

    @contextmanager
    def _committing(self) -> Iterator[IO[bytes]]:
        upload = self._request(lambda path: self.fs.open(path, "wb", autocommit=False))
        try:
            yield upload
        except BaseException:
            upload.closed = True  # Azure's client publishes on closing, even on the garbage collector's
            upload.discard()
            raise
        upload.close()
        upload.commit()

    @contextmanager
    def _renaming(self) -> Iterator[IO[bytes]]:
        """Write through a local file, so that the connection is not held while the caller works."""
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.partial"
        with tempfile.NamedTemporaryFile(prefix="unbroken-") as spool:
            yield spool
            spool.flush()
            self._make_parent()
            partial._request(lambda path: self.fs.put_file(spool.name, path))
        partial._request(lambda path: self.fs.mv(path, self.path))
