"""A path on any fsspec file system."""

import io
import json
import os
import posixpath
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from unbroken.errors import StorageError, UserError, summarise
from unbroken.storage import disk
from unbroken.storage.retries import PastTheEnd, Trouble, diagnose, translated, with_retries
from unbroken.storage.transfers import RangeReader, abandon_uploads, in_parallel, uploading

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
_HUB_COMMIT = re.compile(r"[^@]*@[0-9a-f]{40}/")
# Clients such as FTP's cannot take requests from two threads at once.
_ONE_CONNECTION = threading.RLock()


def is_url(name: str | Path) -> bool:
    return bool(re.match(r"([\w+.-]+::)*[A-Za-z][\w+.-]+://", str(name)))


@dataclass(frozen=True)
class Location:
    """A file or a folder. Requests whose errors can pass are retried for a while, and all fail as `OSError`.

    A `fence` is called at the last moment before anything here or below is published, moved or deleted, and raises
    to prevent that. `origin` is a name from which another process gets the same file system.
    """

    fs: fsspec.AbstractFileSystem
    path: str
    fence: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    origin: str = field(default="/", compare=False, repr=False)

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
            if diagnose(error) is Trouble.PASSING and not isinstance(error, ImportError):
                raise StorageError(f"Cannot reach {url}: {summarise(error)}") from error
            hint = " Run: pip install s3fs" if scheme in _S3 else ""
            raise UserError(f"Cannot open {url}: {summarise(error)}.{hint}") from error
        return cls(fs, path.rstrip("/") or path, origin=str(url))

    def __truediv__(self, name: str) -> Self:
        return self._at(posixpath.join(self.path, name))

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        host = self.fs.storage_options.get("host", "")
        return self.fs.unstrip_protocol(host + self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return self._at(posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_object_store(self) -> bool:
        names = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        return any(name in _OBJECT_STORES for name in names)

    @property
    def is_immutable(self) -> bool:
        """Whether this lies in one commit of a Hub repository."""
        return "hf" in self.fs.protocol and bool(_HUB_COMMIT.match(self.path))

    def fenced(self, fence: Callable[[], None] | None) -> Self:
        return replace(self, fence=fence)

    def check_fence(self) -> None:
        if self.fence:
            self.fence()

    def exists(self) -> bool:
        return self._info() is not None

    def is_folder(self) -> bool:
        return (info := self._info()) is not None and info["type"] == "directory"

    def size(self) -> int:
        return self._request(disk.info if self.is_local else self.fs.info)["size"]

    def stamp(self) -> list[str]:
        """Return a value that changes whenever the file does."""
        if self.is_local:
            stat = self._request(os.stat)
            return [str(stat.st_size), str(stat.st_mtime_ns), str(stat.st_ctime_ns)]
        info = self._request(self.fs.info)
        return [str(info[name]) for name in _STAMPS if name in info]

    def children(self, only_files: bool = False) -> list[Self]:
        """What the folder holds, by name; nothing if it does not exist."""
        entries = self._entries()
        return [self._at(path) for path in sorted(entries) if not (only_files and entries[path]["type"] == "directory")]

    def sizes(self) -> dict[str, int]:
        """The size of each file in the folder, by name. On a store it takes one listing."""
        if self.is_local:
            return {file.name: file.size() for file in self.children(only_files=True) if not file.name.startswith(".")}
        entries = self._entries().items()
        return {posixpath.basename(path): entry["size"] for path, entry in entries if entry["type"] != "directory"}

    def files(self) -> list[Self]:
        """Every file under this folder, by name."""
        if self.is_object_store:
            return list(map(self._at, sorted(self._request(self.fs.find))))
        if self.is_local and self.is_folder():
            return list(map(self._at, sorted(self._request(disk.files))))
        # fsspec's `find` would pass over a folder that it cannot list.
        found = [file for child in self.children() for file in (child.files() if child.is_folder() else [child])]
        return sorted(found, key=lambda file: file.path)

    def glob(self) -> list[Self]:
        """The files that this path matches as a pattern, by name."""
        if self.is_local:
            matches = {file.path for file in self._at("/")._matching(self.path.strip("/").split("/"))}
            return list(map(self._at, sorted(matches)))
        found = self._request(lambda path: self.fs.glob(path, detail=True))
        return [self._at(path) for path in sorted(found) if found[path]["type"] != "directory"]

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Return as much of the range as the file holds."""
        if stop is not None and stop <= (start or 0):
            return b""
        if self.is_local:
            return self._request(lambda path: disk.read(path, start or 0, stop))
        try:
            return self._request(lambda _: self._fetch(start, stop))
        except PastTheEnd:
            return b""

    def reading(self, seekable: bool = False) -> IO[bytes]:
        """Open as a stream. A web server need not take byte ranges unless it must be `seekable`."""
        if self.is_local:
            return self._request(lambda path: open(path, "rb"))
        if "http" in self.fs.protocol and not seekable:
            return self._request(lambda path: self.fs.open(path, "rb", block_size=0))
        ahead = 0 if seekable else _BYTES_PER_READ  # a reader that seeks would throw away what was read ahead
        return io.BufferedReader(RangeReader(self.read_bytes, self.size(), str(self), ahead))

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def writing(self, size: int = 0) -> AbstractContextManager[IO[bytes]]:
        """Open for writing. The file appears, durably and whole, only when the block ends without an error.

        S3 needs to be told the `size` of a file of over 160 GB.
        """
        if self.is_local:
            self.check_fence()  # here too, or the folders above the file would be made first
            return disk.replacing(Path(self.path), self.check_fence)
        if self._is_s3:
            return uploading(self.fs, self.path, size, self.check_fence)
        if self.is_object_store:
            return self._committing()
        return self._renaming()

    def write_parts(self, parts: list[bytes | memoryview]) -> None:
        """Write a large file that is in memory. A disk takes several parts at a time, as an upload to S3 does."""
        with self.writing(sum(map(len, parts))) as file:
            if self.is_local:
                disk.write_in_parallel(file, parts)
            else:
                for part in parts:
                    file.write(part)

    def write_bytes(self, data: bytes) -> None:
        def write() -> None:
            with self.writing() as file:
                file.write(data)

        if self.is_object_store:
            self._change(lambda path: self.fs.pipe_file(path, data))
        else:
            with_retries(write, self)

    def write_json(self, value: Any, indent: int | None = 2) -> None:
        self.write_bytes(json.dumps(value, indent=indent).encode() + b"\n")

    def copy_to(self, other: Self) -> None:
        """Copy one file within an object store."""
        other._change(lambda path: self.fs.cp_file(self.path, path))

    def rename(self, other: Self) -> None:
        """Rename a file or a folder, on any file system but an object store."""
        if self.is_local:
            moved = self._request(os.lstat)

            def move(path: str) -> None:
                try:
                    os.rename(path, other.path)
                except FileNotFoundError:  # also after an earlier try whose answer was lost, as happens on NFS
                    if not os.path.samestat(os.lstat(other.path), moved):
                        raise

            self._change(move)
            other.parent._request(lambda path: disk.sync(Path(path)))
        else:
            self._change(lambda path: self.fs.mv(path, other.path, recursive=True))

    def remove(self) -> None:
        """Delete the file, or the folder and all it holds, if it exists."""
        with suppress(FileNotFoundError):
            if self.is_object_store:  # `rm` would read `*` and `[` in a name as a pattern
                if files := self.files():
                    self.check_fence()
                in_parallel(lambda file: file._request(self.fs.rm_file), files)
            elif info := self._info():
                is_folder = info["type"] == "directory"
                if self.is_local and is_folder:  # `rm` would look again, and take an I/O error for a plain file
                    self._change(shutil.rmtree)
                else:
                    self._change(lambda path: self.fs.rm(path, recursive=is_folder))

    def abandon_uploads(self, of_this_file: bool = False) -> None:
        """Make sure that nothing which is now being written under this folder of an S3 bucket ever appears.

        MinIO finds an upload only by its exact key, so there it takes a call `of_this_file`.
        """
        if self._is_s3:
            self.check_fence()
            abandon_uploads(self.fs, self.path if of_this_file else f"{self.path}/")

    @property
    def _is_s3(self) -> bool:
        return "s3a" in self.fs.protocol

    def _at(self, path: str) -> Self:
        return type(self)(self.fs, path, self.fence, self.origin)

    def _info(self) -> dict[str, Any] | None:
        """Look the path up. `fs.exists` and `os.path.exists` would take any error for absence."""
        try:
            return self._request(disk.info if self.is_local else self.fs.info)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _entries(self) -> dict[str, dict[str, Any]]:
        try:
            entries = self._request(disk.entries if self.is_local else lambda path: self.fs.ls(path, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        by_path = {entry["name"].rstrip("/"): entry for entry in entries}
        by_path.pop(self.path, None)
        return by_path

    def _matching(self, parts: list[str]) -> Iterator[Self]:
        """Match a pattern's parts below this folder as `glob` does, which would pass over what it cannot read."""
        if not parts:
            if (info := self._info()) and info["type"] != "directory":
                yield self
            return
        first, *rest = parts
        if not has_magic(first):
            yield from (self / first)._matching(rest)
            return
        if first == "**" and rest:
            yield from self._matching(rest)
        for child in self.children():
            if child.name.startswith(".") and not first.startswith("."):
                continue
            if first == "**":
                yield from child._matching(parts)
            if fnmatchcase(child.name, first):
                yield from child._matching(rest)

    def _fetch(self, start: int | None, stop: int | None) -> bytes:
        """Fetch a range once. An answer may be short only where the file ends."""
        if self.is_immutable:  # the Hub's files would read ahead
            with self.fs.open(self.path, cache_type="none") as file:
                file.seek(start or 0)
                data = file.read(-1 if stop is None else stop - (start or 0))
        else:
            data = self.fs.cat_file(self.path, start=start, end=stop)
        end = (start or 0) + len(data)
        if stop is not None and end > stop:
            raise ValueError("its server does not take byte ranges")
        if stop is not None and end < stop and end < self.fs.size(self.path):
            raise ConnectionError(f"the answer ended at byte {end:,} of {stop:,}")
        return data

    def _request(self, method: Callable[[str], R]) -> R:
        def request() -> R:
            if self.is_local:
                return method(self.path)
            with nullcontext() if self.fs.async_impl else _ONE_CONNECTION:
                if not self.is_immutable:
                    self.fs.invalidate_cache()  # fsspec would otherwise trust an old listing for ever
                return method(self.path)

        return with_retries(request, self)

    def _change(self, method: Callable[[str], object]) -> None:
        """Make a request that changes something. The fence is asked before each try, since a try may come late."""

        def fenced(path: str) -> None:
            self.check_fence()
            method(path)

        self._request(fenced)

    @contextmanager
    def _committing(self) -> Iterator[Any]:
        upload = self._request(lambda path: self.fs.open(path, "wb", autocommit=False))
        try:
            yield _Translating(upload, self)
            self.check_fence()
        except BaseException:
            upload.closed = True  # Azure's client publishes on closing, even on the garbage collector's
            with translated(self):
                upload.discard()
            raise
        with translated(self):
            upload.close()
            upload.commit()

    @contextmanager
    def _renaming(self) -> Iterator[IO[bytes]]:
        """Write through a local file, so that the connection is not held while the caller works."""
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.partial"
        with tempfile.NamedTemporaryFile(prefix="unbroken-") as spool:
            yield spool
            spool.flush()
            self.parent._request(lambda path: self.fs.makedirs(path, exist_ok=True))
            partial._request(lambda path: self.fs.put_file(spool.name, path))
        partial._change(lambda path: self.fs.mv(path, self.path))


class _Translating(io.RawIOBase):
    """An upload whose errors are `OSError`, which those of GCS's and Azure's clients are not."""

    def __init__(self, upload: Any, where: Location) -> None:
        self._upload = upload
        self._where = where

    def write(self, data: Any) -> int:
        with translated(self._where):
            return self._upload.write(data)
