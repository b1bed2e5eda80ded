"""Finds the complete snapshots among the parts that ranks or agents hold, and reads one as a checkpoint."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from unbroken.checkpoint.format import Manifest
from unbroken.checkpoint.memory import Held, Part, parse_record
from unbroken.checkpoint.read import Checkpoint
from unbroken.checkpoint.write import manifest_of
from unbroken.storage import Location


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint whose files lie in memory.

    Attributes:
        places: For each file of the manifest, the number of its holder and the slot.
        needs_a_copy: Whether a file is left only on another node than the one that made it.
    """

    attempt: str
    manifest: Manifest
    places: list[tuple[int, str]]
    needs_a_copy: bool

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def source(self) -> str:
        return "peer" if self.needs_a_copy else "memory"


def complete_snapshots(holders: list[list[Held]]) -> list[Snapshot]:
    """Return the snapshots of which every rank's part is held by someone, newest first."""
    parse = cache(parse_record)
    found: dict[tuple[str, int], dict[int, tuple[Part, int, Held]]] = defaultdict(dict)
    everything = [(holder, held) for holder, slots in enumerate(holders) for held in slots]
    for holder, held in sorted(everything, key=lambda each: each[1].is_copy):
        if part := parse(held.record):
            found[part.attempt, part.step].setdefault(part.rank, (part, holder, held))
    snapshots = []
    for (attempt, _), by_rank in found.items():
        entries = [by_rank[rank] for rank in sorted(by_rank)]
        first = entries[0][0]
        if first.state is None or len(entries) != first.ranks:
            continue
        manifest = manifest_of(first.state, first.shapes, [part.receipt for part, _, _ in entries])
        places = [(holder, held.slot) for _, holder, held in entries]
        snapshots.append(Snapshot(attempt, manifest, places, any(held.is_copy for _, _, held in entries)))
    return sorted(snapshots, key=lambda snapshot: -snapshot.step)


class HeldFiles(Checkpoint):
    """A snapshot as a `TensorSource`. A rank may read only the ranges that lie in its own slots."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(Location.of("/proc"), snapshot.manifest)
        self._slots = [slot for _, slot in snapshot.places]

    def _location(self, file: int) -> Location:
        return Location.of(self._slots[file])
