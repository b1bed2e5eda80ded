"""Takes snapshots beside the steps: each rank copies its shards into a slot, and sends that to another node.

The shards do not change until the optimizer's next update, so only the update waits for the copy.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist

from unbroken.checkpoint import memory
from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.memory import Part, Slots
from unbroken.checkpoint.saver import Holder
from unbroken.checkpoint.snapshot_policy import MEMORY_SHARE, Pace, bytes_by_node, free_bytes, partners
from unbroken.checkpoint.staging import Staging
from unbroken.checkpoint.write import longest_header, own_share, rank_file
from unbroken.distributed import World
from unbroken.errors import ClaimLost, summarise
from unbroken.shards import Shard
from unbroken.storage import without_retries

log = logging.getLogger(__name__)

DUE = "snapshot_due"
NOT_YET = "snapshot_not_yet"
_BYTES_IN_A_MESSAGE = 1 << 28
_GIB = 2**30


class _Seat(NamedTuple):
    """What the ranks tell each other before the first snapshot."""

    node: str
    file_bytes: int
    slot_bytes: int
    free_bytes: int


class Snapshotter:
    """One rank's part in the snapshots of an attempt. All ranks make one together.

    Args:
        every_steps: The steps between snapshots, or None to go by the clock.
        flush: On rank 0, raises unless the run's logs are stored. A snapshot must not outlive the lines before it.

    Attributes:
        shortage: Why `auto` takes no snapshots, if host memory is too small for them.
        node_bytes: The most that they take of one node's memory.
        step: The step of the last one that was begun.
    """

    def __init__(
        self,
        slots: Slots,
        every_steps: int | None,
        holder: Holder,
        world: World,
        attempt: str,
        flush: Callable[[], None],
    ) -> None:
        self._slots = slots
        self._every_steps = every_steps
        self._holder = holder
        self._world = world
        self._attempt = attempt
        self._flush = flush
        self._header_bytes = longest_header(self._own_share())
        self._size = self._header_bytes + sum(shard.values.nbytes for shard in self._own_share())

        seats = world.all_gather(_Seat(slots.node, self._size, sum(map(os.path.getsize, slots.all)), free_bytes()))
        nodes = [seat.node for seat in seats]
        needs = bytes_by_node(nodes, [seat.file_bytes for seat in seats])
        self.node_bytes = max(needs.values())
        self.shortage = None if every_steps else _shortage(seats, needs)
        partner_of = partners(nodes)
        self._partner = partner_of.get(world.rank)
        self._sender = next((rank for rank, partner in partner_of.items() if partner == world.rank), None)
        self._copy_size = 0 if self._sender is None else seats[self._sender].file_bytes
        self.has_copies = bool(partner_of)
        # A group of its own, since this traffic is in no order with the steps'.
        self._group = dist.new_group(backend="gloo") if partner_of and not self.shortage else None

        # The slot to write next comes first. The other may hold what this attempt was restored from.
        self._own = sorted(slots.own, key=lambda slot: memory.read_record(slot) is not None)
        self._copies = sorted(slots.copies, key=lambda slot: memory.read_record(slot) is not None)
        self._mapped: dict[str, torch.Tensor] = {}
        self._stagings: dict[str, Staging] = {}
        self._work: Future[bool] | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._is_first_use = True
        self._stalls = deque(Pace().stalls, maxlen=len(Pace().stalls))
        self._seconds_to_complete = 0.0
        self._began = time.monotonic()
        self.step: int | None = None

    def flags(self, step_seconds: float) -> dict[str, bool]:
        """Return this rank's view of the clock. A snapshot is due if any rank raises `DUE` and none `NOT_YET`."""
        pace = Pace(step_seconds, self._seconds_to_complete, tuple(self._stalls))
        since = time.monotonic() - self._began
        is_busy = self._work is not None and not self._work.done()
        return {DUE: pace.is_due(since), NOT_YET: is_busy or pace.is_too_soon(since)}

    def is_due(self, step: int, flags: set[str]) -> bool:
        if self._every_steps:
            return step % self._every_steps == 0
        return DUE in flags and NOT_YET not in flags

    def take(self, state: RunState) -> float:
        """Begin a snapshot on all ranks, and return the seconds that this has held training up."""
        began = time.monotonic()
        # The older snapshot is given up only once every rank is known to have the newer one.
        if self._work and not self._world.any(failed=not self._work.result()):
            self._own.reverse()
            self._copies.reverse()
            for slot in self._slots.inherited:
                memory.release(slot)
        self._is_first_use = self._own[0] not in self._mapped
        self._copied.clear()
        self._began = time.monotonic()
        self.step = state.step
        self._work = Future()
        updated = None
        if self._world.device.type == "cuda":
            updated = torch.cuda.current_stream(self._world.device).record_event()
        # A daemon, because a partner that has died may never answer.
        arguments = (self._work, state, self._own_share(), updated)
        threading.Thread(target=self._run, args=arguments, name="snapshot", daemon=True).start()
        self._stalls.append(0.0)
        return self._stalled_since(began)

    def before_update(self) -> float:
        """Wait until the shards may change, and return the seconds that this took."""
        if self._copied.is_set():
            return 0.0
        began = time.monotonic()
        self._copied.wait()
        return self._stalled_since(began)

    def wait(self) -> None:
        if self._work:
            self._work.result()

    def _stalled_since(self, began: float) -> float:
        seconds = time.monotonic() - began
        if not self._is_first_use:  # which waits for fresh pages, and so says nothing of later ones
            self._stalls[-1] += seconds
        return seconds

    def _own_share(self) -> list[Shard]:
        return own_share(self._holder.shards(), self._holder.replica, self._holder.replicas)

    def _run(self, work: Future[bool], state: RunState, shards: list[Shard], updated: torch.cuda.Event | None) -> None:
        try:
            if updated:
                updated.synchronize()
            is_whole = self._write(state, shards)
            self._seconds_to_complete = time.monotonic() - self._began
            work.set_result(is_whole)
        except Exception as error:
            work.set_exception(error)
        finally:
            self._copied.set()

    def _write(self, state: RunState, shards: list[Shard]) -> bool:
        """Fill this rank's slot and its partner's, and return whether this part is whole."""
        slot = self._own[0]
        content = self._emptied(slot, self._size)
        if slot not in self._stagings:
            self._stagings[slot] = Staging(shards, content[self._header_bytes :].view(torch.float32))
        staged = self._stagings[slot].copy_past_the_queue(shards)
        self._copied.set()

        rank = self._world.rank
        file = rank_file(self._attempt, rank, staged, self._header_bytes)
        content[: self._header_bytes] = _as_tensor(file.header)
        part = Part(
            attempt=self._attempt,
            step=state.step,
            rank=rank,
            ranks=self._world.size,
            size=self._size,
            receipt=file.receipt,
        )
        if self._world.is_leader:
            part.state = state
            part.shapes = {shard.name: shard.shape for shard in self._holder.shards()}
        record = memory.encode_record(part) if self._logs_are_stored() else b""
        memory.publish(slot, self._size, record)
        if self._group:
            self._trade_copies(content, record)
        return bool(record)

    def _emptied(self, slot: str, size: int) -> torch.Tensor:
        memory.withdraw(slot)
        if slot not in self._mapped:
            self._mapped[slot] = torch.frombuffer(memory.map_slot(slot, size), dtype=torch.uint8)
        return self._mapped[slot]

    def _logs_are_stored(self) -> bool:
        try:
            with without_retries():
                self._flush()
        except (OSError, ClaimLost) as error:  # saves report an outage, and the loop a lost claim
            log.debug("The snapshot of step %s is left incomplete: %s", self.step, summarise(error))
            return False
        return True

    def _trade_copies(self, content: torch.Tensor, record: bytes) -> None:
        sending = []
        if self._partner is not None:
            messages = [*content.split(_BYTES_IN_A_MESSAGE), torch.tensor([len(record)]), _as_tensor(record + b" ")]
            sending = [dist.isend(message, self._partner, self._group) for message in messages]
        if self._sender is not None:
            slot = self._copies[0]
            length = torch.tensor([0])
            for message in (*self._emptied(slot, self._copy_size).split(_BYTES_IN_A_MESSAGE), length):
                dist.recv(message, self._sender, self._group)
            received = torch.empty(int(length) + 1, dtype=torch.uint8)  # a message cannot be empty
            dist.recv(received, self._sender, self._group)
            memory.publish(slot, self._copy_size, received[:-1].numpy().tobytes())
        for work in filter(None, sending):
            work.wait()


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _shortage(seats: list[_Seat], needs: dict[str, int]) -> str | None:
    for node, need in needs.items():
        here = [seat for seat in seats if seat.node == node]
        free = min(seat.free_bytes for seat in here) + sum(seat.slot_bytes for seat in here)
        if need > MEMORY_SHARE * free:
            return f"they need {need / _GIB:,.1f} GiB on {node}, which is over half of its {free / _GIB:,.1f} GiB free"
    return None
