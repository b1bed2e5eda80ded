"""Where a run continues from."""

import logging
import shlex
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Protocol, Self

from unbroken.checkpoint.format import (
    MANIFEST,
    DamagedCheckpoint,
    Manifest,
    committed,
    encode_manifest,
    folder_of,
    folders,
    newest_first,
    read_manifest,
    set_aside,
    step_of,
)
from unbroken.checkpoint.memory import Held
from unbroken.checkpoint.snapshots import Snapshot, complete_snapshots
from unbroken.config.schema import Earlier, ResilienceConfig
from unbroken.errors import UserError
from unbroken.resilience.divergence import Diverged
from unbroken.resilience.trust import Trust
from unbroken.runs.progress import Progress
from unbroken.runs.recorder import Recorder
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location
from unbroken.tracking.metrics import Metrics

log = logging.getLogger(__name__)


# Rank 0's decisions on where a run continues from, after damage or divergence too.


@dataclass(frozen=True)
class StartingPoint:
    """A checkpoint or a snapshot, or neither for the beginning; and the data that rollbacks have ruled out."""

    checkpoint: Location | None
    progress: Progress
    skips: list[tuple[int, int]]
    snapshot: Snapshot | None = None

    @classmethod
    def of(cls, run_dir: RunDir, checkpoint: Location | None, progress: Progress, snapshot: Snapshot | None) -> Self:
        """Return the point for a saved state, with the rollbacks that have come since."""
        rollbacks = run_dir.rollbacks(progress.health.rollbacks)
        if progress.health.rollbacks < len(rollbacks):
            health = replace(progress.health, bad_steps=0, spikes=0, rollbacks=len(rollbacks))
            progress = replace(progress, health=health)
        if progress.trust and (state := run_dir.state()).is_a_fork:
            forked_at = min(state.saved_steps, default=progress.step)
            if progress.trust.step < forked_at:  # that checkpoint is its parent's
                progress = replace(progress, trust=Trust(forked_at))
        skips = [(each["start"], each["stop"]) for each in rollbacks if each["start"] < each["stop"]]
        return cls(checkpoint, progress, skips, snapshot)


def newest_usable(snapshots: Sequence[Snapshot], run_dir: RunDir, saved_step: int) -> Snapshot | None:
    """Return the first of the snapshots that is past `saved_step` and still belongs to the run's history.

    It does not if a rollback has ruled it out, if another command has had the run since it was taken, or if a start
    that could not reach it has gone back to an earlier step.
    """
    if not (later := [snapshot for snapshot in snapshots if snapshot.step > saved_step]):
        return None
    attempts = run_dir.state().attempts_of_launch
    logged_step = next(Metrics(run_dir.root).newest_first(), {"step": 0})["step"]
    for snapshot in later:
        if (
            snapshot.attempt in attempts
            and snapshot.step <= logged_step
            and not run_dir.is_ruled_out(snapshot.manifest)
        ):
            return snapshot
    return None


@dataclass(frozen=True)
class Recovery:
    """The choice of where a run continues from, for the holder of its lease."""

    run_dir: RunDir
    recorder: Recorder

    def starting_point(self, snapshots: Sequence[Snapshot] = ()) -> StartingPoint:
        """The newest checkpoint or snapshot that can be read and that no rollback has ruled out."""
        self._sweep()
        self._drop_what_is_doubted()
        checkpoint = None
        progress = Progress()
        for folder, manifest, saved in self._readable():
            if not self.run_dir.is_ruled_out(manifest):
                checkpoint = folder
                progress = saved
                break
            set_aside(folder, "diverged")
        if snapshot := newest_usable(snapshots, self.run_dir, progress.step):
            checkpoint = None
            progress = Progress.read(snapshot.manifest.progress)
        elif checkpoint is None and self._steps_saved():
            raise UserError(
                f"{self.run_dir.checkpoints} has held checkpoints, but none is usable now, and starting again from "
                "step 0 would hide that. Put one back from a backup, or name a new run_dir."
            )
        best_step = progress.best[0] if progress.best else progress.step
        if best_step != progress.step and not (folder_of(self.run_dir.checkpoints, best_step) / MANIFEST).exists():
            log.warning("The checkpoint of the best step, %d, has gone, so the search starts again.", best_step)
            progress = replace(progress, best=None)
        return StartingPoint.of(self.run_dir, checkpoint, progress, snapshot)

    def discard(self, folder: Location, damage: DamagedCheckpoint) -> None:
        self.recorder.event("damage", step=step_of(folder), message=str(damage))
        self.run_dir.update_state(lambda state: state.saved(step_of(folder)))
        log.warning("%s It is set aside as %s.", damage, set_aside(folder, "damaged").name)

    def roll_back(self, diverged: Diverged, config: ResilienceConfig) -> None:
        """Record the rollback. Every later start then finds the same checkpoint and skips the same data."""
        if not diverged.applied_steps:
            self._refuse_untrained(diverged)
        rollbacks = self.run_dir.rollbacks(diverged.rollbacks)
        target = self._before(diverged.start)
        start = max(diverged.start, target.position)
        spent = sum(r["stop"] > r["start"] for r in rollbacks)
        gives_up = spent >= config.max_rollbacks  # it still goes back, so that the user's remedy meets sound weights
        stop = start if gives_up else diverged.stop
        record = {"step": diverged.step, "to_step": target.step, "start": start, "stop": stop}
        self.recorder.event("rollback", **record)
        self.recorder.flush()
        self.run_dir.update_state(lambda state: state.gone_back(target.step))
        (self.run_dir.root / "rollbacks.json").write_json([*rollbacks, record])

        cause = f"the weights of step {diverged.step} give no sound gradients"
        origin = f"step {target.step}"
        if target.position > diverged.start:
            origin += ", whose weights may be broken already, but checkpoint.keep has left nothing older"
        if gives_up:
            self.starting_point()  # which sets aside what is ruled out now
            raise UserError(
                f"The run has diverged{' again' if spent else ''}: {cause}. Lower optimizer.lr, use a wider "
                f"train.precision, or add [{start}, {diverged.stop}] to data.skip. "
                f"The same command then continues from {origin}."
            )
        log.warning("Skipping positions %d to %d, because %s. Going back to %s.", start, stop, cause, origin)
        log.warning(
            "To see them: unbroken batch %s --positions %d:%d", shlex.quote(str(self.run_dir.root)), start, stop
        )

    def doubt(self, sound_step: int, trusted_step: int, history: list[Earlier]) -> int:
        """Make every later start go back to `sound_step` or before it, and return the step that it will go on from.

        That is a later one if the checkpoint of `trusted_step` has gone, since to begin again could cost weeks.
        """
        steps = [progress.step for _, _, progress in self._readable()]
        if not trusted_step and not self.run_dir.state().is_a_fork:
            steps.append(0)
        target = max((step for step in steps if step <= sound_step), default=min(steps, default=0))
        # With no attempts to go by, no snapshot counts any longer.
        self.run_dir.update_state(
            lambda state: replace(state, doubted_after=target, to_replay=history, attempts_of_launch=[])
        )
        return target

    def _drop_what_is_doubted(self) -> None:
        sound_step = self.run_dir.state().doubted_after
        if sound_step is None:
            return
        sound = Progress()
        for folder, _, progress in self._readable():
            if progress.step <= sound_step:
                sound = progress
                break
            set_aside(folder, "doubted")
        # A wrong result may be what caused a rollback. If not, the run will come to it again.
        rollbacks = self.run_dir.rollbacks(sound.health.rollbacks)
        if len(rollbacks) > sound.health.rollbacks:
            (self.run_dir.root / "rollbacks.json").write_json(rollbacks[: sound.health.rollbacks])
        self.run_dir.update_state(lambda state: replace(state.gone_back(sound_step), doubted_after=None))

    def _refuse_untrained(self, diverged: Diverged) -> NoReturn:
        """Stop a run whose weights have never changed. It records no skip, so that a corrected run starts afresh."""
        self.recorder.event("reset", step=diverged.step)
        self.run_dir.update_state(lambda state: state.gone_back(-1))
        for folder in committed(self.run_dir.checkpoints):
            set_aside(folder, "untrained")
        raise UserError(
            f"None of the {diverged.step} steps was applied, because no gradient was finite. If train.precision is "
            "fp16, use bf16. Otherwise look for NaN in the weights of model.path, or add "
            f"[0, {diverged.stop}] to data.skip. The same command then starts from the beginning."
        )

    def _before(self, position: int) -> Progress:
        """The newest state from before a position: the beginning, if no checkpoint was ever that early."""
        oldest = None
        for _, _, oldest in self._readable():
            if oldest.position <= position:
                return oldest
        is_a_fork = self.run_dir.state().is_a_fork
        if oldest and (is_a_fork or min(self._steps_saved(), default=oldest.step) < oldest.step):  # older ones are gone
            return oldest
        return Progress()

    def _sweep(self) -> None:
        """Clear away saves that never finished. This also fences off a previous owner's unpublished files."""
        newest = self.run_dir.newest_step() or 0
        later = {step: folder for step, folder in folders(self.run_dir.checkpoints).items() if step >= newest}
        unfinished = {step: folder for step, folder in later.items() if not (folder / MANIFEST).exists()}
        try:
            self.run_dir.checkpoints.abandon_uploads()
            self.run_dir.export.abandon_uploads()
            for folder in unfinished.values():
                (folder / MANIFEST).abandon_uploads(of_this_file=True)
        except PermissionError as error:
            log.warning("Cannot clear away unfinished uploads: %s", error)
        for step, folder in unfinished.items():
            if step in self._steps_saved():  # it was complete once, and no pruning took it
                self.discard(folder, DamagedCheckpoint.at(folder, "its manifest is missing"))
            else:
                folder.remove()
                log.info("Removed what an earlier attempt left of the checkpoint of step %d", step)

    def _readable(self) -> Iterator[tuple[Location, Manifest, Progress]]:
        """Yield the checkpoints that can be read, newest first, and set the others aside."""
        for folder in newest_first(self.run_dir.checkpoints):
            try:
                manifest = read_manifest(folder)
                yield folder, manifest, Progress.read(manifest.progress)
            except DamagedCheckpoint as damage:
                self.discard(folder, damage)

    def _steps_saved(self) -> list[int]:
        return self.run_dir.state().saved_steps


# Makes a checkpoint of the newest snapshot, when the ranks have gone and will not be started again.


class Agents(Protocol):
    """The agents that are left, each by its number."""

    def held(self) -> list[list[Held]]: ...

    def store(self, folder: str, slots: list[list[str]]) -> None:
        """Have each agent write the files in its slots into the folder, and raise unless all have."""


def save_snapshot(url: str, agents: Agents, job: tuple[str, int] | None) -> int | None:
    """Return the step that is saved, or None if no snapshot is newer than the run's checkpoints."""
    snapshots = complete_snapshots(held := agents.held())
    if not snapshots or not newest_usable(snapshots, RunDir.of(url), RunDir.of(url).newest_step() or 0):
        return None
    attempt = uuid.uuid4().hex[:8]
    with RunDir.of(url).owned(attempt, job=job, was_used=lambda: True) as run_dir:
        snapshot = newest_usable(snapshots, run_dir, run_dir.newest_step() or 0)  # taking the lease may have been slow
        if snapshot is None:
            return None
        folder = folder_of(run_dir.checkpoints, snapshot.step)
        folder.remove()  # what the ranks left of a save of the same step
        slots = [[slot for holder, slot in snapshot.places if holder == agent] for agent in range(len(held))]
        root = run_dir.root.path if run_dir.root.is_local else url.rstrip("/")
        agents.store(f"{root}/{run_dir.checkpoints.name}/{folder.name}", slots)
        with (folder / MANIFEST).writing() as file:
            file.write(encode_manifest(snapshot.manifest))
        run_dir.update_state(lambda state: state.saved(snapshot.step))
        run_dir.events.record(attempt, "save", step=snapshot.step, source=snapshot.source)
    return snapshot.step
