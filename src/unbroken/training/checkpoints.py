"""One rank's part in the saves and snapshots of an attempt, and in going back to one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial

from torch.distributed import DistError, PrefixStore

from unbroken.checkpoint.format import DamagedCheckpoint, RunState
from unbroken.checkpoint.memory import Slots
from unbroken.checkpoint.saver import Holder, Saver
from unbroken.checkpoint.snapshots import Account, Links, Snapshot, complete_snapshots
from unbroken.checkpoint.snapshotter import Snapshotter
from unbroken.clock import Stopwatch
from unbroken.config.schema import CheckpointConfig, Earlier, ResilienceConfig
from unbroken.distributed import World
from unbroken.engines import DTYPES
from unbroken.errors import RankError, RunFailed, UserError, summarise
from unbroken.resilience.divergence import Diverged
from unbroken.resilience.repeat import repeating
from unbroken.resilience.watchdog import StepHeartbeat
from unbroken.runs.progress import Progress
from unbroken.runs.recorder import Recorder
from unbroken.runs.recovery import Recovery, StartingPoint
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location
from unbroken.tracking.console import warn
from unbroken.training.meter import Meter
from unbroken.training.monitor import Monitor
from unbroken.training.policy import SAVE_FAILED, SAVING, TIMER, Save
from unbroken.training.run import Run

log = logging.getLogger(__name__)


# When snapshots are taken, and what they are charged.


_SECONDS_BETWEEN_COST_EVENTS = 60.0
_STEP_SECONDS = "snapshot/step_seconds"


@dataclass(frozen=True)
class AgentHandle:
    """What an agent gives a rank: its slots, and the path of its `StepHeartbeat` if the agent watches one."""

    slots: Slots
    sign: str | None = None


@dataclass
class _Spending:
    """The fields of a `snapshot_stalls` event: what snapshots have cost in the steps since the last one."""

    snapshots: int = 0
    seconds: float = 0.0
    slowdown_seconds: float = 0.0
    step_seconds: float = 0.0


class Snapshots:
    """Takes the snapshots that are due, if any can be taken, and accounts for their cost.

    Args:
        agent: None if this rank has no agent.
        is_restart: Whether the run had steps before this attempt.
        stalled: Is told of the seconds within a step that went to waiting for a snapshot.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        agent: AgentHandle | None,
        holder: Holder,
        world: World,
        links: Links,
        attempt: str,
        is_restart: bool,
        recorder: Recorder,
        stalled: Callable[[float], None],
    ) -> None:
        self._world = world
        self._recorder = recorder
        self._sign = StepHeartbeat(agent.sign) if agent and agent.sign else None
        self._stalled = stalled
        self._taker: Snapshotter | None = None
        self._account = Account(costs=(0.0,))
        self._spending = _Spending()
        setting = config.snapshot_every_steps
        self._every_steps = setting if isinstance(setting, int) else None
        if agent is None or setting is None:
            if self._every_steps:
                log.warning("There are no snapshots, because these ranks have no agent to hold them.")
            return
        taker = Snapshotter(agent.slots, bool(self._every_steps), holder, world, links, attempt, recorder.flush)
        if taker.shortage:
            self._turn_off(taker.shortage)
            return
        self._taker = taker
        if not self._every_steps:
            self._account = Account(costs=(taker.estimate_cost(),), has_credit=is_restart)
        recorder.event("snapshots", node_bytes=taker.node_bytes, copied=taker.has_copies)

    def readings(self, step_seconds: float) -> dict[str, float]:
        """Return this rank's figures at the end of a step. `after_step` needs those of all ranks."""
        if self._taker is None:
            return {}
        return {_STEP_SECONDS: step_seconds, **self._taker.readings()}

    def after_step(self, readings: Mapping[str, list[float]]) -> None:
        if self._taker:
            step_seconds = min(readings[_STEP_SECONDS])
            self._account = self._account.after_step(step_seconds)
            self._spending.step_seconds += step_seconds
            self._settle(self._taker, readings)

    def get_ready(self) -> None:
        """Go on reserving the next snapshot's slots, as far as the account can pay for that."""
        taker = self._taker
        if taker is None:
            return
        taker.raise_error()  # between steps, where an error still lets the last one be saved
        if taker.is_busy or taker.is_reserved:
            return
        if self._every_steps or not taker.shares_cores:
            taker.reserve(math.inf)
        elif seconds := self._account.allowance():
            taker.reserve(seconds)

    def is_due(self, step: int) -> bool:
        if self._taker is None:
            return False
        if self._every_steps:
            return step % self._every_steps == 0
        return self._taker.is_reserved and not self._taker.is_busy and self._account.is_due()

    def take(self, state: RunState) -> None:
        # Only a snapshot that is due by a number of steps has to wait for the one before it, and for its slots.
        self._await_job()
        self.get_ready()
        self._await_job()
        if self._taker:
            self._taker.take(state)
            self._account = self._account.after_beginning()

    def before_update(self) -> None:
        if self._taker:
            self._stalled(self._taker.before_update())

    @contextmanager
    def in_the_agents_sight(self, saved_step: int | None) -> Iterator[None]:
        """Let the agent end this work if it outlasts a notice while a snapshot is newer than the last save."""
        is_ahead = self._taker is not None and (self._taker.step or 0) > (saved_step or 0)
        if self._sign and is_ahead:
            self._sign.enter(self._account.step)
        try:
            yield
        finally:
            if self._sign and is_ahead:
                self._sign.leave()

    def finish(self) -> None:
        """Wait for the snapshot in flight. Unless every rank is alive, that may be for ever."""
        self._await_job()
        self._record_spending()

    def _await_job(self) -> None:
        if self._taker and self._taker.is_busy:
            self._taker.wait()
            self._settle(self._taker, self._world.table(self._taker.readings()))

    def _settle(self, taker: Snapshotter, readings: Mapping[str, list[float]]) -> None:
        cost = taker.settle(readings)
        if cost is None:
            return
        self._spending.seconds += cost.stall
        self._spending.slowdown_seconds += cost.slowdown
        if cost.is_snapshot:
            self._account = self._account.after_snapshot(cost.total, cost.duration)
            self._spending.snapshots += 1
            if self._spending.step_seconds >= _SECONDS_BETWEEN_COST_EVENTS:
                self._record_spending()
        else:
            self._account = self._account.after_reserving(cost.total)
        if taker.shortage:
            self._turn_off(taker.shortage)

    def _turn_off(self, shortage: str) -> None:
        message = f"Snapshots are off, so a kill costs the steps since the last save: {shortage}."
        log.warning(message)
        self._recorder.event("snapshots_off", message=message)
        self._taker = None

    def _record_spending(self) -> None:
        if self._spending.seconds or self._spending.slowdown_seconds:
            self._recorder.event("snapshot_stalls", **asdict(self._spending))
        self._spending = _Spending()


# Saves the last good step when a rank fails in the next one.
# The other ranks are then stuck in a collective. But none can update its weights without the failed rank's last
# gradient, and a save needs no collective. So a thread on each rank writes its shards while the main thread waits.


SECONDS_BETWEEN_LOOKS = 0.5
# A rank that has not joined in by then is dead or frozen.
SECONDS_TO_JOIN = 10.0


class EmergencyCheckpoint:
    """One rank's part in such a save.

    Args:
        step: Returns the step that this rank has completed.
        save: Saves that step. It must not use a collective, and while it waits it calls the function that it is given.
        beat: Keeps the watchdog from ending the rank meanwhile.
    """

    def __init__(
        self,
        world: World,
        step: Callable[[], int],
        save: Callable[[Callable[[], None]], None],
        beat: Callable[[], None],
    ) -> None:
        self._ranks = world.size
        self._store = PrefixStore(world.unique_key("emergency"), world.store)
        self._step = step
        self._save = save
        self._beat = beat
        self._step_at_last_look: int | None = None
        self._once = threading.Lock()
        self._has_taken_part = False

    def listening(self) -> AbstractContextManager[None]:
        if self._ranks == 1:
            return nullcontext()
        return repeating(self._look, SECONDS_BETWEEN_LOOKS, "emergency")

    def call(self) -> None:
        """Ask all ranks to save this rank's step, and wait for the result. A failure is reported, and not raised."""
        self._take_part(lambda: self._store.set("step", str(self._step())))

    def _look(self) -> None:
        """Ask the store only while no step ends, so that a run of quick steps makes no requests."""
        step = self._step()
        is_waiting = step == self._step_at_last_look
        self._step_at_last_look = step
        try:
            is_called = is_waiting and self._store.check(["step"]) and int(self._store.get("step")) == step
        except DistError:  # the store's host has gone, which the heartbeat reports
            return
        if is_called:
            self._take_part(lambda: None)

    def _take_part(self, begin: Callable[[], None]) -> None:
        with self._once:
            if self._has_taken_part:
                return
            self._has_taken_part = True
            try:
                begin()
                self._save_together()
            except (RunFailed, UserError, RankError, OSError, DistError) as error:
                warn(f"Cannot save step {self._step()} before leaving: {summarise(error)}")

    def _save_together(self) -> None:
        self._meet(f"joined/{self._step()}", SECONDS_TO_JOIN)
        try:
            self._save(self._keep_waiting)
        except Exception:
            self._store.set("failed", "")
            raise
        self._meet("saved", None)

    def _meet(self, name: str, patience: float | None) -> None:
        self._store.add(name, 1)
        waited = Stopwatch()
        while self._store.add(name, 0) < self._ranks:
            if patience and waited.seconds() > patience:
                raise RankError("another rank does not answer.")
            self._keep_waiting()
            time.sleep(0.05)

    def _keep_waiting(self) -> None:
        self._beat()
        if self._store.check(["failed"]):
            raise RankError("another rank could not write its part.")


# The checkpoint manager: one rank's part in the saves and snapshots of an attempt, and in going back to one.


class CheckpointManager:
    """It lasts for a whole attempt, however often that goes back. Saving needs a model: see `holding`.

    Args:
        agent: None if this rank has no agent to keep snapshots.
    """

    saver: Saver
    snapshots: Snapshots

    def __init__(
        self, run_dir: RunDir, world: World, monitor: Monitor, recorder: Recorder, agent: AgentHandle | None
    ) -> None:
        self.run_dir = run_dir
        self.saved_step: int | None = None
        self._world = world
        self._monitor = monitor
        self._recorder = recorder
        self._agent = agent
        self._recovery = Recovery(run_dir, recorder)
        self._discarded: set[Location] = set()
        self._is_only_in_memory = False

    # Where to restore from.

    def starting_point(self, identity: dict[str, object]) -> StartingPoint:
        """Return the newest checkpoint, or a newer snapshot of a run with this identity."""
        if self._agent is None:
            return self._world.on_rank_zero(self._recovery.starting_point)
        held = self._world.collect(self._agent.slots.held())

        def choose() -> StartingPoint:
            snapshots = [each for each in complete_snapshots(held) if each.manifest.identity == identity]
            return self._recovery.starting_point(snapshots)

        point = self._world.on_rank_zero(choose)
        self._keep_only(point.snapshot)
        return point

    def discard(self, folder: Location | None, snapshot: Snapshot | None, damage: DamagedCheckpoint) -> None:
        """Give up the checkpoint that was being read, or else the snapshot."""
        if snapshot and folder is None:
            log.warning("Doing without the snapshot of step %d: %s", snapshot.step, damage)
            self._keep_only(None)
            return
        if folder is None or folder in self._discarded:
            raise RunFailed(f"{damage} It has just been written, so check the storage.") from damage
        self._discarded.add(folder)
        self._world.on_rank_zero(partial(self._recovery.discard, folder, damage))

    def roll_back(self, diverged: Diverged, config: ResilienceConfig) -> None:
        self._world.on_rank_zero(partial(self._recovery.roll_back, diverged, config))

    def doubt(self, sound_step: int, trusted_step: int, history: list[Earlier]) -> int:
        """Rule out all that was saved after a sound step, and return the step that the next start goes on from."""
        return self._world.on_rank_zero(partial(self._recovery.doubt, sound_step, trusted_step, history))

    def _keep_only(self, snapshot: Snapshot | None) -> None:
        """Empty the slots of all other snapshots, before the run takes another course than theirs."""
        assert self._agent is not None
        kept = (snapshot.attempt, snapshot.step) if snapshot else (None, None)
        self._world.run_and_sync(partial(self._agent.slots.keep_only, *kept))

    # Saving.

    @contextmanager
    def holding(self, run: Run, meter: Meter) -> Iterator[None]:
        """Save this run's model while the block lasts. The meter leaves out the waits for snapshots."""
        assert run.tuning is not None
        config = run.spec.config.checkpoint
        world = self._world
        attempt = self._monitor.attempt
        hardware = run.tuning.autotuner.hardware
        links = Links.of(hardware.device if hardware.is_gpu else None, world.size, hardware.network_gbps)
        is_restart = run.progress.step > 0
        self.snapshots = Snapshots(
            config, self._agent, run.engine, world, links, attempt, is_restart, self._recorder, meter.leave_out
        )
        # A shard's file is nothing until a manifest names it, so only those of one node check the lease.
        node = self._monitor.nodes[world.rank]
        folder = self.run_dir.checkpoints
        if node != self._monitor.nodes[0]:
            folder = folder.fenced(None)
        self.saver = Saver(folder, config, run.engine, world, node, attempt, self)
        self.saved_step = run.progress.step if run.checkpoint else None
        self._is_only_in_memory = run.snapshot is not None
        self._settled = _settled_state(run)
        try:
            with closing(self.saver):
                yield
        finally:
            if world.size == 1:  # it may go on in this process, and has no partner to wait for
                self.snapshots.finish()

    def flags(self) -> dict[str, bool]:
        # A run that goes on from a snapshot saves at once. If it were killed often, it would never reach its timer.
        is_due = self.saver.timer_due() or self._is_only_in_memory
        return {TIMER: is_due, SAVING: self.saver.busy(), SAVE_FAILED: self.saver.has_failed()}

    def save(self, how: Save, progress: Progress) -> None:
        if how in (Save.BACKGROUND, Save.BLOCKING) and self.saved_step != progress.step:
            with self._recorder.timing("stall", progress.step):
                self.saver.save(self._state(progress), progress.pinned, background=how is Save.BACKGROUND)
            self.saved_step = progress.step
            self._is_only_in_memory = False
        elif how in (Save.COLLECT, Save.BLOCKING):
            self.saver.wait()

    def save_alone(self, progress: Progress, waiting: Callable[[], None]) -> None:
        """Do this rank's part of an emergency checkpoint, which can use no collective."""
        self.saver.save_alone(self._state(progress), progress.pinned, waiting)

    def snapshot_if_due(self, progress: Progress, flags: Set[str]) -> None:
        # A restart from a later snapshot would pass over a checkpoint that is to be kept.
        awaits_a_save = SAVING in flags and self.saved_step in progress.pinned - {progress.step}
        self.snapshots.get_ready()
        if not awaits_a_save and self.snapshots.is_due(progress.step):
            with self.watching():
                self.snapshots.take(self._state(progress))

    def finish(self) -> None:
        """Wait for the save and the snapshot that are in flight."""
        self.saver.wait()
        with self.watching():
            self.snapshots.finish()

    @contextmanager
    def watching(self, patience: float = 1) -> Iterator[None]:
        """Put work under the watchdog, and let the agent cut it short if a notice finds a snapshot unsaved."""
        with self._monitor.watchdog.watching(patience), self.snapshots.in_the_agents_sight(self.saved_step):
            yield

    def _state(self, progress: Progress) -> RunState:
        now = {"step": progress.step, "progress": asdict(progress), "useful_seconds": self._recorder.useful_seconds}
        return self._settled.model_copy(update=now)

    # What the saver tells, from its own threads.

    def may_commit(self) -> None:
        self._recorder.flush()
        self.run_dir.root.check_fence()

    def committed(self, step: int, seconds: float) -> None:
        try:
            self.run_dir.update_state(lambda state: state.saved(step))
        except OSError as error:  # it only tells lost checkpoints from none, and the next save writes it again
            log.debug("Cannot note the save of step %d: %s", step, summarise(error))
        self._recorder.event("save", step=step, save_seconds=seconds)
        log.info("Saved step %d", step)
        self._recorder.summarise_events()

    def failed(self, message: str) -> None:
        self._monitor.alarm("save_failed", message)


def _settled_state(run: Run) -> RunState:
    """Return the part of a checkpoint's state that no step changes."""
    config = run.spec.config
    inputs = run.spec.inputs
    return RunState(
        step=0,
        progress={},
        config=config.public(),
        identity=run.spec.identity,
        pins=inputs.pins,
        chat_template=run.start.supplied_template,
        rendering=inputs.rendering,
        automatic_limit=inputs.automatic_limit,
        left_out=inputs.left_out(config),
        excluded_rows=inputs.excluded_rows,
        extends_template=inputs.sources.extends_template,
        trains_vocabulary=inputs.sources.trains_vocabulary,
        classes=inputs.sources.classes,
        head=vars(inputs.sources.head) if inputs.sources.head else None,
        building=inputs.sources.building,
        batch_size=run.plan.batch_size,
        precision=next(name for name, dtype in DTYPES.items() if dtype == run.setup.dtype),
    )
