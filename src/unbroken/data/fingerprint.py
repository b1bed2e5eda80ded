"""Content hashes: what prepared data is addressed by, and what a resumed run compares."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from unbroken.errors import UserError
from unbroken.storage import Location


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint_file(path: Path, cache: Location) -> str:
    """A hash of the file's bytes. The cache remembers it, so that a restart does not read the file again."""
    stat = path.stat()
    memo = cache / "hashes" / fingerprint(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if memo.exists():
        return memo.read_bytes().decode()
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    with suppress(OSError):  # a read-only home only costs reading the file again
        memo.write_bytes(digest.encode())
    return digest
