"""A text file is one document, of any size."""

from collections.abc import Iterator

from unbroken.config.data import Reading
from unbroken.data.read import records
from unbroken.data.read.files import File
from unbroken.data.read.records import Record, pieces, undecodable
from unbroken.errors import UserError


def read_text(file: File, reading: Reading) -> Iterator[Record]:
    line = 1
    with file.text(reading.encoding) as text:
        for piece in pieces(iter(lambda: text.read(records.PIECE_CHARACTERS), "")):
            if problem := undecodable(piece.text):
                line += next(number for number, part in enumerate(piece.text.split("\n")) if undecodable(part))
                raise UserError(f"{file}, line {line}: {problem}")
            yield Record(f"{file}, line {line}", piece, len(piece.text), line)
            line += piece.text.count("\n")
