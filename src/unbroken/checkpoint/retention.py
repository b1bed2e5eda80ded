"""Deletes what a new checkpoint has made unnecessary, and what dead attempts have left. Only the run's owner does."""

from collections.abc import Callable

from unbroken.checkpoint.format import MANIFEST, folder_of, folders, read_manifest
from unbroken.storage import Location, in_parallel, move_folder


def prune(root: Location, step: int, keep: int, pinned: set[int], still_owner: Callable[[], None]) -> None:
    """Delete old checkpoints after the commit of `step`. Later steps stay: they could only be a newer owner's."""
    candidates = {number: folder for number, folder in folders(root).items() if number <= step}
    complete = [number for number, folder in candidates.items() if (folder / MANIFEST).exists()]
    for number in sorted(candidates.keys() - {*complete[-keep:], *pinned.intersection(complete)}):
        still_owner()
        (candidates[number] / MANIFEST).remove()  # first, so that a kill cannot leave a manifest without its shards
        candidates[number].remove()
    # Receipts have done their job, and a stale rank may have written here.
    newest = folder_of(root, step)
    listed = {file.name for file in read_manifest(newest).files}
    ours = [file for file in newest.children() if file.name.lstrip(".").startswith(("rank-", "receipt-"))]
    still_owner()
    in_parallel(Location.remove, [file for file in ours if file.name not in listed], not root.is_local)


def set_aside(folder: Location, why: str) -> Location:
    """Take a checkpoint out of use without deleting it."""
    aside = Location(folder.fs, f"{folder.path}.{why}")
    while aside.exists():
        aside = Location(folder.fs, f"{aside.path}-again")
    move_folder(folder, aside)
    return aside
