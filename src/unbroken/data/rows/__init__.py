"""What a row is, once its shape is known."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from unbroken.data.read.records import Document
from unbroken.data.rows.messages import Message

Text = str | list[Message]
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Conversation:
    """Messages.

    Attributes:
        may_be_plain: They are only a question and its answer, which a model with no chat template takes as text.
        has_history: The last exchange is the row's own, and the others came from a column of their own.
    """

    messages: list[Message]
    template_arguments: dict[str, Any] = field(default_factory=dict)
    may_be_plain: bool = False
    has_history: bool = False


@dataclass(frozen=True)
class Prompted:
    """A prompt with one completion, or with two (chosen, rejected). All are strings or all are messages.

    Strings that `may_be_a_chat` become one under a model that has a chat template.
    """

    prompt: Text
    completions: tuple[Text, ...]
    label: bool | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)
    may_be_a_chat: bool = False

    def as_a_chat(self) -> "Prompted":
        if isinstance(self.prompt, str) and is_a_transcript(self.prompt):
            _, *said, _, begun = _SPEAKER.split(self.prompt)
            roles = ("user" if speaker == "Human" else "assistant" for speaker in said[::2])
            messages = [{"role": role, "content": text} for role, text in zip(roles, said[1::2], strict=True)]
            replies = tuple(f"{begun}{completion}".strip() for completion in self.completions)
            return replace(self, prompt=messages, completions=replies).as_a_chat()
        completions = tuple(messages_in(completion, "assistant") for completion in self.completions)
        return replace(self, prompt=messages_in(self.prompt, "user"), completions=completions)


@dataclass(frozen=True)
class TokenIds:
    ids: list[int]
    targets: list[bool]


@dataclass(frozen=True)
class Texts:
    """A text that is an example by itself, and no part of a window; or a pair of them."""

    texts: tuple[str, ...]


Row = Document | Conversation | Prompted | TokenIds | Texts


def messages_in(text: Text, role: str) -> list[Message]:
    """Return messages as they are, and a string as a message from this role."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_a_transcript(prompt: str) -> bool:
    """Return whether a prompt is a dialogue up to the assistant's turn, written as in Anthropic's HH-RLHF."""
    return prompt.lstrip().startswith("Human:") and _SPEAKER.findall(prompt)[-1] == "Assistant"


def is_a_chat(row: Row | None) -> bool:
    """Return whether a row needs a chat template. A question and its answer only use one that is there."""
    if isinstance(row, Conversation):
        return not row.may_be_plain
    return isinstance(row, Prompted) and not isinstance(row.prompt, str)
