"""The loop's care for failures that give no notice: snapshots, and a look-out for stragglers."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.memory import Slots
from unbroken.checkpoint.saver import Holder
from unbroken.checkpoint.snapshotter import Snapshotter
from unbroken.config.schema import CheckpointConfig
from unbroken.distributed import World
from unbroken.errors import some_of
from unbroken.resilience import fitness
from unbroken.resilience.step_sign import StepSign
from unbroken.runs.recorder import Recorder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_STALL_EVENTS = 60.0


@dataclass(frozen=True)
class Lodging:
    """What an agent gives a rank: its slots, and the path of its `StepSign` if the agent watches one."""

    slots: Slots
    sign: str | None = None


class Snapshots:
    """Takes the snapshots that are due, if any can be taken, and accounts for their stalls.

    Args:
        lodging: None if this rank has no agent.
        stalled: Is told of the seconds within a step that went to waiting for a snapshot.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        lodging: Lodging | None,
        holder: Holder,
        world: World,
        attempt: str,
        recorder: Recorder,
        stalled: Callable[[float], None],
    ) -> None:
        self._recorder = recorder
        self._sign = StepSign(lodging.sign) if lodging and lodging.sign else None
        self._stalled = stalled
        self._taker: Snapshotter | None = None
        self._step_seconds = 0.0
        self._count = 0
        self._stall_seconds = 0.0
        self._recorded_at = time.monotonic()
        setting = config.snapshot_every_steps
        every_steps = setting if isinstance(setting, int) else None
        if lodging is None or setting is None:
            if every_steps:
                log.warning("There are no snapshots, because these ranks have no agent to hold them.")
            return
        taker = Snapshotter(lodging.slots, every_steps, holder, world, attempt, recorder.flush)
        if taker.shortage:
            log.warning("Snapshots are off: %s. A number for checkpoint.snapshot_every_steps insists.", taker.shortage)
            return
        self._taker = taker
        recorder.event("snapshots", node_bytes=taker.node_bytes, copied=taker.has_copies)

    def flags(self) -> dict[str, bool]:
        return self._taker.flags(self._step_seconds) if self._taker else {}

    def is_due(self, step: int, flags: set[str]) -> bool:
        return self._taker is not None and self._taker.is_due(step, flags)

    def take(self, state: RunState) -> None:
        assert self._taker is not None
        self._stall_seconds += self._taker.take(state)
        self._count += 1
        if time.monotonic() - self._recorded_at >= _SECONDS_BETWEEN_STALL_EVENTS:
            self._record_stalls()

    def before_update(self) -> None:
        if self._taker:
            seconds = self._taker.before_update()
            self._stall_seconds += seconds
            self._stalled(seconds)

    @contextmanager
    def timing_a_step(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._step_seconds = time.monotonic() - began

    @contextmanager
    def in_the_agents_sight(self, saved_step: int | None) -> Iterator[None]:
        """Let the agent end this work if it outlasts a notice while a snapshot is newer than the last save."""
        is_ahead = self._taker is not None and (self._taker.step or 0) > (saved_step or 0)
        if self._sign and is_ahead:
            self._sign.enter(self._step_seconds)
        try:
            yield
        finally:
            if self._sign and is_ahead:
                self._sign.leave()

    def finish(self) -> None:
        """Wait for the snapshot in flight. Unless every rank is alive, that may be for ever."""
        if self._taker:
            self._taker.wait()
            self._record_stalls()

    def _record_stalls(self) -> None:
        if self._count:
            self._recorder.event("snapshot_stalls", snapshots=self._count, seconds=self._stall_seconds)
        self._count = 0
        self._stall_seconds = 0.0
        self._recorded_at = time.monotonic()


class StragglerWatch:
    """Times every rank's device now and then, and names those that stay slow."""

    DUE = "timing_due"

    def __init__(self, world: World, nodes: list[str], recorder: Recorder) -> None:
        self._world = world
        self._nodes = nodes
        self._recorder = recorder
        self._stragglers = fitness.Stragglers()
        self._named: list[int] = []
        self._timed_at = time.monotonic()

    def flags(self) -> dict[str, bool]:
        is_due = time.monotonic() - self._timed_at >= fitness.SECONDS_BETWEEN_TIMINGS
        return {self.DUE: is_due and self._world.size > 1}

    def look(self, step: int) -> None:
        seconds = self._world.table({"seconds": fitness.time_product(self._world.device)})["seconds"]
        self._timed_at = time.monotonic()
        factors = self._stragglers.after(seconds)
        if list(factors) == self._named:
            return
        self._named = list(factors)
        names = [f"rank {rank} on {self._nodes[rank]} is {factor:.1f} times slower" for rank, factor in factors.items()]
        self._recorder.event("stragglers", step=step, ranks=self._named, message=some_of(names))
        if names:
            log.warning("A straggler holds the run up: %s than the others.", some_of(names))
        else:
            log.info("No rank is a straggler any longer.")
