"""Records a run from rank 0: in its directory and on the console. On other ranks it does nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from unbroken.tracking.console import Display, show_evaluation
from unbroken.tracking.files import Events, Metrics, write_results
from unbroken.training.progress import Progress
from unbroken.training.run_dir import RunDir


class Recorder:
    """The silent recorder of every rank but the first."""

    def event(self, name: str, **details: Any) -> None: ...

    def step(self, figures: Mapping[str, float], evaluation: Mapping[str, float] | None) -> None: ...

    def late_evaluation(self, step: int, figures: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def results(self, progress: Progress, facts: Mapping[str, float]) -> None: ...

    @contextmanager
    def showing(self, step: int, steps: int) -> Iterator[None]:
        yield


class LeadRecorder(Recorder):
    def __init__(self, run_dir: RunDir, attempt: str, step: int) -> None:
        self._run_dir = run_dir
        self._events = Events(run_dir.path("events.jsonl"), attempt)
        self._metrics = Metrics(run_dir.path("metrics.jsonl"))
        self._metrics.rewind(step)

    def event(self, name: str, **details: Any) -> None:
        self._events.record(name, **details)

    def step(self, figures: Mapping[str, float], evaluation: Mapping[str, float] | None) -> None:
        self._metrics.append({**figures, **(evaluation or {})})
        self._display.step(figures)
        if evaluation:
            self._evaluated(int(figures["step"]), evaluation)

    def late_evaluation(self, step: int, figures: Mapping[str, float]) -> None:
        """Figures for a step whose line is written already."""
        self._metrics.rewind(step, figures)
        self._evaluated(step, figures)

    def flush(self) -> None:
        """A checkpoint must not outlive the lines that lead up to it."""
        self._metrics.sync()

    def results(self, progress: Progress, facts: Mapping[str, float]) -> None:
        steps = [(line["loss"], line["step_seconds"], line["tokens"]) for line in self._metrics.lines()]
        losses, seconds = [loss for loss, _, _ in steps if loss is not None], sum(step[1] for step in steps)
        results = {
            "steps": progress.step,
            "skipped_steps": progress.step - progress.adam_steps,
            "examples": progress.examples,
            "tokens": progress.tokens,
            "train_loss": fmean(losses) if losses else None,
            "final_loss": losses[-1] if losses else None,
            "train_seconds": seconds,
            "tokens_per_second": sum(step[2] for step in steps) / seconds if seconds else None,
        }
        write_results(self._run_dir.root / "train_results.json", results | dict(facts))

    @contextmanager
    def showing(self, step: int, steps: int) -> Iterator[None]:
        with Display(step, steps) as self._display:
            yield

    def _evaluated(self, step: int, figures: Mapping[str, float]) -> None:
        show_evaluation(step, figures)
        write_results(self._run_dir.root / "eval_results.json", {"step": step, **figures})
