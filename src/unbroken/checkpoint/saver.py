"""Saves in the background, one checkpoint at a time, and keeps trying when the storage fails.

That takes a copy of the shards on the host. Without room for one, training waits while they stream to the storage.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

import tenacity
import torch

from unbroken.checkpoint.format import Manifest, RunState, folder_of, prune
from unbroken.checkpoint.write import (
    MEMORY_SHARE,
    PIECE_ELEMENTS,
    BounceBuffer,
    Staging,
    commit,
    first_shortage,
    missing_receipts,
    own_share,
    shortage,
    write_rank,
)
from unbroken.clock import Stopwatch
from unbroken.config.schema import CheckpointConfig
from unbroken.distributed import World
from unbroken.errors import LeaseLost, RankError, RunFailed, UserError, some_of, summarise
from unbroken.shards import Shard
from unbroken.storage import Location, run_failure

log = logging.getLogger(__name__)

R = TypeVar("R")

# How long a network file system may take to show one node what another has written.
VISIBILITY_SECONDS = 90.0
_ASSUMED_BYTES_PER_SECOND = 50e6
_SECONDS_BETWEEN_READINGS = 0.25
_SECONDS_TO_GET_READY = 120


class Holder(Protocol):
    """An engine, as far as saving goes."""

    replica: int
    replicas: int

    def shards(self) -> list[Shard]: ...


class Owner(Protocol):
    """What a save needs from the rest of the run. All may be called from a background thread."""

    def may_commit(self) -> None:
        """On rank 0: raise unless the run is still ours and its logs are on disk."""

    def committed(self, step: int, seconds: float) -> None:
        """On rank 0, with the seconds since the save began."""

    def failed(self, message: str) -> None:
        """On any rank."""


class Saver:
    """One rank's part in the saves of an attempt. All ranks make one together, each with the name of its `node`."""

    def __init__(
        self,
        root: Location,
        config: CheckpointConfig,
        holder: Holder,
        world: World,
        node: str,
        attempt: str,
        owner: Owner,
    ) -> None:
        self._root = root
        self._config = config
        self._holder = holder
        self._world = world
        self._node = node
        self._attempt = attempt
        self._owner = owner
        self._staging = Staging(self._own_share())
        self._threads = ThreadPoolExecutor(3, thread_name_prefix="save")
        self._in_flight: list[Future[None]] = []
        self._is_being_awaited = False
        self._starting = threading.Lock()
        self._started_step: int | None = None
        self._since_start = Stopwatch()
        self._since_all_written: Stopwatch | None = None
        self._closed = threading.Event()
        self._last_save = time.monotonic()
        self._rank_bytes = sum(shard.values.nbytes for shard in self._own_share())
        # What a save takes from start to commit; a cautious guess until one has been timed.
        self.seconds = self._rank_bytes / _ASSUMED_BYTES_PER_SECOND

        self._bounce = BounceBuffer(PIECE_ELEMENTS)
        self._node_bytes = sum(size for name, size in world.all_gather((node, self._rank_bytes)) if name == node)
        self._has_tried_to_reserve = False
        self._has_agreed_to_stage = False
        self._streams = False
        self._shortage = shortage(self._rank_bytes, self._node_bytes, MEMORY_SHARE)
        self._agree_on_streaming()

    def timer_due(self) -> bool:
        """Return whether a timed save is due by this rank's clock. The ranks must still agree on the answer."""
        return self._seconds_to_timer() <= 0

    def get_ready(self) -> None:
        """Reserve host memory once a save that needs it is in sight. On a GPU any notice brings one."""
        config = self._config
        by_steps = config.every_steps or config.keep_every_steps or config.keep_every_epoch or config.keep_best
        if self._staging.gpu or by_steps or self._seconds_to_timer() < _SECONDS_TO_GET_READY:
            self._reserve()

    def busy(self) -> bool:
        return not all(work.done() for work in self._in_flight)

    def has_failed(self) -> bool:
        failed_here = any(work.done() and work.exception() for work in self._in_flight)
        return failed_here or self._is_being_awaited or self._overdue()

    def save(self, state: RunState, pinned: set[int], background: bool) -> None:
        """Start a save, and return once the shards are on the host. Without `background`, wait for the checkpoint.

        A save that streams is always waited for. `pinned` names steps whose checkpoints must stay.
        """
        self.wait()
        # Other nodes' shards are not fenced, and would make a deleted folder again.
        self._world.on_rank_zero(self._owner.may_commit)
        needs_staging = background or self._staging.gpu is not None
        if needs_staging and not self._streams and not self._has_agreed_to_stage:
            self._await_staging()
            self._agree_on_streaming()
            self._has_agreed_to_stage = not self._streams
        if self._streams:
            if self._staging.gpu:  # the pieces are copied past the queue, in which the last update may still be
                torch.cuda.current_stream(self._staging.gpu).synchronize()
            self._start(state, pinned, list, self._bounce)
        else:
            self._start(state, pinned, self._staging.copy if needs_staging else list)
        if self._streams or not background:
            self.wait()
        if self._streams:  # or a save that outlasts the timer would follow every step
            self._last_save = time.monotonic()

    def save_alone(self, state: RunState, pinned: set[int], waiting: Callable[[], None]) -> None:
        """Do this rank's part of a save with no collective, on any thread. `waiting` is called until it is done."""
        if not self._root.parent.exists():
            raise LeaseLost.of(self._root.parent)
        for work in self._in_flight:
            self._finish(work, waiting)
        if self._staging.gpu:
            self._await_staging()
        if self._streams or self._shortage:
            self._start(state, pinned, list, self._bounce)
        else:
            self._start(state, pinned, self._staging.copy_past_the_queue if self._staging.gpu else list)
        for work in self._in_flight:
            self._finish(work, waiting)

    def wait(self) -> None:
        """All ranks wait for the save in flight. If it has failed for good on any, all raise."""
        if self._in_flight:
            self._is_being_awaited = True  # it stays so if any rank fails
            self._world.run_and_sync(partial(self._finish, self._in_flight[0]))
            self._since_all_written = Stopwatch()
            self.seconds = self._world.on_rank_zero(self._finish_commit)
            self._in_flight = []
            self._is_being_awaited = False

    def close(self) -> None:
        """Give up on whatever is still waiting or retrying."""
        self._closed.set()
        self._threads.shutdown(wait=not self._overdue())

    def _reserve(self) -> None:
        """Start allocating the staging buffer, if the memory that was free at the start still is."""
        if self._streams or self._has_tried_to_reserve:
            return
        self._has_tried_to_reserve = True
        self._shortage = shortage(self._rank_bytes, self._node_bytes)
        if not self._shortage:
            self._staging.reserve()

    def _await_staging(self) -> None:
        self._reserve()
        if not self._streams and not self._shortage and (error := self._staging.reserve().exception()):
            self._shortage = f"memory that cannot be allocated ({summarise(error)})"

    def _agree_on_streaming(self) -> None:
        """Stream on all ranks if any is short of memory, or the others would take the wait for it for a hang."""
        if found := first_shortage(self._world, self._node, self._shortage):
            log.warning("Training will wait for saves, which cannot be written in the background: %s.", found)
            self._streams = True
            self._staging = Staging(self._own_share())  # frees the buffer, on the ranks that got one

    def _start(
        self,
        state: RunState,
        pinned: set[int],
        stage: Callable[[list[Shard]], list[Shard]],
        bounce: BounceBuffer | None = None,
    ) -> None:
        with self._starting:
            if state.step == self._started_step:
                return
            self._started_step = state.step
            self._last_save = time.monotonic()
            self._since_start = Stopwatch()
            self._since_all_written = None
            folder = folder_of(self._root, state.step)
            write = partial(write_rank, folder, self._attempt, self._world.rank, stage(self._own_share()), bounce)
            self._in_flight = [self._threads.submit(self._persist, state.step, write)]
            if self._world.is_rank_zero:
                shapes = {shard.name: shard.shape for shard in self._holder.shards()}
                self._in_flight.append(self._threads.submit(self._commit, folder, shapes, state, pinned))
            self._threads.submit(self._keep_time, self._since_start, self._in_flight)

    def _keep_time(self, stopwatch: Stopwatch, in_flight: list[Future[None]]) -> None:
        """Read the stopwatch while the save lasts. Otherwise a long step would pass for a suspension."""
        while futures.wait(in_flight, _SECONDS_BETWEEN_READINGS).not_done and not self._closed.is_set():
            stopwatch.seconds()

    def _finish(self, work: Future[None], waiting: Callable[[], None] = lambda: None) -> None:
        while futures.wait([work], min(_SECONDS_BETWEEN_READINGS, max(0.0, self._seconds_left()))).not_done:
            waiting()
            if self._seconds_left() <= 0:
                message = f"Rank {self._world.rank}'s save to {self._root} has outlasted checkpoint.timeout_minutes."
                self._owner.failed(message)
                raise RankError(message)  # a thread cannot be stopped, so this is a hang, and a restart is the cure
        work.result()

    def _finish_commit(self) -> float:
        """Wait for the commit and return the save's seconds, which only rank 0 sees from start to end."""
        self._finish(self._in_flight[-1])
        return self.seconds

    def _overdue(self) -> bool:
        return self.busy() and self._seconds_left() <= 0

    def _seconds_left(self) -> float:
        return 60 * self._config.timeout_minutes - self._since_start.seconds()

    def _seconds_to_timer(self) -> float:
        return 60 * (self._config.every_minutes or math.inf) - (time.monotonic() - self._last_save)

    def _own_share(self) -> list[Shard]:
        return own_share(self._holder.shards(), self._holder.replica, self._holder.replicas)

    def _persist(self, step: int, work: Callable[[], R]) -> R:
        """Repeat a part of a save after any error of the storage, since even a full disk may be cleared meanwhile.

        The shards do not change between tries, so the checkpoint that arrives is the one that was due.
        """

        def reason(error: BaseException | None) -> str:
            return f"Rank {self._world.rank} cannot save step {step} to {self._root}: {summarise(error or OSError())}."

        def report(state: tenacity.RetryCallState) -> None:
            error = state.outcome.exception() if state.outcome else None
            self._owner.failed(f"{reason(error)} Trying again in {state.upcoming_sleep:g} s.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OSError),
            wait=tenacity.wait_exponential(self._config.retry_seconds),
            stop=tenacity.stop_after_attempt(self._config.retries + 1) | tenacity.stop_when_event_set(self._closed),
            sleep=tenacity.sleep_using_event(self._closed),
            before_sleep=report,
            reraise=True,
        )
        try:
            return retrying(work)
        except OSError as error:
            tries = retrying.statistics["attempt_number"]
            raise run_failure(
                error, f"{reason(error)} Gave up after {tries} tries; earlier checkpoints are intact."
            ) from error

    def _commit(self, folder: Location, shapes: dict[str, tuple[int, ...]], state: RunState, pinned: set[int]) -> None:
        started = self._last_save

        def publish() -> Manifest:
            self._await_receipts(folder, started)
            return commit(folder, self._attempt, self._world.size, shapes, state, self._owner.may_commit)

        manifest = self._persist(state.step, publish)
        self.seconds = time.monotonic() - started
        self._owner.committed(state.step, self.seconds)
        try:
            prune(self._root.fenced(self._owner.may_commit), manifest, self._config.keep, pinned)
        except OSError as error:
            self._owner.failed(f"Cannot delete old checkpoints: {summarise(error)}. The next save will try again.")

    def _await_receipts(self, folder: Location, started: float) -> None:
        while missing := missing_receipts(folder, self._attempt, self._world.size):
            if waited := self._since_all_written:
                self._owner.may_commit()  # a new owner sweeps our receipts away
            if waited and waited.seconds() > VISIBILITY_SECONDS:
                ranks = some_of(map(str, missing))
                raise UserError(
                    f"run_dir: rank 0 cannot see what ranks {ranks} wrote to {folder}. Every node must mount it."
                )
            if self._closed.wait(min(0.5, 0.002 + (time.monotonic() - started) / 20)):
                raise RunFailed(f"The save to {folder} was abandoned.")
