"""Files and folders on a disk or an object store, with writes that are either whole or absent."""

from unbroken.errors import StorageError
from unbroken.storage.drafts import Draft, is_unfinished, sweep_drafts, writing_folder
from unbroken.storage.folders import download, mirror, move_folder, writable_folder
from unbroken.storage.location import Location, is_url
from unbroken.storage.lookups import strictly
from unbroken.storage.retries import can_pass, from_the_hub, persistently, run_failure, without_retries
from unbroken.storage.sealed import read_sealed, remember, remembered, seal, unseal
from unbroken.storage.transfers import in_parallel

__all__ = [
    "Draft",
    "Location",
    "StorageError",
    "can_pass",
    "download",
    "from_the_hub",
    "in_parallel",
    "is_unfinished",
    "is_url",
    "mirror",
    "move_folder",
    "persistently",
    "read_sealed",
    "remember",
    "remembered",
    "run_failure",
    "seal",
    "strictly",
    "sweep_drafts",
    "unseal",
    "without_retries",
    "writable_folder",
    "writing_folder",
]
