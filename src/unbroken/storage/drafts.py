"""A folder that appears whole or not at all.

On a disk it is written under a name of its own and renamed. A later writer takes that name away, so an earlier one
that wakes up has nothing to publish. An object store cannot rename, so there the file that readers look for first
arrives last.
"""

import logging
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Self

from unbroken.errors import Interrupted, RunFailed, UserError, summarise
from unbroken.storage.disk import sync
from unbroken.storage.folders import keystones_last, move_folder, remove_folder
from unbroken.storage.location import Location
from unbroken.storage.retries import persistently

log = logging.getLogger(__name__)

# In an unfinished folder, what it is being made from.
_MARK = ".unfinished"
_HIDDEN = re.compile(r"\.(.+?)(\.[0-9a-f]{8})?\.(partial|replaced)")


@dataclass(frozen=True)
class Draft:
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


def writing_folder(final: Location, content: str | None = None) -> AbstractContextManager[Draft]:
    """Give a draft that takes the place of `final`, durably, when the block ends without an error.

    `content` is a fingerprint of what will be written. With it, the large files that an interrupted or killed writer
    of the same content had finished are kept.
    """
    mark = (content or uuid.uuid4().hex).encode()
    if final.is_local:
        return _on_a_disk(final, mark)
    return _on_a_store(final, mark)


def is_unfinished(folder: Location) -> bool:
    """Return whether this is a draft that was being written in place, as on a store."""
    return (folder / _MARK).exists()


def sweep_drafts(folder: Location, keep_folders: bool = False) -> None:
    """Remove what was being written in this folder, so that whoever was writing it can never publish it."""
    for child in folder.children(only_files=keep_folders):
        if (match := _HIDDEN.fullmatch(child.name)) and match[2]:
            _discard(child)


@contextmanager
def _on_a_disk(final: Location, mark: bytes) -> Iterator[Draft]:
    workspace = _hidden_name(final)
    _take_over(final, workspace, mark)
    with _discarded_on_error(workspace):
        (workspace / _MARK).write_bytes(mark)
        folder = Path(workspace.path, "new")
        folder.mkdir(exist_ok=True)
        yield Draft(folder)
        for file in (workspace / "new").files():
            if _HIDDEN.fullmatch(file.name):  # a killed writer's
                file.remove()
        for path in (*folder.rglob("*"), folder):
            persistently(partial(sync, path), path)
        final.check_guard()
        if not (workspace / _MARK).exists():  # our later files have made the folder again, without the earlier ones
            raise RunFailed(f"Another process has begun to write {final}, so this one has left off.")
        if final.exists():
            move_folder(final, workspace / "old")
        move_folder(workspace / "new", final)
    workspace.remove()


@contextmanager
def _on_a_store(final: Location, mark: bytes) -> Iterator[Draft]:
    if _is_marked(final, mark) or not final.exists():
        target = final
    else:
        target = next((draft for draft in _drafts_of(final) if _is_marked(draft, mark)), _hidden_name(final))
    for draft in _drafts_of(final):
        if draft != target:
            _discard(draft)
    with _discarded_on_error(target), tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        (target / _MARK).write_bytes(mark)
        yield Draft(Path(scratch), target)
        if not _is_marked(target, mark):
            raise RunFailed(f"Another process has begun to write {final}, so this one has left off.")
        names = [file.relative_to(scratch).as_posix() for file in Path(scratch).rglob("*") if file.is_file()]
        (target / _MARK).remove()
        keystones_last(lambda name: (target / name).write_bytes(Path(scratch, name).read_bytes()), names)
    if target != final:
        remove_folder(final)
        move_folder(target, final)


def _take_over(final: Location, workspace: Location, mark: bytes) -> None:
    """Adopt an earlier draft of the same content as `workspace`, and discard all others."""
    for draft in _drafts_of(final):
        if _is_marked(draft, mark) and not workspace.exists():
            move_folder(draft, workspace)
        else:
            _discard(draft)


@contextmanager
def _discarded_on_error(draft: Location) -> Iterator[None]:
    """Leave no debris, least of all on a full disk. A draft that a notice has cut short stays, to be continued."""
    try:
        yield
    except Interrupted:
        raise
    except Exception:
        try:
            # No other writer has a disk's draft under this name, so it is ours to remove whoever holds the claim.
            (draft.guarded(None) if draft.is_local else draft).remove()
        except (OSError, UserError) as error:
            log.warning("Cannot remove the unfinished %s: %s", draft, summarise(error))
        raise


def _discard(draft: Location) -> None:
    if draft.is_local:  # in one step, so that its writer cannot publish it half deleted
        aside = _hidden_name(draft.parent / "discarded")
        with suppress(FileNotFoundError):  # its writer has just given it up
            draft.rename(aside)
        draft = aside
    (draft / _MARK).remove()
    draft.remove()


def _drafts_of(final: Location) -> list[Location]:
    matches = ((child, _HIDDEN.fullmatch(child.name)) for child in final.parent.children())
    return [child for child, match in matches if match and match[1] in (final.name, "discarded")]


def _hidden_name(final: Location) -> Location:
    return final.parent / f".{final.name}.{uuid.uuid4().hex[:8]}.partial"


def _is_marked(draft: Location, mark: bytes) -> bool:
    return (draft / _MARK).exists() and (draft / _MARK).read_bytes() == mark
