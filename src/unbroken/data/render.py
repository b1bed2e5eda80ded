"""Turns recognised rows into stored tokens: the ids that the model would see at inference, and which are targets."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from unbroken.data.chat import ChatTemplate
from unbroken.data.example import CONTINUES_WORD, ID_BITS, OPENS_PART, STORED, TARGET, Kind, Stored
from unbroken.data.prefix import shared_length
from unbroken.data.read import Document
from unbroken.data.recognise import Conversation, Prompted, Row, Text, TokenIds
from unbroken.errors import UserError

_ACCEPTED = {
    "causal": "text, prompt and completion, messages, or input_ids",
    "masked": "text or input_ids",
    "pairs": "chosen and rejected",
    "votes": "a label beside prompt and completion or beside messages, or chosen and rejected",
}


@dataclass(frozen=True)
class Rendering:
    """The settings that decide what a row becomes."""

    kind: Kind
    max_length: int
    max_prompt_length: int | None = None


@dataclass(frozen=True)
class Rendered:
    stored: Stored
    truncated: bool = False
    label: bool = False

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.stored & TARGET))


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, rendering: Rendering) -> None:
        self._tokenizer = tokenizer
        self._rendering = rendering
        self._special_ids = special_ids(tokenizer)
        self._chat = ChatTemplate(tokenizer)
        self.opening, self.closing = _special_tokens_around_text(tokenizer)

    def documents(self, documents: list[Document]) -> Iterator[Rendered]:
        """Many at a time, which lets the tokenizer use every core."""
        encoded = self._tokenizer([document.text for document in documents], add_special_tokens=False, verbose=False)
        for number, (document, ids) in enumerate(zip(documents, encoded["input_ids"], strict=True)):
            if document.opens and document.closes and not document.text.strip():
                yield Rendered(_store([]))
            elif self._rendering.kind == "masked":
                yield Rendered(self._maskable(ids, encoded.word_ids(number) if self._tokenizer.is_fast else None))
            else:
                ids = self._opened(ids) if document.opens else ids
                stored = _store(self._closed(ids) if document.closes else ids) | TARGET
                if document.opens:
                    stored[:1] = stored[:1] & ~TARGET | OPENS_PART
                yield Rendered(stored)

    def check(self, row: Row) -> None:
        """Refuse a row that the objective cannot train on, naming the objective that can."""
        suits: tuple[Kind, ...] = ("causal",)
        if isinstance(row, Document | TokenIds):
            suits = ("causal", "masked")
        elif isinstance(row, Prompted) and len(row.completions) == 2:
            suits = ("pairs", "votes")
        elif isinstance(row, Prompted) and row.label is not None:
            suits = ("votes",)
        if self._rendering.kind not in suits:
            objective = {"causal": "causal", "pairs": "dpo", "votes": "kto"}[suits[0]]
            raise UserError(
                f"this row is for objective.name: {objective}. "
                f"The run's objective needs rows with {_ACCEPTED[self._rendering.kind]}."
            )

    def row(self, row: Conversation | Prompted | TokenIds) -> list[Rendered]:
        """A row's examples: one, or two votes from a pair."""
        if isinstance(row, Conversation):
            return [self._cut(self._conversation(row))]
        if isinstance(row, TokenIds):
            if max(row.ids, default=0) > ID_BITS:
                raise UserError(f"{max(row.ids)} is too large to be a token id.")
            if self._rendering.kind == "masked":
                return [self._cut(self._maskable(row.ids, None))]
            return [self._cut(_store(row.ids) | TARGET * np.array(row.targets, dtype=STORED))]
        if self._rendering.kind == "causal":
            prompt, (completion,) = self._split(row, row.completions)
            return [self._cut(np.concatenate([_store(prompt), _store(completion) | TARGET]))]
        if self._rendering.kind == "pairs":
            return [self._branched(row, row.completions, label=False)]
        labels = (True, False) if row.label is None else (row.label,)
        return [self._branched(row, (text,), label) for text, label in zip(row.completions, labels, strict=True)]

    def _cut(self, stored: Stored) -> Rendered:
        if self._rendering.kind == "causal":
            stored[:1] &= ~TARGET  # nothing precedes the first token to predict it from
        return Rendered(stored[: self._rendering.max_length], len(stored) > self._rendering.max_length)

    def _conversation(self, conversation: Conversation) -> Stored:
        text, spans = self._chat.replies(conversation)
        fast = self._tokenizer.is_fast
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=fast, verbose=False)
        stored = _store(encoded["input_ids"])
        for start, stop in spans:
            if fast:
                offsets = np.array(encoded["offset_mapping"])
                first, last = np.searchsorted(offsets[:, 1], start, "right"), np.searchsorted(offsets[:, 0], stop)
                stored[first:last] |= TARGET
            else:
                stored[len(self._encode(text[:start])) : len(self._encode(text[:stop]))] |= TARGET
        return stored

    def _branched(self, row: Prompted, texts: tuple[Text, ...], label: bool) -> Rendered:
        """The prompt once, then each completion as a part of its own."""
        max_length = self._rendering.max_length
        whole_prompt, completions = self._split(row, texts)
        prompt = whole_prompt[-(self._rendering.max_prompt_length or 0) :] or self._empty_prompt()
        room = max_length - len(prompt)
        truncated = len(prompt) < len(whole_prompt) or any(len(completion) > room for completion in completions)
        if room <= 0 or not all(completions):
            return Rendered(_store([]), truncated)
        # A vote's completion also follows another example's prompt, which may leave it more room than its own.
        kept = max_length - 1 if self._rendering.kind == "votes" else room
        parts = [_store(completion[:kept]) | TARGET for completion in completions]
        for part in parts:
            part[0] |= OPENS_PART
        return Rendered(np.concatenate([_store(prompt), *parts]), truncated, label)

    def _split(self, row: Prompted, completions: tuple[Text, ...]) -> tuple[list[int], list[list[int]]]:
        """Tokenise the prompt together with each completion; the prompt ends where any of them departs from it."""
        if isinstance(row.prompt, str):
            prompt = self._opened(self._encode(row.prompt))
            wholes = [self._closed(self._opened(self._encode(f"{row.prompt}{text}"))) for text in completions]
        else:
            prompt = self._encode(self._chat.render(row.prompt, row.template_arguments, generation_prompt=True))
            chats = [[*row.prompt, *messages] for messages in completions if isinstance(messages, list)]
            wholes = [self._encode(self._chat.render(chat, row.template_arguments)) for chat in chats]
        length = shared_length(prompt, *wholes)
        return prompt[:length], [whole[length:] for whole in wholes]

    def _maskable(self, ids: list[int], words: list[int] | None) -> Stored:
        stored = _store(ids)
        stored[~np.isin(stored, self._special_ids)] |= TARGET
        if words:
            stored[1:][np.diff(words) == 0] |= CONTINUES_WORD
        return stored

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def _closed(self, ids: list[int]) -> list[int]:
        eos = self._tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _empty_prompt(self) -> list[int]:
        """A completion's first token needs something before it."""
        marks = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        if (mark := next((token for token in marks if token is not None), None)) is None:
            raise UserError("the prompt is empty, and the tokenizer has no BOS or EOS token to stand in for it.")
        return [mark]


def special_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """`all_special_ids` leaves out the special tokens that have no role, such as a chat template's markers."""
    added = (token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special)
    return sorted({*tokenizer.all_special_ids, *added})


def _store(ids: list[int]) -> Stored:
    return np.array(ids, dtype=STORED)


def _special_tokens_around_text(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, such as BOS, or [CLS] and [SEP]."""
    bare, full = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next(start for start in range(len(full) + 1) if full[start : start + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]
