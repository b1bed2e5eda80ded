"""The layout of a run directory. Nothing here imports torch until a checkpoint is opened.

A few files are written without the lease, since they cannot change the run: shard files and hangs/, which carry their
attempt's id; inputs/, which is named by content; exports/; requests; failures.json; and the launcher's and the
trackers' logs.
"""

import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import TypeAdapter, ValidationError

from unbroken import clock
from unbroken.checkpoint.format import MANIFEST, DamagedCheckpoint, Manifest, newest_first, read_manifest, step_of
from unbroken.config import Config
from unbroken.config.documents import dump_yaml, flatten, parse_yaml
from unbroken.config.load import config_from
from unbroken.config.schema import Rollback, Tuning
from unbroken.errors import LeaseLost, UserError, summarise, without_secrets
from unbroken.migrations import with_current_names
from unbroken.runs.control import ABORT, REQUESTS
from unbroken.runs.lease import owning, recent_owner
from unbroken.runs.migrations import rollbacks_from_events, state_from_events
from unbroken.runs.state import DirectoryState
from unbroken.storage import (
    Location,
    checksummed_json,
    move_folder,
    parse_checksummed,
    read_checksummed,
    sweep_staged,
    writable_folder,
)
from unbroken.tracking.events import Events
from unbroken.tracking.metrics import Metrics, largest_spikes
from unbroken.tracking.status import Status, status_from

if TYPE_CHECKING:
    from unbroken.checkpoint.read import Checkpoint
    from unbroken.tracking.report import RunRecord

log = logging.getLogger(__name__)

# What a run replaces or deletes.
_OURS = ["config.yaml", "metrics.jsonl", "metrics", "checkpoints", "export", "export.earlier", "datasets.json"]
_OURS += ["rollbacks.json", "train_results.json", "eval_results.json", "exports", "compile_cache", *REQUESTS]
_OURS += ["base_files", "state.json", "failures.json", "out_of_memory.json"]
_STATE = TypeAdapter(DirectoryState)
_UPDATING = threading.Lock()
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LINES_IN_A_STATUS = 240
_SPIKES_IN_A_REPORT = 5


@dataclass(frozen=True)
class _ReadOnly:
    """A fence that lets nothing be written."""

    run: str

    def __call__(self) -> None:
        raise UserError(f"RUN: {self.run} lacks something that only `unbroken train` may make again.")


@dataclass(frozen=True)
class RunDir:
    """A run's files. Only the one that `owned` gives may be written through, and it checks the lease each time."""

    root: Location

    @classmethod
    def of(cls, url: str) -> Self:
        return cls(Location.of(url))

    @classmethod
    def existing(cls, url: str) -> Self:
        if not (run_dir := cls.of(url)).has_begun():
            advice = " Name the config's run_dir." if url.endswith((".yaml", ".yml", ".json")) else ""
            raise UserError(f"{run_dir.root} is not a run directory: no run has written anything there.{advice}")
        return run_dir

    @property
    def checkpoints(self) -> Location:
        return self.root / "checkpoints"

    @property
    def export(self) -> Location:
        return self.root / "export"

    @property
    def reference_scores(self) -> Location:
        return self.root / "reference_scores"

    @property
    def unfinished_evaluation(self) -> Location:
        return self.root / "unfinished_evaluation.json"

    @property
    def out_of_memory(self) -> Location:
        return self.root / "out_of_memory.json"

    @property
    def failures(self) -> Location:
        return self.root / "failures.json"

    @property
    def events(self) -> Events:
        return Events(self.root)

    @contextmanager
    def owned(
        self,
        attempt: str,
        lost: Callable[[], None] = lambda: None,
        job: tuple[str, int] | None = None,
        was_used: Callable[[], bool] = lambda: False,
    ) -> Iterator[Self]:
        """Hold the run's lease, as `owning` does. One that was not used leaves no trace."""
        self.check_ours()
        made = [folder for folder in (self.root / "claims", self.root) if folder.is_local and not folder.exists()]
        writable_folder(self.root, "run_dir")
        try:
            with owning(self.root, attempt, lost, job, was_used) as lease:
                yield type(self)(self.root.fenced(lease))
        finally:
            with suppress(OSError):  # they are not empty
                for folder in made:
                    Path(folder.path).rmdir()

    def read_only(self) -> Self:
        return type(self)(self.root.fenced(_ReadOnly(str(self.root))))

    @contextmanager
    def where_it_started(self) -> Iterator[None]:
        """Work in the folder that its config's relative paths count from."""
        directory = self.state().directory
        # A notebook imports from whatever folder it is in, and this one may be anyone's.
        relative = {place: entry for place, entry in enumerate(sys.path) if not os.path.isabs(entry)}
        for place, entry in relative.items():
            sys.path[place] = os.path.abspath(entry)
        try:
            with chdir(directory if directory and os.path.isdir(directory) else "."):
                yield
        finally:
            for place, entry in relative.items():
                sys.path[place] = entry

    def state(self) -> DirectoryState:
        if stored := read_checksummed(self.root / "state.json"):
            with suppress(ValidationError):
                return _STATE.validate_python(stored)
        return state_from_events(self.events)

    def update_state(self, change: Callable[[DirectoryState], DirectoryState]) -> None:
        with _UPDATING:  # saves commit on a thread of their own
            state = change(self.state())
            (self.root / "state.json").write_bytes(checksummed_json(_STATE.dump_python(state, mode="json")))

    def report_out_of_memory(self, message: str, leaner: Tuning | None) -> bool:
        """Tell the launcher and the next start, from any rank. Return False if the storage fails."""
        report = {"time": clock.now(), "message": message, "leaner": leaner and leaner.model_dump()}
        try:
            self.out_of_memory.write_bytes(checksummed_json(report))
        except (OSError, LeaseLost):
            return False
        return True

    def has_begun(self) -> bool:
        if self.events.exist() or next(self._readable(), None):
            return True
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            return bool(parse_checksummed((self.root / "state.json").read_bytes()))
        return False

    def newest_step(self) -> int | None:
        return next(map(step_of, newest_first(self.checkpoints)), None)

    def newest_manifest(self) -> Manifest | None:
        """That of the newest checkpoint, even one that is ruled out."""
        return next((manifest for _, manifest in self._readable()), None)

    def latest(self) -> "Checkpoint | None":
        """The newest checkpoint that can be used. Setting the others aside is left to the run's owner."""
        from unbroken.checkpoint.read import Checkpoint

        if usable := self._newest_usable():
            return Checkpoint(*usable)
        return None

    def rollbacks(self, at_least: int = 0) -> list[dict[str, int]]:
        """The run's rollbacks. The events stand in for a file that is damaged, or has fewer than a checkpoint knows."""
        records = self._side_file("rollbacks.json", _are_rollbacks, absent=[])
        if records is None or len(records) < at_least:
            return rollbacks_from_events(self.events)
        return records

    def stored_work(self) -> tuple[object, ...]:
        """Return a value that changes when an attempt stores anything that the next one goes on from."""
        scores = sum(len(folder.children()) for folder in self.reference_scores.children() if folder.is_folder())
        return self.newest_step(), scores, read_checksummed(self.unfinished_evaluation)

    def is_ruled_out(self, manifest: Manifest) -> bool:
        """Return whether the run has gone back to before this checkpoint, since it was made."""
        if manifest.config["train"].get("deterministic") is True:  # no other run's results are checked
            sound_step = self.state().doubted_after
            if sound_step is not None and manifest.step > sound_step:
                return True
        earlier = manifest.progress.get("health", {}).get("rollbacks", 0)
        return any(manifest.step > rollback["to_step"] for rollback in self.rollbacks(earlier)[earlier:])

    def results(self) -> dict[str, Any]:
        """A finished run's results. They know of its last evaluation and its end, which follow its last save."""
        return self._side_file("train_results.json", lambda content: isinstance(content, dict), absent={}, damaged={})

    def is_finished(self) -> bool:
        """Whether it has been exported, and no abort of it has been taken back."""
        results = self.results()
        return bool(results) and (results.get("aborted_at") is None or (self.root / ABORT).exists())

    def status(self) -> Status:
        owner = recent_owner(self.root)  # first: an attempt records its end before it lets go
        recent = Metrics(self.root).recent(_LINES_IN_A_STATUS)
        events = self.events.summary()
        host = None
        if owner and owner["attempt"] != events.latest.get("end", {}).get("attempt"):  # it may have failed to let go
            host = owner["host"]
        evaluation = self._side_file("eval_results.json", lambda found: isinstance(found, dict), absent={}, damaged={})
        return status_from(events, recent, self.newest_step(), host, evaluation)

    def record(self, name: str) -> "RunRecord":
        """All that a report shows."""
        from unbroken.tracking.curves import curves
        from unbroken.tracking.report import RunRecord

        config = file.read_bytes().decode(errors="replace") if (file := self.root / "config.yaml").exists() else ""
        return RunRecord(
            without_secrets(name),
            self.status(),
            curves(Metrics(self.root).read()),
            self.events.read(),
            without_secrets(config),
            without_secrets(str(self.root)),
            dict(flatten(without_secrets(saved.public()))) if (saved := self.saved_config()) else {},
            largest_spikes(Metrics(self.root).read(), _SPIKES_IN_A_REPORT),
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
        """Return the config as the last start resolved it, or else as the newest checkpoint holds it."""
        if not self.has_begun():
            return None
        file = self.root / "config.yaml"
        with suppress(FileNotFoundError, UserError):  # each start writes it afresh
            if isinstance(settings := parse_yaml(file.read_bytes(), str(file)), dict):
                return config_from(with_current_names(settings), (), str(file))
        if usable := self._newest_usable():
            return config_from(usable[1].config, (), str(usable[0] / MANIFEST))
        return None

    def pinned(self, config: Config) -> Config:
        """The config with the Hub revision that this run's first start found, unless it names its own."""
        if config.model.revision or not (saved := self.saved_config()):
            return config
        if saved.model.path == config.model.path:
            return config.with_revision(saved.model.revision)
        return config

    def reopen(self, evaluates: bool) -> None:
        """A run that trains on is not finished, so what said that it was must not pass for its result."""
        sweep_staged(self.root)
        if self.export.exists():
            keep_as_earlier(self.export)
        for name in ("train_results.json", *(() if evaluates else ("eval_results.json",))):
            (self.root / name).remove()

    def pins(self) -> dict[str, list[str]]:
        """What this run first found on the Hub: each dataset's files, and each model's commit."""
        pins = self._side_file("datasets.json", _are_pins, absent={}, damaged={})
        if usable := self._newest_usable():
            return pins | pins_of(usable[1])
        return pins

    def begin(self, config: Config, attempt: str, launch: str) -> None:
        """Note a start. A replay takes over what its original had to do, and so comes to the same weights."""
        is_new = not (self.root / "state.json").exists() and self.newest_step() is None
        if is_new and config.rollbacks:
            (self.root / "rollbacks.json").write_json(config.public()["rollbacks"])

        def started(state: DirectoryState) -> DirectoryState:
            for tuning in config.step_downs if is_new else ():
                state = state.tuned(tuning)
            return state.started(attempt, launch, os.getcwd())

        self.update_state(started)

    def write_config(self, config: Config, pins: dict[str, list[str]]) -> None:
        if datasets := {name: files for name, files in pins.items() if name.startswith("data.")}:
            (self.root / "datasets.json").write_json(datasets)
        step_downs = [each.model_dump() for each in self.state().tunings if each.is_a_step_down]
        settings = config.public() | {"rollbacks": self.rollbacks(), "step_downs": step_downs}
        (self.root / "config.yaml").write_bytes(dump_yaml(settings).encode())

    def _readable(self) -> Iterator[tuple[Location, Manifest]]:
        for folder in newest_first(self.checkpoints):
            with suppress(DamagedCheckpoint):
                yield folder, read_manifest(folder)

    def _newest_usable(self) -> tuple[Location, Manifest] | None:
        return next((each for each in self._readable() if not self.is_ruled_out(each[1])), None)

    def _side_file(self, name: str, is_sound: Callable[[Any], bool], absent: Any, damaged: Any = None) -> Any:
        """Read a JSON file whose content is also held elsewhere."""
        try:
            content = (self.root / name).read_json()
            if not is_sound(content):
                raise ValueError("it does not hold what a run writes there")
        except FileNotFoundError:
            return absent
        except ValueError as error:
            log.warning("Doing without %s, which is damaged: %s.", self.root / name, summarise(error))
            return damaged
        return content


def pins_of(manifest: Manifest) -> dict[str, list[str]]:
    """A checkpoint's pins. Before manifests had them, the identity of a Hub repository was its commit already."""
    pins = {}
    for key in ("model.adapter", "objective.reference"):
        section, _, field = key.partition(".")
        if _COMMIT.fullmatch(manifest.identity.get(key) or ""):
            pins[f"{key} {manifest.config[section][field]}"] = [manifest.identity[key]]
    return pins | manifest.pins


def _are_pins(content: Any) -> bool:
    return isinstance(content, dict) and all(isinstance(urls, list) and urls for urls in content.values())


def _are_rollbacks(content: Any) -> bool:
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        return False
    return all(isinstance(record.get(name), int) for record in content for name in Rollback.model_fields)


def keep_as_earlier(export: Location) -> None:
    """Make way for another export. This one may hold the user's own changes."""
    earlier = export.parent / f"{export.name}.earlier"
    earlier.remove()
    move_folder(export, earlier)
