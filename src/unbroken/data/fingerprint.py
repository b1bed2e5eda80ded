"""Content hashes: what prepared data is addressed by, and what a resumed run compares."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbroken.errors import UserError
from unbroken.storage import Location, in_parallel, remembered

_RATIO = 0x9E3779B97F4A7C15
# The parts of a signed link that differ each time it is made.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|sig|se|st|token)=[^&]*&?", re.IGNORECASE
)

Stamp = list[str] | None


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def sequence_hash(hashes: NDArray[np.uint64]) -> int:
    """A polynomial in the hashes, so that those of its parts can be joined, wherever it was cut."""
    return int((hashes * np.cumprod(np.full(len(hashes), _RATIO, np.uint64))).sum(dtype=np.uint64))


def joined_hash(first: int, length: int, second: int) -> int:
    """The `sequence_hash` of two sequences end to end, from theirs and the first one's length."""
    return (first + second * pow(_RATIO, length, 2**64)) % 2**64


def fingerprint_files(files: list[Location], cache: Location, stamps: list[Stamp] | None = None) -> str:
    """Hash the files' bytes. The cache remembers the result by their stamps, so that a restart reads none again."""
    if not files:
        return fingerprint([])
    if stamps is None:
        stamps = in_parallel(stamp_of, files)

    def of_one(file: Location, stamp: Stamp) -> str:
        if stamp and not file.is_local:  # the store's word will do: hashing would take a second download
            return fingerprint(stamp)
        if len(files) > 1:
            return _remembered(lambda: _digest(file), stamp, cache)
        return _digest(file)

    pairs = list(zip(files, stamps, strict=True))
    whole = stamps if all(stamps) else None
    return _remembered(lambda: fingerprint(in_parallel(lambda pair: of_one(*pair), pairs)), whole, cache)


def stamp_of(file: Location) -> Stamp:
    """What changes when the file does; None if its file system tells no more than its size."""
    name = _SIGNATURE.sub("", str(file))  # it is only ever stored as a hash
    if file.is_immutable:
        return [name]
    if len(stamp := file.stamp()) > 1:
        return [name, *stamp]
    return None


def _remembered(compute: Callable[[], str], stamp: Any, cache: Location) -> str:
    if not stamp:
        return compute()
    return remembered(cache / "hashes" / f"{fingerprint(stamp)}.hash", compute)


def _digest(file: Location) -> str:
    digest = hashlib.sha256()
    try:
        with file.reading() as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    return digest.hexdigest()
