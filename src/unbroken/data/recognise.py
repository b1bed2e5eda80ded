"""Recognises a row's shape from its columns."""

import json
from dataclasses import dataclass, field
from typing import Any

from unbroken.data.prefix import shared_length
from unbroken.data.read import Document
from unbroken.errors import UserError

Message = dict[str, Any]
Text = str | list[Message]

_SHAPES = (
    "text; prompt and completion; messages; input_ids; chosen and rejected; prompt, completion and label; "
    "messages and label; input, preferred_output and non_preferred_output"
)
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_LABELS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Prompted:
    """A prompt with one completion, or with two (chosen, rejected). All are strings or all are messages."""

    prompt: Text
    completions: tuple[Text, ...]
    label: bool | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TokenIds:
    ids: list[int]
    targets: list[bool]


Row = Document | Conversation | Prompted | TokenIds


def recognise(value: Any, labelled: bool) -> Row:
    """The row that a file's value stands for. A `label` column is a vote only if `labelled`, or if it is a boolean."""
    if isinstance(value, Document):
        return value
    if not isinstance(value, dict):
        raise UserError(f"a row must be a JSON object, not {_preview(value)}. The accepted columns are: {_SHAPES}.")
    row = {name.strip().lower(): cell for name, cell in value.items() if cell is not None}
    if "input_ids" in row:
        return _token_ids(row)
    _require_unicode(row)
    if {"input", "preferred_output", "non_preferred_output"} <= row.keys() and isinstance(row["input"], dict):
        row |= {"prompt": row["input"].get("messages"), "tools": row["input"].get("tools")}
        row |= {"chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}
    arguments = _template_arguments(row)
    label = _label(row["label"]) if "label" in row and (labelled or isinstance(row["label"], bool)) else None

    if {"chosen", "rejected"} <= row.keys():
        prompt, chosen, rejected = _pair(row)
        return Prompted(prompt, (chosen, rejected), None, arguments)
    if {"prompt", "completion"} <= row.keys():
        prompt, completion = _alike(_text(row, "prompt"), _text(row, "completion"))
        return Prompted(prompt, (completion,), label, arguments)
    if "messages" in row:
        messages = _messages(row["messages"], "messages")
        if label is None:
            return Conversation(messages, arguments)
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise UserError("a labelled conversation must be a prompt followed by the assistant's reply.")
        return Prompted(messages[:-1], (messages[-1:],), label, arguments)
    if "text" in row:
        if not isinstance(row["text"], str):
            raise UserError(f"text must be a string, not {_preview(row['text'])}.")
        return Document(row["text"])
    found = ", ".join(f"{name} (null)" if cell is None else name for name, cell in value.items()) or "none"
    raise UserError(f"cannot tell what to train on. Columns found: {found}. The accepted columns are: {_SHAPES}.")


def _token_ids(row: dict[str, Any]) -> TokenIds:
    ids = row["input_ids"]
    if not isinstance(ids, list) or not all(type(token) is int and token >= 0 for token in ids):
        raise UserError(f"input_ids must be a list of token ids, not {_preview(ids)}.")
    columns = {"labels": row.get("labels", ids)} | {name: row.get(name, [1] * len(ids)) for name in _MASKS}
    for name, column in columns.items():
        if not isinstance(column, list) or len(column) != len(ids):
            raise UserError(f"{name} must be a list as long as input_ids ({len(ids)}).")
    labels, attended, *masks = columns.values()
    if any(label not in (token, -100) for token, label in zip(ids, labels, strict=True)):
        raise UserError("each of labels must be -100 or the input id at the same position; do not shift them.")
    kept = [position for position, flag in enumerate(attended) if flag]
    targets = [labels[position] != -100 and all(mask[position] for mask in masks) for position in kept]
    return TokenIds([ids[position] for position in kept], targets)


def _pair(row: dict[str, Any]) -> list[Text]:
    chosen, rejected = _text(row, "chosen"), _text(row, "rejected")
    whole_conversations = all(isinstance(side, list) and side[0]["role"] != "assistant" for side in (chosen, rejected))
    if "prompt" in row and not whole_conversations:
        return _alike(_text(row, "prompt"), chosen, rejected)
    cut = shared_length(chosen[:-1], rejected[:-1])
    if isinstance(chosen, str) and isinstance(rejected, str):
        # Back to the end of the last word that is whole in both.
        while cut and not (chosen[cut].isspace() and rejected[cut].isspace() and not chosen[cut - 1].isspace()):
            cut -= 1
        others = [name for name, cell in row.items() if isinstance(cell, str) and name not in ("chosen", "rejected")]
        if others and not cut:
            raise UserError(
                f"chosen and rejected share no start, and there is no prompt column. If one of {', '.join(others)} "
                "is the prompt, name it prompt; otherwise add an empty prompt."
            )
    elif whole_conversations:
        if not cut:
            raise UserError("chosen and rejected must begin with the same messages, which are their prompt.")
    else:
        raise UserError("without a prompt, chosen and rejected must both be strings or both be whole conversations.")
    return [chosen[:cut], chosen[cut:], rejected[cut:]]


def _alike(*parts: Text) -> list[Text]:
    """A prompt and its completions, all as messages if any one is."""
    if all(isinstance(part, str) for part in parts):
        return list(parts)
    roles = ["user"] + ["assistant"] * (len(parts) - 1)
    return [[{"role": r, "content": p}] if isinstance(p, str) else p for r, p in zip(roles, parts, strict=True)]


def _text(row: dict[str, Any], column: str) -> Text:
    return row[column] if isinstance(row[column], str) else _messages(row[column], column)


def _messages(cell: Any, column: str) -> list[Message]:
    listed = [cell] if isinstance(cell, dict) else cell
    if not isinstance(listed, list) or not listed or not all(isinstance(message, dict) for message in listed):
        raise UserError(f"{column} must be a list of messages with role and content, not {_preview(cell)}.")
    messages = []
    for number, original in enumerate(listed, 1):
        message = {name.strip().lower(): value for name, value in original.items() if value is not None}
        role = str(message.get("role")).strip().lower()
        if role not in _ROLES:
            raise UserError(
                f"message {number} of {column} needs a role out of {', '.join(_ROLES)}: {_preview(original)}."
            )
        if not isinstance(message.get("content"), str):
            raise UserError(f"message {number} of {column} needs a string as its content: {_preview(original)}.")
        messages.append(message | {"role": role})
    return messages


def _template_arguments(row: dict[str, Any]) -> dict[str, Any]:
    tools, arguments = row.get("tools"), row.get("chat_template_kwargs", {})
    if not isinstance(arguments, dict):
        raise UserError(f"chat_template_kwargs must be an object, not {_preview(arguments)}.")
    try:
        tools = json.loads(tools) if tools and isinstance(tools, str) else tools
    except ValueError:
        raise UserError(f"tools must be a list, or JSON text that holds one, not {_preview(tools)}.") from None
    return arguments | {"tools": tools or None}


def _label(cell: Any) -> bool:
    if (label := _LABELS.get(str(cell).strip().lower())) is None:
        raise UserError(f"label must be true or false (or 1 or 0, yes or no), not {_preview(cell)}.")
    return label


def _require_unicode(row: dict[str, Any]) -> None:
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UserError(f"the row holds {half}, which is half of a character. Remove or complete it.") from None


def _preview(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
