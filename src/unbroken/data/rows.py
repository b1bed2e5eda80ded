"""What a row is, once its shape is known."""

from dataclasses import dataclass, field
from typing import Any

from unbroken.data.messages import Message
from unbroken.data.read.records import Document

Text = str | list[Message]


@dataclass(frozen=True)
class Conversation:
    """Messages. If they are only a question and its answer, a model with no chat template takes them as plain text."""

    messages: list[Message]
    template_arguments: dict[str, Any] = field(default_factory=dict)
    may_be_plain: bool = False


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


def is_a_chat(row: Row | None) -> bool:
    """Return whether a row needs a chat template. A question and its answer only use one that is there."""
    if isinstance(row, Conversation):
        return not row.may_be_plain
    return isinstance(row, Prompted) and not isinstance(row.prompt, str)
