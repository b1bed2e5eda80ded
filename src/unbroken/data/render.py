"""Turns recognised rows into stored tokens: the ids that the model would see at inference, and which are targets.

A completion's start is found as in TRL. In a chat only the replies are targets, so unlike in TRL a line end after the
stop token is not scored. Targets are marked by position, so a pad token that equals EOS does no harm.
"""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from unbroken.config.data import Mask
from unbroken.data.chat import Chats, ChatTemplate, Stops, Trained, find_stops, only_after, only_the_last_reply
from unbroken.data.cuts import in_pieces
from unbroken.data.example import CONTINUES_WORD, ID_BITS, OPENS_PART, STORED, TARGET, Kind, Stored
from unbroken.data.messages import Message
from unbroken.data.prefix import shared_length
from unbroken.data.read.records import Document, TokenDocument
from unbroken.data.rows import Conversation, Prompted, TokenIds
from unbroken.data.shorten import Shortener
from unbroken.errors import UserError


@dataclass(frozen=True)
class ChatRendering:
    """The settings that decide what a conversation becomes.

    Attributes:
        stops: The tokens at which the model stops already. The tokenizer's EOS counts anyway.
        final_token: A token to train after a conversation's last stop.
    """

    split_turns: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    stops: tuple[str, ...] = ()
    final_token: str | None = None


@dataclass(frozen=True)
class Rendering:
    """The settings that decide what a row becomes.

    Attributes:
        chats: What only conversations depend on.
    """

    kind: Kind
    max_length: int
    max_prompt_length: int | None = None
    mask: Mask = "replies"
    chats: ChatRendering = field(default_factory=ChatRendering)


@dataclass(frozen=True)
class Rendered:
    """One example's tokens. `length` is from before any truncation, and 0 for a piece of a document."""

    stored: Stored
    length: int = 0
    truncated: bool = False
    label: bool = False

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.stored & TARGET))


class Renderer:
    """Tokenises documents and rows. `opening` and `closing` are the special tokens that go around a text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, rendering: Rendering) -> None:
        tokenizer = _without_truncation(tokenizer)
        self._tokenizer = tokenizer
        self._rendering = rendering
        self._special_ids = special_ids(tokenizer)
        self._shortener = Shortener(rendering.max_length, lambda text: len(self._encode(text)))
        self.opening, self.closing = _special_tokens_around_text(tokenizer)

    def documents(self, documents: list[Document]) -> Iterator[Rendered]:
        for document in documents:
            is_whole = document.opens and document.closes
            if is_whole and not isinstance(document, TokenDocument) and not document.text.strip():
                stored = _store([])
            elif self._rendering.kind == "masked":
                stored = self._masked_document(document)
            else:
                stored = self._causal_document(document)
            yield Rendered(stored, len(stored) if is_whole else 0)

    def row(self, row: Conversation | Prompted | TokenIds, notes: set[str]) -> list[Rendered]:
        """Render a row as one example, or a pair as two unpaired ones. `notes` gathers what the template leaves out."""
        if isinstance(row, TokenIds):
            return [self._given_ids(row)]
        row = self._shortener.row(row)
        if _has_empty_reply(row):
            notes.add("have an empty reply, which teaches the model to say nothing")
        if isinstance(row, Conversation) and row.may_be_plain and not self._tokenizer.chat_template:
            *asked, answer = (message["content"] for message in row.messages)
            row = Prompted("\n\n".join(asked) + "\n", (answer,))
        if isinstance(row, Conversation):
            return self._conversation(row.messages, row.template_arguments, notes, as_prompted=False)
        if self._rendering.kind == "causal" and not isinstance(row.prompt, str):
            return self._conversation(_chats_of(row)[0], row.template_arguments, notes, as_prompted=True)
        wholes = self._wholes(row, notes)
        if self._rendering.kind == "causal":
            return [self._cut(wholes[0])]
        if self._rendering.kind == "pairs":
            return [self._branched(wholes, label=False)]
        labels = (True, False) if row.label is None else (row.label,)
        return [self._branched([whole], label) for whole, label in zip(wholes, labels, strict=True)]

    @cached_property
    def _chats(self) -> Chats:
        template = ChatTemplate(self._tokenizer)
        settings = self._rendering.chats
        stops = stops_of(self._tokenizer, settings.stops)
        return Chats(template, stops, self._rendering.max_length, settings.final_token)

    def _masked_document(self, document: Document) -> Stored:
        if isinstance(document, TokenDocument):
            return self._maskable(document.ids.tolist(), None)
        encoded = self._tokenizer(document.text, add_special_tokens=False, verbose=False)
        words = encoded.word_ids() if self._tokenizer.is_fast else None
        return self._maskable(encoded["input_ids"], words)

    def _causal_document(self, document: Document) -> Stored:
        if isinstance(document, TokenDocument):
            stored = document.ids.astype(STORED)
        else:
            ids = self._encode(document.text)
            if document.opens:
                ids = self._opened(ids)
            if document.closes:
                ids = self._closed(ids)
            stored = _store(ids)
        stored |= TARGET
        if document.opens:
            stored[:1] &= ~TARGET
            stored[:1] |= OPENS_PART
        return stored

    def _given_ids(self, row: TokenIds) -> Rendered:
        if max(row.ids, default=0) > ID_BITS:
            raise UserError(f"{max(row.ids)} is too large to be a token id.")
        if self._rendering.kind == "masked":
            return self._cut(self._maskable(row.ids, None))
        return self._cut(_store(row.ids) | TARGET * np.array(row.targets, dtype=STORED))

    def _cut(self, stored: Stored) -> Rendered:
        if self._rendering.kind == "causal":
            if self._rendering.mask == "all":
                stored |= TARGET
            stored[:1] &= ~TARGET  # nothing precedes the first token to predict it from
        return Rendered(stored[: self._rendering.max_length], len(stored), len(stored) > self._rendering.max_length)

    def _conversation(
        self, chat: list[Message], arguments: dict[str, Any], notes: set[str], as_prompted: bool
    ) -> list[Rendered]:
        arguments = self._arguments(arguments)
        if self._rendering.mask == "last_reply":
            chat = only_the_last_reply(chat)
        pieces = []
        if self._rendering.chats.split_turns and self._rendering.mask != "all":
            pieces = list(self._chats.by_turns(chat, arguments, notes))[::-1]
        pieces = pieces or [self._chats.whole(chat, arguments, notes, as_prompted)]
        return [self._cut(self._with_targets(piece)) for piece in pieces]

    def _arguments(self, own: dict[str, Any]) -> dict[str, Any]:
        return self._rendering.chats.arguments | {name: value for name, value in own.items() if value is not None}

    def _with_targets(self, trained: Trained) -> Stored:
        text = trained.text
        if not self._tokenizer.is_fast:
            stored = _store(self._encode(text))
            for start, stop in trained.spans:
                first = shared_length(self._encode(text[:start]), (stored & ID_BITS).tolist())
                stored[first : len(self._encode(text[:stop]))] |= TARGET
            return stored
        pieces = []
        for offset, piece in in_pieces(text, self._encode_at_once):
            spans = ((start - offset, stop - offset) for start, stop in trained.spans)
            pieces.append(self._marked(piece, [span for span in spans if span[1] >= 0 and span[0] <= len(piece)]))
        return np.concatenate(pieces)

    def _marked(self, text: str, spans: list[tuple[int, int]]) -> Stored:
        """Return the text's tokens, with those that touch these spans of characters as targets."""
        encoded = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        stored = _store(encoded.ids)
        tokens = range(len(stored))
        for start, stop in spans:  # asking for all the offsets would cost a seventh of the tokenising
            first = bisect_right(tokens, start, key=lambda token: encoded.token_to_chars(token)[1])
            last = bisect_left(tokens, stop, key=lambda token: encoded.token_to_chars(token)[0])
            stored[first:last] |= TARGET
        return stored

    def _wholes(self, row: Prompted, notes: set[str]) -> list[Stored]:
        """The prompt tokenised together with each completion, up to that completion's last target."""
        if isinstance(row.prompt, str):
            prompt = self._opened(self._encode(row.prompt))
            texts = [self._closed(self._opened(self._encode(f"{row.prompt}{text}"))) for text in row.completions]
            # A completion starts where its tokens depart from the prompt's own, and in a pair where either's do.
            together = self._rendering.kind == "pairs"
            wholes = list(map(_store, texts))
            for whole, text in zip(wholes, texts, strict=True):
                whole[shared_length(prompt, *(texts if together else [text])) :] |= TARGET
            return wholes
        arguments = self._arguments(row.template_arguments)
        wholes = [self._with_targets(self._chats.whole(chat, arguments, notes, True)) for chat in _chats_of(row)]
        return [whole[: len(np.trim_zeros(whole & TARGET, "b")) or None] for whole in wholes]

    def _branched(self, wholes: list[Stored], label: bool) -> Rendered:
        """The prompt once, then each completion as a part of its own."""
        max_length = self._rendering.max_length
        first_target = min(int(np.argmax(np.append(whole & TARGET, TARGET))) for whole in wholes)
        shared = shared_length(*(whole[:first_target].tolist() for whole in wholes))
        whole_prompt = wholes[0][:shared].tolist()
        completions = [whole[shared:] for whole in wholes]
        prompt = whole_prompt or self._empty_prompt()
        if self._rendering.max_prompt_length:
            prompt = prompt[-self._rendering.max_prompt_length :]
        room = max_length - len(prompt)
        truncated = len(prompt) < len(whole_prompt) or any(len(completion) > room for completion in completions)
        length = len(whole_prompt) + max(map(len, completions))
        if room <= 0 or not all((completion[:room] & TARGET).any() for completion in completions):
            return Rendered(_store([]), length, truncated)
        # An unpaired completion also follows another example's prompt, which may leave it more room than its own.
        kept = max_length - 1 if self._rendering.kind == "unpaired" else room
        parts = [completion[:kept].copy() for completion in completions]
        for part in parts:
            part[0] |= OPENS_PART
        return Rendered(np.concatenate([_store(prompt), *parts]), length, truncated, label)

    def _maskable(self, ids: list[int], words: list[int] | None) -> Stored:
        stored = _store(ids)
        stored[~np.isin(stored, self._special_ids)] |= TARGET
        if words:
            stored[1:][np.diff(words) == 0] |= CONTINUES_WORD
        return stored

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for _, piece in in_pieces(text, self._encode_at_once):
            ids += self._encode_at_once(piece)
        return ids

    def _encode_at_once(self, text: str) -> list[int]:
        if self._tokenizer.is_fast:  # which spares the offsets, and the wrapper's own time
            return self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _opened(self, ids: list[int]) -> list[int]:
        if ids[: len(self.opening)] == self.opening:
            return ids
        return self.opening + ids

    def _closed(self, ids: list[int]) -> list[int]:
        eos = self._tokenizer.eos_token_id
        if eos is None or ids[-1:] == [eos]:
            return ids
        return [*ids, eos]

    def _empty_prompt(self) -> list[int]:
        """Return what stands in for an empty prompt, since a completion's first token needs one before it."""
        marks = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        if (mark := next((token for token in marks if token is not None), None)) is None:
            raise UserError("the prompt is empty, and the tokenizer has no BOS or EOS token to stand in for it.")
        return [mark]


def stops_of(tokenizer: PreTrainedTokenizerBase, declared: tuple[str, ...]) -> Stops:
    """The tokens that end a reply under the tokenizer's template, beside those at which the model stops already."""
    return find_stops(ChatTemplate(tokenizer), tuple(dict.fromkeys(filter(None, (tokenizer.eos_token, *declared)))))


def _chats_of(row: Prompted) -> list[list[Message]]:
    """The prompt's messages followed by each completion's, which alone are trained."""
    assert isinstance(row.prompt, list)
    completions = [completion for completion in row.completions if isinstance(completion, list)]
    return [only_after([*row.prompt, *completion], len(row.prompt)) for completion in completions]


def _has_empty_reply(row: Conversation | Prompted) -> bool:
    replies = [row.messages] if isinstance(row, Conversation) else row.completions
    return any(
        not reply.strip()
        if isinstance(reply, str)
        else any(m["role"] == "assistant" and not (m["content"].strip() or m.get("tool_calls")) for m in reply)
        for reply in replies
    )


def special_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of all special tokens.

    `all_special_ids` leaves out the special tokens that have no role, such as a chat template's markers.
    """
    added = (token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special)
    return sorted({*tokenizer.all_special_ids, *added})


def _without_truncation(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return the tokenizer, or a copy without the truncation and padding that its tokenizer.json sets.

    Calling a tokenizer clears both, which would change the address of whatever is prepared with it afterwards.
    """
    if tokenizer.is_fast and (tokenizer.backend_tokenizer.truncation or tokenizer.backend_tokenizer.padding):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _store(ids: list[int]) -> Stored:
    return np.array(ids, dtype=STORED)


def _special_tokens_around_text(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, such as BOS, or [CLS] and [SEP]."""
    bare, full = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next(start for start in range(len(full) + 1) if full[start : start + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]
