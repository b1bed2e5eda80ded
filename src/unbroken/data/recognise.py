"""Recognises a row's shape from its columns. It never guesses between two."""

from dataclasses import replace
from typing import Any

from unbroken.config.data import Reading, Shape
from unbroken.data.columns import ALIASES, SHAPES, Columns, mapped, normal
from unbroken.data.example import Kind
from unbroken.data.messages import is_a_speaker, preview, spells_messages
from unbroken.data.read.records import Document, check_cells
from unbroken.data.rows import Conversation, Row
from unbroken.data.shapes import LABELS, Builder
from unbroken.data.synonyms import ANSWERS, CONTEXTS, QUESTIONS, SYNONYMS, SYSTEMS, as_alpaca, has_question_and_answer
from unbroken.errors import UserError, some_of

_SUITS: dict[Kind, tuple[Shape, ...]] = {
    "causal": ("text", "completion", "alpaca", "messages", "token_ids"),
    "masked": ("text", "token_ids"),
    "pairs": ("pairs",),
    "unpaired": ("unpaired", "pairs"),
}
_NAMES = {"completion": "prompt and completion", "alpaca": "Alpaca", "token_ids": "token ids"}
_ACCEPTED = (
    "The shapes accepted are: text; prompt and completion; instruction and output (Alpaca); messages (OpenAI) or "
    "conversations (ShareGPT); chosen and rejected; input, preferred_output and non_preferred_output; label or kto_tag "
    "beside a prompt and its completion; question and answer; input_ids. Map other columns with data.columns: "
    "data.columns.instruction=YOURS data.columns.output=YOURS for a chat, or prompt and completion for plain text."
)
# Columns that would belong in the prompt, if they mean what they usually do.
_UNUSED: dict[str, tuple[str, ...]] = {"completion": ("input", "history", "context"), "messages": ("context",)}
_UNUSED["alpaca"] = ("context", "choices", "options", "reasoning", "reasoning_content", "rationale", "thinking", "cot")
# Beside a text, a target is more often its class.
_SURELY_ANSWERS = set(ANSWERS) - {"target", "targets"}
_LABELLED: set[Shape] = {"completion", "alpaca", "messages"}
_MEDIA = {
    "image": "images",
    "images": "images",
    "audio": "audio",
    "audios": "audio",
    "video": "video",
    "videos": "video",
}


def recognise(value: Any, kind: Kind, reading: Reading, lost: set[str]) -> tuple[str, Row]:
    """Return the name of a value's shape, and its row. `lost` gathers the names of content that is left out."""
    if isinstance(value, Document):
        _choose({"text"}, kind, None, {"text": value})
        return "text", value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"a row must be a JSON object, not {preview(value)}. {_ACCEPTED}")
    check_cells(value)
    row = mapped(value, reading)
    shapes = _shapes(row, kind)
    named = {ALIASES.get(normal(ours), normal(ours)) for ours in reading.columns}
    is_asked_for = reading.shape == "alpaca" and "alpaca" not in shapes
    by_synonyms = has_question_and_answer(set(row)) and (not shapes or is_asked_for)
    may_be_plain = by_synonyms and "instruction" not in row
    if by_synonyms:
        row = as_alpaca({name: cell for name, cell in row.items() if not _is_overruled(name, named)})
        shapes = _shapes(row, kind)
    # The columns that a mapping names say which shape is meant.
    shape = _choose({shape for shape in shapes if SHAPES[shape] & named} or shapes, kind, reading.shape, value)
    if not SHAPES[shape] <= row.keys():
        raise UserError(f"the shape {shape} needs {' and '.join(sorted(SHAPES[shape]))}. {_found(value)}")
    if shape == "text" and not reading.shape and "text" not in named:
        _refuse_structure(row)
    if shape in ("alpaca", "messages") and not row.get("system"):
        row = row | {"system": next(filter(None, map(row.get, SYSTEMS)), None)}
    lost.update(what for column, what in _MEDIA.items() if row.get(column))
    unused = set(_UNUSED.get(shape, ())) - {normal(theirs.partition(".")[0]) for theirs in reading.columns.values()}
    lost.update(f"column {name}, which their shape does not use" for name in unused if row.get(name))
    built = getattr(Builder(row, lost), shape)()
    if may_be_plain and isinstance(built, Conversation):
        return "question and answer", replace(built, may_be_plain=True)
    if shape == "messages" and "conversations" in map(normal, value):
        return "ShareGPT", built
    return _NAMES.get(shape, shape), built


def _is_overruled(column: str, mapped_columns: set[str]) -> bool:
    """Return whether the source's mapping has chosen another column for what this one could be."""
    rivals = {"instruction": set(QUESTIONS) - {"input"}, "output": set(ANSWERS), "input": set(CONTEXTS)}
    return any(column != ours and column in rivals.get(ours, ()) for ours in mapped_columns)


def _refuse_structure(row: Columns) -> None:
    """Refuse a row whose text is only one piece of a conversation, or is one written out."""
    advice = "Save each conversation as one row of messages. To train on the text as it is, set data.shape=text."
    if is_a_speaker(row.get("role") or row.get("from")) or isinstance(row.get("replies"), list):
        raise UserError(f"the row is one message of a conversation or a tree of them, and not plain text. {advice}")
    if isinstance(row["text"], str) and spells_messages(row["text"]):
        raise UserError("text holds messages written out. Set data.columns.messages=text, or else data.shape=text.")
    for name, cell in row.items():
        first = cell[0] if isinstance(cell, list) and cell else None
        if isinstance(first, dict) and is_a_speaker(first.get("role") or first.get("from")):
            raise UserError(f"{name} holds messages. Set data.columns.messages={name}, or else data.shape=text.")
    said = {name: cell for name, cell in row.items() if name in SYNONYMS and isinstance(cell, str)}
    is_written_out = all(cell.strip() in str(row["text"]) for cell in said.values())
    if said.keys() & _SURELY_ANSWERS and not is_written_out:
        role = "input" if has_question_and_answer(set(said)) else "instruction"
        raise UserError(
            f"text is not the whole example, which also has {' and '.join(said)}. To make it part of a conversation, "
            f"set data.columns.{role}=text. To train on it alone, set data.shape=text."
        )


def _shapes(row: Columns, kind: Kind) -> set[Shape]:
    shapes: set[Shape] = {shape for shape, columns in SHAPES.items() if columns <= row.keys()} - {"unpaired"}
    if "token_ids" in shapes and "token_ids" in _SUITS[kind]:
        return {"token_ids"}  # whatever lies beside them is what they were made from
    if "pairs" in shapes and not (isinstance(row["chosen"], list) and len(row["chosen"]) > 1):
        shapes -= {"messages"}  # it is only their prompt
    # Elsewhere a label may be a class. One that could mean undesirable must not be trained on as an example.
    if "label" in row and shapes & _LABELLED and (kind == "unpaired" or normal(row["label"]) in LABELS):
        return shapes - _LABELLED | {"unpaired"}
    return shapes


def _choose(shapes: set[Shape], kind: Kind, named: Shape | None, value: dict[str, Any]) -> Shape:
    shapes = {named} if named else shapes
    suitable = [shape for shape in _SUITS[kind] if shape in shapes]
    if len(suitable) == 1:
        return suitable[0]
    if suitable:
        raise UserError(
            f"the row could be {' or '.join(suitable)}. Choose one, as in data.shape={suitable[-1]}. "
            f"{_found(value)} {_ACCEPTED}"
        )
    if not shapes:
        raise UserError(f"cannot tell what to train on. {_found(value)} {_ACCEPTED}")
    objective = "causal"
    if "pairs" in shapes:
        objective = "dpo"
    elif "unpaired" in shapes:
        objective = "kto"
    needed = "; or ".join(" and ".join(sorted(SHAPES[shape])) for shape in _SUITS[kind])
    message = f"this row is for objective.name: {objective}. The run's objective needs rows with {needed}. "
    message += _found(value)
    if "unpaired" in shapes:
        message += (
            " If the label is no preference, name the shape: data.shape=alpaca for a question and its answer, "
            "or else messages or completion."
        )
    raise UserError(message)


def _found(value: dict[str, Any]) -> str:
    return f"Columns found: {some_of((f'{n} (null)' if c is None else n for n, c in value.items()), 30) or 'none'}."
