"""Takes snapshots beside the steps: each rank copies its shards into a slot, and has another node keep a copy.

The shards do not change until the optimizer's next update, so only the update waits for the copy.
The work comes in jobs, one at a time and on all ranks at once. A job either reserves slots or takes a snapshot.
"""

import logging
import math
import mmap
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from unbroken.checkpoint import memory
from unbroken.checkpoint.format import Receipt, RunState
from unbroken.checkpoint.memory import Part, Slots
from unbroken.checkpoint.saver import Holder
from unbroken.checkpoint.snapshots import (
    DEVICE_COPY_BYTES_PER_SECOND,
    HOST_COPY_BYTES_PER_SECOND,
    Links,
    bytes_by_node,
    partners,
)
from unbroken.checkpoint.write import (
    MEMORY_SHARE,
    Staging,
    checksums_of,
    first_shortage,
    longest_header,
    own_share,
    rank_file,
    shortage,
)
from unbroken.distributed import World
from unbroken.errors import LeaseLost, summarise
from unbroken.shards import Shard
from unbroken.storage import without_retries

log = logging.getLogger(__name__)

_BYTES_IN_A_MESSAGE = 1 << 28
_BYTES_TOUCHED_AT_ONCE = 1 << 22
_PROBE_BYTES = 1 << 22
_PROBES = 3


class _Rank(NamedTuple):
    """What the ranks tell each other before the first snapshot. Replicas of each other have the same `ranges`."""

    node: str
    cores: list[int]
    replica: int
    ranges: int
    file_bytes: int
    held_bytes: int


@dataclass(frozen=True)
class Cost:
    """The seconds that a job held the steps up and slowed them down, and that it took to complete."""

    stall: float
    slowdown: float
    duration: float
    is_snapshot: bool

    @property
    def total(self) -> float:
        return self.stall + self.slowdown


class _Slot:
    """A slot as this rank writes it. It is filled from `shards`, or if there are none from the network."""

    def __init__(self, path: str, size: int, shards: list[Shard] | None) -> None:
        memory.withdraw(path)
        self.path = path
        self.size = size
        self.content = torch.frombuffer(memory.map_slot(path, size), dtype=torch.uint8)
        self.staging: Staging | None = None
        self._touched = 0
        self._is_pinned = False
        if shards is not None:
            self.header_bytes = longest_header(shards)
            self.staging = Staging(shards, self.content[self.header_bytes :].view(torch.float32))

    def touch(self, until: float) -> bool:
        """Allocate pages until this thread's processor time reaches `until`, and return whether all are there."""
        while self._touched < self.size and time.thread_time() < until:
            stop = self._touched + _BYTES_TOUCHED_AT_ONCE
            self.content.numpy()[self._touched : stop : mmap.PAGESIZE].max()
            self._touched = stop
        return self._touched >= self.size

    def pin(self) -> float:
        """Pin the slot if a GPU fills it, and return the seconds that this took."""
        if self.staging is None or self._is_pinned:
            return 0.0
        self.staging.reserve().result()
        self._is_pinned = True
        return self.staging.pinning_seconds

    def copy(self, shards: list[Shard]) -> list[Shard]:
        assert self.staging is not None
        return self.staging.copy_past_the_queue(shards)


class Snapshotter:
    """One rank's part in the snapshots of an attempt. All ranks make one together, and call its methods together.

    Args:
        insists: Whether to take snapshots even if they need most of the free memory.
        flush: On rank 0, raises unless the run's logs are stored. A snapshot must not outlive the lines before it.

    Attributes:
        shortage: Why no more snapshots can be taken, if host memory is too small for them.
        node_bytes: The most that they take of one node's memory.
        shares_cores: Whether a job's processor time is taken from the steps.
        step: The step of the last one that was begun.
    """

    def __init__(
        self,
        slots: Slots,
        insists: bool,
        holder: Holder,
        world: World,
        links: Links,
        attempt: str,
        flush: Callable[[], None],
    ) -> None:
        self._slots = slots
        self._holder = holder
        self._world = world
        self._attempt = attempt
        self._flush = flush

        self._ranks = world.all_gather(self._describe())
        nodes = [rank.node for rank in self._ranks]
        self._partners = partners(nodes)
        self._partner = self._partners.get(world.rank)
        self._sender = next((rank for rank, partner in self._partners.items() if partner == world.rank), None)
        self.has_copies = bool(self._partners)
        self.shares_cores = world.device.type != "cuda" or not _have_spare_cores(self._ranks)
        # Where cores are shared a transfer takes them too, however fast the network is.
        self._links = Links(links.over_pcie) if self.shares_cores else links

        needs = bytes_by_node(nodes, [rank.file_bytes for rank in self._ranks])
        self.node_bytes = max(needs.values())
        self._ranks_here = nodes.count(slots.node)
        held = sum(rank.held_bytes for rank in self._ranks if rank.node == slots.node)
        lacking = shortage(2 * self._bytes_written(), needs[slots.node], 1.0 if insists else MEMORY_SHARE, held)
        self.shortage = first_shortage(world, slots.node, lacking)
        # A group of its own, since this traffic is in no order with the steps'.
        self._group = dist.new_group(backend="gloo") if self.has_copies and not self.shortage else None

        # The slot to write next comes first. The other may hold what this attempt was restored from.
        self._own = sorted(slots.own, key=lambda slot: memory.read_record(slot) is not None)
        self._copies = sorted(slots.copies, key=lambda slot: memory.read_record(slot) is not None)
        self._mapped: dict[str, _Slot] = {}
        self._reserved: set[str] = set()
        self._has_a_snapshot = False
        self._lacking: str | None = None
        self.step: int | None = None

        self._job: Future[bool] | None = None
        self._job_is_snapshot = False
        self._copied = threading.Event()
        self._copied.set()
        self._stall = 0.0
        self._slowdown = 0.0
        self._duration = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether a job has begun that is not settled."""
        return self._job is not None

    @property
    def is_reserved(self) -> bool:
        """Whether every rank has the slots for the next snapshot."""
        return self._own[0] in self._reserved

    def estimate_cost(self) -> float:
        """Return the seconds that a snapshot should take from the steps. If copies are sent, this times the link."""
        rate = HOST_COPY_BYTES_PER_SECOND if self.shares_cores else DEVICE_COPY_BYTES_PER_SECOND
        seconds = self._bytes_written() / rate
        if any(self._is_sent(rank) for rank in self._partners):
            seconds += self._links.seconds_taken(0.0, self._time_the_link(), self._bytes_sent_by_the_node())
        return max(self._world.table({"seconds": seconds})["seconds"])

    def reserve(self, seconds: float) -> None:
        """Begin to allocate the next snapshot's slots, for about so much processor time.

        Fresh pages take many times longer than the copy, so the update must not wait for them.
        """
        self._begin(partial(self._reserve, seconds), is_snapshot=False)

    def take(self, state: RunState) -> None:
        """Begin a snapshot. Its slots must be reserved."""
        with self._stalling():
            self._copied.clear()
            self.step = state.step
            updated = None
            if self._world.device.type == "cuda":
                updated = torch.cuda.current_stream(self._world.device).record_event()
            self._begin(partial(self._write, state, self._holder.shards(), updated), is_snapshot=True)

    def before_update(self) -> float:
        """Wait until the shards may change, and return the seconds that this took."""
        if self._copied.is_set():
            return 0.0
        before = self._stall
        with self._stalling():
            self._copied.wait()
        return self._stall - before

    def wait(self) -> None:
        """Wait for this rank's part of the job, and raise its error if it has one."""
        if self._job:
            with self._stalling():
                self._job.result()

    def raise_error(self) -> None:
        if self._job and self._job.done():
            self._job.result()

    def readings(self) -> dict[str, float]:
        """Return how the job stands on this rank. `settle` needs those of all ranks."""
        if self._job is None:
            return {}
        has_ended = self._job.done() and not self._job.exception()
        # Steps that wait for a job are not slowed by it as well.
        slowdown = min(self._slowdown, max(0.0, self._duration - self._stall))
        return {
            "snapshot/running": not has_ended,
            "snapshot/incomplete": has_ended and not self._job.result(),
            "snapshot/lacking": self._lacking is not None,
            "snapshot/stall": self._stall,
            "snapshot/cost": self._stall + slowdown,
            "snapshot/duration": self._duration,
        }

    def settle(self, readings: Mapping[str, list[float]]) -> Cost | None:
        """If the job has ended on all ranks, close it and return its cost. The steps go at the slowest rank's pace."""
        if self._job is None or any(readings["snapshot/running"]):
            return None
        is_complete = not any(readings["snapshot/incomplete"])
        if any(readings["snapshot/lacking"]):
            self._give_up()
        elif is_complete and self._job_is_snapshot:
            # The older snapshot is given up only now that every rank is known to have the newer one.
            self._own.reverse()
            self._copies.reverse()
            self._has_a_snapshot = True
        elif is_complete:
            self._reserved.add(self._own[0])
        self._job = None
        self._stall = 0.0
        stall = max(readings["snapshot/stall"])
        slowdown = max(readings["snapshot/cost"]) - stall
        return Cost(stall, slowdown, max(readings["snapshot/duration"]), self._job_is_snapshot)

    def _describe(self) -> _Rank:
        shards = self._holder.shards()
        ranges = [(shard.name, shard.kind, shard.offset, shard.stop) for shard in shards]
        own = own_share(shards, self._holder.replica, self._holder.replicas)
        return _Rank(
            node=self._slots.node,
            cores=sorted(os.sched_getaffinity(0)),
            replica=self._holder.replica,
            ranges=zlib.crc32(repr(ranges).encode()),
            file_bytes=longest_header(own) + sum(shard.values.nbytes for shard in own),
            held_bytes=sum(map(memory.allocated_bytes, self._slots.all)),
        )

    def _is_sent(self, rank: int | None) -> bool:
        """Return whether this rank's file crosses the network. A partner that is its replica makes the copy itself."""
        if rank is None or rank not in self._partners:
            return False
        return self._ranks[rank].ranges != self._ranks[self._partners[rank]].ranges

    def _next_slots(self) -> dict[int, str]:
        """Return the slot for each rank's file that this rank keeps: its own, and its sender's."""
        slots = {self._world.rank: self._own[0]}
        if self._sender is not None:
            slots[self._sender] = self._copies[0]
        return slots

    def _share_of(self, rank: int, shards: list[Shard]) -> list[Shard] | None:
        """Return those of this rank's shards that make up a rank's file, or None if that file is sent here."""
        if rank != self._world.rank and self._is_sent(rank):
            return None
        return own_share(shards, self._ranks[rank].replica, self._holder.replicas)

    def _bytes_written(self) -> int:
        return sum(self._ranks[rank].file_bytes for rank in (self._world.rank, self._sender) if rank is not None)

    def _bytes_sent_by_the_node(self) -> int:
        here = [rank for rank in self._partners if self._ranks[rank].node == self._slots.node]
        return sum(self._ranks[rank].file_bytes for rank in here if self._is_sent(rank))

    def _give_up(self) -> None:
        """Free the memory, but for the newest snapshot."""
        self.shortage = first_shortage(self._world, self._slots.node, self._lacking)
        self._mapped.clear()
        for slot in self._next_slots().values():
            memory.release(slot)

    @contextmanager
    def _stalling(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._stall += time.monotonic() - began

    def _begin(self, work: Callable[[], bool], is_snapshot: bool) -> None:
        assert self._job is None
        self._job = Future()
        self._job_is_snapshot = is_snapshot
        self._slowdown = 0.0
        # A daemon, because a partner that has died may never answer.
        threading.Thread(target=self._run, args=(self._job, work), name="snapshot", daemon=True).start()

    def _run(self, job: Future[bool], work: Callable[[], bool]) -> None:
        began = time.monotonic()
        try:
            if self._has_a_snapshot:
                for slot in self._slots.inherited:
                    memory.release(slot)
            is_complete = work()
        except Exception as error:
            job.set_exception(error)
            self._copied.set()
            return
        if self.shares_cores:
            self._slowdown += time.thread_time()  # each job has a new thread
        self._duration = time.monotonic() - began
        job.set_result(is_complete)

    def _reserve(self, seconds: float) -> bool:
        """Go on allocating the next slots, and return whether they are ready."""
        for rank, path in self._next_slots().items():
            if path not in self._mapped and not self._map(rank, path):
                return False
            if not self._mapped[path].touch(until=seconds):
                return False
            self._slowdown += self._mapped[path].pin()  # CUDA may start no kernel meanwhile
        return True

    def _map(self, rank: int, path: str) -> bool:
        """Map a slot for a rank's file, unless the memory that was free at the start has gone."""
        size = self._ranks[rank].file_bytes
        fresh = max(0, size - memory.allocated_bytes(path))
        self._lacking = shortage(size, self._ranks_here * fresh)
        if self._lacking:
            return False
        try:
            self._mapped[path] = _Slot(path, size, self._share_of(rank, self._holder.shards()))
        except (OSError, MemoryError) as error:
            self._lacking = f"memory that cannot be allocated ({summarise(error)})"
        return self._lacking is None

    def _write(self, state: RunState, shards: list[Shard], updated: torch.cuda.Event | None) -> bool:
        """Fill this rank's slot and the one for its sender's copy, and return whether its own part is whole."""
        if updated:
            updated.synchronize()
        slots = {rank: self._mapped[path] for rank, path in self._next_slots().items()}
        staged = {}
        began = time.monotonic()
        for rank, slot in slots.items():
            memory.withdraw(slot.path)
            if (share := self._share_of(rank, shards)) is not None:
                staged[rank] = slot.copy(share)
        self._copied.set()
        copy_seconds = time.monotonic() - began

        receipts = {rank: self._add_header(slots[rank], rank, staged[rank]) for rank in staged}
        own = slots[self._world.rank]
        record = self._record(state, shards, own.size, receipts[self._world.rank])
        memory.publish(own.path, own.size, record)
        transfer_seconds = 0.0
        if self._group:
            copy = None if self._sender is None else slots[self._sender]
            senders_record = self._trade_records(record)
            transfer_seconds = self._trade_files(own, copy)
            if copy and self._sender is not None:
                memory.publish(copy.path, copy.size, _with_receipt(senders_record, receipts.get(self._sender)))
        self._slowdown += self._links.seconds_taken(copy_seconds, transfer_seconds, self._bytes_sent_by_the_node())
        return bool(record)

    def _add_header(self, slot: _Slot, rank: int, staged: list[Shard]) -> Receipt:
        # Where cores are shared it stays on this thread, whose processor time is charged.
        checksums = checksums_of(staged, on_threads=not self.shares_cores)
        header, receipt = rank_file(self._attempt, rank, staged, checksums, slot.header_bytes)
        slot.content[: slot.header_bytes] = _as_tensor(header)
        return receipt

    def _record(self, state: RunState, shards: list[Shard], size: int, receipt: Receipt) -> bytes:
        """Return the record that makes this rank's part whole, or nothing if the logs cannot be stored."""
        try:
            with without_retries():
                self._flush()
        except (OSError, LeaseLost) as error:  # saves report an outage, and the loop a lost lease
            log.debug("The snapshot of step %s is left incomplete: %s", self.step, summarise(error))
            return b""
        world = self._world
        part = Part(
            attempt=self._attempt, step=state.step, rank=world.rank, ranks=world.size, size=size, receipt=receipt
        )
        if world.is_rank_zero:
            part.state = state
            part.shapes = {shard.name: shard.shape for shard in shards}
        return memory.encode_record(part)

    def _trade_records(self, record: bytes) -> bytes:
        """Send this rank's record to its partner, and return its sender's."""
        length = torch.tensor([0])
        self._trade([torch.tensor([len(record)])], [length])
        received = torch.empty(int(length) + 1, dtype=torch.uint8)  # a message cannot be empty
        self._trade([_as_tensor(record + b" ")], [received])
        return received[:-1].numpy().tobytes()

    def _trade_files(self, own: _Slot, copy: _Slot | None) -> float:
        """Send and receive the files that no replica has, and return the seconds that it took."""
        outgoing = list(own.content.split(_BYTES_IN_A_MESSAGE)) if self._is_sent(self._world.rank) else []
        incoming = list(copy.content.split(_BYTES_IN_A_MESSAGE)) if copy and self._is_sent(self._sender) else []
        return self._trade(outgoing, incoming)

    def _time_the_link(self) -> float:
        """Return the seconds that the largest file would take, from the quickest of a few small messages."""
        outgoing, incoming = torch.zeros(2, _PROBE_BYTES, dtype=torch.uint8)
        seconds = math.inf
        for _ in range(_PROBES):
            self._world.any(ready=True)  # a node's ranks share its link, so they must use it at once
            seconds = min(seconds, self._trade([outgoing], [incoming]))
        return seconds / _PROBE_BYTES * max(rank.file_bytes for rank in self._ranks)

    def _trade(self, outgoing: list[torch.Tensor], incoming: list[torch.Tensor]) -> float:
        """Send to the partner and receive from the sender, where there is one. Return the seconds that it took."""
        began = time.monotonic()
        transfers = []
        # Receiving comes first. Otherwise the word that this rank is ready would queue behind what it sends.
        if self._sender is not None:
            transfers += [dist.irecv(message, self._sender, self._group) for message in incoming]
        if self._partner is not None:
            transfers += [dist.isend(message, self._partner, self._group) for message in outgoing]
        for transfer in filter(None, transfers):
            transfer.wait()
        return time.monotonic() - began


def _have_spare_cores(ranks: list[_Rank]) -> bool:
    """Return whether every rank has a core beside the one that starts its kernels."""
    for node in {rank.node for rank in ranks}:
        here = [rank for rank in ranks if rank.node == node]
        if len({core for rank in here for core in rank.cores}) < 2 * len(here):
            return False
    return True


def _with_receipt(record: bytes, receipt: Receipt | None) -> bytes:
    """Make a record fit the file that a replica has made, whose bits another kind of device may have changed."""
    if receipt is None or (part := memory.parse_record(record.decode())) is None:
        return record
    part.receipt = receipt
    return memory.encode_record(part)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
