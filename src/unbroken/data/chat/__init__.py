"""Conversations under any chat template: how it renders them, where the replies lie, and what ends a reply.

Nothing here knows a model. Everything is found by rendering, and is checked on the text that comes out.
"""

from unbroken.data.chat.conversations import Chats, Trained, only_after, only_the_last_reply
from unbroken.data.chat.stops import Stops, find_stops
from unbroken.data.chat.template import ChatTemplate

__all__ = ["ChatTemplate", "Chats", "Stops", "Trained", "find_stops", "only_after", "only_the_last_reply"]
