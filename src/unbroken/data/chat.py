"""Renders conversations with the tokenizer's own chat template, and finds the replies in the result."""

import json
import re
from collections.abc import Iterator
from datetime import date
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from unbroken.data.messages import Message
from unbroken.data.prefix import shared_length
from unbroken.data.rows import Conversation
from unbroken.errors import UserError, summarise

# Private-use characters, which no reply is likely to begin or end with.
_STAND_IN = {"role": "assistant", "content": "\ue000\ue001"}
# Some templates write today's date, which would make the tokens depend on the day that they were prepared.
_FIELDS = "".join(f" | replace('%{code}', '{date(2026, 1, 1):%{code}}')" for code in ("-d", *"aAbBdeHImMSyY"))
_TIMELESS = "{% macro strftime_now(format) %}{{ format" + _FIELDS + " }}{% endmacro %}"
_NO_PLACE = "the chat template has no place for that (model.chat_template=chatml has)"


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        markers = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        longest_first = sorted((marker for marker in markers if marker.strip()), key=len, reverse=True)
        self._stop_token = re.compile(r"\s*(" + "|".join(map(re.escape, longest_first)) + ")")

    def render(self, messages: list[Message], arguments: dict[str, Any], generation_prompt: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "this row needs a chat template, and the tokenizer has none. Set model.chat_template: chatml."
            )
        try:
            template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
            template = _TIMELESS + template if "strftime_now" in template else template
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generation_prompt, chat_template=template, **arguments
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise UserError(f"the chat template cannot render this row: {summarise(error)}") from error

    def fitted(self, chats: list[list[Message]], arguments: dict[str, Any], notes: set[str]) -> list[list[Message]]:
        """The chats as this template can take them. What it ignores is found by leaving that out."""
        fitted = []
        for chat in chats:
            if self._ignores(chat, _without(chat, "tool_calls"), arguments):
                # Otherwise the model would learn to answer such a request with nothing.
                chat = list(map(_calls_as_text, chat))
                notes.add(f"have their tool calls written as <tool_call> text, since {_NO_PLACE}")
            leaner = {
                "reasoning": _without(chat, "reasoning_content", "thinking"),
                "system prompts": [m | {"content": ""} if m["role"] in ("system", "developer") else m for m in chat],
                "tool results": [m | {"content": ""} if m["role"] in ("tool", "ipython") else m for m in chat],
            }
            lost = [what for what, without in leaner.items() if self._ignores(chat, without, arguments)]
            if arguments.get("tools") and self.render(chat, arguments) == self.render(
                chat, arguments | {"tools": None}
            ):
                lost.append("tool definitions")
            notes.update(f"lose their {what}, since {_NO_PLACE}" for what in lost)
            fitted.append(chat)
        return fitted

    def _ignores(self, chat: list[Message], leaner: list[Message], arguments: dict[str, Any]) -> bool:
        return chat != leaner and self.render(chat, arguments) == self.render(leaner, arguments)

    def replies(self, conversation: Conversation, only_last: bool) -> tuple[str, Iterator[tuple[int, int]]]:
        """The rendered text, and the characters that each reply spans, its stop token included."""
        text = self.render(conversation.messages, conversation.template_arguments)
        turns = [turn for turn, message in enumerate(conversation.messages) if turn and _is_trained(message)]
        if only_last:
            turns = turns[-1:]
        return text, (self._span(conversation, turn, text) for turn in turns)

    def _span(self, conversation: Conversation, turn: int, text: str) -> tuple[int, int]:
        messages = conversation.messages
        arguments = conversation.template_arguments
        prompt = self.render(messages[:turn], arguments, generation_prompt=True)
        through = self.render(messages[: turn + 1], arguments)
        if text.startswith(through) and through.startswith(prompt):
            return len(prompt), max(len(prompt), len(through.rstrip()))
        # The template rewrites a turn once others follow it. The reply is what changes when it is swapped out.
        swapped = self.render([*messages[:turn], _STAND_IN, *messages[turn + 1 :]], arguments)
        start = shared_length(text, swapped)
        stop = len(text) - shared_length(text[start:][::-1], swapped[start:][::-1])
        if text.startswith(prompt):
            start = len(prompt)
        if stop_token := self._stop_token.match(text, stop):
            stop = stop_token.end()
        return start, stop


def _is_trained(message: Message) -> bool:
    """Return whether a message is a target. OpenAI's format gives a reply that is only context a weight of 0."""
    return message["role"] == "assistant" and float(message.get("weight", 1)) > 0


def _without(chat: list[Message], *keys: str) -> list[Message]:
    return [{key: value for key, value in message.items() if key not in keys} for message in chat]


def _calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", [])]
    texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return _without([message], "tool_calls")[0] | {"content": "\n".join(filter(None, texts))}
