"""What rank 0 shows: a progress bar on a terminal, plain lines in a log."""

import logging
import re
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import Any, Self, TextIO, cast

from unbroken.errors import without_secrets

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0
_ROWS_SHOWN = 20
_ACCURACIES = {"rewards/accuracies": "reward accuracy", "masked_accuracy": "accuracy", "accuracy": "accuracy"}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_STRETCH = 400


def printable(text: str) -> str:
    """Return users' text with the characters that would drive a terminal spelled out, and no credentials."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))


def warn(message: str) -> None:
    """Print a warning from this process, whatever its rank."""
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


class _Forgiving:
    """A stream that drops what it cannot write: to a closed pipe, a terminal that has hung up, or a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def forgiving_console() -> ExitStack:
    """Keep any failed print, ours or a library's, from ending a run. That lasts until the result is closed."""
    stack = ExitStack()
    stack.enter_context(redirect_stdout(cast(TextIO, _Forgiving(sys.stdout))))
    stack.enter_context(redirect_stderr(cast(TextIO, _Forgiving(sys.stderr))))
    return stack


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), flush=True)  # the bar redirects `sys.stdout` above itself


def show_log(is_rank_zero: bool) -> None:
    """Print our log from rank 0 alone, and keep the libraries' chatter out of it."""
    ours = logging.getLogger("unbroken")
    ours.handlers = [handler for handler in ours.handlers if not isinstance(handler, _Printer)] + [_Printer()]
    ours.propagate = False
    ours.setLevel(logging.INFO if is_rank_zero else logging.CRITICAL)
    if not (is_rank_zero and sys.stderr.isatty()):
        if transformers := sys.modules.get("transformers.utils.logging"):
            transformers.disable_progress_bar()
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
    logging.getLogger("transformers").setLevel(logging.ERROR)


class Display:
    """Shows each step's loss and rate, the speed over recent steps, and the time left."""

    def __init__(self, step: int, steps: int) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn  # too slow for `status`

        self._steps = steps
        self._recent: deque[tuple[float, float]] = deque(maxlen=50)
        self._last_line = -_SECONDS_BETWEEN_LINES
        columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns) if sys.stdout.isatty() else None
        if self._bar:
            self._task = self._bar.add_task("", total=steps, completed=step)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def step(self, metrics: Mapping[str, float]) -> None:
        step = int(metrics["step"])
        self._recent.append((metrics["tokens"], metrics["step_seconds"]))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        left = timedelta(seconds=round((self._steps - step) * seconds / len(self._recent)))
        accuracy = "".join(f"  {label} {metrics[name]:.0%}" for name, label in _ACCURACIES.items() if name in metrics)
        status = f"loss {metrics['loss']:.4f}{accuracy}" if "loss" in metrics else "no examples"
        status += f"  lr {metrics['lr']:.2e}"
        status += f"  {tokens / seconds:,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=status)
        elif step == self._steps or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("step %d/%d  %s", step, self._steps, status)


def show_table(step: int, name: str, columns: list[str], rows: list[list[Any]]) -> None:
    cells = [columns, *([repr(cell) for cell in row] for row in rows[:_ROWS_SHOWN])]
    widths = [max(len(row[column]) for row in cells) for column in range(len(columns))]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells)
    more = f"\n  and {len(rows) - _ROWS_SHOWN:,} more, in samples/" if len(rows) > _ROWS_SHOWN else ""
    log.info("step %d  %s\n  %s%s", step, name, "\n  ".join(lines), more)


def show_evaluation(step: int, metrics: Mapping[str, float]) -> None:
    log.info("step %d  %s", step, "  ".join(f"{name} {value:.5g}" for name, value in metrics.items()))


def show_change(step: int, before: Mapping[str, float], after: Mapping[str, Any]) -> None:
    """Say how each evaluation's loss and accuracy have changed since before the first step."""
    for name, old in before.items():
        if (new := after.get(name)) is None:
            continue
        if name.endswith("_loss"):
            verdict = "better" if new < old else "worse" if new > old else "the same"
            share = f" ({new / old - 1:+.1%})" if old > 0 else ""
            log.info("%s went from %.5g before training to %.5g at step %d%s: %s", name, old, new, step, share, verdict)
        elif name.endswith(tuple(_ACCURACIES)):
            log.info("%s went from %.1f%% to %.1f%%", name, 100 * old, 100 * new)


def shortened(text: str) -> str:
    half = _LONGEST_STRETCH // 2
    if len(text) <= _LONGEST_STRETCH:
        return text
    return f"{text[:half]} … {text[-half:]}"
