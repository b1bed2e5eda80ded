"""Whole folders: moving, mirroring and removing them, on a disk or a store."""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path

from unbroken.errors import StorageError, UserError, summarise
from unbroken.storage.location import Location
from unbroken.storage.retries import is_full
from unbroken.storage.transfers import PARALLEL_REQUESTS, in_parallel

# Without one of these, a folder does not pass for a checkpoint, a model or an adapter.
_KEYSTONES = ("manifest.json", "config.json", "adapter_config.json")
_BYTES_PER_REQUEST = 16 << 20


def move_folder(source: Location, target: Location) -> None:
    """Move a folder within one file system, to a name that is free."""
    if not source.is_object_store:
        source.rename(target)
        return
    names = [file.path.removeprefix(source.path + "/") for file in source.files()]
    keystones_last(lambda name: (source / name).copy_to(target / name), names)
    remove_folder(source)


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


def writable_folder(url: str | Location, key: str) -> Location:
    """The folder that config key `key` names, created if need be."""
    folder = url if isinstance(url, Location) else Location.of(url)
    try:
        probe = folder / f".probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.remove()
    except OSError as error:
        if isinstance(error, StorageError) or is_full(error):  # the config is right, and the trouble may pass
            raise
        raise UserError(
            f"{key}: cannot write to {url} ({summarise(error)}). Name a folder that you can write to."
        ) from error
    return folder


def download(file: Location, copy: Location) -> None:
    size = file.size()

    def read(start: int) -> bytes:
        stop = min(size, start + _BYTES_PER_REQUEST)
        if len(data := file.read_bytes(start, stop)) < stop - start:
            raise StorageError(f"{file} has become shorter while it was being downloaded.")
        return data

    stride = _BYTES_PER_REQUEST * PARALLEL_REQUESTS
    with copy.writing(size) as written:
        for first in range(0, size, stride):
            starts = range(first, min(size, first + stride), _BYTES_PER_REQUEST)
            written.writelines(in_parallel(read, starts))


def keystones_last(transfer: Callable[[str], None], names: list[str]) -> None:
    """Transfer a folder's files in an order in which it never passes for whole too early."""
    in_parallel(transfer, [name for name in names if name not in _KEYSTONES])
    for name in set(names).intersection(_KEYSTONES):
        transfer(name)


def remove_folder(folder: Location) -> None:
    for name in _KEYSTONES:
        (folder / name).remove()
    folder.remove()
