"""Whole folders, on a disk or a store: moving them, publishing them at once, and lending them to libraries."""

import hashlib
import logging
import os
import re
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from unbroken.errors import Interrupted, RunFailed, StorageError, UserError, summarise
from unbroken.storage.disk import sync
from unbroken.storage.location import Location
from unbroken.storage.retries import is_a_failed_transfer, is_full, is_transient, with_retries
from unbroken.storage.transfers import PARALLEL_REQUESTS, in_parallel
from unbroken.swapping import swapped

log = logging.getLogger(__name__)


# Whole folders: moving, mirroring and removing them, on a disk or a store.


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


# A folder that appears whole or not at all.
# On a disk it is written under a name of its own and renamed. A later writer takes that name away, so an earlier one
# that wakes up has nothing to publish. An object store cannot rename, so there the file that readers look for first
# arrives last.


# In an unfinished folder, what it is being made from.
_MARK = ".unfinished"
_HIDDEN = re.compile(r"\.(.+?)(\.[0-9a-f]{8})?\.(partial|replaced)")


@dataclass(frozen=True)
class StagingFolder:
    """A folder in the making. Small files go in `path`, which is local; large ones stream through `open`."""

    path: Path
    remote: Location | None = None

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file that is durable once it is closed, since it may be written on another node than rank 0's."""
        return self._large(name).writing()

    def has(self, name: str) -> bool:
        """Return whether an earlier writer of the same content has finished this large file."""
        return self._large(name).exists()

    def subfolder(self, name: str) -> Self:
        (self.path / name).mkdir(exist_ok=True)
        return type(self)(self.path / name, self.remote and self.remote / name)

    def _large(self, name: str) -> Location:
        return (self.remote or Location.of(self.path)) / name


def writing_folder(final: Location, content: str | None = None) -> AbstractContextManager[StagingFolder]:
    """Give a staging folder that takes the place of `final`, durably, when the block ends without an error.

    `content` is a fingerprint of what will be written. With it, the large files that an interrupted or killed writer
    of the same content had finished are kept.
    """
    mark = (content or uuid.uuid4().hex).encode()
    if final.is_local:
        return _on_a_disk(final, mark)
    return _on_a_store(final, mark)


def is_unfinished(folder: Location) -> bool:
    """Return whether this is a staging folder that was being written in place, as on a store."""
    return (folder / _MARK).exists()


def sweep_staged(folder: Location, keep_folders: bool = False) -> None:
    """Remove what was being written in this folder, so that whoever was writing it can never publish it."""
    for child in folder.children(only_files=keep_folders):
        if (match := _HIDDEN.fullmatch(child.name)) and match[2]:
            _discard(child)


@contextmanager
def _on_a_disk(final: Location, mark: bytes) -> Iterator[StagingFolder]:
    workspace = _hidden_name(final)
    _take_over(final, workspace, mark)
    with _discarded_on_error(workspace):
        (workspace / _MARK).write_bytes(mark)
        folder = Path(workspace.path, "new")
        folder.mkdir(exist_ok=True)
        yield StagingFolder(folder)
        for file in (workspace / "new").files():
            if _HIDDEN.fullmatch(file.name):  # a killed writer's
                file.remove()
        for path in (*folder.rglob("*"), folder):
            with_retries(partial(sync, path), path)
        final.check_fence()
        if not (workspace / _MARK).exists():  # our later files have made the folder again, without the earlier ones
            raise RunFailed(f"Another process has begun to write {final}, so this one has left off.")
        if final.exists():
            move_folder(final, workspace / "old")
        move_folder(workspace / "new", final)
    workspace.remove()


@contextmanager
def _on_a_store(final: Location, mark: bytes) -> Iterator[StagingFolder]:
    if _is_marked(final, mark) or not final.exists():
        target = final
    else:
        target = next((staging for staging in _staged_for(final) if _is_marked(staging, mark)), _hidden_name(final))
    for staging in _staged_for(final):
        if staging != target:
            _discard(staging)
    with _discarded_on_error(target), tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        (target / _MARK).write_bytes(mark)
        yield StagingFolder(Path(scratch), target)
        if not _is_marked(target, mark):
            raise RunFailed(f"Another process has begun to write {final}, so this one has left off.")
        names = [file.relative_to(scratch).as_posix() for file in Path(scratch).rglob("*") if file.is_file()]
        (target / _MARK).remove()
        keystones_last(lambda name: (target / name).write_bytes(Path(scratch, name).read_bytes()), names)
    if target != final:
        remove_folder(final)
        move_folder(target, final)


def _take_over(final: Location, workspace: Location, mark: bytes) -> None:
    """Adopt an earlier staging folder of the same content as `workspace`, and discard all others."""
    for staging in _staged_for(final):
        if _is_marked(staging, mark) and not workspace.exists():
            move_folder(staging, workspace)
        else:
            _discard(staging)


@contextmanager
def _discarded_on_error(staging: Location) -> Iterator[None]:
    """Leave no debris, least of all on a full disk. What a notice has cut short stays, to be continued."""
    try:
        yield
    except Interrupted:
        raise
    except Exception:
        try:
            # No other writer on a disk has this name, so the folder is ours to remove whoever holds the lease.
            (staging.fenced(None) if staging.is_local else staging).remove()
        except (OSError, UserError) as error:
            log.warning("Cannot remove the unfinished %s: %s", staging, summarise(error))
        raise


def _discard(staging: Location) -> None:
    if staging.is_local:  # in one step, so that its writer cannot publish it half deleted
        aside = _hidden_name(staging.parent / "discarded")
        with suppress(FileNotFoundError):  # its writer has just given it up
            staging.rename(aside)
        staging = aside
    (staging / _MARK).remove()
    staging.remove()


def _staged_for(final: Location) -> list[Location]:
    matches = ((child, _HIDDEN.fullmatch(child.name)) for child in final.parent.children())
    return [child for child, match in matches if match and match[1] in (final.name, "discarded")]


def _hidden_name(final: Location) -> Location:
    return final.parent / f".{final.name}.{uuid.uuid4().hex[:8]}.partial"


def _is_marked(staging: Location, mark: bytes) -> bool:
    return (staging / _MARK).exists() and (staging / _MARK).read_bytes() == mark


# Calls a library that reads or writes a folder by itself, without letting it take an I/O error for a missing file.


R = TypeVar("R")

_ONE_AT_A_TIME = threading.RLock()


def strictly(call: Callable[[], R], where: object) -> R:
    """Repeat the call after any I/O error, even one that `os.path.isfile` has swallowed. Its other errors are its own.

    transformers would otherwise load a tokenizer without its chat template, or blame the folder.
    """

    def watched() -> tuple[Any, Exception | None]:
        caller = threading.get_ident()
        swallowed: list[OSError] = []

        def stat(*arguments: Any, **options: Any) -> os.stat_result:
            try:
                return real_stat(*arguments, **options)
            except OSError as error:
                if threading.get_ident() == caller and is_transient(error):
                    swallowed.append(error)
                raise

        result = None
        failure = None
        with _ONE_AT_A_TIME:
            real_stat = os.stat
            try:
                with swapped(os, stat=stat):
                    result = call()
            except Exception as error:
                failure = error
        if swallowed:
            raise swallowed[0]
        if failure and is_a_failed_transfer(failure):
            raise failure
        return result, failure

    result, failure = with_retries(watched, where)
    if failure:
        raise failure
    return result
