"""Files and folders on a disk or an object store, with writes that are either whole or absent."""

from unbroken.storage.folders import Draft, download, mirror, move_folder, writable_folder, writing_folder
from unbroken.storage.location import Location, is_url
from unbroken.storage.transfers import StorageError, in_parallel

__all__ = [
    "Draft",
    "Location",
    "StorageError",
    "download",
    "in_parallel",
    "is_url",
    "mirror",
    "move_folder",
    "writable_folder",
    "writing_folder",
]
