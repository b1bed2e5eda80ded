"""The rows of a model that scores whole texts, and the values that an objective asks of any row."""

from typing import Any

from unbroken.config.data import Reading
from unbroken.data.rows import Texts
from unbroken.data.rows.cells import holds_bytes, holds_text, is_a_chat
from unbroken.data.rows.columns import ALIASES, Columns, has_question_and_answer, look_up, normal
from unbroken.data.rows.messages import preview
from unbroken.data.values import Column, value_of
from unbroken.errors import UserError, some_of

# What datasets call a pair of texts, and one text. The first that a row has is taken.
_TEXTS = [
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("text",),
    ("sentence",),
]
_OTHER_NAMES = {"label": ("labels", "score")}


def texts_in(row: Columns) -> tuple[Texts, set[str]] | None:
    """Return a row's text or pair, with the other columns that hold text; or None if it is a chat or has an answer."""
    names = next((names for names in _TEXTS if row.keys() >= set(names)), None)
    if names is None and ("messages" in row or has_question_and_answer(set(row))):
        return None
    written = [name for name, cell in row.items() if holds_text(cell)]
    if names is None and len(written) != 1:
        raise UserError(
            f"cannot tell which column is the text. Columns found: {some_of(row, 30) or 'none'}. Name it, as in "
            "data.columns.text=YOURS, and the second of a pair in data.columns.text_pair."
        )
    names = names or (written[0],)
    for name, cell in row.items():
        if holds_bytes(cell):
            raise UserError(f"only text trains, so the model would not see {name}. List it in data.ignore_columns.")
    if len(names) == 1 and (half := next((pair for pair in _TEXTS[1:6] if names[0] in pair), None)):
        raise UserError(f"the row has only {names[0]} of {' and '.join(half)}.")
    return Texts(tuple(_text(row[name], name) for name in names)), set(written) - set(names)


def _text(cell: Any, name: str) -> str:
    if is_a_chat(cell):
        raise UserError(f"{name} holds messages. Set data.columns.messages={name}.")
    if type(cell) not in (str, int, float):  # a spreadsheet holds a text such as 1984 as a number
        raise UserError(f"{name} must be a string, not {preview(cell)}.")
    if not str(cell).strip():
        raise UserError(f"{name} is blank.")
    return str(cell)


def take_value(row: Columns, name: str, column: Column, reading: Reading) -> tuple[float | str, str]:
    """Return the value of a column that an objective asks for, and what the row calls that."""
    mapping = {normal(ours): theirs for ours, theirs in reading.columns.items()}
    present = set(map(normal, row))
    spellings = (name, *(alias for alias in ALIASES if ALIASES[alias] == name), *_OTHER_NAMES.get(name, ()))
    theirs = mapping.get(normal(name)) or next((each for each in spellings if normal(each) in present), name)
    return column.checked(name, value_of(look_up(row, theirs), name)), theirs
