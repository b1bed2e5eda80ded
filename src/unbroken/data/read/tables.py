"""CSV and TSV. Every cell stays text, and the delimiter and the header are those under which known columns appear."""

import csv
import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from unbroken.config.data import Reading
from unbroken.data.columns import KNOWN, is_complete, normal
from unbroken.data.read import records
from unbroken.data.read.files import File
from unbroken.data.read.records import TOO_LONG, Record, Unreadable
from unbroken.data.synonyms import SYNONYMS
from unbroken.errors import UserError

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_LINES_ABOVE_A_HEADER = 30
_LONGEST_HEADER = 1 << 16


def read_table(file: File, reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_ROW_CHARACTERS))
    with file.text(reading.encoding) as text:
        top = text.read(_LONGEST_HEADER).split("\n")[:_LINES_ABOVE_A_HEADER]
    if not any(line.strip() for line in top):
        return
    above, delimiter, header = _header(top, reading, tabs=".tsv" in file.place.name.lower())
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise UserError(f"{file}, line {above + 1}: the column {twice} appears twice.")
    with file.text(reading.encoding) as text:
        lines = islice(iter(lambda: text.readline(2 * records.MAX_ROW_CHARACTERS), ""), above + 1, None)
        rows = csv.reader(lines, delimiter=delimiter, strict=True)
        line = above + 2
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells) and list(map(normal, cells)) != header:
                    yield Record(f"{file}, line {line}", _row(header, cells, delimiter), sum(map(len, cells)) + 1)
                if delimiter == "\t" and any(_swallows_rows(cell, len(header)) for cell in cells):
                    log.warning(
                        "%s, line %d: a cell that begins with a quote runs on over what look like rows.", file, line
                    )
                line = above + 2 + rows.line_num
        except csv.Error as error:
            quoting = f"{error}. A cell that begins with a quote must end with one, and double those inside it."
            raise UserError(f"{file}, line {line}: {TOO_LONG if 'field limit' in str(error) else quoting}") from None


def _header(top: list[str], reading: Reading, tabs: bool) -> tuple[int, str, list[str]]:
    """Find the header. Return the number of lines above it, its delimiter and its names."""
    known = KNOWN | SYNONYMS | {normal(name) for name in (*reading.columns.values(), *reading.where)}
    delimiters = "\t" + _DELIMITERS if tabs else _DELIMITERS  # the first wins a tie
    candidates = [
        (above, delimiter, [normal(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])])
        for above, line in enumerate(top)
        for delimiter in delimiters
    ]
    if first := [c for c in candidates[: len(delimiters)] if is_complete(c[2], reading)]:
        return max(first, key=lambda candidate: len(candidate[2]))
    named = [candidate for candidate in candidates if known.intersection(candidate[2])]
    if not named:  # the error about unknown columns should list the likeliest ones
        return max(candidates[: 5 * len(_DELIMITERS)], key=lambda candidate: sum(map(bool, candidate[2])))
    # A title may hold a known word, but a header holds more of them; data that holds as many comes later.
    return max(named, key=lambda c: (min(2, len(known.intersection(c[2]))), -c[0], len(c[2])))


def _swallows_rows(cell: str, columns: int) -> bool:
    later = cell.split("\n")[1:]
    return (
        columns > 1
        and len(later) > 1
        and all(line.count("\t") == columns - 1 and line.split("\t")[0] for line in later)
    )


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, Any] | Unreadable:
    needed = max(place for place, name in enumerate(header) if name) + 1
    if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
        return Unreadable(
            f"the row has {len(cells)} cells, but the header has {len(header)}. "
            f"A cell that holds {delimiter!r} or a line break must be in quotes."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
