"""The layout of a run directory."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from unbroken.checkpoint.format import DamagedCheckpoint, committed
from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config, dump_config, load_config
from unbroken.errors import UserError
from unbroken.storage import Location, writable_folder


@dataclass(frozen=True)
class RunDir:
    root: Location

    @classmethod
    def of(cls, url: str) -> Self:
        return cls(Location.of(url))

    @property
    def checkpoints(self) -> Location:
        return self.root / "checkpoints"

    def path(self, name: str) -> Path:
        return Path(self.root.path, name)

    @property
    def events(self) -> Path:
        return self.path("events.jsonl")

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint whose manifest can be read. Setting the others aside is left to the run's owner."""
        for folder in committed(self.checkpoints)[::-1]:
            with suppress(DamagedCheckpoint):
                return Checkpoint(folder)
        return None

    def check_ours(self) -> None:
        """Refuse a folder in which a run would overwrite files that no run wrote."""
        if self.events.exists() or committed(self.checkpoints):
            return
        names = ("config.yaml", "metrics.jsonl", "export", "checkpoints", "train_results.json", "eval_results.json")
        if taken := [name for name in names if self.path(name).exists()]:
            raise UserError(f"run_dir: {self.root} is not a run, yet holds {', '.join(taken)}. Name another folder.")

    def create(self) -> None:
        writable_folder(self.root.path, "run_dir")

    def pinned(self, config: Config) -> Config:
        """The config with the Hub revision that this run's first start found, unless it names its own."""
        if config.model.revision or not self.path("config.yaml").exists():
            return config
        earlier = load_config(self.path("config.yaml")).model
        return config.with_revision(earlier.revision) if earlier.path == config.model.path else config

    def reopen(self, evaluates: bool) -> None:
        """A run that trains on is not finished, so what said that it was must not pass for its result."""
        if self.path("export").exists():
            (self.root / "export.earlier").remove()
            self.path("export").rename(self.path("export.earlier"))
        for name in ("train_results.json", *(() if evaluates else ("eval_results.json",))):
            (self.root / name).remove()

    def write_config(self, config: Config) -> None:
        (self.root / "config.yaml").write_bytes(dump_config(config).encode())
