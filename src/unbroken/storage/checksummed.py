"""JSON documents that carry their own checksum, since a changed digit would still be valid JSON."""

import json
import logging
import zlib
from collections.abc import Callable
from typing import Any

from unbroken.errors import summarise
from unbroken.storage.location import Location

log = logging.getLogger(__name__)

Document = dict[str, Any]


def checksummed_json(document: Document) -> bytes:
    """Encode a document with one more field, `crc32`."""
    as_read = json.loads(json.dumps(document))
    return json.dumps(as_read | {"crc32": _checksum(as_read)}, separators=(",", ":")).encode()


def parse_checksummed(data: bytes, may_lack: Callable[[Document], bool] = lambda _: False) -> Document:
    """Decode such a document, or raise `ValueError`. `may_lack` tells those written before they had checksums."""
    try:
        document = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    if "crc32" not in document and may_lack(document):
        return document
    if document.pop("crc32", None) != _checksum(document):
        raise ValueError("it does not match its checksum")
    return document


def read_checksummed(file: Location, may_lack: Callable[[Document], bool] = lambda _: False) -> Document | None:
    """Read a document that can be made again. Return None if it is absent or damaged."""
    try:
        return parse_checksummed(file.read_bytes(), may_lack)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        log.warning("Doing without %s, which is damaged: %s.", file, summarise(error))
        return None


def remembered(file: Location, compute: Callable[[], Any]) -> Any:
    """Return what `compute` gives, keeping it in `file`. A file that cannot be used only costs the computation."""
    try:
        if memo := read_checksummed(file):
            return memo["value"]
    except OSError as error:
        log.debug("Cannot read %s: %s", file, summarise(error))
    value = compute()
    try:
        remember(file, value)
    except OSError as error:
        log.debug("Cannot write %s: %s", file, summarise(error))
    return value


def remember(file: Location, value: Any) -> None:
    file.write_bytes(checksummed_json({"value": value}))


def _checksum(document: Document) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())
