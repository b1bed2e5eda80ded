"""Parquet and Arrow, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import pyarrow as pa

from unbroken.config.data import Reading
from unbroken.data.read import records
from unbroken.data.read.files import File
from unbroken.data.read.records import TOO_LONG, Record, Unreadable
from unbroken.errors import UserError

_ROWS_PER_BATCH = 256
_BYTES_PER_BATCH = 1 << 26
_BYTES_PER_CHARACTER = 4
# A column may unpack to any size, unless it is also this many times larger than it is stored.
_ALWAYS_UNPACKED = 1 << 28
_MOST_COMPRESSION = 200


def read_parquet(file: File, reading: Reading) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with file.place.reading(seekable=True) as raw:
        table = ParquetFile(raw, buffer_size=1 << (20 if file.place.is_local else 24), pre_buffer=False)

        def batches() -> Iterator[pa.RecordBatch]:
            for group in range(table.num_row_groups):
                rows = _rows_per_batch(table.metadata.row_group(group), f"{file}, row group {group + 1}")
                yield from table.iter_batches(rows, [group], use_threads=False)

        yield from _rows(batches(), file)


def _rows_per_batch(group: Any, where: str) -> int:
    """Choose a batch that fits in memory from a row group's metadata, or refuse the group before it is unpacked."""
    rows = max(1, group.num_rows)
    row_bytes = 1.0
    for column in map(group.column, range(group.num_columns)):
        unpacked = column.total_uncompressed_size
        compression = unpacked / max(1, column.total_compressed_size)
        values = column.num_values / rows
        if values > records.MAX_ROW_CHARACTERS or unpacked / rows > _BYTES_PER_CHARACTER * records.MAX_ROW_CHARACTERS:
            raise UserError(f"{where}: {TOO_LONG}")
        if unpacked > _ALWAYS_UNPACKED and compression > _MOST_COMPRESSION:
            raise UserError(
                f"{where}: the column {column.path_in_schema} unpacks to {unpacked:,} bytes, over {_MOST_COMPRESSION} "
                "times its stored size. Save the file with smaller row groups."
            )
        value_bytes = 8.0
        if column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
            # Every value could be one that takes up the whole dictionary.
            value_bytes = (column.data_page_offset - column.dictionary_page_offset) * compression
        row_bytes += unpacked / rows + values * value_bytes
    return int(min(_ROWS_PER_BATCH, max(1, _BYTES_PER_BATCH // row_bytes)))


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
        for piece in _pieces(batch):
            if piece.nbytes > 2 * _BYTES_PER_CHARACTER * records.MAX_ROW_CHARACTERS:  # in Python it would be larger yet
                yield Record(f"{name}, row {next(numbers)}", Unreadable(TOO_LONG), records.MAX_ROW_CHARACTERS)
                continue
            for row in piece.to_pylist():
                row, size = _without_gaps(row)
                too_long = size > records.MAX_ROW_CHARACTERS
                yield Record(f"{name}, row {next(numbers)}", Unreadable(TOO_LONG) if too_long else row, size)


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch into single rows, or a few that are small enough to turn into Python's values together."""
    for start in range(0, len(batch), _ROWS_PER_BATCH):
        piece = batch.slice(start, _ROWS_PER_BATCH)
        shares_values = any(pa.types.is_dictionary(kind) for kind in piece.schema.types)
        if piece.nbytes * (len(piece) if shares_values else 1) > _BYTES_PER_BATCH:
            yield from (piece.slice(row, 1) for row in range(len(piece)))
        else:
            yield piece


def _without_gaps(value: Any) -> tuple[Any, int]:
    """The value and its size, less the keys that Arrow has added as null because other rows have them."""
    if isinstance(value, dict):
        inner = {key: _without_gaps(item) for key, item in value.items() if item is not None}
        return {key: item for key, (item, _) in inner.items()}, 1 + sum(size for _, size in inner.values())
    if isinstance(value, list) and value and not isinstance(value[0], int):
        items, sizes = zip(*map(_without_gaps, value), strict=True)
        return list(items), sum(sizes)
    if isinstance(value, str | list):
        return value, len(value)
    return value, 1
