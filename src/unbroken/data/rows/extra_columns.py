"""Columns beside those of a row's shape."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from string import ascii_uppercase
from typing import Any

from unbroken.config.data import Reading
from unbroken.data.read.records import Document
from unbroken.data.rows import Conversation, Prompted, Row, Text, Texts, TokenIds, messages_in
from unbroken.data.rows.cells import as_text, holds_bytes, holds_prose, holds_text, is_blank, parsed
from unbroken.data.rows.columns import Columns, Meaning, meaning_of, normal, squeezed
from unbroken.data.rows.messages import SYSTEM_ROLES, Message, messages_of, preview
from unbroken.errors import UserError

# The flags and weights by which a row says what is to be trained on. Only all and nothing have a meaning.


_TRAINS = {"weight", "lossweight", "lossscale", "loss", "lossmask", "steplossmask", "sampleweight", "learn"}
_TRAINS |= {"train", "training", "trainable", "istrainable", "dotrain", "shouldtrain", "trainon", "trainonturn"}
_TRAINS |= {"computeloss", "calculateloss", "includeinloss", "useloss", "hasloss"}
_DOES_NOT_TRAIN = {"masked", "ismasked", "ignore", "ignoreloss", "skiploss", "noloss"}
# Axolotl's spans of characters, and a flag that some tools set on what trains and others on what does not.
_UNREAD = {"traindetail", "trainingdetail", "mask"}
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_ADVICE = "Give each reply a weight of 0 or 1."


def is_a_flag(key: str) -> bool:
    name = squeezed(key)
    return name in _TRAINS or name in _DOES_NOT_TRAIN or name in _UNREAD


def is_trained(value: Any, name: str, advice: str) -> bool:
    text = normal(value)
    try:
        weight = _WORDS[text] if text in _WORDS else float(text.replace(",", "."))
    except ValueError:
        weight = None
    if weight not in (0, 1):
        raise UserError(f"{name} is {preview(value)}, but only 0 and 1 have a meaning. {advice}")
    return weight == 1


def with_flags_as_weights(message: Message) -> Message:
    """Give a reply the weight 0 if any of its flags switches it off."""
    for key, value in message.items():
        name = squeezed(key)
        if name in _UNREAD and value != []:
            raise UserError(f"a reply has {key}, which is not read. {_ADVICE}")
        if name in _TRAINS and not is_trained(value, f"a reply's {key}", _ADVICE):
            return message | {"weight": 0}
        if name in _DOES_NOT_TRAIN and is_trained(value, f"a reply's {key}", _ADVICE):
            return message | {"weight": 0}
    return message


def with_turn_weights(row: Conversation | Prompted, flags: list[Any], name: str, advice: str) -> Conversation:
    """Apply a column that has a flag for each message, or for each reply."""
    messages = list(row.messages) if isinstance(row, Conversation) else []
    replies = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    if not isinstance(row, Conversation) or len(flags) not in (len(messages), len(replies)):
        raise UserError(f"{name} must have a flag for each message of a conversation, or for each reply. {advice}")
    if len(flags) == len(messages):
        flags = [flags[turn] for turn in replies]
    for turn, flag in zip(replies, flags, strict=True):
        if not is_trained(flag, f"one of {name}", advice):
            messages[turn] = messages[turn] | {"weight": 0}
    return replace(row, messages=messages)


# What the answer depends on joins the row, or the row is refused.


# The last line of a text that asks for what comes next, such as "Summary: ".
_CUE = re.compile(r"(^|\n)\w[\w ;/]{0,30}: $")

Prompting = Conversation | Prompted
Found = dict[Meaning, list[str]]


def with_extra_columns(row: Row, extras: Columns, reading: Reading, may_be_partial: bool) -> Row | None:
    """Return the row with what it needs of `extras`, which lose those columns; or None if its weight is 0.

    Args:
        may_be_partial: Whether plain text could be only the prompt of an example, since nobody has said otherwise.
    """
    found: Found = defaultdict(list)
    for name, cell in extras.items():
        if (meaning := meaning_of(name)) and not is_blank(cell):
            found[meaning].append(name)
    weights = [name for name in found["weight"] if _is_a_weight(extras[name])]
    weights += [name for name in found["switch"] if normal(extras[name]) in ("true", "false", "0", "1")]
    for name in weights:
        if not is_trained(extras.pop(name), name, _passing_over(name)):
            return None
    if isinstance(row, Document):
        if may_be_partial:
            _refuse_a_lone_prompt(row, extras, found["answer"])
        return row
    if isinstance(row, TokenIds | Texts):
        _refuse_other_inputs(extras)
        return row
    _refuse_media(row, extras, found["media"])
    # The order matters: a context goes to the row's own question, and flags count the row's own turns.
    for name in found["turn_weights"]:
        if isinstance(flags := parsed(extras[name]), list):
            row = with_turn_weights(row, flags, name, _passing_over(name))
            del extras[name]
    for name in found["calls"]:
        row = _with_calls(row, extras, name)
    row = _with_choices(row, extras, found, reading.numbered_answers)
    contexts = [name for name in found["context"] if is_a_context(name, extras[name])]
    contexts += [name for name in found["source"] if holds_prose(parsed(extras[name]))]
    if isinstance(row, Prompted) and isinstance(row.prompt, str) and holds_text(extras.get("instruction")):
        contexts.append("instruction")
    for name in contexts:
        row = _with_context(row, extras.pop(name), goes_first=not squeezed(name).startswith("input"))
    for name in found["history"]:
        row = _with_history(row, extras.pop(name), name)
    return _with_reasoning(row, extras, found)


def is_a_context(name: str, cell: Any) -> bool:
    """Return whether a column that is called so is one, and not a length, a session's fields or its token ids."""
    value = parsed(cell)
    if isinstance(value, str):
        return bool(value.strip()) and (squeezed(name).startswith("input") or not value.strip().isdecimal())
    if isinstance(value, dict) and not squeezed(name).startswith("input"):
        return holds_prose(value)
    return holds_text(value) or squeezed(name).startswith("input")


def _refuse_media(row: Prompting, extras: Columns, named: list[str]) -> None:
    for name, cell in extras.items():
        is_media = holds_bytes(cell) or (name in named and not isinstance(cell, bool))
        if is_media and squeezed(name).startswith("videourl"):  # more often a link for further reading
            is_media = "video" in _prompt_text(row).lower()
        if is_media:
            raise UserError(f"only text trains, so the model would answer without its {name}. {_passing_over(name)}")


def _with_calls(row: Prompting, extras: Columns, name: str) -> Prompting:
    """Give the last reply the calls that lie beside it. A mere count or list of names is no call."""
    cell = parsed(extras[name])
    if not (isinstance(cell, dict) or (isinstance(cell, list) and isinstance(cell[0], dict))):
        return row
    if isinstance(row, Prompted) and len(row.completions) > 1:
        return row
    row = row.as_a_chat() if isinstance(row, Prompted) else replace(row, may_be_plain=False)
    *earlier, last = row.messages if isinstance(row, Conversation) else messages_in(row.completions[0], "assistant")
    if any(message.get("tool_calls") for message in (*earlier, last)):
        return row
    (reply,) = messages_of([{"role": "assistant", "tool_calls": extras.pop(name)}], name, set())
    replies = [last | {"tool_calls": reply["tool_calls"]}] if last["role"] == "assistant" else [last, reply]
    if isinstance(row, Conversation):
        return replace(row, messages=[*earlier, *replies])
    return replace(row, completions=([*earlier, *replies],))


def _passing_over(*names: str) -> str:
    return f"If the answer does not depend on that, set data.ignore_columns='[{', '.join(names)}]'."


def _is_a_weight(cell: Any) -> bool:
    """A weight such as "2 kg" is of something else."""
    return not isinstance(cell, str) or bool(re.fullmatch(r"[-+\d.,e]+|true|false", cell.strip().lower()))


def _refuse_a_lone_prompt(row: Document, extras: Columns, answers: list[str]) -> None:
    # Beside a text, a short target is more often its class.
    names = [name for name in answers if squeezed(name) not in ("target", "gold") or holds_prose(extras[name])]
    if _CUE.search(row.text[-40:]):
        names += [name for name in extras if meaning_of(name) == "answer" or holds_prose(extras[name])]
    for name in names:
        if holds_text(extras[name]) and as_text(extras[name]).strip() not in row.text:
            raise UserError(
                f"text is not the whole example, which also has {name}. To train on that as its answer, set "
                f"data.columns.prompt=text data.columns.completion={name}. To train on the text alone, set "
                "data.shape=text."
            )


def _refuse_other_inputs(extras: Columns) -> None:
    """The model is given ids alone, as one sequence in one segment."""
    for name, cell in extras.items():
        values = parsed(cell)
        if not isinstance(values, list):
            continue
        key = squeezed(name)
        has_segments = key in ("tokentypeids", "segmentids") and any(values)
        is_packed = key == "positionids" and list(pairwise(values)).count((0, 1)) > 1
        is_packed |= key in ("seqlengths", "seqlens") and len(values) > 1
        is_weighted = meaning_of(name) in ("weight", "turn_weights") and set(map(str, values)) - {"1", "1.0", "True"}
        if has_segments or is_packed or is_weighted or key == "pixelvalues":
            raise UserError(f"the model is given input_ids alone, and would not see {name}. {_passing_over(name)}")


def _with_choices(row: Prompting, extras: Columns, found: Found, numbered: str | None) -> Prompting:
    """List a question's choices after it, each under the label by which the answer names it."""
    answer = _last_answer(row).strip()
    if names := found["choices"][:1]:
        cell = parsed(extras[names[0]])
        if isinstance(cell, str):
            return _with_context(row, extras.pop(names[0]), goes_first=False)
        choices = _labelled(cell, names[0])
    else:
        names = sorted(found["choice"], key=squeezed)
        choices = {squeezed(name)[-1].upper(): as_text(extras[name]) for name in names}
        if "".join(choices)[:2] not in ("AB", "01", "12"):
            return row
    if not choices:
        return row
    for name in names:
        del extras[name]
    if not answer.isdecimal() and all(map(str.isdecimal, choices)):
        choices = dict(zip(ascii_uppercase, choices.values(), strict=False))
    if answer.isdecimal() and answer not in choices and int(answer) <= len(choices) and numbered != "text":
        answer = _label_at(int(answer), list(choices), numbered, names)
        row = _with_last_answer(row, answer)
    asked = _prompt_text(row)
    needs_labels = answer.upper() in choices and not re.search(rf"\b{re.escape(answer)}[.):]", asked, re.IGNORECASE)
    if not needs_labels and all(_holds(asked, text) for text in choices.values()):
        return row
    lines = (
        text if text.lstrip("(").upper().startswith((f"{label}.", f"{label})", f"{label}:")) else f"{label}. {text}"
        for label, text in choices.items()
    )
    return _with_context(row, "\n".join(lines), goes_first=False)


def _label_at(number: int, labels: list[str], numbered: str | None, names: list[str]) -> str:
    if numbered is None:
        raise UserError(
            f"the answer {number} may be a place among {', '.join(names)}. Say how it counts, with "
            "data.numbered_answers=from_0 or from_1, or that it is the answer itself, with text."
        )
    place = number - (numbered == "from_1")
    if not 0 <= place < len(labels):
        raise UserError(f"the answer {number} is none of {len(labels)} choices, counted {numbered.replace('_', ' ')}.")
    return labels[place]


def _with_last_answer(row: Prompting, answer: str) -> Prompting:
    if isinstance(row, Conversation):
        return replace(row, messages=[*row.messages[:-1], row.messages[-1] | {"content": answer}])
    reply = row.completions[0]
    if len(row.completions) > 1:
        raise UserError("a pair's answers are places among its choices. Write them as letters or as their text.")
    if isinstance(reply, str):
        return replace(row, completions=(reply.replace(reply.strip(), answer),))
    return replace(row, completions=([*reply[:-1], reply[-1] | {"content": answer}],))


def _holds(text: str, part: str) -> bool:
    """Return whether the part is in the text, and not just inside a longer word."""
    start = text.find(part)
    while start >= 0 and (text[start - 1 : start].isalnum() or text[start + len(part) :][:1].isalnum()):
        start = text.find(part, start + 1)
    return start >= 0


def _labelled(cell: Any, name: str) -> dict[str, str]:
    """Return choices by their labels. Settings that happen to be called options give none."""
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):  # as in ARC and CommonsenseQA
        cell = dict(zip(cell.get("label") or ascii_uppercase, cell["text"], strict=False))
    if isinstance(cell, dict):
        are_labels = all(len(str(label)) <= 2 for label in cell)
        return {str(label): as_text(text) for label, text in cell.items() if are_labels and text is not None}
    if not isinstance(cell, list):
        return {}
    if len(cell) > len(ascii_uppercase):
        raise UserError(f"{name} has more choices than there are letters. Put them into the prompt.")
    choices = {}
    for letter, choice in zip(ascii_uppercase, cell, strict=False):
        fields = choice if isinstance(choice, dict) else {"text": choice}
        if (text := fields.get("text", fields.get("value"))) is None:
            raise UserError(f"each of {name} must be a text, not {preview(choice)}. {_passing_over(name)}")
        choices[str(fields.get("label") or fields.get("key") or letter)] = as_text(text)
    return choices


def _with_context(row: Prompting, cell: Any, goes_first: bool) -> Prompting:
    context = as_text(parsed(cell) if isinstance(parsed(cell), list) else cell)
    if _holds(_prompt_text(row), context.strip()):
        return row

    def joined(question: str) -> str:
        ends_in_a_cue = question.endswith((":", " ", "\n"))  # which the answer must follow directly
        parts = (context, question) if goes_first or ends_in_a_cue else (question, context)
        return "\n\n".join(filter(None, parts))

    return _with_question(row, joined)


def _with_question(row: Prompting, change: Callable[[str], str]) -> Prompting:
    """Change the user's turn that the first trained reply answers."""
    if isinstance(row, Prompted) and isinstance(row.prompt, str):
        return replace(row, prompt=change(row.prompt))
    messages = list(_prompt_messages(row))
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
    if not turns:
        raise UserError("the row has a context, and no user's turn to put it in.")
    is_a_dialogue = isinstance(row, Conversation) and not row.has_history
    turn = turns[0] if is_a_dialogue else turns[-1]
    messages[turn] = messages[turn] | {"content": change(messages[turn]["content"])}
    return _with_prompt_messages(row, messages)


def _with_history(row: Prompting, cell: Any, name: str) -> Prompting:
    turns = parsed(cell)
    if not isinstance(turns, list) or all(isinstance(turn, str) for turn in turns):
        return _with_context(row, cell, goes_first=True)
    if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    lost: set[str] = set()
    earlier = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages_of(turns, name, lost)]
    if lost:
        raise UserError(f"only text trains, and {name} holds {min(lost)}.")
    if isinstance(row, Prompted):
        row = row.as_a_chat()
    messages = _prompt_messages(row)
    said = [message["content"] for message in messages]
    if all(message["content"] in said for message in earlier):
        return row
    system = messages[:1] if messages[0]["role"] in SYSTEM_ROLES else []
    return _with_prompt_messages(row, [*system, *earlier, *messages[len(system) :]])


def _with_reasoning(row: Prompting, extras: Columns, found: Found) -> Prompting:
    is_judged = isinstance(row, Prompted) and (row.label is not None or len(row.completions) > 1)
    names = found["reasoning"] + ([] if is_judged or found["verdict"] else found["rationale"])
    if isinstance(row, Prompted) and len(row.completions) > 1:
        sides = [[name for name in extras if _is_reasoning_of(side, name)] for side in ("chosen", "rejected")]
    else:
        sides = [names]
    for side, its_names in enumerate(sides):
        # One word, such as "on" or "high", is a setting.
        its_names = [name for name in its_names if holds_text(extras[name]) and not _is_a_setting(extras[name])]
        if len(its_names) > 1:
            raise UserError(f"both {' and '.join(its_names[:2])} could be the reasoning. {_passing_over(its_names[1])}")
        for name in its_names:
            row = _reasoned(row, side, as_text(parsed(extras.pop(name))).strip())
    return row


def _is_reasoning_of(side: str, name: str) -> bool:
    key = squeezed(name)
    rest = key.removeprefix(side).removesuffix(side)
    return rest != key and meaning_of(rest) in ("reasoning", "rationale")


def _is_a_setting(cell: Any) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"[a-zA-Z/_-]+", cell.strip()))


def _reasoned(row: Prompting, side: int, reasoning: str) -> Prompting:
    reasoning = reasoning.removeprefix("<think>").removesuffix("</think>").strip()

    def with_it(reply: Text) -> Text:
        if isinstance(reply, str):
            has_some = reasoning in reply or "</think>" in reply or not reply.strip()
            return reply if has_some else f"<think>\n{reasoning}\n</think>\n\n{reply.lstrip(' ')}"
        turn = max((turn for turn, message in enumerate(reply) if message["role"] == "assistant"), default=None)
        if turn is None or reply[turn].get("reasoning_content"):
            return reply
        content = reply[turn]["content"]
        if reasoning in content or "</think>" in content or not (content.strip() or reply[turn].get("tool_calls")):
            return reply
        reasoned = reply[turn] | {"reasoning_content": reasoning, "thinking": reasoning}
        return [*reply[:turn], reasoned, *reply[turn + 1 :]]

    if isinstance(row, Conversation):
        return replace(row, messages=messages_in(with_it(row.messages), "assistant"))
    completions = (with_it(each) if number == side else each for number, each in enumerate(row.completions))
    return replace(row, completions=tuple(completions))


def _prompt_messages(row: Prompting) -> list[Message]:
    return row.messages if isinstance(row, Conversation) else messages_in(row.prompt, "user")


def _with_prompt_messages(row: Prompting, messages: list[Message]) -> Prompting:
    if isinstance(row, Conversation):
        return replace(row, messages=messages)
    return replace(row, prompt=messages)


def _prompt_text(row: Prompting) -> str:
    return "\n".join(message["content"] for message in _prompt_messages(row) if message["role"] != "assistant")


def _last_answer(row: Prompting) -> str:
    reply = row.messages if isinstance(row, Conversation) else messages_in(row.completions[0], "assistant")
    return reply[-1]["content"]
