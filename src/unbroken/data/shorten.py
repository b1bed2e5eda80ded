"""Cuts the middle out of a row that is far longer than any example, before a tokenizer sees it.

A tokenizer needs a hundred times a text's size in memory, and only a row's first and last tokens are ever kept.
So the report's histogram understates the length of such a row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from unbroken.data.messages import Message
from unbroken.data.rows import Conversation, Prompted

_FEWEST_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class Shortener:
    """Leaves at least twice `max_length` tokens at each end of every text and every list of messages."""

    max_length: int
    count_tokens: Callable[[str], int]

    def row(self, row: Conversation | Prompted) -> Conversation | Prompted:
        if isinstance(row, Conversation):
            return replace(row, messages=self._messages(row.messages))
        return replace(row, prompt=self._either(row.prompt), completions=tuple(map(self._either, row.completions)))

    def _either(self, text: str | list[Message]) -> str | list[Message]:
        if isinstance(text, str):
            return self._text(text)
        return self._messages(text)

    def _messages(self, messages: list[Message]) -> list[Message]:
        # A message is a token at least. An even number go, so that the roles still alternate.
        surplus = 2 * (len(messages) // 2 - 2 * self.max_length)
        if surplus > 0:
            messages = messages[: 2 * self.max_length] + messages[2 * self.max_length + surplus :]
        messages = [self._nested(message) for message in messages]
        texts = [message["content"] for message in messages]
        if sum(map(len, texts)) <= 2 * _FEWEST_CHARACTERS:
            return messages
        first = self._enough(texts)
        surplus = 2 * ((len(messages) - first - self._enough(texts[::-1]) - 2) // 2)
        return messages[: first + 1] + messages[first + 1 + max(0, surplus) :]

    def _enough(self, texts: list[str]) -> int:
        """How many of the texts it takes to have the tokens that must be left."""
        tokens = 0
        for taken, text in enumerate(texts, 1):
            tokens += self.count_tokens(text)
            if tokens >= 2 * self.max_length:
                return taken
        return len(texts)

    def _nested(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._nested(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._nested, value))
        if isinstance(value, str):
            return self._text(value)
        return value

    def _text(self, text: str) -> str:
        kept = _FEWEST_CHARACTERS
        while len(text) > 2 * kept:
            if min(self.count_tokens(text[:kept]), self.count_tokens(text[-kept:])) >= 2 * self.max_length:
                return text[:kept] + text[-kept:]
            kept *= 2
        return text
