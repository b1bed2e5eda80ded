"""Hashes of what a row asks, by which evaluation is kept apart from training. They are part of the prepared format."""

import hashlib

from unbroken.data.read.records import Document, TokenDocument
from unbroken.data.rows import Conversation, Row, Texts, TokenIds, messages_in
from unbroken.data.rows.messages import SYSTEM_ROLES, Message

# What a hash stands for. Each entry has one PROMPT: all that precedes its row's last reply, or a document's text.
PROMPT = 0
# The row's exchanges without its system prompt, or the prompt of an earlier reply that is no mere greeting.
TELLING = 1
# The prompt of any other earlier reply.
PASSING = 2
# The entry's tokens. This one is in the index.
TOKENS = 3

_CHARACTERS_OF_A_GREETING = 200
_MOST_REPLIES = 64


def marks_of(row: Row) -> list[tuple[int, int]]:
    """Return a row's hashes, each with what it stands for."""
    if isinstance(row, TokenDocument):
        return [(_hash(row.ids.tobytes()), PROMPT)]
    if isinstance(row, Document):
        return [(_hash(row.text.strip().encode()), PROMPT)]
    if isinstance(row, Texts):
        return [(_hash("\0".join(text.strip() for text in row.texts).encode()), PROMPT)]
    if isinstance(row, TokenIds):
        given = [token for token, is_target in zip(row.ids, row.targets, strict=True) if not is_target]
        return [(_hash(str(given if len(given) > 1 else row.ids).encode()), PROMPT)]
    if isinstance(row, Conversation):
        messages = row.messages
        last = max((turn for turn, each in enumerate(messages) if each["role"] == "assistant"), default=len(messages))
    else:
        messages = [*messages_in(row.prompt, "user"), *messages_in(row.completions[0], "assistant")]
        last = len(messages_in(row.prompt, "user"))
    return _marks_of_a_chat(messages[: last + 1], last, str(row.template_arguments.get("documents") or ""))


def _marks_of_a_chat(messages: list[Message], last: int, documents: str) -> list[tuple[int, int]]:
    so_far = hashlib.sha256(documents.encode())
    exchanges = hashlib.sha256(b"exchanges")
    characters = 0
    earlier = []
    for turn, message in enumerate(messages):
        text = _text(message)
        if message["role"] not in SYSTEM_ROLES:
            exchanges.update(text)
            characters += len(text)
        if turn == last:
            break
        if turn and message["role"] == "assistant":
            kind = TELLING if characters > _CHARACTERS_OF_A_GREETING else PASSING
            earlier.append((int.from_bytes(so_far.digest()[:8]), kind))
        so_far.update(text)
    own = [(int.from_bytes(so_far.digest()[:8]), PROMPT), (int.from_bytes(exchanges.digest()[:8]), TELLING)]
    return own + earlier[:_MOST_REPLIES]


def _text(message: Message) -> bytes:
    """Letter case, spacing and the order of a question and its context make no other question."""
    paragraphs = sorted(" ".join(paragraph.split()) for paragraph in message["content"].casefold().split("\n\n"))
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return f"{' '.join(filter(None, paragraphs))}{calls or ''}\0".encode()


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
