"""Renders rows for a model with a head. It scores just what `apply_chat_template` or the tokenizer's own call gives."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from unbroken.data.chat import ChatTemplate
from unbroken.data.example import OPENS_PART, STORED, TARGET, Stored
from unbroken.data.prefix import shared_length
from unbroken.data.rows import Conversation, Prompted, Texts, messages_in
from unbroken.errors import UserError


class Whole(NamedTuple):
    """One text's tokens, cut to fit, and their number before that. A pair's second segment opens a part."""

    stored: Stored
    length: int


class WholeRenderer:
    """`encode` gives the tokens of a chat's text, to which the template has added all special tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        template_arguments: dict[str, Any],
        encode: Callable[[str], list[int]],
    ) -> None:
        self._shared = tokenizer
        self._max_length = max_length
        self._arguments = template_arguments
        self._encode = encode

    def sides(self, row: Texts | Conversation | Prompted) -> list[Whole]:
        """Return the row's one sequence, or one for each answer."""
        if isinstance(row, Texts):
            return [self._plain(*row.texts)]
        if isinstance(row, Conversation):
            return [self._chat(row.messages, row.template_arguments)]
        if isinstance(row.prompt, str):
            return [self._plain(f"{row.prompt}{completion}") for completion in row.completions]
        chats = ([*row.prompt, *messages_in(completion, "assistant")] for completion in row.completions)
        return [self._chat(chat, row.template_arguments) for chat in chats]

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        """A call that truncates changes the tokenizer, and with it the address of what is prepared later."""
        return copy.deepcopy(self._shared)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._shared)

    def _plain(self, *texts: str) -> Whole:
        encoded = self._tokenizer(*texts, verbose=False)
        length = len(encoded["input_ids"])
        if length > self._max_length:
            encoded = self._tokenizer(*texts, truncation=True, max_length=self._max_length)
        stored = _ending_in_a_target(encoded["input_ids"])
        types = encoded.get("token_type_ids") or []
        if 1 in types and len(texts) > 1:
            second = types.index(1)
            if set(types[:second]) - {0} or set(types[second:]) != {1}:
                raise UserError("the tokenizer gives a pair other token types than 0 and then 1. Join the two texts.")
            stored[second] |= OPENS_PART
        return Whole(stored, length)

    def _chat(self, messages: list[dict[str, Any]], own_arguments: dict[str, Any]) -> Whole:
        arguments = self._arguments | {name: value for name, value in own_arguments.items() if value is not None}
        ids = self._encode(self._template.render(messages, arguments))
        kept = ids[-self._max_length :] if self._shared.truncation_side == "left" else ids[: self._max_length]
        return Whole(_ending_in_a_target(kept), len(ids))


def as_a_pair(chosen: Stored, rejected: Stored) -> Stored:
    """Return what two sequences begin with, and then the rest of each as a part. No part is empty."""
    shared = shared_length(chosen[:-1].tolist(), rejected[:-1].tolist())
    if not shared:  # a part is marked on its first token, so the first part needs one, which is then not read
        return np.concatenate([np.array([TARGET], STORED), _as_a_part(chosen), _as_a_part(rejected)])
    return np.concatenate([chosen[:shared], _as_a_part(chosen[shared:]), _as_a_part(rejected[shared:])])


def _as_a_part(stored: Stored) -> Stored:
    part = stored.copy()
    part[0] |= OPENS_PART
    return part


def _ending_in_a_target(ids: list[int]) -> Stored:
    """A sequence has one score, and counts as one target."""
    stored = np.array(ids, STORED)
    stored[-1:] |= TARGET
    return stored
