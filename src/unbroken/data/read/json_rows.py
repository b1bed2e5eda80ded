"""JSON: one value on each line, or an array or objects laid out in any way, whichever ending the file has."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from unbroken.config.data import Reading
from unbroken.data.read import records
from unbroken.data.read.files import File
from unbroken.data.read.records import TOO_DEEP, TOO_LONG, JsonLine, Record, Unreadable
from unbroken.errors import UserError, json_problem

_STRETCH = 1 << 16
# Files joined with `cat` keep their byte-order marks.
_BLANK = " \t\r\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_LIST_OF_MESSAGES = re.compile(
    r'\[\s*\{\s*"(role|from|content|value)"\s*:(?!.*"(message_id|parent_id)")', re.IGNORECASE
)
# The most that can follow the place of an error whose only cause is that the text stops there: `-Infinit`, `\ud83d\ud`.
_LONGEST_TOKEN = 12


def read_json(file: File, reading: Reading) -> Iterator[Record]:
    with file.text(reading.encoding) as text:
        first = text.read(_STRETCH).lstrip(_BLANK).partition("\n")[0].rstrip()
    by_lines = ".jsonl" in file.place.name.lower() or ".ndjson" in file.place.name.lower() or first.endswith("}")
    has_a_conversation_a_line = _LIST_OF_MESSAGES.match(first) and (by_lines or first.endswith("]"))
    has_an_object_a_line = by_lines and not first.startswith("[") and first != "{"
    with file.text(reading.encoding) as text:
        if has_a_conversation_a_line or has_an_object_a_line:
            yield from _lines(text, str(file))
        else:
            yield from _Values(text, str(file)).rows()


def parse_line(line: JsonLine) -> Any:
    try:
        return json.loads(line)
    except (RecursionError, ValueError) as error:
        raise UserError(_problem(error)) from None


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{json_problem(error)}."
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return "the row holds a number with too many digits."


def _lines(text: IO[str], name: str) -> Iterator[Record]:
    limit = records.MAX_ROW_CHARACTERS
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(line) > limit and not line.endswith("\n"):
            yield Record(f"{name}, line {number}", Unreadable(TOO_LONG), limit, number)
            while line and not line.endswith("\n"):
                line = text.readline(limit)
        elif line := line.strip(_BLANK):
            yield Record(f"{name}, line {number}", JsonLine(line), len(line), number)


class _Values:
    """Holds one row at a time, however large the array."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._place = 0
        self._line = 1
        self._decoder = json.JSONDecoder()

    def rows(self) -> Iterator[Record]:
        while mark := self._peek():
            if mark == "[":
                yield from self._array()
            else:
                yield self._value("")

    def _array(self) -> Iterator[Record]:
        self._place += 1
        number = 0
        while (mark := self._peek()) != "]":
            if not mark or (number and mark != ","):
                found = f"expected a comma or ], found {mark!r}" if mark else "the file ends inside its array"
                raise UserError(f"{self._name}, line {self._line}: not valid JSON: {found}.")
            self._place += bool(number)
            if self._peek() == "]":
                raise UserError(f"{self._name}, line {self._line}: not valid JSON: a comma before ].")
            number += 1
            yield self._value(f", row {number}")
        self._place += 1

    def _value(self, row: str) -> Record:
        where = f"{self._name}, line {self._line}{row}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._place)
            except json.JSONDecodeError as error:
                cut_short = error.pos >= len(self._buffer) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if cut_short and len(self._buffer) - self._place > records.MAX_ROW_CHARACTERS:
                    raise UserError(f"{where}: {TOO_LONG}") from None
                if not (cut_short and self._read_on()):
                    self._move_to(error.pos)
                    raise UserError(f"{self._name}, line {self._line}: {_problem(error)}") from None
            except (RecursionError, ValueError) as error:
                raise UserError(f"{where}: {_problem(error)}") from None
            else:
                size = end - self._place
                self._move_to(end)
                return Record(where, Unreadable(TOO_LONG) if size > records.MAX_ROW_CHARACTERS else value, size)

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _NOT_BLANK.search(self._buffer, self._place)):
            self._move_to(len(self._buffer))
            if not self._read_on():
                return ""
        self._move_to(found.start())
        return found[0]

    def _move_to(self, place: int) -> None:
        self._line += self._buffer.count("\n", self._place, place)
        self._place = place

    def _read_on(self) -> bool:
        if more := self._text.read(max(_STRETCH, len(self._buffer) - self._place)):
            self._buffer = self._buffer[self._place :] + more
            self._place = 0
        return bool(more)
