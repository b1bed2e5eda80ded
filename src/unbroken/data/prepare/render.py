"""Turns recognised rows into stored tokens."""

import copy
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from unbroken.config.data import Mask
from unbroken.data.chat import ChatRenderer, ChatRendering, Trained, only_after, only_the_last_reply
from unbroken.data.example import CONTINUES_WORD, ID_BITS, OPENS_PART, RENDERING, STORED, TARGET, Example, Kind, Stored
from unbroken.data.prefix import shared_length
from unbroken.data.prepare.literals import BREAK, Literals
from unbroken.data.prepare.whole import WholeRenderer, as_a_pair
from unbroken.data.read.records import Document, TokenDocument
from unbroken.data.rows import Conversation, Prompted, Text, Texts, TokenIds
from unbroken.data.rows.messages import Message
from unbroken.data.values import Columns
from unbroken.errors import UserError

# Cuts a long row's text where that changes none of its tokens. A tokenizer needs a hundred times a text's size.


PIECE_CHARACTERS = 1 << 17
# Where a word or a line ends, and how much text on each side must show that no token reaches across.
_ENDS = re.compile(r"(?<=\S)\s|(?<=\n)\S|(?<=\w)[^\w\s]")
_AROUND = 512
_TRIES = 16


def in_pieces(text: str, encode: Callable[[str], list[int]]) -> Iterator[tuple[int, str]]:
    """Yield each piece with its start. Where no place will do, a piece is longer.

    No place will do in text without spaces or punctuation, or under a tokenizer that puts a space before every text.
    """
    start = 0
    for near in range(PIECE_CHARACTERS, len(text) - _AROUND, PIECE_CHARACTERS):
        for end in islice(_ENDS.finditer(text, near, near + PIECE_CHARACTERS // 2), _TRIES):
            cut = end.start()
            before = text[max(start, cut - _AROUND) : cut]
            after = text[cut : cut + _AROUND]
            if encode(before) + encode(after) == encode(before + after):
                yield start, text[start:cut]
                start = cut
                break
    yield start, text[start:]


# Cuts the middle out of a row that is far longer than any example, before a tokenizer sees it.
# Only its first and last tokens are ever kept. So the report's histogram understates the length of such a row.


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

    def texts(self, row: Texts) -> Texts:
        return Texts(tuple(map(self._text, row.texts)))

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


# Turns recognised rows into stored tokens: the ids that the model would see at inference, and which are targets.
# A completion's start is found as in TRL. In a chat only the replies are targets, so unlike in TRL a line end after the
# stop token is not scored. Targets are marked by position, so a pad token that equals EOS does no harm.


_SPELLS_TOKENS = "spell a special token, which stays text (model.special_tokens names those that data is meant to hold)"


@dataclass(frozen=True)
class Rendering:
    """The settings that decide what a row becomes.

    Attributes:
        chats: What only conversations depend on.
        tokens_in_text: The special tokens that users' text may hold as tokens.
        version: Of the rules. A run keeps the one that it began with.
        is_whole: Whether a head scores whole sequences, and no token is predicted.
        columns: Those that the objective asks for.
    """

    kind: Kind
    max_length: int
    max_prompt_length: int | None = None
    mask: Mask = "replies"
    chats: ChatRendering = field(default_factory=ChatRendering)
    tokens_in_text: tuple[str, ...] = ()
    version: int = RENDERING
    is_whole: bool = False
    columns: Columns = field(default_factory=dict)


@dataclass(frozen=True)
class Rendered:
    """One example's tokens, of which there are none if it is left out.

    Attributes:
        length: From before any truncation, and 0 for a piece of a document.
        is_identical: Whether it is a pair with the same tokens on both sides, which prefers nothing.
    """

    stored: Stored
    length: int = 0
    truncated: bool = False
    label: bool = False
    is_identical: bool = False

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.stored & TARGET))


class Renderer:
    """Tokenises documents and rows. `opening` and `closing` are the special tokens that go around a text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, rendering: Rendering) -> None:
        tokenizer = _without_truncation(tokenizer)
        self._tokenizer = tokenizer
        self._rendering = rendering
        self._eos = tokenizer.eos_token_id  # which the tokenizer looks up anew each time
        self._special_ids = special_ids(tokenizer)
        self._shortener = Shortener(rendering.max_length, lambda text: len(self._encode(text)))
        self._literals = Literals(tokenizer, rendering.tokens_in_text) if rendering.version >= 4 else None
        self.opening, self.closing = _special_tokens_around_text(tokenizer)
        self.separates_masked_documents = rendering.version >= 4
        if self.separates_masked_documents and not self.closing:
            self.closing = [each for each in (tokenizer.sep_token_id, tokenizer.eos_token_id) if each is not None][:1]

    def documents(self, documents: list[Document], notes: set[str]) -> Iterator[Rendered]:
        for document in documents:
            if self._literals and (text := self._literals.in_plain_text(document.text)) != document.text:
                document = replace(document, text=text)
                notes.add(_SPELLS_TOKENS)
            is_whole = document.opens and document.closes
            if is_whole and not isinstance(document, TokenDocument) and not document.text.strip():
                stored = _store([])
            elif self._rendering.kind == "masked":
                stored = self._masked_document(document)
            else:
                stored = self._causal_document(document)
            yield Rendered(stored, len(stored) if is_whole else 0)

    def row(self, row: Conversation | Prompted | TokenIds | Texts, notes: set[str]) -> list[Rendered]:
        """Render a row as one example, or a pair as two unpaired ones. `notes` gathers what the template leaves out."""
        if isinstance(row, TokenIds):
            return [self._given_ids(row)]
        if isinstance(row, Texts):
            return self._texts(self._shortener.texts(row), notes)
        row = self._in_the_models_format(self._shortener.row(row))
        if self._rendering.is_whole:
            return self._for_a_head(row, notes)
        if self._literals:
            row = self._as_text(row, self._literals, notes)
        if isinstance(row, Conversation):
            return self._conversation(row.messages, row.template_arguments, notes, as_prompted=False)
        if self._rendering.kind == "causal" and not isinstance(row.prompt, str):
            return self._conversation(_chats_of(row)[0], row.template_arguments, notes, as_prompted=True)
        wholes = self._wholes(row, notes)
        if self._rendering.kind == "causal":
            return [self._cut(wholes[0])]
        if len(wholes) == 2:
            pair = self._branched(wholes, label=False)
            if self._rendering.version >= 4 and _has_equal_sides(pair):
                return [replace(pair, stored=_store([]), is_identical=True)]
            if self._rendering.kind == "pairs":
                return [pair]
        labels = (True, False) if row.label is None else (row.label,)
        return [self._branched([whole], label) for whole, label in zip(wholes, labels, strict=True)]

    def is_in_the_template(self, row: Conversation | Prompted | TokenIds | Texts) -> bool:
        """Return whether a row trains the model to answer as a chat, by our rendering or by its own."""
        if isinstance(row, TokenIds | Texts):
            return False
        row = self._in_the_models_format(row)
        if isinstance(row, Prompted) and isinstance(row.prompt, str):
            return self._literals is not None and self._literals.has_a_header(row.prompt)
        return True

    @cached_property
    def _chats(self) -> ChatRenderer:
        rendering = self._rendering
        return ChatRenderer(self._tokenizer, rendering.chats, rendering.max_length, rendering.version)

    @cached_property
    def _whole(self) -> WholeRenderer:
        rendering = self._rendering
        return WholeRenderer(self._tokenizer, rendering.max_length, rendering.chats.arguments, self._encode)

    def _texts(self, row: Texts, notes: set[str]) -> list[Rendered]:
        if not self._rendering.is_whole:
            (document,) = self.documents([Document(row.texts[0])], notes)
            return [self._cut(document.stored)]
        return self._for_a_head(row, notes)

    def _for_a_head(self, row: Texts | Conversation | Prompted, notes: set[str]) -> list[Rendered]:
        if self._literals and self._literals.occur_in(row):
            notes.add("spell a special token, which is read as that token, as it will be when the export scores them")
        sides = self._whole.sides(row)
        limit = self._rendering.max_length
        if self._rendering.kind != "pairs":
            labels = (True, False) if len(sides) == 2 else (bool(getattr(row, "label", False)),)
            each = zip(sides, labels, strict=True)
            return [Rendered(side.stored, side.length, side.length > limit, label) for side, label in each]
        chosen, rejected = sides
        length = max(chosen.length, rejected.length)
        if length > limit or not min(chosen.length, rejected.length):  # a cut answer is not the one that was judged
            return [Rendered(_store([]), length, length > limit)]
        if np.array_equal(chosen.stored, rejected.stored):
            return [Rendered(_store([]), length, is_identical=True)]
        return [Rendered(as_a_pair(chosen.stored, rejected.stored), length)]

    def _in_the_models_format(self, row: Conversation | Prompted) -> Conversation | Prompted:
        """A question and its answer are a chat for a model that has a template, and otherwise plain text."""
        has_a_template = bool(self._tokenizer.chat_template)
        if isinstance(row, Conversation):
            return _as_plain_text(row) if row.may_be_plain and not has_a_template else row
        if has_a_template and self._literals and row.may_be_a_chat and isinstance(row.prompt, str):
            return row if self._literals.is_written_out(row.prompt) else row.as_a_chat()
        return row

    def _as_text(self, row: Conversation | Prompted, literals: Literals, notes: set[str]) -> Conversation | Prompted:
        """Return the row with the control tokens that it only spells kept as text."""
        if isinstance(row, Prompted) and isinstance(row.prompt, str) and literals.is_written_out(row.prompt):
            return row
        parts = [row.messages] if isinstance(row, Conversation) else [row.prompt, *row.completions]
        if not literals.occur_in([parts, row.template_arguments]):
            return row

        def kept(text: Text) -> Any:
            if isinstance(text, str):
                result: Text = literals.in_plain_text(text)
            else:
                text = list(map(self._without_its_own_stop, text))
                result = [literals.in_a_message(message, message["role"] == "assistant") for message in text]
            if result != text:
                notes.add(_SPELLS_TOKENS)
            return result

        arguments = literals.in_a_message(row.template_arguments)
        if isinstance(row, Conversation):
            return replace(row, messages=kept(row.messages), template_arguments=arguments)
        completions = tuple(map(kept, row.completions))
        return replace(row, prompt=kept(row.prompt), completions=completions, template_arguments=arguments)

    def _without_its_own_stop(self, message: Message) -> Message:
        """The template ends a reply, so one that was saved with its stop token would get two."""
        if message["role"] != "assistant":
            return message
        return message | {"content": _without_endings(message["content"], self._chats.stops.all)}

    def _masked_document(self, document: Document) -> Stored:
        if isinstance(document, TokenDocument):
            stored = self._maskable(document.ids.tolist(), None)
        elif self._tokenizer.is_fast:
            encoded = self._backend_for(document.text).encode(document.text, add_special_tokens=False)
            stored = self._maskable(encoded.ids, encoded.word_ids)
        else:
            stored = self._maskable(self._encode_at_once(document.text), None)
        if not self.separates_masked_documents:
            return stored
        if document.opens:
            if stored[: len(self.opening)].tolist() != self.opening:
                stored = np.concatenate([_store(self.opening), stored])
            stored[:1] |= OPENS_PART
        if document.closes and stored[len(stored) - len(self.closing) :].tolist() != self.closing:
            stored = np.concatenate([stored, _store(self.closing)])
        return stored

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
        if document.opens and len(stored):
            stored[0] = stored[0] & ~TARGET | OPENS_PART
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
        if self._rendering.mask == "last_reply":
            chat = only_the_last_reply(chat)
        pieces = self._chats.texts(chat, arguments, notes, as_prompted, may_split=self._rendering.mask != "all")
        return [self._cut(self._with_targets(piece)) for piece in pieces]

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
        encoded = self._backend_for(text).encode(text, add_special_tokens=False)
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
        chats = _chats_of(row)
        sides = [self._chats.texts(chat, row.template_arguments, notes, True, may_split=False) for chat in chats]
        wholes = [self._with_targets(text) for (text,) in sides]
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
        length = max(1, len(whole_prompt)) + max(map(len, completions))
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
            return self._backend_for(text).encode_batch_fast([text], add_special_tokens=False)[0].ids
        stretches = self._tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for stretch in stretches for token in stretch]

    def _backend_for(self, text: str) -> Any:
        if self._literals and BREAK in text:
            return self._literals.backend
        return self._tokenizer.backend_tokenizer

    def _opened(self, ids: list[int]) -> list[int]:
        if ids[: len(self.opening)] == self.opening:
            return ids
        return self.opening + ids

    def _closed(self, ids: list[int]) -> list[int]:
        if self._eos is None or ids[-1:] == [self._eos]:
            return ids
        return [*ids, self._eos]

    def _empty_prompt(self) -> list[int]:
        """Return what stands in for an empty prompt, since a completion's first token needs one before it."""
        marks = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        if (mark := next((token for token in marks if token is not None), None)) is None:
            raise UserError("the prompt is empty, and the tokenizer has no BOS or EOS token to stand in for it.")
        return [mark]


def _chats_of(row: Prompted) -> list[list[Message]]:
    """The prompt's messages followed by each completion's, which alone are trained."""
    assert isinstance(row.prompt, list)
    completions = [completion for completion in row.completions if isinstance(completion, list)]
    return [only_after([*row.prompt, *completion], len(row.prompt)) for completion in completions]


def _has_equal_sides(pair: Rendered) -> bool:
    sides = Example(0, None, pair.stored).split()[1:]
    return len(sides) == 2 and np.array_equal(sides[0], sides[1])


def _as_plain_text(row: Conversation) -> Prompted:
    *asked, reply = row.messages
    answer = reply["content"]
    if reasoning := reply.get("reasoning_content"):
        answer = f"<think>\n{reasoning}\n</think>\n\n{answer}"
    return Prompted("\n\n".join(message["content"] for message in asked) + "\n", (answer,))


def _without_endings(text: str, endings: list[str]) -> str:
    while ending := next((ending for ending in endings if text.rstrip().endswith(ending)), None):
        text = text.rstrip().removesuffix(ending)
    return text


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
