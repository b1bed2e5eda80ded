"""Cuts a long row's text where that changes none of its tokens. A tokenizer needs a hundred times a text's size."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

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
