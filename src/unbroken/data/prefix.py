"""How much of their beginning some texts, token lists or conversations share."""

from collections.abc import Sequence


def shared_length(first: Sequence[object], *others: Sequence[object]) -> int:
    low = 0
    high = min(len(sequence) for sequence in (first, *others))
    while low < high:  # comparing slices runs in C, so a bisection beats a walk
        middle = (low + high + 1) // 2
        if all(other[low:middle] == first[low:middle] for other in others):
            low = middle
        else:
            high = middle - 1
    return low
