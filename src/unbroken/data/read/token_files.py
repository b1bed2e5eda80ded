"""Files of token ids: nanoGPT's and llm.c's, which are one stream, and Megatron's, which have an index."""

import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from unbroken.config.data import Reading
from unbroken.data.read import records
from unbroken.data.read.files import File, megatron_index
from unbroken.data.read.records import Record, TokenDocument
from unbroken.errors import UserError

_LLM_C_MAGIC = {struct.pack("<i", 20240520): "uint16", struct.pack("<i", 20240801): "uint32"}
_LLM_C_HEADER_BYTES = 1024
# The magic, the version, the code of the ids' type, and the numbers of sequences and of documents.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LENGTHS_PER_READ = 1 << 16


def read_stream(file: File, reading: Reading) -> Iterator[Record]:
    kind = np.dtype(file.format).newbyteorder("<")
    size = file.place.size()
    written_as = _LLM_C_MAGIC.get(file.place.read_bytes(0, 4))
    if written_as not in (None, file.format):
        raise UserError(f"{file}: its header says that its ids are {written_as}. Set data.format={written_as}.")
    header = _LLM_C_HEADER_BYTES if written_as else 0
    if (size - header) % kind.itemsize:
        raise UserError(f"{file}: its {size:,} bytes are no whole number of {file.format} ids. Check data.format.")
    with file.place.reading() as stream:
        stream.read(header)
        yield from _document(stream, kind, (size - header) // kind.itemsize, str(file))


def read_megatron(file: File, reading: Reading) -> Iterator[Record]:
    """Read each sequence as a document, which it is unless the data was split into sentences."""
    index = megatron_index(file.place)
    with index.reading() as lengths, file.place.reading() as stream:
        magic, version, code, sequences, _ = _MEGATRON_HEADER.unpack(lengths.read(_MEGATRON_HEADER.size))
        if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_TYPES:
            raise UserError(f"{index} is not an index of token ids in Megatron's format, version 1.")
        for first in range(0, sequences, _LENGTHS_PER_READ):
            count = min(_LENGTHS_PER_READ, sequences - first)
            for number, length in enumerate(np.frombuffer(lengths.read(4 * count), "<i4", count).tolist(), first + 1):
                yield from _document(stream, np.dtype(_MEGATRON_TYPES[code]), length, f"{file}, document {number}")
        if stream.read(1):
            raise UserError(f"{file} is longer than {index.name} says, so the two do not belong together.")


def _document(stream: IO[bytes], kind: np.dtype[np.generic], length: int, where: str) -> Iterator[Record]:
    for start in range(0, length, records.PIECE_CHARACTERS):
        count = min(records.PIECE_CHARACTERS, length - start)
        data = stream.read(count * kind.itemsize)
        if len(data) < count * kind.itemsize:
            raise UserError(f"{where}: the file ends in the middle of it.")
        ids = np.frombuffer(data, kind).astype(np.int64)
        if ids.min() < 0 or ids.max() >= 1 << 28:
            raise UserError(f"{where}: it holds numbers that are no token ids. Check data.format.")
        yield Record(where, TokenDocument("", start == 0, start + count == length, ids), count)
