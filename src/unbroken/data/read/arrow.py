"""Parquet and Arrow, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import pyarrow as pa

from unbroken.config.data import Reading
from unbroken.data.read import records
from unbroken.data.read.files import File
from unbroken.data.read.records import TOO_LONG, Record, Unreadable

_ROWS_PER_BATCH = 256


def read_parquet(file: File, reading: Reading) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with file.place.reading(seekable=True) as raw:
        table = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        yield from _rows(table.iter_batches(_ROWS_PER_BATCH, use_threads=False), file)


def read_arrow(file: File, reading: Reading) -> Iterator[Record]:
    """Read the rows of an Arrow file.

    `datasets` saves Arrow's streaming format, and other tools its file format, which wraps that.
    """
    with file.bytes() as stream:
        wrapped = stream.read(6) == b"ARROW1"
    if wrapped:
        with file.place.reading(seekable=True) as raw:
            table = pa.ipc.open_file(raw)
            yield from _rows(map(table.get_batch, range(table.num_record_batches)), file)
    else:
        with file.bytes() as stream:
            yield from _rows(pa.ipc.open_stream(stream), file)


def _rows(batches: Iterable[pa.RecordBatch], file: File) -> Iterator[Record]:
    numbers = count(1)
    name = str(file)
    for batch in batches:
        for start in range(0, len(batch), _ROWS_PER_BATCH):
            for row in batch.slice(start, _ROWS_PER_BATCH).to_pylist():
                row, size = _without_gaps(row)
                too_long = size > records.MAX_ROW_CHARACTERS
                yield Record(f"{name}, row {next(numbers)}", Unreadable(TOO_LONG) if too_long else row, size)


def _without_gaps(value: Any) -> tuple[Any, int]:
    """The value and its size, less the keys that Arrow has added as null because other rows have them."""
    if isinstance(value, dict):
        inner = {key: _without_gaps(item) for key, item in value.items() if item is not None}
        return {key: item for key, (item, _) in inner.items()}, 1 + sum(size for _, size in inner.values())
    if isinstance(value, list) and value and not isinstance(value[0], int):
        items, sizes = zip(*map(_without_gaps, value), strict=True)
        return list(items), sum(sizes)
    return value, len(value) if isinstance(value, str | list) else 1
