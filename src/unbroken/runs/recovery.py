"""Rank 0's decisions on where a run continues from, after damage or divergence too."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from unbroken.checkpoint.format import MANIFEST, DamagedCheckpoint, committed, folders, read_manifest, step_of
from unbroken.checkpoint.retention import set_aside
from unbroken.config.schema import ResilienceConfig
from unbroken.errors import UserError
from unbroken.resilience.divergence import Diverged
from unbroken.runs.progress import Progress
from unbroken.runs.recorder import Recorder
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    """A checkpoint, or None for the beginning; and the data that the run's rollbacks have ruled out."""

    checkpoint: Location | None
    progress: Progress
    skips: list[tuple[int, int]]


@dataclass(frozen=True)
class Recovery:
    """The choice of where a run continues from.

    `still_owner` raises if another job has taken the run over; it is asked before anything is changed.
    """

    run_dir: RunDir
    recorder: Recorder
    still_owner: Callable[[], None]

    def starting_point(self) -> StartingPoint:
        """The newest checkpoint that can be read and that no rollback has ruled out."""
        self._sweep()
        rollbacks = self._rollbacks()
        checkpoint = None
        progress = Progress()
        for folder, saved in self._readable():
            if all(saved.step <= rollback["to_step"] for rollback in rollbacks[saved.health.rollbacks :]):
                checkpoint = folder
                progress = saved
                break
            self.still_owner()
            set_aside(folder, "diverged")
        if checkpoint is None and self._steps_saved():
            raise UserError(
                f"{self.run_dir.checkpoints} has held checkpoints, but none is usable now, and starting again from "
                "step 0 would hide that. Put one back from a backup, or name a new run_dir."
            )
        if progress.health.rollbacks < len(rollbacks):
            progress = replace(progress, health=replace(progress.health, bad_steps=0, rollbacks=len(rollbacks)))
        skips = [(rollback["start"], rollback["stop"]) for rollback in rollbacks]
        return StartingPoint(checkpoint, progress, [(start, stop) for start, stop in skips if start < stop])

    def discard(self, folder: Location, damage: DamagedCheckpoint) -> None:
        self.still_owner()
        self.recorder.event("damage", step=step_of(folder), message=str(damage))
        self.recorder.flush()
        log.warning("%s It is set aside as %s.", damage, set_aside(folder, "damaged").name)

    def roll_back(self, diverged: Diverged, config: ResilienceConfig) -> None:
        """Record the rollback. Every later start then finds the same checkpoint and skips the same data."""
        rollbacks = self._rollbacks()
        target = self._before(diverged.start)
        start = max(diverged.start, target.position)
        spent = sum(r["stop"] > r["start"] for r in rollbacks)
        gives_up = spent >= config.max_rollbacks  # it still goes back, so that the user's remedy meets sound weights
        stop = start if gives_up else diverged.stop
        record = {"step": diverged.step, "to_step": target.step, "start": start, "stop": stop}
        self.still_owner()
        self.recorder.event("rollback", **record)
        self.recorder.flush()
        (self.run_dir.root / "rollbacks.json").write_json([*rollbacks, record])

        cause = f"the last steps up to {diverged.step} were all skipped for their gradients"
        origin = f"step {target.step}"
        if target.position > diverged.start:
            origin += ", whose weights may be broken already, but checkpoint.keep has left nothing older"
        if gives_up:
            raise UserError(
                f"The run has diverged{' again' if spent else ''}: {cause}. Lower optimizer.lr, use a wider "
                f"train.precision, or add [{start}, {diverged.stop}] to data.skip. "
                f"The same command then continues from {origin}."
            )
        log.warning("Skipping positions %d to %d, because %s. Going back to %s.", start, stop, cause, origin)

    def _before(self, position: int) -> Progress:
        """The newest state from before a position: the beginning, if no checkpoint was ever that early."""
        saved = [progress for _, progress in self._readable()]
        if sound := next((progress for progress in saved if progress.position <= position), None):
            return sound
        pruned = saved and min(self._steps_saved(), default=saved[-1].step) < saved[-1].step
        if pruned:
            return saved[-1]
        return Progress()

    def _sweep(self) -> None:
        """Clear away saves that never finished. This also fences off a previous owner's unpublished manifest."""
        self.still_owner()
        try:
            self.run_dir.checkpoints.abandon_uploads()
        except PermissionError as error:
            log.warning("Cannot clear away unfinished uploads: %s", error)
        newest = self.run_dir.newest_step() or 0
        for step, folder in folders(self.run_dir.checkpoints).items():
            if (folder / MANIFEST).exists():
                continue
            if step > newest and step in self._steps_saved():  # it was complete once, and no pruning took it
                self.discard(folder, DamagedCheckpoint.at(folder, "its manifest is missing"))
            else:
                self.still_owner()
                folder.remove()
                log.info("Removed what an earlier attempt left of the checkpoint of step %d", step)

    def _readable(self) -> Iterator[tuple[Location, Progress]]:
        """Yield the checkpoints that can be read, newest first, and set the others aside."""
        for folder in committed(self.run_dir.checkpoints)[::-1]:
            try:
                yield folder, Progress.read(read_manifest(folder).progress)
            except DamagedCheckpoint as damage:
                self.discard(folder, damage)

    def _rollbacks(self) -> list[dict[str, Any]]:
        file = self.run_dir.root / "rollbacks.json"
        if file.exists():
            return file.read_json()
        return []

    def _steps_saved(self) -> set[int]:
        """The steps that have had a checkpoint, less those that a rollback has undone."""
        steps: set[int] = set()
        for event in self.run_dir.events.read():
            if event["event"] in ("save", "damage"):
                steps.add(event["step"])
            elif event["event"] == "rollback":
                steps = {step for step in steps if step <= event["to_step"]}
        return steps
