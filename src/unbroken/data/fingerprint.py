"""Content hashes: what prepared data is addressed by, and what a resumed run compares."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbroken.errors import UserError
from unbroken.storage import Location, in_parallel

_RATIO = 0x9E3779B97F4A7C15
# The parts of a signed link that differ each time it is made.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|sig|se|st|token)=[^&]*&?", re.IGNORECASE
)
_HUB_COMMIT = re.compile(r"hf://.*@[0-9a-f]{40}/")


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def sequence_hash(hashes: NDArray[np.uint64]) -> int:
    """A polynomial in the hashes, so that those of its parts can be joined, wherever it was cut."""
    return int((hashes * np.cumprod(np.full(len(hashes), _RATIO, np.uint64))).sum(dtype=np.uint64))


def joined_hash(first: int, length: int, second: int) -> int:
    """The `sequence_hash` of two sequences end to end, from theirs and the first one's length."""
    return (first + second * pow(_RATIO, length, 2**64)) % 2**64


def fingerprint_files(files: list[Location], cache: Location) -> str:
    """Hash the files' bytes. The cache remembers the result, so that a restart does not read them again."""
    stamps = in_parallel(_stamp, files)

    def of_one(file: Location, stamp: list[str] | None) -> str:
        if stamp and not file.is_local:  # the store's word will do: hashing would take a second download
            return fingerprint(stamp)
        if len(files) > 1:
            return _remembered(lambda: _digest(file), stamp, cache)
        return _digest(file)

    pairs = list(zip(files, stamps, strict=True))
    whole = stamps if all(stamps) else None
    return _remembered(lambda: fingerprint(in_parallel(lambda pair: of_one(*pair), pairs)), whole, cache)


def _stamp(file: Location) -> list[str] | None:
    """What changes when the file does; None if its file system tells no more than its size."""
    name = _SIGNATURE.sub("", str(file))  # it is only ever stored as a hash
    if _HUB_COMMIT.match(name):
        return [name]
    if len(stamp := file.stamp()) > 1:
        return [name, *stamp]
    return None


def _remembered(compute: Callable[[], str], stamp: Any, cache: Location) -> str:
    memo = cache / "hashes" / fingerprint(stamp)
    if stamp and memo.exists():
        return memo.read_bytes().decode()
    digest = compute()
    with suppress(PermissionError):  # a read-only cache only costs reading the file again
        if stamp:
            memo.write_bytes(digest.encode())
    return digest


def _digest(file: Location) -> str:
    digest = hashlib.sha256()
    try:
        with file.reading() as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    return digest.hexdigest()
