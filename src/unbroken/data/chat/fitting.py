"""Chooses the way of writing a conversation under which a template loses least of it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from unbroken.data.chat.replies import CALLS, REASONING, Replies
from unbroken.data.chat.spellings import (
    Chat,
    reasoning_as_a_field,
    reasoning_past_the_template,
    spellings,
    thought_and_answer,
)
from unbroken.data.chat.template import Arguments, ChatTemplate, Unrenderable
from unbroken.data.messages import RESULT_ROLES

# To see whether a template writes tool calls, the first few are enough, and each costs a rendering.
_CALLS_TO_CHECK = 8


@dataclass(frozen=True)
class Fitter:
    template: ChatTemplate
    stop_tokens: re.Pattern[str]

    def fit(self, chat: Chat, arguments: Arguments, notes: set[str]) -> Replies:
        """Return the conversation as the template takes it. `notes` is told of any rewriting that changes the text."""
        best = None
        errors = []
        for written, its_notes in spellings(chat):
            try:
                replies = self._replies(written, arguments)
            except Unrenderable as error:
                errors.append(error)
                continue
            losses = _tool_losses(replies)
            if best is None or losses < best[0]:
                best = (losses, replies, its_notes)
            if not losses:
                break
        if best is None:
            raise errors[0]
        notes.update(best[2])
        return self._with_the_last_reasoning(best[1])

    def _replies(self, chat: Chat, arguments: Arguments) -> Replies:
        return Replies(self.template, self.stop_tokens, chat, arguments, self.template.rendition(chat, arguments))

    def _with_the_last_reasoning(self, replies: Replies) -> Replies:
        """Rewrite the last reply if the template drops its reasoning, since inference generates that."""
        last = len(replies.messages) - 1
        message = replies.messages[last]
        if not last or message["role"] != "assistant" or not thought_and_answer(message)[0]:
            return replies
        missing = replies.at(last).missing
        if REASONING not in missing:
            return replies
        candidates = (other for other in self._other_reasoning(replies) if other.at(last).missing < missing)
        return next(candidates, replies)

    def _other_reasoning(self, replies: Replies) -> Iterator[Replies]:
        rewrites = [reasoning_as_a_field]
        if self.template.knows_reasoning:
            rewrites.append(reasoning_past_the_template)
        for rewrite in rewrites:
            try:
                yield self._replies(rewrite(replies.messages), replies.arguments)
            except Unrenderable:
                continue


def _tool_losses(replies: Replies) -> int:
    """Count the replies whose calls, and the results, that the rendering lacks."""
    turns = list(enumerate(replies.messages))
    shown = {given.turn for given in replies.whole.given}
    results = [turn for turn, message in turns if message["role"] in RESULT_ROLES and message["content"].strip()]
    calls = [turn for turn, message in turns if turn and message.get("tool_calls")][:_CALLS_TO_CHECK]
    return sum(turn not in shown for turn in results) + sum(CALLS in replies.at(turn).missing for turn in calls)
