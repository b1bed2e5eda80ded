"""Turns a record into a row of a known shape."""

import re
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from unbroken.config.data import NOT_FOR_THE_TEMPLATE, Reading, Shape
from unbroken.data.example import Kind
from unbroken.data.prefix import shared_length
from unbroken.data.read.records import Document, check_cells
from unbroken.data.rows import Conversation, Prompted, Row, Text, TokenIds, is_a_transcript, messages_in
from unbroken.data.rows.cells import as_text, holds_bytes, holds_text, is_blank
from unbroken.data.rows.columns import (
    ALIASES,
    ANSWERS,
    CONTEXTS,
    KNOWN,
    QUESTIONS,
    SHAPES,
    SYNONYMS,
    SYSTEMS,
    Columns,
    Tracked,
    as_alpaca,
    has_question_and_answer,
    mapped,
    meaning_of,
    normal,
    without_ignored,
)
from unbroken.data.rows.extra_columns import is_a_flag, with_extra_columns, with_flags_as_weights
from unbroken.data.rows.messages import (
    Message,
    is_a_speaker,
    messages_of,
    preview,
    spells_messages,
    structured,
    system_text,
    tools_of,
)
from unbroken.data.rows.other_layouts import SET_ASIDE, respelled
from unbroken.data.rows.texts import texts_in
from unbroken.errors import UserError, some_of

# Checks a built row's messages, so that it trains on the replies that were meant, and on all of each.


_READ = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "thinking", "reasoning"}


def with_checked_turns(row: Conversation | Prompted, unused: set[str]) -> Conversation | Prompted:
    """Return the row with its messages' own flags and fields applied. `unused` gathers the fields that are not."""
    if isinstance(row, Conversation):
        messages = [_checked(message, unused) for message in row.messages]
        messages = [message | {"weight": 0} if _says_nothing(message) else message for message in messages]
        return row if messages == row.messages else replace(row, messages=messages)
    if isinstance(row.prompt, str):
        return row
    completions = tuple([_checked(m, unused) for m in messages_in(each, "assistant")] for each in row.completions)
    if any(float(message.get("weight", 1)) == 0 for completion in completions for message in completion):
        raise UserError("a completion is trained on whole. To leave a reply untrained, keep the row as messages.")
    row = replace(row, prompt=[_checked(message, unused) for message in row.prompt], completions=completions)
    return _ending_before_its_answers(row)


def has_an_empty_reply(row: Conversation | Prompted) -> bool:
    """Return whether a reply that the model should give is blank, as a missing cell is. A bad reply may well be."""
    if isinstance(row, Conversation):
        return any(map(_says_nothing, row.messages))
    return row.label is not False and all(map(_says_nothing, messages_in(row.completions[0], "assistant")))


def _checked(message: Message, unused: set[str]) -> Message:
    if not (others := message.keys() - _READ):
        return message
    for key in sorted(others):
        value = message[key]
        meaning = meaning_of(key)
        if ((meaning == "media" or key in ("attachments", "files")) and value) or holds_bytes(value):
            raise UserError(f"only text trains, so the model would answer without a message's {key}.")
        if meaning == "calls" and not is_blank(value) and "tool_calls" not in message:
            (calling,) = messages_of([{"role": "assistant", "tool_calls": value}], key, set())
            message = message | {"tool_calls": calling["tool_calls"]}
        elif meaning == "reasoning" and message["role"] == "assistant" and holds_text(value):
            message = {"reasoning_content": as_text(value), "thinking": as_text(value)} | message
        elif meaning in ("context", "choices") and message["role"] != "assistant" and holds_text(value):
            message = message | {"content": f"{message['content']}\n\n{as_text(value)}"}
        elif holds_text(value) and not is_a_flag(key) and meaning != "tools":
            unused.add(f"messages.{key}")
    return with_flags_as_weights(message) if message["role"] == "assistant" else message


def _says_nothing(message: Message) -> bool:
    has_more = message.get("tool_calls") or message.get("reasoning_content")
    return message["role"] == "assistant" and not (has_more or message["content"].strip())


def _ending_before_its_answers(row: Prompted) -> Prompted:
    """Take an answer off the end of the prompt, where it stands if the prompt's column is a whole conversation."""
    *earlier, last = messages_in(row.prompt, "user")
    answers = [messages_in(completion, "assistant") for completion in row.completions]
    if last["role"] != "assistant" or answers[0][0]["role"] != "assistant":
        return row
    if earlier and any(_said([last]) == _said(answer[-1:]) for answer in answers):
        return replace(row, prompt=earlier)
    if len(answers) > 1:
        raise UserError("the prompt ends in a reply that is neither chosen nor rejected. End it with the user's turn.")
    return row


def _said(reply: Text) -> list[object]:
    return [(message["content"].strip(), message.get("tool_calls")) for message in messages_in(reply, "assistant")]


# Builds a row of each shape from its columns.


_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_PROMPT_LIKE = re.compile("question|query|context|problem|task|request|prompt|instruction|human|user")
LABELS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Builder:
    """Has a method for each `Shape`. `lost` gathers the names of content that cannot be trained on."""

    row: Tracked
    lost: set[str]

    def text(self) -> Document:
        return Document(self._string("text"))

    def completion(self) -> Prompted:
        return self._prompted(self._text("prompt"), self._text("completion"))

    def messages(self) -> Conversation:
        return Conversation(
            self._with_system(messages_of(self.row["messages"], "messages", self.lost)), self._arguments()
        )

    def alpaca(self) -> Conversation:
        reply = {"role": "assistant", "content": self._string("output")}
        messages = self._with_system([*self._instruction(), reply])
        return Conversation(messages, self._arguments(), has_history=True)

    def unpaired(self) -> Prompted:
        if (label := LABELS.get(normal(self.row["label"]))) is None:
            raise UserError(f"label must be true or false (or 1 or 0, yes or no), not {preview(self.row['label'])}.")
        if "completion" in self.row:
            return self._prompted(self._prompt(), self._text("completion"), label=label)
        *prompt, reply = (self.messages() if "messages" in self.row else self.alpaca()).messages
        if not prompt or reply["role"] != "assistant":
            raise UserError("a labelled conversation must be a prompt followed by the assistant's reply.")
        return self._prompted(prompt, [reply], label=label)

    def pairs(self) -> Prompted:
        chosen = self._text("chosen")
        rejected = self._text("rejected")
        whole = all(isinstance(side, list) and side[0]["role"] != "assistant" for side in (chosen, rejected))
        if not whole and (self.row.keys() & {"prompt", "messages", "instruction", "input"}):
            return self._prompted(self._prompt(), chosen, rejected)
        cut = shared_length(chosen[:-1], rejected[:-1])
        if isinstance(chosen, str) and isinstance(rejected, str):
            # Back to the end of the last word that is whole in both.
            while cut and not (chosen[cut].isspace() and rejected[cut].isspace() and not chosen[cut - 1].isspace()):
                cut -= 1
            others = [name for name, cell in self.row.items() if isinstance(cell, str) and name not in KNOWN]
            # Two answers that begin alike by chance would otherwise have their first words taken for the prompt.
            likely = [name for name in others if _PROMPT_LIKE.fullmatch(name) and self.row[name] not in chosen[:cut]]
            if likely or (others and not cut):
                raise UserError(
                    f"there is no prompt column, and chosen and rejected do not begin with one. If one of "
                    f"{', '.join(likely or others)} is the prompt, say so, as in "
                    f"data.columns.prompt={(likely or others)[0]}; otherwise add an empty prompt."
                )
        elif not whole:
            raise UserError(
                "without a prompt, chosen and rejected must both be strings or both be whole conversations."
            )
        elif not cut:
            raise UserError("chosen and rejected must begin with the same messages, which are their prompt.")
        return self._prompted(chosen[:cut], chosen[cut:], rejected[cut:])

    def token_ids(self) -> TokenIds:
        ids = structured(self.row["input_ids"], "input_ids")
        if not isinstance(ids, list) or not all(type(token) is int and token >= 0 for token in ids):
            raise UserError(f"input_ids must be a list of token ids, not {preview(ids)}.")
        defaults = {"labels": ids} | dict.fromkeys(_MASKS, [1] * len(ids))
        columns = {name: structured(self.row.get(name, default), name) for name, default in defaults.items()}
        for name, column in columns.items():
            if not isinstance(column, list) or len(column) != len(ids):
                raise UserError(f"{name} must be a list as long as input_ids ({len(ids)}).")
            if name in _MASKS and not all(flag in (0, 1) for flag in column):
                raise UserError(f"{name} must hold only 0 and 1.")
        labels, attended, *masks = columns.values()
        if any(label not in (token, -100) for token, label in zip(ids, labels, strict=True)):
            raise UserError("each of labels must be -100 or the input id at the same position; do not shift them.")
        kept = [position for position, flag in enumerate(attended) if flag]
        targets = [labels[position] != -100 and all(mask[position] for mask in masks) for position in kept]
        return TokenIds([ids[position] for position in kept], targets)

    def _prompt(self) -> Text:
        if "prompt" in self.row:
            return self._text("prompt")
        if "messages" in self.row:
            return messages_of(self.row["messages"], "messages", self.lost)
        if isinstance(self.row.peek("input"), dict):  # OpenAI's preference format
            return messages_of(self.row["input"].get("messages"), "input.messages", self.lost)
        if "instruction" in self.row:
            return self._instruction()
        return self._text("input")

    def _prompted(self, prompt: Text, *completions: Text, label: bool | None = None) -> Prompted:
        """Build a row of strings, or of messages if any part is messages or there is a system prompt or a tool."""
        arguments = self._arguments()
        plain = all(isinstance(part, str) for part in (prompt, *completions))
        if plain and not self.row.peek("system") and not arguments["tools"]:
            return Prompted(prompt, completions, label, arguments)
        if any(message.get("weight", 1) == 0 for c in completions if isinstance(c, list) for message in c):
            raise UserError("a completion is trained on whole. To leave a reply untrained, keep the row as messages.")
        replies = tuple(messages_in(completion, "assistant") for completion in completions)
        return Prompted(self._with_system(messages_in(prompt, "user")), replies, label, arguments)

    def _instruction(self) -> list[Message]:
        history = structured(self.row.get("history") or [], "history")
        if not isinstance(history, list) or not all(
            isinstance(turn, list) and list(map(type, turn)) == [str, str] for turn in history
        ):
            raise UserError(f"history must be a list of [instruction, reply], not {preview(history)}.")
        question = "\n\n".join(
            filter(None, (self._string(name) for name in ("instruction", "input") if name in self.row))
        )
        texts = [*(text for turn in history for text in turn), question]
        return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if (messages[0]["role"] == "system" and messages[0]["content"]) or not self.row.get("system"):
            return messages
        if messages[0]["role"] == "system":  # an empty one
            messages = messages[1:]
        return [{"role": "system", "content": system_text(self.row["system"], self.lost)}, *messages]

    def _arguments(self) -> dict[str, Any]:
        arguments = structured(self.row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise UserError(f"chat_template_kwargs must be an object, not {preview(arguments)}.")
        if own := arguments.keys() & NOT_FOR_THE_TEMPLATE:
            raise UserError(f"chat_template_kwargs cannot set {min(own)}.")
        if documents := self.row.get("documents"):
            arguments = arguments | {"documents": _documents(documents)}
        if (thinks := LABELS.get(normal(self.row.get("enable_thinking")))) is not None:
            arguments = arguments | {"enable_thinking": thinks}
        request = self.row["input"] if _is_a_request(self.row.peek("input")) else {}
        return arguments | {"tools": tools_of(self.row.get("tools") or request.get("tools") or arguments.get("tools"))}

    def _text(self, column: str) -> Text:
        cell = self.row.get(column)
        chat = isinstance(cell, list | dict) or (isinstance(cell, str) and spells_messages(cell))
        if chat:
            return messages_of(cell, column, self.lost)
        return self._string(column)

    def _string(self, column: str) -> str:
        cell = self.row.get(column)
        if column == "output" and type(cell) in (int, float):  # a table would hold it as text
            return str(cell)
        if not isinstance(cell, str):
            raise UserError(f"{column} must be a string, not {preview(cell)}.")
        return cell


def _is_a_request(cell: Any) -> bool:
    return isinstance(cell, dict) and bool(cell.keys() & {"messages", "tools"})


def _documents(cell: Any) -> list[dict[str, Any]]:
    is_one_text = isinstance(cell, str) and not cell.lstrip().startswith(("[", "{"))
    listed = [cell] if is_one_text else structured(cell, "documents")
    if not isinstance(listed, list):
        listed = [listed]
    return [document if isinstance(document, dict) else {"text": str(document)} for document in listed]


# Recognises a row's shape from its columns. It never guesses between two.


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
    "data.columns.prompt=YOURS data.columns.completion=YOURS."
)
# Beside a text, a target is more often its class.
_SURELY_ANSWERS = set(ANSWERS) - {"target", "targets"}
_LABELLED: set[Shape] = {"completion", "alpaca", "messages"}


class Recognised(NamedTuple):
    """A row, which is None if it teaches nothing, with the name of its shape and of the text that it does not use."""

    shape: str
    row: Row | None
    unused: Set[str] = frozenset()
    notes: Set[str] = frozenset()


def recognise(value: Any, kind: Kind, reading: Reading, version: int) -> Recognised:
    """Read a value by the rules of a rendering's version. Before the fourth, only a shape's own columns counted."""
    if kind == "texts":
        return _whole_texts(value, reading, version)
    if isinstance(value, Document):
        _choose({"text"}, kind, None, {"text": value})
        return Recognised("text", value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"a row must be a JSON object, not {preview(value)}. {_ACCEPTED}")
    check_cells(value)
    lost: set[str] = set()
    if version < 4:
        name, row, _ = _built(mapped(value, reading), value, kind, reading, lost)
        return Recognised(name, row, notes={f"lose their {what}" for what in lost})

    wanted, twins = without_ignored(value, reading)
    columns = respelled(mapped(wanted, reading), kind, lost)
    is_plain = reading.shape == "completion"
    if is_plain:
        reading = _for_plain_prompts(columns, kind, reading)
    name, row, extras = _built(columns, value, kind, reading, lost)
    if lost:
        raise UserError(f"only whole messages of text train, and the row has {min(lost)}.")
    if reading.columns:
        extras = _beside_the_mapping(extras, reading)
    if not is_plain:
        row = _with_its_format(row, has_a_prompt=bool(columns.keys() & {"prompt", "input"}))
    may_be_partial = kind == "causal" and not reading.shape and "text" not in map(normal, reading.columns)
    beside = set(extras)
    whole = with_extra_columns(row, extras, reading, may_be_partial) if extras else row
    notes = (
        {f"have their {' and '.join(sorted(beside - extras.keys()))} in the example"}
        if whole is not row and whole != row
        else set()
    )
    if "contents" in wanted and "messages" not in columns and "contents" not in reading.columns.values():
        extras["contents"] = wanted["contents"]  # outside Gemini's format, it is any text
    unused = {name.removeprefix(SET_ASIDE) for name, cell in (extras | twins).items() if holds_text(cell)}
    if whole is None:
        return Recognised(name, None, unused, {"have a weight of 0, and are left out"})
    if not isinstance(whole, Conversation | Prompted):
        return Recognised(name, whole, unused)
    whole = with_checked_turns(whole, unused)
    if has_an_empty_reply(whole):  # a conversation's other replies still train
        kept = whole if isinstance(whole, Conversation) and not whole.may_be_plain else None
        return Recognised(name, kept, unused, {"have an empty reply, which is not trained on"})
    return Recognised(name, whole, unused, notes)


def _whole_texts(value: Any, reading: Reading, version: int) -> Recognised:
    if isinstance(value, dict):
        check_cells(value)
        if found := texts_in(mapped(without_ignored(value, reading)[0], reading)):
            row, unused = found
            return Recognised("text" if len(row.texts) == 1 else "pair of texts", row, unused)
    return recognise(value, "causal", reading, version)


def _built(
    row: Columns, value: dict[str, Any], kind: Kind, reading: Reading, lost: set[str]
) -> tuple[str, Row, Columns]:
    """Return the name of a row's shape, the row, and the columns that the shape has no use for."""
    shapes = _shapes(row, kind)
    named = {ALIASES.get(normal(ours), normal(ours)) for ours in reading.columns}
    is_asked_for = reading.shape == "alpaca" and "alpaca" not in shapes
    by_synonyms = has_question_and_answer(set(row)) and (not shapes or is_asked_for)
    may_be_plain = by_synonyms and "instruction" not in row
    overruled = {}
    if by_synonyms:
        overruled = {name: cell for name, cell in row.items() if _is_overruled(name, named)}
        row = as_alpaca({name: cell for name, cell in row.items() if name not in overruled})
        shapes = _shapes(row, kind)
    # The columns that a mapping names say which shape is meant.
    shape = _choose({shape for shape in shapes if SHAPES[shape] & named} or shapes, kind, reading.shape, value)
    if not SHAPES[shape] <= row.keys():
        raise UserError(f"the shape {shape} needs {' and '.join(sorted(SHAPES[shape]))}. {_found(value)}")
    if shape == "text" and not reading.shape and "text" not in named:
        _refuse_structure(row)
    if shape in ("alpaca", "messages") and not row.get("system"):
        row = row | {"system": next(filter(None, map(row.get, SYSTEMS)), None)}
    tracked = Tracked(row)
    built = getattr(Builder(tracked, lost), shape)()
    extras = tracked.unread() | overruled
    if may_be_plain and isinstance(built, Conversation):
        return "question and answer", replace(built, may_be_plain=True), extras
    if shape == "messages" and "conversations" in map(normal, value):
        return "ShareGPT", built, extras
    return _NAMES.get(shape, shape), built, extras


def _for_plain_prompts(row: Columns, kind: Kind, reading: Reading) -> Reading:
    """Move into the prompt what would make a chat of this row alone. Pairs and labels keep their own shapes."""
    if isinstance(row.get("prompt"), str) and isinstance(row.get("system"), str):
        row["prompt"] = "\n\n".join(filter(None, (row.pop("system"), row["prompt"])))
    if "documents" in row:
        row["retrieved_context"] = row.pop("documents")
    if kind in ("pairs", "unpaired"):
        return reading.model_copy(update={"shape": None})
    return reading


def _beside_the_mapping(extras: Columns, reading: Reading) -> Columns:
    """Replace a column that the mapping reads inside by the fields that it leaves."""
    paths = {normal(theirs) for theirs in reading.columns.values() if "." in theirs}
    for column in {path.partition(".")[0] for path in paths} & extras.keys():
        if isinstance(cell := extras.pop(column), dict):
            taken = {".".join(path.split(".")[:2]) for path in paths}
            fields = {f"{column}.{normal(key)}": inner for key, inner in cell.items() if inner is not None}
            extras |= {name: inner for name, inner in fields.items() if name not in taken}
    return extras


def _with_its_format(row: Row, has_a_prompt: bool) -> Row:
    """Say whether a row must or may be a chat. What two texts merely begin with is no user's turn."""
    if not isinstance(row, Conversation | Prompted):
        return row
    needs_a_template = row.template_arguments.get("documents") or row.template_arguments.get("tools")
    if isinstance(row, Conversation):
        return replace(row, may_be_plain=False) if needs_a_template else row
    if needs_a_template or not isinstance(row.prompt, str):
        return row.as_a_chat()
    return replace(row, may_be_a_chat=bool(row.prompt) and (has_a_prompt or is_a_transcript(row.prompt)))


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
    if row.keys().isdisjoint(_SURELY_ANSWERS):
        return
    said = {name: cell for name, cell in row.items() if name in SYNONYMS and isinstance(cell, str)}
    is_written_out = all(cell.strip() in str(row["text"]) for cell in said.values())
    if said.keys() & _SURELY_ANSWERS and not is_written_out:
        role = "input" if has_question_and_answer(set(said)) else "instruction"
        raise UserError(
            f"text is not the whole example, which also has {' and '.join(said)}. To make it part of a conversation, "
            f"set data.columns.{role}=text. To train on it alone, set data.shape=text."
        )


def _shapes(row: Columns, kind: Kind) -> set[Shape]:
    shapes = set(_shapes_with(tuple(row)))
    if "token_ids" in shapes and "token_ids" in _SUITS[kind]:
        return {"token_ids"}  # whatever lies beside them is what they were made from
    if "pairs" in shapes and not (isinstance(row["chosen"], list) and len(row["chosen"]) > 1):
        shapes -= {"messages"}  # it is only their prompt
    # Elsewhere a label may be a class. One that could mean undesirable must not be trained on as an example.
    if "label" in row and shapes & _LABELLED and (kind == "unpaired" or normal(row["label"]) in LABELS):
        return shapes - _LABELLED | {"unpaired"}
    return shapes


@lru_cache(256)
def _shapes_with(names: tuple[str, ...]) -> list[Shape]:
    return [shape for shape, columns in SHAPES.items() if columns.issubset(names) and shape != "unpaired"]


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
