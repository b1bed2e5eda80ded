"""Turns recognised rows into stored tokens: the ids that the model would see at inference, and which are targets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from unbroken.config.data import Mask
from unbroken.data.chat import ChatTemplate
from unbroken.data.example import CONTINUES_WORD, ID_BITS, OPENS_PART, STORED, TARGET, Kind, Stored
from unbroken.data.prefix import shared_length
from unbroken.data.read.records import Document
from unbroken.data.rows import Conversation, Prompted, Text, TokenIds
from unbroken.data.shorten import Shortener
from unbroken.errors import UserError


@dataclass(frozen=True)
class Rendering:
    """The settings that decide what a row becomes."""

    kind: Kind
    max_length: int
    max_prompt_length: int | None = None
    mask: Mask = "replies"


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
    def __init__(self, tokenizer: PreTrainedTokenizerBase, rendering: Rendering) -> None:
        self._tokenizer = tokenizer
        self._rendering = rendering
        self._special_ids = special_ids(tokenizer)
        self._chat = ChatTemplate(tokenizer)
        self._shortener = Shortener(rendering.max_length, lambda text: len(self._encode(text)))
        self.opening, self.closing = _special_tokens_around_text(tokenizer)

    def documents(self, documents: list[Document]) -> Iterator[Rendered]:
        masked = self._rendering.kind == "masked"
        for document in documents:
            whole = document.opens and document.closes
            if whole and not document.text.strip():
                stored = _store([])
            elif masked:
                encoded = self._tokenizer(document.text, add_special_tokens=False, verbose=False)
                stored = self._maskable(encoded["input_ids"], encoded.word_ids() if self._tokenizer.is_fast else None)
            else:
                ids = self._opened(self._encode(document.text)) if document.opens else self._encode(document.text)
                stored = _store(self._closed(ids) if document.closes else ids) | TARGET
                if document.opens:
                    stored[:1] = stored[:1] & ~TARGET | OPENS_PART
            yield Rendered(stored, len(stored) * whole)

    def row(self, row: Conversation | Prompted | TokenIds, notes: set[str]) -> list[Rendered]:
        """Render a row as one example, or a pair as two unpaired ones. `notes` gathers what the template leaves out."""
        if not isinstance(row, TokenIds):
            row = self._shortener.row(row)
        if _has_empty_reply(row):
            notes.add("have an empty reply, which teaches the model to say nothing")
        if isinstance(row, Conversation):
            (messages,) = self._chat.fitted([row.messages], row.template_arguments, notes)
            return [self._cut(self._conversation(replace(row, messages=messages)))]
        if isinstance(row, Prompted) and isinstance(row.prompt, list):
            chats = [[*row.prompt, *reply] for reply in row.completions if isinstance(reply, list)]
            chats = self._chat.fitted(chats, row.template_arguments, notes)
            cut = len(row.prompt)
            row = replace(row, prompt=chats[0][:cut], completions=tuple(chat[cut:] for chat in chats))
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
            if self._rendering.mask == "all":
                stored |= TARGET
            stored[:1] &= ~TARGET  # nothing precedes the first token to predict it from
        return Rendered(stored[: self._rendering.max_length], len(stored), len(stored) > self._rendering.max_length)

    def _conversation(self, conversation: Conversation) -> Stored:
        text, spans = self._chat.replies(conversation, only_last=self._rendering.mask == "last_reply")
        fast = self._tokenizer.is_fast
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=fast, verbose=False)
        stored = _store(encoded["input_ids"])
        offsets = np.array(encoded["offset_mapping"] if fast else []).reshape(-1, 2)
        for start, stop in spans:
            if fast:
                first = int(np.searchsorted(offsets[:, 1], start, "right"))
                last = int(np.searchsorted(offsets[:, 0], stop))
            else:
                first = len(self._encode(text[:start]))
                last = len(self._encode(text[:stop]))
            stored[first:last] |= TARGET
            if last >= self._rendering.max_length:  # finding a reply takes a rendering of all before it
                break
        return stored

    def _branched(self, row: Prompted, texts: tuple[Text, ...], label: bool) -> Rendered:
        """The prompt once, then each completion as a part of its own."""
        max_length = self._rendering.max_length
        whole_prompt, completions = self._split(row, texts)
        prompt = whole_prompt[-(self._rendering.max_prompt_length or 0) :] or self._empty_prompt()
        room = max_length - len(prompt)
        truncated = len(prompt) < len(whole_prompt) or any(len(completion) > room for completion in completions)
        length = len(whole_prompt) + max(map(len, completions))
        if room <= 0 or not all(completions):
            return Rendered(_store([]), length, truncated)
        # An unpaired completion also follows another example's prompt, which may leave it more room than its own.
        kept = max_length - 1 if self._rendering.kind == "unpaired" else room
        parts = [_store(completion[:kept]) | TARGET for completion in completions]
        for part in parts:
            part[0] |= OPENS_PART
        return Rendered(np.concatenate([_store(prompt), *parts]), length, truncated, label)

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
        """A completion's first token needs something before it."""
        marks = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        if (mark := next((token for token in marks if token is not None), None)) is None:
            raise UserError("the prompt is empty, and the tokenizer has no BOS or EOS token to stand in for it.")
        return [mark]


def _has_empty_reply(row: Conversation | Prompted | TokenIds) -> bool:
    if isinstance(row, TokenIds):
        return False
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


def _store(ids: list[int]) -> Stored:
    return np.array(ids, dtype=STORED)


def _special_tokens_around_text(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, such as BOS, or [CLS] and [SEP]."""
    bare, full = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next(start for start in range(len(full) + 1) if full[start : start + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]
