"""Brings messages and tools, in their many spellings, into the form that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from unbroken.data.columns import normal
from unbroken.data.read.records import check_cells
from unbroken.errors import UserError

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool", "tool_response": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_FIRST_KEY = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_SAID = re.compile(r"""["'](content|value|tool_calls)["']\s*:""", re.IGNORECASE)
# What other tools mark a reply with to leave it untrained.
_UNTRAINED = {"masked": "true", "train": "false", "training": "false", "loss_mask": "0"}


def messages_of(cell: Any, column: str, lost: set[str]) -> list[Message]:
    """Read a row's messages. `lost` is given a name for each kind of content that cannot be trained on."""
    listed = structured(cell, column)
    listed = [listed] if isinstance(listed, dict) else listed
    if isinstance(listed, list):
        listed = [structured(item, column) if str(item)[:1] == "{" else item for item in listed]
    if not isinstance(listed, list) or not listed or not all(isinstance(message, dict) for message in listed):
        raise UserError(f"{column} must be a list of messages with role and content, not {preview(cell)}.")
    return [_message(original, f"message {number} of {column}", lost) for number, original in enumerate(listed, 1)]


def tools_of(cell: Any) -> list[dict[str, Any]] | None:
    listed = structured(cell, "tools") if cell else []
    listed = [listed] if isinstance(listed, dict) else listed
    if not isinstance(listed, list):
        raise UserError(f"tools must be a list, or JSON text that holds one, not {preview(cell)}.")
    tools = [_without_nulls(structured(tool, "tools")) for tool in listed]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"each of tools must be an object: {preview(cell)}.")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None


def structured(cell: Any, column: str) -> Any:
    """A cell that must be a list or an object, which tables and some datasets keep as text."""
    if not isinstance(cell, str):
        return cell
    for parse in (json.loads, _python_notation):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            value = parse(cell)
            check_cells(value)
            return value
    raise UserError(f"{column} must be a list or an object, or JSON text that holds one, not {preview(cell)}.")


def spells_messages(text: str) -> bool:
    """Whether a text is messages written out, as a table must hold them, rather than something to train on."""
    return bool(_FIRST_KEY.match(text) and _SPEAKER.search(text) and _SAID.search(text))


def _python_notation(text: str) -> Any:
    """Parse messages as pandas writes them. A column that came from Arrow has no commas between its items."""
    return json.loads(json.dumps(ast.literal_eval(text.strip().replace("}\n {", "}, {"))))


def preview(value: Any) -> str:
    text = json.dumps(value, default=str)
    if len(text) <= 80:
        return text
    return text[:77] + "..."


def _message(original: dict[str, Any], name: str, lost: set[str]) -> Message:
    message = {normal(key): value for key, value in original.items() if value is not None}
    speaker = normal(message.pop("role", None) or message.pop("from", None))
    if speaker not in _ROLES:
        raise UserError(f"{name} needs a role out of {', '.join(_ROLES)}: {preview(original)}.")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls = content
        content = ""
    if reasoning := next((message[key] for key in ("reasoning_content", *_REASONING_PARTS) if message.get(key)), None):
        message["reasoning_content"] = reasoning
    if isinstance(content, list):
        content = _joined(content, message, name, lost)
    if calls:
        message["tool_calls"] = _calls(calls, name)
        content = content or ""
    if not isinstance(content, str) or not isinstance(message.get("reasoning_content", ""), str):
        raise UserError(f"{name} needs a string or a list of parts as its content: {preview(original)}.")
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]  # templates differ in what they call it
    if normal(message.get("weight", 1)) not in ("0", "1", "0.0", "1.0"):
        raise UserError(f"{name} has the weight {preview(message['weight'])}, but only 0 and 1 have a meaning.")
    if any(normal(message.get(key)) == value for key, value in _UNTRAINED.items()):
        message["weight"] = 0
    return message | {"role": _ROLES[speaker], "content": content}


def _joined(parts: list[Any], message: Message, name: str, lost: set[str]) -> str:
    """The text of content that comes in parts. Reasoning goes into `message`."""
    text = ""
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        if not isinstance(part, dict):
            raise UserError(f"a part of {name} must be an object with a type, not {preview(part)}.")
        kind = normal(part.get("type") or "text")
        value = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None)
        if kind == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", []), *_calls(value or part, name)]
        elif kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            lost.add("images" if "image" in kind else "content that is not text")
        elif not isinstance(value, str):
            raise UserError(f"a part of {name} needs a string under text or value: {preview(part)}.")
        elif kind in _TEXT_PARTS:
            text += value
        else:
            message["reasoning_content"] = message.get("reasoning_content", "") + value
    return text


def _calls(cell: Any, name: str) -> list[dict[str, Any]]:
    listed = structured(cell, f"the tool call in {name}")
    calls = []
    for item in listed if isinstance(listed, list) else [listed]:
        call = structured(item, f"the tool call in {name}")
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"a tool call in {name} needs a name and arguments: {preview(call)}.")
        # Templates write the arguments as JSON themselves, so OpenAI's text would come out quoted twice.
        arguments = structured(function.get("arguments") or {}, f"the arguments of the tool call in {name}")
        known = {"id": call["id"]} if call.get("id") else {}
        calls.append(known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _without_nulls(value: Any) -> Any:
    """A file that has been through Arrow gives each tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(v) for key, v in value.items() if v is not None or key in ("default", "const")}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
