"""The columns that an objective asks of each row: numbers and classes. Their encoding is part of the prepared format.

A value is 64 bits: those of a number in fp64, or the hash of a name. So rows can be stored before all of a column's
classes are known, and before it is known whether its numbers are classes at all.
"""

import hashlib
import math
import re
import struct
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unbroken.errors import UserError, some_of

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
# A numeral that no other class could be mistaken for, as 007 could for 7, or 1.10 for 1.1.
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})([.,](0+|\d*[1-9]))?")
_THOUSANDS_OR_NOT = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_CODE = re.compile(r"0\d+")
_MISSING = ("", "nan", "null", "n/a")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(VALUE|REF|NUM|NULL|DIV/0)!)")
_BOOLEANS = ("false", "true")
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Number:
    """A column of numbers. A row that lacks it is a bad row, unless there is a `default`."""

    default: float | None = None

    def checked(self, column: str, value: float | str | None) -> float | str:
        if value is None:
            return _or_missing(column, self.default)
        if value in _BOOLEANS:
            return float(value == "true")
        if isinstance(value, str) and not _NUMBER.fullmatch(value):
            raise UserError(f"{column} must be a number, not {value!r}.")
        return _finite(value, column)

    def decode(self, bits: int) -> float:
        return struct.unpack("<d", struct.pack("<Q", bits))[0]


@dataclass(frozen=True)
class Class:
    """A column of names, numbers or booleans. An example has the place of its own among `names`.

    Attributes:
        names: By default those that the training data has, in order. Where they are not numbers, a row may also give a
            place among them. Letter case does not count.
        may_be_a_number: Whether the column is a `Number` instead, if the training data has fractions in it.
    """

    names: tuple[str, ...] | None = None
    may_be_a_number: bool = False

    def checked(self, column: str, value: float | str | None) -> float | str:
        value = _or_missing(column, value)
        if self.may_be_a_number and isinstance(value, str) and _NUMBER.fullmatch(value) and not _CODE.fullmatch(value):
            value = _finite(value, column)
        if self.names is not None and encode(value) not in self._places:
            advice = "A head keeps its classes, unless a new run has model.allow_mismatch: true."
            if self.names[0] == "LABEL_0":
                advice = "Name the head's outputs, in order, in objective.labels."
            raise UserError(
                f"{column} is {name_of(value)!r}, which is none of the model's: {some_of(self.names, 20)}. {advice}"
            )
        return value

    def decode(self, bits: int) -> int:
        return self._places[bits]

    @cached_property
    def _places(self) -> dict[int, int]:
        values = [value_of(name, "a class") or 0.0 for name in self.names or ()]
        others: list[float | str] = []
        if not any(isinstance(value, float) for value in values):
            others += map(float, range(len(values)))
        places = {encode(value): place for place, value in enumerate(others)}
        if len(values) == len(_BOOLEANS) and values in ([0.0, 1.0], ["LABEL_0", "LABEL_1"]):
            places |= {encode(value): place for place, value in enumerate(_BOOLEANS)}
        return places | {encode(value): place for place, value in enumerate(values)}


Column = Number | Class
Columns = Mapping[str, Column]


def value_of(cell: Any, column: str) -> float | str | None:
    """Return what a cell holds, alike from JSON and from a table: a number, a name, or None if it is blank."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, list | dict | bytes):
        raise UserError(f"{column} must be one number or name, not a {type(cell).__name__}.")
    if isinstance(cell, float):
        return _finite(cell, column)
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).split())
    if text.lower() in _MISSING:
        return None
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise UserError(f"{column} is {text}, which is a spreadsheet's error.")
    if _THOUSANDS_OR_NOT.fullmatch(text):
        raise UserError(f"{column} is {text}, whose comma may mark thousands or a fraction. Write it without one.")
    if _PLAIN_NUMBER.fullmatch(text) or text.lower().lstrip("+-") in ("inf", "infinity"):
        return _finite(text, column)
    if len(text) > _LONGEST_NAME:
        raise UserError(f"{column} must be one number or name, and is a text of {len(text):,} characters.")
    return text.lower() if text.lower() in _BOOLEANS else text


def name_of(value: float | str) -> str:
    return value if isinstance(value, str) else repr(value).removesuffix(".0")


def encode(value: float | str) -> int:
    if isinstance(value, str):
        return int.from_bytes(hashlib.sha256(value.casefold().encode()).digest()[:8], "little")
    return struct.unpack("<Q", struct.pack("<d", value))[0]


def _finite(value: float | str, column: str) -> float:
    number = float(value.replace(",", ".")) if isinstance(value, str) else value
    if not math.isfinite(number):
        raise UserError(f"{column} is {value}, which is not finite.")
    return number + 0.0  # which makes a negative zero the same class as zero


def _or_missing(column: str, value: float | str | None) -> float | str:
    if value is None:
        raise UserError(f"the row has no {column}. If its column has another name, set data.columns.{column}=YOURS.")
    return value
