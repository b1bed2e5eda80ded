"""Whole folders. An object store cannot rename one, so there the file that readers look for first arrives last."""

import hashlib
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from unbroken.errors import UserError, summarise
from unbroken.storage.disk import sync
from unbroken.storage.location import Location
from unbroken.storage.transfers import PARALLEL_REQUESTS, StorageError, in_parallel

# Without one of these, a folder does not pass for a checkpoint, a model or an adapter.
_KEYSTONES = ("manifest.json", "config.json", "adapter_config.json")
_BYTES_PER_REQUEST = 16 << 20


@dataclass(frozen=True)
class Draft:
    """A folder in the making. Small files go in `path`, which is local; large ones stream through `open`."""

    path: Path
    remote: Location | None = None

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file that is durable once it is closed, since it may be written on another node than rank 0's."""
        return ((self.remote or Location.of(self.path)) / name).writing()

    def subfolder(self, name: str) -> Self:
        (self.path / name).mkdir()
        return type(self)(self.path / name, self.remote and self.remote / name)


@contextmanager
def writing_folder(final: Location) -> Iterator[Draft]:
    """An empty folder that takes the place of `final`, durably, when the block ends without an error."""
    partial, replaced = (final.parent / f".{final.name}.{state}" for state in ("partial", "replaced"))
    partial.remove()
    replaced.remove()
    if final.is_local:
        folder = Path(partial.path)
        folder.mkdir(parents=True)
        yield Draft(folder)
        for file in folder.rglob("*"):
            sync(file)
        if final.exists():
            move_folder(final, replaced)
        move_folder(partial, final)
        replaced.remove()
        return
    target = partial if final.exists() else final
    with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        yield Draft(Path(scratch), target)
        names = [file.relative_to(scratch).as_posix() for file in Path(scratch).rglob("*") if file.is_file()]
        _keystones_last(lambda name: (target / name).write_bytes(Path(scratch, name).read_bytes()), names)
    if target is partial:
        _remove_folder(final)
        move_folder(partial, final)


def move_folder(source: Location, target: Location) -> None:
    """Move a folder within one file system, to a name that is free."""
    if source.is_local:
        Path(source.path).rename(target.path)
        sync(Path(target.parent.path))
        return
    if not source.is_object_store:
        source.rename(target)
        return
    names = [file.path.removeprefix(source.path + "/") for file in source.files()]
    _keystones_last(lambda name: (source / name).copy_to(target / name), names)
    _remove_folder(source)


def mirror(folder: Location, home: Path, wanted: Callable[[str], bool]) -> Path:
    """A local copy under `home` of the wanted files in a remote folder, for libraries that need a path."""
    files = folder.children(only_files=True)
    version = repr([str(folder), *((file.name, file.stamp()) for file in files)])
    copy = home / hashlib.sha256(version.encode()).hexdigest()[:32]
    copy.mkdir(parents=True, exist_ok=True)
    for file in files:
        if wanted(file.name) and not (copy / file.name).exists():
            download(file, Location.of(copy / file.name))
    return copy


def writable_folder(url: str, key: str) -> Location:
    """The folder that config key `key` names, created if need be."""
    folder = Location.of(url)
    try:
        probe = folder / f".probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.remove()
    except StorageError:
        raise
    except OSError as error:
        raise UserError(
            f"{key}: cannot write to {url} ({summarise(error)}). Name a folder that you can write to."
        ) from error
    return folder


def download(file: Location, copy: Location) -> None:
    size = file.size()
    stride = _BYTES_PER_REQUEST * PARALLEL_REQUESTS
    with copy.writing() as written:
        for first in range(0, size, stride):
            starts = range(first, min(size, first + stride), _BYTES_PER_REQUEST)
            written.writelines(in_parallel(lambda at: file.read_bytes(at, min(size, at + _BYTES_PER_REQUEST)), starts))


def _keystones_last(transfer: Callable[[str], None], names: list[str]) -> None:
    in_parallel(transfer, [name for name in names if name not in _KEYSTONES])
    for name in set(names).intersection(_KEYSTONES):
        transfer(name)


def _remove_folder(folder: Location) -> None:
    for name in _KEYSTONES:
        (folder / name).remove()
    folder.remove()
