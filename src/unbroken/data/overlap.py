"""Finds evaluation examples that are also trained on, by the hashes that preparing has stored."""

from typing import NamedTuple

import numpy as np

from unbroken.data.corpus import Corpus


class Entry(NamedTuple):
    """An entry of one of a corpus's datasets."""

    source: int
    number: int


class Overlap(NamedTuple):
    """How many of an evaluation's entries have a twin in training, and the first such pair."""

    entries: int
    evaluated: Entry
    trained: Entry


def overlap(training: Corpus, evaluation: Corpus, is_held_out: bool) -> Overlap | None:
    """Compare rows, or the documents of plain text. Held-out windows have no hashes, and are passed over."""
    wanted: dict[int, list[Entry]] = {}
    for source, dataset in enumerate(evaluation.datasets):
        if is_held_out and dataset.windows:
            continue
        numbers = evaluation.originals(source) if is_held_out else None
        for first, hashes in dataset.hashes():
            places = np.arange(len(hashes))
            if numbers is not None:
                places = numbers[(numbers >= first) & (numbers < first + len(hashes))] - first
            for place in places.tolist():
                wanted.setdefault(int(hashes[place]), []).append(Entry(source, first + place))
    held_out: set[Entry] = set()
    if is_held_out:
        held_out = {entry for entries in wanted.values() for entry in entries}

    keys = np.array(list(wanted), np.uint64)
    twins: dict[int, Entry] = {}
    for source, dataset in enumerate(training.datasets):
        for first, hashes in dataset.hashes():
            for place in np.flatnonzero(np.isin(hashes, keys)).tolist():
                entry = Entry(source, first + place)
                if entry not in held_out and not training.excludes_entry(*entry):
                    twins.setdefault(int(hashes[place]), entry)
    if not twins:
        return None
    earliest = min(twins, key=lambda key: wanted[key][0])
    return Overlap(sum(len(wanted[key]) for key in twins), wanted[earliest][0], twins[earliest])
