"""Deletes what a new checkpoint has made unnecessary."""

from unbroken.checkpoint.format import MANIFEST, committed, folders, read_manifest
from unbroken.storage import Location


def prune(root: Location, keep: int) -> None:
    """Keep the newest `keep` checkpoints. Only rank 0 calls this, and only after a commit."""
    kept = committed(root)[-keep:]
    for folder in folders(root).values():
        if folder not in kept:
            (folder / MANIFEST).remove()  # first, so that a kill cannot leave a manifest without its shards
            folder.remove()
    # Receipts have done their job, and an attempt that died at this step may have left files.
    listed = {file.name for file in read_manifest(kept[-1]).files}
    for file in kept[-1].children():
        if file.name.lstrip(".").startswith(("rank-", "receipt-")) and file.name not in listed:
            file.remove()
