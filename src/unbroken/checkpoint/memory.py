"""Memory that outlives the ranks, in which they keep snapshots. Nothing here imports torch.

An agent holds files that have no name, so the kernel frees them with its last process, however that ends. A rank opens
them through /proc. Each is a slot for one rank's part of a snapshot: its checkpoint file, then a `Part` with a
checksum, and then that record's length. The length comes last and is cleared first, so a slot is whole or empty.
"""

import mmap
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import BaseModel

from unbroken.checkpoint.format import Receipt, RunState
from unbroken.storage import Location, checksummed_json, parse_checksummed

_LENGTH = struct.Struct("<Q")
_BYTES_IN_A_WRITE = 1 << 24


class Part(BaseModel):
    """One rank's part of a snapshot, whose file has `size` bytes. Rank 0's also has the `state` and the `shapes`."""

    attempt: str
    step: int
    rank: int
    ranks: int
    size: int
    receipt: Receipt
    state: RunState | None = None
    shapes: dict[str, tuple[int, ...]] = {}


@dataclass(frozen=True)
class Held:
    """A slot that is not empty, and its `Part`. `is_copy` says that a rank on another node took it."""

    slot: str
    record: str
    is_copy: bool


@dataclass(frozen=True)
class Slots:
    """One rank's slots. Each pair is written in turn, so that a kill leaves the snapshot before.

    Attributes:
        launch: Names the command that started the ranks. No other command's snapshots are ever used.
        node: Names the machine, whose slots are all lost together.
        own: For this rank's parts.
        copies: For those of a rank on another node.
        inherited: The slots of ranks that an earlier layout had on this node, and whether each was for copies. They
            are only read.
    """

    launch: str
    node: str
    own: list[str]
    copies: list[str]
    inherited: dict[str, bool] = field(default_factory=dict)

    @property
    def all(self) -> list[str]:
        return [*self.own, *self.copies, *self.inherited]

    def held(self) -> list[Held]:
        records = {slot: read_record(slot) for slot in self.all}
        is_copy = {slot: slot in self.copies for slot in self.all} | self.inherited
        return [Held(slot, record, is_copy[slot]) for slot, record in records.items() if record]

    def keep_only(self, attempt: str | None, step: int | None) -> None:
        """Empty every slot but those of one snapshot."""
        for held in self.held():
            part = parse_record(held.record)
            if part is None or (part.attempt, part.step) != (attempt, step):
                withdraw(held.slot)


class NodeMemory:
    """The agent's hold on the slots of its ranks."""

    def __init__(self, launch: str, node: str) -> None:
        self._launch = launch
        self._node = node
        self._files: list[list[int]] = []

    def slots(self, ranks: int) -> list[Slots]:
        """Return the slots for each of so many ranks. They share what is left from any larger number."""
        while len(self._files) < ranks:
            self._files.append([nameless_file() for _ in range(4)])
        paths = [list(map(path_of, files)) for files in self._files]
        left_over = [(path, path in group[2:]) for group in paths[ranks:] for path in group]
        return [
            Slots(self._launch, self._node, group[:2], group[2:], dict(left_over[rank::ranks]))
            for rank, group in enumerate(paths[:ranks])
        ]

    def held(self) -> list[Held]:
        return [held for slots in self.slots(len(self._files)) for held in slots.held()]

    def store(self, folder: str, slots: Iterable[str]) -> None:
        """Write the files in some of these slots into a checkpoint's folder."""
        wanted = set(slots)
        for held in self.held():
            if held.slot in wanted and (part := parse_record(held.record)):
                with open(held.slot, "rb") as file:
                    content = memoryview(mmap.mmap(file.fileno(), part.size, prot=mmap.PROT_READ))
                starts = range(0, part.size, _BYTES_IN_A_WRITE)
                target = Location.of(folder) / part.receipt.file.name
                target.write_parts([content[start : start + _BYTES_IN_A_WRITE] for start in starts])

    def close(self) -> None:
        while self._files:
            for file in self._files.pop():
                os.close(file)


def nameless_file() -> int:
    """Open a file in memory, which no cleaning of TMPDIR or /dev/shm can take away and whose size neither limits."""
    file = os.memfd_create("unbroken")
    os.fchmod(file, 0o600)
    return file


def path_of(file: int) -> str:
    """Return the path by which this user's other processes can open a file that this one holds."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{file}"


def map_slot(slot: str, size: int) -> mmap.mmap:
    """Give an empty slot the size of a file, and map that. Its pages are allocated when they are first touched."""
    with open(slot, "r+b") as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size, flags=mmap.MAP_SHARED)


def allocated_bytes(slot: str) -> int:
    return 512 * os.stat(slot).st_blocks


def encode_record(part: Part) -> bytes:
    return checksummed_json(part.model_dump())


def parse_record(record: str) -> Part | None:
    try:
        return Part.model_validate(parse_checksummed(record.encode()))
    except ValueError:
        return None


def publish(slot: str, size: int, record: bytes) -> None:
    with open(slot, "r+b") as file:
        file.truncate(size)
        file.seek(size)
        file.write(record + _LENGTH.pack(len(record)))


def withdraw(slot: str) -> None:
    """Empty a slot. It keeps its pages, since fresh ones take many times longer than a copy."""
    with open(slot, "r+b") as file:
        if file.seek(0, os.SEEK_END) >= _LENGTH.size:
            file.seek(-_LENGTH.size, os.SEEK_END)
            file.write(_LENGTH.pack(0))


def release(slot: str) -> None:
    os.truncate(slot, 0)


def read_record(slot: str) -> str | None:
    """Return what ends a slot. If a kill left tensors there, that is nothing, or fails `parse_record`."""
    with open(slot, "rb") as file:
        end = file.seek(0, os.SEEK_END) - _LENGTH.size
        if end <= 0:
            return None
        file.seek(end)
        (length,) = _LENGTH.unpack(file.read())
        if not 0 < length <= end:
            return None
        file.seek(end - length)
        return file.read(length).decode(errors="replace")
