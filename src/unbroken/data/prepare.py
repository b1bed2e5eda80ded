"""Writes the prepared format: token shards, an index for each, and last of all a manifest."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from unbroken.data.dataset import FORMAT_VERSION, MANIFEST, shard_file
from unbroken.data.example import ID_BITS, INDEX
from unbroken.data.fingerprint import fingerprint, fingerprint_file
from unbroken.data.read import Document, read_records
from unbroken.data.recognise import Conversation, Prompted, Row, TokenIds, recognise
from unbroken.data.render import Rendered, Renderer, Rendering
from unbroken.errors import Interrupted, UserError, some_of
from unbroken.storage import Location

log = logging.getLogger(__name__)

# Shard boundaries depend on the rows alone, so a shard built by an earlier attempt is still good.
SHARD_CHARACTERS = 1 << 24
_DOCUMENTS_PER_CALL = 32

LocatedRow = tuple[str, Row]


def prepare(
    files: list[Path],
    tokenizer: PreTrainedTokenizerBase,
    rendering: Rendering,
    cache: Location,
    interrupted: Callable[[], bool] = lambda: False,
) -> Location:
    """The folder in the cache that holds these files' tokens, built now if it is not there yet."""
    contents = [(file.suffix.lower() == ".txt", fingerprint_file(file, cache)) for file in files]
    folder = cache / "prepared" / fingerprint(FORMAT_VERSION, contents, _behaviour(tokenizer), asdict(rendering))
    if (folder / MANIFEST).exists():
        return folder

    log.info("Preparing %s", some_of(map(str, files)))
    renderer = Renderer(tokenizer, rendering)
    shards, windows = [], False
    for number, rows in enumerate(_split_into_shards(_rows(files, renderer, rendering))):
        if interrupted():
            raise Interrupted
        receipt = shard_file(folder, number, "json")
        if not receipt.exists():
            receipt.write_json(_write_shard(folder, number, rows, renderer))
        shards.append(receipt.read_json())
        windows = isinstance(rows[0][1], Document)

    wrapped = windows and rendering.kind == "masked"
    manifest = {
        "version": FORMAT_VERSION,
        "windows": windows,
        "max_length": rendering.max_length,
        "opening": renderer.opening if wrapped else [],
        "closing": renderer.closing if wrapped else [],
        "shards": shards,
    }
    (folder / MANIFEST).write_json(manifest, indent=None)
    return folder


def holds_conversations(files: list[Path]) -> bool:
    """Whether any file begins with messages, and so needs a chat template."""
    for record in (first for file in files for first in islice(read_records(file), 1)):
        with _at(record.where):
            row = recognise(record.value, labelled=False)
        if isinstance(row, Conversation) or (isinstance(row, Prompted) and not isinstance(row.prompt, str)):
            return True
    return False


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    """Everything about a tokenizer that can change the tokens."""
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else [type(tokenizer).__name__, tokenizer.get_vocab()]
    )
    return [rules, tokenizer.chat_template, tokenizer.special_tokens_map]


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def _rows(files: list[Path], renderer: Renderer, rendering: Rendering) -> Iterator[LocatedRow]:
    first: LocatedRow | None = None
    for file in files:
        for record in read_records(file):
            with _at(record.where):
                row = recognise(record.value, labelled=rendering.kind == "votes")
                renderer.check(row)
                first = first or (record.where, row)
                if isinstance(row, Document) != isinstance(first[1], Document):
                    raise UserError(f"plain text and other rows cannot share a dataset; compare {first[0]}.")
            yield record.where, row


def _split_into_shards(rows: Iterable[LocatedRow]) -> Iterator[list[LocatedRow]]:
    shard: list[LocatedRow] = []
    characters = 0
    for where, row in rows:
        shard.append((where, row))
        characters += 4 * len(row.ids) if isinstance(row, TokenIds) else len(repr(row))
        if characters >= SHARD_CHARACTERS:
            yield shard
            shard, characters = [], 0
    if shard:
        yield shard


def _render(rows: list[LocatedRow], renderer: Renderer) -> Iterator[Rendered]:
    documents = [row for _, row in rows if isinstance(row, Document)]
    for start in range(0, len(documents), _DOCUMENTS_PER_CALL):
        yield from renderer.documents(documents[start : start + _DOCUMENTS_PER_CALL])
    for where, row in rows:
        if not isinstance(row, Document):
            with _at(where):
                yield from renderer.row(row)


def _write_shard(folder: Location, number: int, rows: list[LocatedRow], renderer: Renderer) -> dict[str, Any]:
    """Write one shard's tokens and index, and return its receipt."""
    counts = Counter(rows=sum(not isinstance(row, Document) or row.opens for _, row in rows))
    entries, largest_id, digest = [], 0, hashlib.sha256()
    with shard_file(folder, number, "tokens").writing() as file:
        for rendered in _render(rows, renderer):
            stored, targets = rendered.stored, rendered.targets
            if not targets:
                counts["dropped_for_length" if rendered.truncated else "dropped_empty"] += 1
                continue
            entries.append((counts["tokens"], len(stored), targets, rendered.label))
            counts.update(tokens=len(stored), targets=targets, truncated=rendered.truncated, desirable=rendered.label)
            largest_id = max(largest_id, int((stored & ID_BITS).max()))
            file.write(stored.tobytes())
            digest.update(stored.data)
    index = np.array(entries, dtype=INDEX).tobytes()
    shard_file(folder, number, "index").write_bytes(index)
    digest.update(index)
    return {"entries": len(entries), "largest_id": largest_id, "sha256": digest.hexdigest(), "counts": dict(counts)}
