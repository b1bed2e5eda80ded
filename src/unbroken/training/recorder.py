"""Records a run from rank 0: in its directory and on the console. On other ranks it does nothing."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from unbroken.errors import summarise
from unbroken.tracking.console import Display, show_evaluation
from unbroken.tracking.events import event_line
from unbroken.tracking.goodput import goodput
from unbroken.tracking.journal import finite
from unbroken.tracking.metrics import Metrics
from unbroken.training.progress import Progress
from unbroken.training.run_dir import RunDir

log = logging.getLogger(__name__)


class Recorder:
    """The silent recorder of every rank but the first."""

    def event(self, name: str, **details: Any) -> None: ...

    def restored(self, step: int) -> None: ...

    def step(self, figures: Mapping[str, float], evaluation: Mapping[str, float] | None) -> None: ...

    def late_evaluation(self, step: int, figures: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def results(self, progress: Progress, facts: Mapping[str, Any]) -> None: ...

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
    def __init__(self, run_dir: RunDir, attempt: str, owns_run: Callable[[], bool]) -> None:
        self._run_dir, self._attempt, self._owns_run = run_dir, attempt, owns_run
        self._events = run_dir.events.journal()
        self._metrics = Metrics(run_dir.root)
        self._useful_seconds: float | None = None

    def event(self, name: str, **details: Any) -> None:
        useful = {} if self._useful_seconds is None else {"useful_seconds": round(self._useful_seconds, 3)}
        if name not in ("notice", "end") or self._owns_run():  # a stale job's ending is not the run's
            self._events.append(event_line(self._attempt, name, details | useful))

    def restored(self, step: int) -> None:
        """The run is back at `step`, so whatever came after it was in vain."""
        self._useful_seconds, lost = self._metrics.rewind(step)
        if step or lost:
            self.event("restore", step=step, lost_steps=len(lost), seconds=sum(lost))
            log.info("Continuing from step %d%s", step, f"; {len(lost)} steps will be replayed" if lost else "")

    def step(self, figures: Mapping[str, float], evaluation: Mapping[str, float] | None) -> None:
        self._metrics.append({**figures, **(evaluation or {})})
        self._useful_seconds = (self._useful_seconds or 0.0) + figures["step_seconds"]
        self._display.step(figures)
        if evaluation:
            self._evaluated(int(figures["step"]), evaluation)

    def late_evaluation(self, step: int, figures: Mapping[str, float]) -> None:
        """Figures for a step whose line is written already."""
        if self._owns_run():
            self._metrics.rewind(step, figures)
        self._evaluated(step, figures)

    def flush(self) -> None:
        """A checkpoint must not outlive the lines that lead up to it."""
        self._metrics.sync()
        self._events.sync()

    def results(self, progress: Progress, facts: Mapping[str, Any]) -> None:
        self.flush()
        self._metrics.merge()
        steps = [(line["loss"], line["tokens"]) for line in self._metrics.read()]
        losses, times = [loss for loss, _ in steps if loss is not None], goodput(self._run_dir.events.read())
        results = {
            "steps": progress.step,
            "skipped_steps": progress.step - progress.adam_steps,
            "rollbacks": progress.health.rollbacks,
            "examples": progress.examples,
            "tokens": progress.tokens,
            "train_loss": fmean(losses) if losses else None,
            "final_loss": losses[-1] if losses else None,
            "best_step": progress.best[0] if progress.best else None,
            "tokens_per_second": sum(tokens for _, tokens in steps) / self._useful_seconds
            if self._useful_seconds
            else None,
        }
        (self._run_dir.root / "train_results.json").write_json(finite(results | dict(facts) | times))
        parts = ", ".join(
            f"{k.removesuffix('_seconds').replace('_', ' ')} {v:,.1f} s" for k, v in times.items() if "_" in k
        )
        log.info("Goodput %.0f%%: %s", 100 * times["goodput"], parts)

    def close(self) -> None:
        self._events.close()
        self._metrics.close()

    @contextmanager
    def showing(self, step: int, steps: int) -> Iterator[None]:
        with Display(step, steps) as self._display:
            yield

    def _evaluated(self, step: int, figures: Mapping[str, float]) -> None:
        show_evaluation(step, figures)
        try:
            if self._owns_run():
                (self._run_dir.root / "eval_results.json").write_json(finite({"step": step, **figures}))
        except OSError as error:
            log.warning("Cannot write eval_results.json (%s); the figures go to metrics.jsonl too.", summarise(error))
