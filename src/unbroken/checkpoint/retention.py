"""Deletes what a new checkpoint has made unnecessary, and what dead attempts have left. Only the run's owner does."""

from collections.abc import Callable

from unbroken.checkpoint.format import MANIFEST, folder_of, folders, read_manifest
from unbroken.config.schema import CheckpointConfig
from unbroken.storage import Location


def prune(
    root: Location, step: int, config: CheckpointConfig, pinned: set[int], still_owner: Callable[[], None]
) -> None:
    """After the commit of `step`. Later steps are never touched: they could only be those of a newer owner."""
    candidates = {number: folder for number, folder in folders(root).items() if number <= step}
    complete = [number for number, folder in candidates.items() if (folder / MANIFEST).exists()]
    lasting = {n for n in complete if n in pinned or (config.keep_every_steps and n % config.keep_every_steps == 0)}
    for number in sorted(candidates.keys() - lasting - set(complete[-config.keep :])):
        still_owner()
        (candidates[number] / MANIFEST).remove()  # first, so that a kill cannot leave a manifest without its shards
        candidates[number].remove()
    # Receipts have done their job, and a stale rank may have written here.
    newest = folder_of(root, step)
    listed = {file.name for file in read_manifest(newest).files}
    for file in newest.children():
        if file.name.lstrip(".").startswith(("rank-", "receipt-")) and file.name not in listed:
            still_owner()
            file.remove()


def sweep(root: Location) -> list[int]:
    """At a start, delete the saves that never finished, and return their steps.

    This also fences off the previous owner: a manifest that it has yet to publish goes with its folder.
    """
    unfinished = {step: folder for step, folder in folders(root).items() if not (folder / MANIFEST).exists()}
    for folder in unfinished.values():
        folder.remove()
    return list(unfinished)


def set_aside(folder: Location, why: str) -> Location:
    """Take a checkpoint out of use without deleting it."""
    aside = Location(folder.fs, f"{folder.path}.{why}")
    while aside.exists():
        aside = Location(folder.fs, f"{aside.path}-again")
    folder.fs.mv(folder.path, aside.path, recursive=True)
    return aside
