"""Records a run from rank 0: in its directory, on the console and with its trackers. On other ranks it does nothing."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from unbroken.config import Config
from unbroken.errors import LeaseLost, summarise, without_secrets
from unbroken.runs.progress import Progress
from unbroken.runs.run_dir import RunDir
from unbroken.tracking import trackers
from unbroken.tracking.console import Display, show_change, show_evaluation, show_table
from unbroken.tracking.events import event_line
from unbroken.tracking.journal import finite
from unbroken.tracking.metrics import STEPS_REMEMBERED, Metrics, Spikes, batch_command, charted

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SUMMARIES = 60.0
_SOURCES = {
    "storage": ", from its checkpoint",
    "memory": ", from memory",
    "peer": ", from another node's copy in memory",
}

OnStep = Callable[[dict[str, float]], None]


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[list[Any]]


class Recorder:
    """The silent recorder of every rank but the first. `useful_seconds` is the time in the steps that are kept."""

    useful_seconds: float | None = None

    def event(self, name: str, **details: Any) -> None: ...

    def restored(self, step: int, useful_seconds: float | None, source: str) -> None: ...

    def track(self, step: int, sizes: Mapping[str, int]) -> None: ...

    def table(self, step: int, table: Table | None) -> None: ...

    def step(self, metrics: Mapping[str, float], evaluation: Mapping[str, float] | None) -> None: ...

    def late_evaluation(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def baseline(self, metrics: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def summarise_events(self) -> None: ...

    def results(self, progress: Progress, exported: int, facts: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...

    @contextmanager
    def showing(self, step: int, steps: int) -> Iterator[None]:
        yield

    @contextmanager
    def timing(self, event: str, step: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.event(event, step=step, seconds=time.perf_counter() - started)


class LeadRecorder(Recorder):
    def __init__(self, config: Config, run_dir: RunDir, attempt: str, on_step: OnStep | None) -> None:
        self._on_step = on_step
        self._run_dir = run_dir
        self._config = config
        self._attempt = attempt
        self._trackers: list[trackers.Tracker] = []
        self._state = "failed"
        self._events = run_dir.events.journal()
        self._metrics = Metrics(run_dir.root)
        self._summarised_at = -math.inf
        self._spikes = Spikes()

    def event(self, name: str, **details: Any) -> None:
        if name == "end" and "message" not in details:
            self._state = details["outcome"]
        useful = {} if self.useful_seconds is None else {"useful_seconds": round(self.useful_seconds, 3)}
        self._events.append(event_line(self._attempt, name, details | useful))

    def restored(self, step: int, useful_seconds: float | None, source: str) -> None:
        """The run is back at `step`, so whatever came after it was in vain. The first manifests had no seconds."""
        lost = self._metrics.rewind(step)
        self._spikes = Spikes(self._metrics.recent(STEPS_REMEMBERED) if step else ())
        if useful_seconds is None:
            useful_seconds = sum(line.get("step_seconds") or 0.0 for line in self._metrics.read())
        self.useful_seconds = useful_seconds
        if step or lost:
            self.event("restore", step=step, lost_steps=len(lost), seconds=sum(lost), source=source)
            replay = f"; {len(lost)} steps will be replayed" if lost else ""
            log.info("Continuing from step %d%s%s", step, _SOURCES[source] if step else "", replay)

    def track(self, step: int, sizes: Mapping[str, int]) -> None:
        """Start the trackers, under an id that the run's first start gave it."""
        if (chosen := trackers.chosen(self._config.tracking)) and not self._trackers:
            run = {
                "id": self._run_dir.state().first_attempt or self._attempt,
                "url": self._config.run_dir,
                "step": step,
                "config": without_secrets(self._config.public()) | dict(sizes),
            }
            self._trackers = [trackers.Tracker(name, run | {"settings": settings}) for name, settings in chosen.items()]

    def table(self, step: int, table: Table | None) -> None:
        if not table:
            return
        show_table(step, table.name, table.columns, table.rows)
        for tracker in self._trackers:
            tracker.send("table", step=step, **vars(table))
        self._write_aside(f"samples/{table.name}-{step:08d}.json", {"columns": table.columns, "rows": table.rows})

    def step(self, metrics: Mapping[str, float], evaluation: Mapping[str, float] | None) -> None:
        self._metrics.append({**metrics, **(evaluation or {})})
        self._send(int(metrics["step"]), metrics)
        self.useful_seconds = (self.useful_seconds or 0.0) + metrics["step_seconds"]
        self._display.step(metrics)
        if spike := self._spikes.see(metrics):
            command = batch_command(without_secrets(self._config.run_dir), spike.step)
            log.warning("Step %d stands out: %s. To see its rows: %s", spike.step, spike.finding, command)
        if evaluation:
            self._evaluated(int(metrics["step"]), evaluation)
        if self._on_step:
            self._on_step({**metrics, **(evaluation or {})})

    def late_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add an evaluation's metrics to a step whose line is written already."""
        self._metrics.rewind(step, metrics)
        self._evaluated(step, metrics)

    def baseline(self, metrics: Mapping[str, float]) -> None:
        self.event("baseline", metrics=dict(metrics))
        show_evaluation(0, metrics)
        self._send(0, metrics)

    def flush(self) -> None:
        """A checkpoint must not outlive the lines that lead up to it."""
        self._metrics.sync()
        self._events.sync()

    def summarise_events(self) -> None:
        """Store the events' summary now and then, so that a restart or `status` has few of them to read."""
        if time.monotonic() - self._summarised_at >= _SECONDS_BETWEEN_SUMMARIES:
            self._summarised_at = time.monotonic()
            self._run_dir.events.store_summary()

    def results(self, progress: Progress, exported: int, facts: Mapping[str, Any]) -> None:
        """Write the totals, and say what has changed up to the step that was `exported`."""
        self.flush()
        self._metrics.merge()
        steps = [(line.get("loss"), line.get("tokens") or 0) for line in self._metrics.read()]
        losses = [loss for loss, _ in steps if loss is not None]
        tokens = sum(count for _, count in steps)
        times = self._run_dir.events.summary().goodput()
        results = {
            "steps": progress.step,
            "skipped_steps": progress.step - progress.adam_steps - progress.empty_steps,
            "rollbacks": progress.health.rollbacks,
            "examples": progress.examples,
            "tokens": progress.tokens,
            "train_loss": fmean(losses) if losses else None,
            "final_loss": losses[-1] if losses else None,
            "best_step": progress.best[0] if progress.best else None,
            "tokens_per_second": tokens / self.useful_seconds if self.useful_seconds else None,
            "baseline": progress.baseline.metrics if progress.baseline else None,
        }
        (self._run_dir.root / "train_results.json").write_json(finite(results | dict(facts) | times))
        parts = ", ".join(
            f"{k.removesuffix('_seconds').replace('_', ' ')} {v:,.1f} s" for k, v in times.items() if "_" in k
        )
        log.info("Goodput %.0f%%: %s", 100 * times["goodput"], parts)
        if progress.baseline:
            last = next((line for line in self._metrics.newest_first() if line["step"] <= exported), {})
            show_change(exported, progress.baseline.metrics, last)

    def close(self) -> None:
        self._events.close()
        self._metrics.close()
        for tracker in self._trackers:
            tracker.finish(self._state)
        # On a notice there is little time, and a restart should not wait for a tracker either.
        patience = trackers.SECONDS_TO_FINISH / (1 if self._state in ("finished", "aborted", "paused") else 3)
        deadline = time.monotonic() + patience
        for tracker in self._trackers:
            tracker.wait(max(0.0, deadline - time.monotonic()))

    @contextmanager
    def showing(self, step: int, steps: int) -> Iterator[None]:
        with Display(step, steps) as self._display:
            yield

    def _evaluated(self, step: int, metrics: Mapping[str, float]) -> None:
        show_evaluation(step, metrics)
        self._send(step, metrics)
        self._write_aside("eval_results.json", finite({"step": step, **metrics}))

    def _send(self, step: int, metrics: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.send("log", step=step, metrics=charted(metrics))

    def _write_aside(self, name: str, content: Any) -> None:
        """Write a file that the run can do without, and only warn if that fails."""
        try:
            (self._run_dir.root / name).write_json(content)
        except (OSError, LeaseLost) as error:
            log.warning("Cannot write %s: %s", name, summarise(error))
