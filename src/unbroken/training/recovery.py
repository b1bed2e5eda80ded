"""Rank 0's decisions on where a run continues from, after damage or divergence too."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from unbroken.checkpoint.format import DamagedCheckpoint, committed, read_manifest
from unbroken.checkpoint.retention import set_aside, sweep
from unbroken.config.schema import ResilienceConfig
from unbroken.errors import UserError
from unbroken.resilience.divergence import Diverged
from unbroken.storage import Location
from unbroken.tracking.files import read_lines
from unbroken.training.progress import Progress
from unbroken.training.recorder import Recorder
from unbroken.training.run_dir import RunDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    """A checkpoint, or None for the beginning; and the data that the run's rollbacks have ruled out."""

    checkpoint: Location | None
    progress: Progress
    skips: list[tuple[int, int]]


@dataclass(frozen=True)
class Recovery:
    run_dir: RunDir
    recorder: Recorder

    def starting_point(self) -> StartingPoint:
        """The newest checkpoint that can be read and that no rollback has ruled out."""
        for step in sweep(self.run_dir.checkpoints):
            log.info("Removed what an earlier attempt left of the checkpoint of step %d", step)
        rollbacks = self._rollbacks()
        skips = [
            (rollback["start"], rollback["stop"]) for rollback in rollbacks if rollback["stop"] > rollback["start"]
        ]
        checkpoint, progress = None, Progress()
        for folder, saved in self._readable():
            if any(saved.step > rollback["to_step"] for rollback in rollbacks[saved.health.rollbacks :]):
                set_aside(folder, "diverged")
            else:
                checkpoint, progress = folder, saved
                break
        if checkpoint is None and self._had_a_checkpoint():
            raise UserError(
                f"{self.run_dir.checkpoints} has held checkpoints, but none is usable now, and starting again from "
                "step 0 would hide that. Put one back from a backup, or name a new run_dir."
            )
        if progress.health.rollbacks < len(rollbacks):
            progress = replace(progress, health=replace(progress.health, bad_steps=0, rollbacks=len(rollbacks)))
        return StartingPoint(checkpoint, progress, skips)

    def discard(self, folder: Location, damage: DamagedCheckpoint) -> None:
        aside = set_aside(folder, "damaged")
        self.recorder.event("damage", checkpoint=folder.name, message=str(damage))
        log.warning("%s It is set aside as %s, and the checkpoint before it is used.", damage, aside.name)

    def roll_back(self, diverged: Diverged, config: ResilienceConfig) -> None:
        """Record the rollback. Every later start then finds the same checkpoint and skips the same data."""
        rollbacks = self._rollbacks()
        cause = f"the last steps up to {diverged.step} were all skipped for their gradients"
        saved = [progress for _, progress in self._readable()]
        # If retention has left nothing from before the suspect batch, the oldest that there is must do.
        target = next((p for p in saved if p.position <= diverged.start), saved[-1] if saved else Progress())
        start, spent = max(diverged.start, target.position), sum(r["stop"] > r["start"] for r in rollbacks)
        gives_up = spent >= config.max_rollbacks  # it still goes back, so that the user's remedy meets sound weights
        record = {
            "step": diverged.step,
            "to_step": target.step,
            "start": start,
            "stop": start if gives_up else diverged.stop,
        }
        (self.run_dir.root / "rollbacks.json").write_json([*rollbacks, record])
        self.recorder.event("rollback", **record)
        if gives_up:
            raise UserError(
                f"The run has diverged{' again' if spent else ''}: {cause}. Lower optimizer.lr, use a wider "
                f"train.precision, or add [{start}, {diverged.stop}] to data.skip. "
                f"The same command then continues from step {target.step}."
            )
        log.warning(
            "Going back to step %d and skipping positions %d to %d: %s.", target.step, start, diverged.stop, cause
        )

    def _readable(self) -> Iterator[tuple[Location, Progress]]:
        """Newest first."""
        for folder in committed(self.run_dir.checkpoints)[::-1]:
            try:
                yield folder, Progress.read(read_manifest(folder).progress)
            except DamagedCheckpoint as damage:
                self.discard(folder, damage)

    def _rollbacks(self) -> list[dict[str, Any]]:
        file = self.run_dir.root / "rollbacks.json"
        return file.read_json() if file.exists() else []

    def _had_a_checkpoint(self) -> bool:
        return any(event["event"] in ("save", "damage") for event in read_lines(self.run_dir.events))
