"""The trackers' clients behind one interface, and the process that runs one of them for a `Tracker`."""

import fcntl
import json
import os
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from queue import Queue
from typing import Any, Protocol

from unbroken.errors import summarise
from unbroken.storage import Location, checksummed_json, read_checksummed
from unbroken.tracking.console import warn
from unbroken.tracking.metrics import Metrics, charted
from unbroken.tracking.trackers import SECONDS_TO_FINISH

_SECONDS_BETWEEN_UPLOADS = 60
# The last step of the last offline start that has closed its files.
_WHOLE_UP_TO = "wandb/whole.json"


@dataclass(frozen=True)
class TrackedRun:
    """A run as a tracker knows it.

    `id` lasts through all restarts. `config` has the parameter counts too, and `step` is where this start is.
    """

    id: str
    url: str
    step: int
    config: dict[str, Any]
    settings: Any

    @property
    def folder(self) -> Location:
        return Location.of(self.url)


class Client(Protocol):
    def __init__(self, run: TrackedRun, scratch: Path) -> None: ...

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def table(self, step: int, name: str, columns: list[str], rows: list[list[Any]]) -> None: ...

    def finish(self, state: str) -> None:
        """End the tracker's run. `state` is finished, aborted, paused, interrupted or failed."""


class Wandb:
    """The W&B client. Its rules for ids, resuming, steps and tags were read against the source of wandb 0.32.0.

    An id holds within one project, so another `project` or `entity` begins a second run. Tags in the config replace, at
    each start, any that were added in W&B. Offline, each start writes a folder, and `wandb sync` sends them in order.

    Its own helper process ends at once on a scheduler's SIGTERM, so each start first sends what may have been lost.
    """

    def __init__(self, run: TrackedRun, scratch: Path) -> None:
        import wandb

        self._wandb = wandb
        self._folder = run.folder
        self._scratch = scratch
        self._step = run.step
        self._run = wandb.init(
            **run.settings | {"name": run.settings["name"] or run.folder.name, "tags": run.settings["tags"] or None},
            id=run.id,
            resume="allow",
            config=run.config,
            allow_val_change=True,
            dir=run.folder.path if run.folder.is_local else scratch,
            settings=wandb.Settings(console="off", x_disable_meta=True),  # which would describe this process
        )
        # W&B drops whatever comes for a step of its own that it has seen, so ours is a metric like the others.
        self._run.define_metric("*", step_metric="step")
        self._run.summary["state"] = "running"
        self._is_offline = self._run.offline
        if self._is_offline:
            received = (read_checksummed(run.folder / _WHOLE_UP_TO) or {}).get("step", 0)
        else:
            received = self._run.summary.get("step", 0)
        for line in Metrics(run.folder).read() if received < run.step else ():
            if received < line["step"] <= run.step:
                self._run.log(charted(line))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._step = step
        self._run.log(metrics | {"step": step})

    def table(self, step: int, name: str, columns: list[str], rows: list[list[Any]]) -> None:
        self._run.log({name: self._wandb.Table(columns=list(columns), data=rows), "step": step})

    def finish(self, state: str) -> None:
        self._run.summary["state"] = state
        if state == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(state in ("failed", "interrupted")))
        if not self._is_offline:
            return
        for file in self._scratch.glob("wandb/offline-run-*/**/*"):  # only a run on a store has any here
            if file.is_file() and "logs" not in file.parts[len(self._scratch.parts) :]:
                (self._folder / str(file.relative_to(self._scratch))).write_bytes(file.read_bytes())
        (self._folder / _WHOLE_UP_TO).write_bytes(checksummed_json({"step": self._step}))


class Trackio:
    def __init__(self, run: TrackedRun, scratch: Path) -> None:
        import trackio

        self._trackio = trackio
        self._step = run.step
        name = run.settings["name"] or f"{run.folder.name}-{run.id}"
        settings = {key: value for key, value in run.settings.items() if value}
        trackio.init(**settings | {"name": name}, config=run.config, resume="allow", private=True, embed=False)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._step = step
        self._trackio.log({name: value for name, value in metrics.items() if name != "step"}, step=step)

    def table(self, step: int, name: str, columns: list[str], rows: list[list[Any]]) -> None:
        self._trackio.log({name: self._trackio.Table(columns=columns, data=rows)}, step=step)

    def finish(self, state: str) -> None:
        self._trackio.log({"state": state}, step=self._step)
        self._trackio.finish()


class TensorBoard:
    def __init__(self, run: TrackedRun, scratch: Path) -> None:
        from tensorboardX import SummaryWriter

        self._folder = run.folder / "tensorboard"
        self._scratch = scratch
        self._uploaded = time.monotonic()
        path = self._folder.path if self._folder.is_local else str(scratch)
        suffix = f".{os.getpid()}"  # or a restart within the second would take the same file
        self._writer = SummaryWriter(path, purge_step=run.step + 1, flush_secs=5, filename_suffix=suffix)
        self._step = run.step
        self._text("config", json.dumps(run.config, indent=2))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._step = step
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self._upload()

    def table(self, step: int, name: str, columns: list[str], rows: list[list[Any]]) -> None:
        self._text(name, "\n".join("  ".join(map(repr, row)) for row in [columns, *rows]))

    def finish(self, state: str) -> None:
        self._text("state", state)
        self._writer.close()
        self._upload()

    def _text(self, name: str, text: str) -> None:
        """Indent the text, or TensorBoard would read it as Markdown."""
        self._writer.add_text(name, "".join(f"    {line}\n" for line in text.splitlines()), self._step)

    def _upload(self) -> None:
        self._uploaded = time.monotonic()
        for file in self._scratch.iterdir():
            (self._folder / file.name).write_bytes(file.read_bytes())


CLIENTS: dict[str, type[Client]] = {"wandb": Wandb, "trackio": Trackio, "tensorboard": TensorBoard}


def serve(name: str) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process, and the rank has more to say
        signal.signal(number, signal.SIG_IGN)
    run = TrackedRun(**json.loads(sys.stdin.readline()))
    calls = Queue[dict[str, Any]](100_000)
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    turn = Path(tempfile.gettempdir(), f"unbroken-{os.getuid()}-{run.id}-{name}.lock")
    with turn.open("w") as lock, tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the process of a killed attempt may still be reporting that
        client = CLIENTS[name](run, Path(scratch))
        complained = False
        call: dict[str, Any] = {"method": ""}
        while call["method"] != "finish":
            call = calls.get()
            try:
                getattr(client, call["method"])(**call["arguments"])
            except Exception as error:  # whatever a client raises, the next call may work
                if not complained:
                    warn(f"tracking.{name}: {summarise(error)}")
                complained = True


def _listen(calls: Queue[dict[str, Any]]) -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            calls.put(json.loads(line))
    signal.alarm(int(SECONDS_TO_FINISH))  # the rank has died, so nobody else will end this process
    calls.put({"method": "finish", "arguments": {"state": "failed"}})


if __name__ == "__main__":
    try:
        serve(sys.argv[1])
    except Exception as failure:
        warn(f"tracking.{sys.argv[1]}: {summarise(failure)}")
    os._exit(0)  # the listener still holds stdin
