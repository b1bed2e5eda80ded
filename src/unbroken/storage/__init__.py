"""Files and folders on a disk or an object store, with writes that are either whole or absent."""

from unbroken.errors import StorageError
from unbroken.storage.checksummed import checksummed_json, parse_checksummed, read_checksummed, remember, remembered
from unbroken.storage.folders import (
    StagingFolder,
    download,
    is_unfinished,
    mirror,
    move_folder,
    strictly,
    sweep_staged,
    writable_folder,
    writing_folder,
)
from unbroken.storage.location import Location, is_url
from unbroken.storage.retries import from_the_hub, is_transient, run_failure, with_retries, without_retries
from unbroken.storage.transfers import in_parallel

__all__ = [
    "Location",
    "StagingFolder",
    "StorageError",
    "checksummed_json",
    "download",
    "from_the_hub",
    "in_parallel",
    "is_transient",
    "is_unfinished",
    "is_url",
    "mirror",
    "move_folder",
    "parse_checksummed",
    "read_checksummed",
    "remember",
    "remembered",
    "run_failure",
    "strictly",
    "sweep_staged",
    "with_retries",
    "without_retries",
    "writable_folder",
    "writing_folder",
]
