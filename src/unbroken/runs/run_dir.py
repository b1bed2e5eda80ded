"""The layout of a run directory. Nothing here imports torch until a checkpoint is opened."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar

from unbroken.checkpoint.format import DamagedCheckpoint, committed, read_manifest, step_of
from unbroken.config import Config
from unbroken.config.documents import dump_yaml, parse_yaml
from unbroken.config.load import config_from
from unbroken.errors import UserError, without_secrets
from unbroken.runs.claim import recent_owner
from unbroken.runs.control import REQUESTS
from unbroken.storage import Location, move_folder
from unbroken.tracking.events import Events
from unbroken.tracking.metrics import Metrics
from unbroken.tracking.status import Status, status_from

if TYPE_CHECKING:
    from unbroken.checkpoint.read import Checkpoint
    from unbroken.tracking.report import RunRecord

T = TypeVar("T")

# What a run replaces or deletes.
_OURS = ["config.yaml", "metrics.jsonl", "metrics", "checkpoints", "export", "export.earlier", "datasets.json"]
_OURS += ["rollbacks.json", "train_results.json", "eval_results.json", "exports", "compile_cache", *REQUESTS]
_LINES_IN_A_STATUS = 240


@dataclass(frozen=True)
class RunDir:
    root: Location

    @classmethod
    def of(cls, url: str) -> Self:
        return cls(Location.of(url))

    @classmethod
    def existing(cls, url: str) -> Self:
        if not (run_dir := cls.of(url)).has_begun():
            raise UserError(f"{run_dir.root} is not a run directory: it has no events.jsonl from a run.")
        return run_dir

    @property
    def checkpoints(self) -> Location:
        return self.root / "checkpoints"

    @property
    def export(self) -> Location:
        return self.root / "export"

    @property
    def events(self) -> Events:
        return Events(self.root)

    def has_begun(self) -> bool:
        return self.events.exist() or self._newest_readable(read_manifest) is not None

    def newest_step(self) -> int | None:
        return max(map(step_of, committed(self.checkpoints)), default=None)

    def latest(self) -> "Checkpoint | None":
        """The newest checkpoint whose manifest can be read. Setting the others aside is left to the run's owner."""
        from unbroken.checkpoint.read import Checkpoint

        return self._newest_readable(Checkpoint)

    def status(self) -> Status:
        owner = recent_owner(self.root)  # first: an attempt records its end before it lets go
        recent = Metrics(self.root).recent(_LINES_IN_A_STATUS)
        return status_from(self.events.read(), recent, self.newest_step(), owner["host"] if owner else None)

    def record(self, name: str) -> "RunRecord":
        """All that a report shows."""
        from unbroken.tracking.report import RunRecord
        from unbroken.tracking.report.curves import curves

        config = file.read_bytes().decode(errors="replace") if (file := self.root / "config.yaml").exists() else ""
        return RunRecord(
            without_secrets(name), self.status(), curves(Metrics(self.root).read()), self.events.read(), config
        )

    def check_ours(self) -> None:
        """Refuse a folder in which a run would overwrite files that no run wrote."""
        try:
            if self.has_begun():
                return
            taken = [*(name for name in _OURS if (self.root / name).exists()), *self.events.foreign()]
        except PermissionError as error:
            raise UserError(f"run_dir: {error}. Check the credentials and their permissions.") from error
        if taken:
            raise UserError(f"run_dir: {self.root} is not a run, yet holds {', '.join(taken)}. Name another folder.")

    def saved_config(self) -> Config | None:
        """Return the config as the last start resolved it, if there has been one."""
        if not ((file := self.root / "config.yaml").exists() and self.has_begun()):
            return None
        return config_from(parse_yaml(file.read_bytes(), str(file)) or {}, (), str(file))

    def pinned(self, config: Config) -> Config:
        """The config with the Hub revision that this run's first start found, unless it names its own."""
        if config.model.revision or not (saved := self.saved_config()):
            return config
        if saved.model.path == config.model.path:
            return config.with_revision(saved.model.revision)
        return config

    def reopen(self, evaluates: bool) -> None:
        """A run that trains on is not finished, so what said that it was must not pass for its result."""
        if self.export.exists():
            keep_as_earlier(self.export)
        for name in ("train_results.json", *(() if evaluates else ("eval_results.json",))):
            (self.root / name).remove()

    def pins(self) -> dict[str, list[str]]:
        """The files that this run's first start found in each Hub dataset."""
        if (file := self.root / "datasets.json").exists():
            return file.read_json()
        return {}

    def write_config(self, config: Config, pins: dict[str, list[str]]) -> None:
        if pins:
            (self.root / "datasets.json").write_json(pins)
        (self.root / "config.yaml").write_bytes(dump_yaml(config.public()).encode())

    def _newest_readable(self, read: Callable[[Location], T]) -> T | None:
        for folder in committed(self.checkpoints)[::-1]:
            with suppress(DamagedCheckpoint):
                return read(folder)
        return None


def keep_as_earlier(export: Location) -> None:
    """Make way for another export. This one may hold the user's own changes."""
    earlier = export.parent / f"{export.name}.earlier"
    earlier.remove()
    move_folder(export, earlier)
