"""The columns that rows are recognised by, and a source's column mapping and filter."""

from typing import Any

from unbroken.config.data import Reading, Shape
from unbroken.data.synonyms import has_question_and_answer
from unbroken.errors import UserError, did_you_mean, some_of

ALIASES = {"conversations": "messages", "conversation": "messages", "kto_tag": "label", "functions": "tools"}
ALIASES |= {"chosen_messages": "chosen", "rejected_messages": "rejected"}
ALIASES |= {"preferred_output": "chosen", "non_preferred_output": "rejected"}
ALIASES |= {
    "contents": "messages",
    "systeminstruction": "system",
    "system_instruction": "system",
    "toolconfig": "tools",
}
KNOWN = {"text", "prompt", "completion", "instruction", "input", "output", "system", "history", "chat_template_kwargs"}
KNOWN |= {"documents", "enable_thinking"}
KNOWN |= {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", *ALIASES, *ALIASES.values()}
SHAPES: dict[Shape, set[str]] = {
    "text": {"text"},
    "completion": {"prompt", "completion"},
    "alpaca": {"instruction", "output"},
    "messages": {"messages"},
    "pairs": {"chosen", "rejected"},
    "unpaired": {"label"},
    "token_ids": {"input_ids"},
}

Columns = dict[str, Any]


def normal(name: object) -> str:
    return str(name).strip().strip("\ufeff").lower()


def is_complete(names: list[str], reading: Reading) -> bool:
    """Whether these columns are enough to train on."""
    theirs = {normal(name): normal(ours) for ours, name in reading.columns.items()}
    ours = {ALIASES.get(name, name) for name in (theirs.get(name, name) for name in names)}
    if has_question_and_answer(ours):
        return True
    return any(columns <= ours for shape, columns in SHAPES.items() if shape != "unpaired")


def check_mapping(reading: Reading, key: str) -> None:
    for ours, theirs in reading.columns.items():
        if normal(ours) not in KNOWN:
            hint = f" Did you mean {theirs}: {ours}?" if normal(theirs) in KNOWN else did_you_mean(ours, KNOWN)
            raise UserError(f"{key}: columns maps our names to yours, and {ours} is none of ours.{hint}")


def mapped(row: Columns, reading: Reading) -> Columns:
    """Return the row under our column names, in lower case and without nulls."""
    found = {normal(name): cell for name, cell in row.items() if cell is not None}
    if len(found) < sum(cell is not None for cell in row.values()):
        raise UserError(f"two columns differ only in their letter case: {some_of(row, 20)}.")
    if "contents" in found and not _holds_messages(found["contents"]):  # outside Gemini's format it is any text
        del found["contents"]
    if "tools" in found:  # beside them, Gemini's `toolConfig` is only a mode
        found.pop("toolconfig", None)
    taken = {normal(theirs) for theirs in reading.columns.values()}
    # The longer spelling wins: beside `chosen_messages`, `chosen` is the same answer as bare text.
    columns = {name: cell for name, cell in found.items() if name not in taken and name not in ALIASES}
    columns |= {ALIASES[name]: cell for name, cell in found.items() if name not in taken and name in ALIASES}
    for ours, theirs in reading.columns.items():
        if (cell := look_up(row, theirs)) is not None:
            columns[ALIASES.get(normal(ours), normal(ours))] = cell
        elif normal(ours) not in ("system", "input", "history", "tools"):
            raise UserError(f"columns names {theirs}, which this row lacks. Columns found: {some_of(row, 20)}.")
    return columns


def _holds_messages(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("[{") and "parts" in cell)


def look_up(row: Any, path: str) -> Any:
    """A column in any letter case, or a value nested in one, such as `answers.0.text`. None if there is none."""
    if isinstance(row, dict):
        row = {normal(name): cell for name, cell in row.items()}
        if normal(path) in row:
            return row[normal(path)]
    first, _, rest = path.partition(".")
    if isinstance(row, list) and first.isdecimal() and int(first) < len(row):
        if rest:
            return look_up(row[int(first)], rest)
        return row[int(first)]
    if isinstance(row, dict) and rest:
        return look_up(row.get(normal(first)), rest)
    return None


def wanted_values(reading: Reading) -> dict[str, list[str]]:
    """Return the values that `where` keeps, as text, so that a filter means the same for a table as for JSON."""
    listed = {column: values if isinstance(values, list) else [values] for column, values in reading.where.items()}
    return {column: [normal(value) for value in values] for column, values in listed.items()}
