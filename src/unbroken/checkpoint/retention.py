"""Deletes what a new checkpoint has made unnecessary, and what dead attempts have left. Only the run's owner does."""

from itertools import islice

from unbroken.checkpoint.format import MANIFEST, Manifest, folder_of, folders
from unbroken.storage import Location, in_parallel, move_folder


def prune(root: Location, newest: Manifest, keep: int, pinned: set[int]) -> None:
    """Delete old checkpoints after a commit. Later steps stay: they could only be a newer owner's."""
    earlier = {step: folder for step, folder in folders(root).items() if step < newest.step}
    complete = (step for step in reversed(earlier) if (earlier[step] / MANIFEST).exists())
    for step in sorted(earlier.keys() - {*islice(complete, keep - 1), *pinned}):
        (earlier[step] / MANIFEST).remove()  # first, so that a kill cannot leave a manifest without its shards
        earlier[step].remove()
    # Receipts have done their job, and a stale rank may have written here.
    listed = {file.name for file in newest.files}
    files = folder_of(root, newest.step).children()
    ours = [file for file in files if file.name.lstrip(".").startswith(("rank-", "receipt-"))]
    in_parallel(Location.remove, [file for file in ours if file.name not in listed], not root.is_local)


def set_aside(folder: Location, why: str) -> Location:
    """Take a checkpoint out of use without deleting it."""
    aside = folder.parent / f"{folder.name}.{why}"
    while aside.exists():
        aside = folder.parent / f"{aside.name}-again"
    move_folder(folder, aside)
    return aside
