"""The commands that act on a run directory, look into it, or branch from it."""

import json
import math
import re
import shlex
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from importlib import import_module
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from unbroken.cli.arguments import Overrides, Run
from unbroken.cli.models import Trust
from unbroken.cli.prepare import plain_console, print_parts
from unbroken.errors import RankError, RunFailed, UserError, some_of, summarise

if TYPE_CHECKING:
    from unbroken.tracking.status import Status


# Requests to a live run, and `unbroken verify`.


Wait = Annotated[bool, typer.Option(help="Wait until the job has done it.")]


def save(run: Run, wait: Wait = True) -> None:
    """Make a live run write a checkpoint at its next step."""
    _ask(run, "save_now", wait, "Saved.")


def stop(run: Run, wait: Wait = True) -> None:
    """Save and pause a run. A later `train` continues it."""
    _ask(run, "stop", wait, "Paused. The same `unbroken train` command continues the run.")


def abort(run: Run, wait: Wait = True) -> None:
    """Finish a run early: save, evaluate and export."""
    _ask(run, "abort", wait, "Finished and exported. To continue the run after all, delete its file named abort.")


def verify(run: Run) -> None:
    """Check every byte of a run's checkpoints, or of one. Exits 1 if any is damaged."""
    from unbroken.checkpoint.read import verify as findings
    from unbroken.storage import Location
    from unbroken.tracking.console import printable

    damaged = False
    for folder, finding, is_damage in findings(Location.of(run)):
        print(printable(f"{folder.name}: {finding}"), flush=True)
        damaged |= is_damage
    raise typer.Exit(int(damaged))


def _ask(run: str, request: str, wait: bool, done: str) -> None:
    from unbroken.runs.control import Control
    from unbroken.runs.run_dir import RunDir

    control = Control(RunDir.existing(run).root)
    if not control.ask(request):
        print(
            f"No job is running there now. The next one to start will {request}, unless you delete the file {request}."
        )
    elif not wait:
        print("Asked.")
    elif control.wait(request):
        print(done)
    else:
        raise RunFailed("The job ended before it answered. The request stays for the next one.")


# `unbroken status` and `unbroken report`.


_BARS = "▁▂▃▄▅▆▇█"
_COLUMNS = 40
_SECONDS_BETWEEN_LOOKS = 2


def status(
    run: Run,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, for scripts.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until the run has finished or failed.")] = False,
) -> None:
    """Say how a run is doing, and what a kill would cost now."""
    from unbroken.runs.run_dir import RunDir
    from unbroken.tracking.console import printable

    run_dir = RunDir.existing(run)
    while True:
        now = run_dir.status()
        clear = "\x1b[H\x1b[2J" if watch and sys.stdout.isatty() else ""
        print(json.dumps(asdict(now)) if as_json else clear + printable(_described(now)), flush=True)
        if not watch or now.state in ("finished", "failed"):
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _described(now: "Status") -> str:
    rows = {
        "State": f"{now.state}: {now.reason}",
        "Step": f"{now.step:,}" + (f" of {now.steps:,}" if now.steps else ""),
    }
    if now.seconds_left is not None:
        rows["Step"] += f", {_duration(now.seconds_left)} of training left"
    if now.losses:
        rows["Loss"] = (
            f"{now.losses[0]:.4f} {_sparkline(now.losses)} {now.losses[-1]:.4f}, over {len(now.losses)} steps"
        )
    if now.evaluation or now.baseline:
        rows["Evaluation"] = _evaluations(now.evaluation or {}, now.baseline or {})
    if now.tokens_per_second:
        rows["Speed"] = f"{now.tokens_per_second:,.0f} tokens/s"
    if now.snapshot_interval:
        rows["Snapshots"] = f"every {_duration(now.snapshot_interval)}, for {now.snapshot_cost:.1%} of the time"
    if now.stragglers:
        rows["Stragglers"] = now.stragglers
    if now.left_out:
        rows["Left out"] = now.left_out
    saved = "none yet" if now.checkpoint_step is None else f"step {now.checkpoint_step:,}"
    fate = "at risk" if now.state == "running" else "to replay"
    if now.snapshots:
        fate = "not in storage yet, with snapshots on"
    at_risk = f"; {now.steps_at_risk:,} steps ({_duration(now.seconds_at_risk)}) {fate}" if now.steps_at_risk else ""
    goodput = "not known yet" if now.state == "running" and not now.goodput else f"{now.goodput:.0%}"
    rows |= {"Checkpoint": saved + at_risk, "Attempts": str(now.attempts), "Goodput": goodput}
    return "\n".join(f"{name:<12}{text}" for name, text in rows.items())


def _evaluations(latest: dict[str, float], baseline: dict[str, float]) -> str:
    described = []
    for name in (name for name in latest | baseline if name != "step"):
        parts = [f"{latest[name]:.4f} at step {latest.get('step', 0):,}"] if name in latest else []
        parts += [f"{baseline[name]:.4f} before training"] if name in baseline else []
        described.append(f"{name} {', '.join(parts)}")
    return "; ".join(described)


def _sparkline(values: list[float]) -> str:
    width = math.ceil(len(values) / _COLUMNS)
    columns = [fmean(values[start : start + width]) for start in range(0, len(values), width)]
    low = min(columns)
    span = (max(columns) - low) or 1
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in columns)


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Several are drawn over each other.")],
    output: Annotated[str, typer.Option(help="A file or URL.")] = "report.html",
    rows: Annotated[bool, typer.Option(help="Put the text of each spike's examples in the page.")] = True,
    trust_remote_code: Trust = False,
) -> None:
    """Draw runs as one HTML page that needs no network."""
    from unbroken import api
    from unbroken.tracking.console import printable

    api.report(runs, output, rows=rows, trust_remote_code=trust_remote_code)
    print(printable(f"Wrote {output}"))


# The commands that look into a run's steps and branch from one.


def fork(
    run: Run,
    new: Annotated[str, typer.Argument(metavar="NEW", help="The new run's directory, as a path or a URL.")],
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=0, help="A step that has a checkpoint. Default: the latest.")] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Make a new run from a step of another. It has its weights, optimizer state and place in the data."""
    from unbroken import api
    from unbroken.runs.run_dir import RunDir
    from unbroken.tracking.console import printable, show_log

    show_log(is_rank_zero=True)
    api.fork(run, new, step, overrides or (), trust_remote_code=trust_remote_code)
    command = f"unbroken train {shlex.quote(new.rstrip('/') + '/config.yaml')}"
    print(printable(f"Forked at step {RunDir.of(new).newest_step()}. To run it: {command}"))


def batch(
    run: Run,
    step: Annotated[int | None, typer.Option(help="From 1, as in the metrics.")] = None,
    positions: Annotated[
        str | None, typer.Option(metavar="A:B", help="Instead of a step, such as what a rollback has skipped.")
    ] = None,
    score: Annotated[
        bool, typer.Option("--score", help="Score each under the nearest checkpoint, and show the worst first.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="As a JSON list, with the whole texts.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Show the examples of a step, with the file and the row of each."""
    from unbroken import api
    from unbroken.launch import is_rank_zero, leave
    from unbroken.tracking.console import printable, show_log
    from unbroken.tracking.journal import finite

    import_module("unbroken.planning.batch")  # first, so that transformers' progress bars can be turned off
    show_log(is_rank_zero=False)
    examples, scored_at = api.examples_of(run, step, _range(positions), score, trust_remote_code)
    if is_rank_zero() and as_json:
        print(json.dumps([finite(example.as_json()) for example in examples], indent=2))
    elif is_rank_zero():
        console = plain_console()
        order = "" if scored_at is None else f", the worst first under the checkpoint of step {scored_at}"
        console.print(f"{len(examples)} examples{order}. Targets are in «».", style="bold")
        for example in examples:
            rows = some_of(map(str, example.documents), 4)
            loss = "" if example.loss is None else f"loss {example.loss:.4g}, "
            console.print(printable(f"\n{rows}"), style="bold")
            facts = f"{loss}{example.tokens:,} tokens, position {example.position:,}, from {example.source}"
            facts += "".join(f", {name} {value}" for name, value in example.values.items())
            console.print(printable(facts), style="dim")
            print_parts(console, example.parts)
    leave(0)


def audit(
    run: Run,
    step: Annotated[int | None, typer.Option(help="From 1, as in the metrics. Default: the last.")] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Compute a step of a deterministic run again. Exits 1 if any bit differs."""
    from unbroken import api
    from unbroken.launch import is_rank_zero, leave
    from unbroken.tracking.console import printable, show_log

    import_module("unbroken.training.audit")  # first, so that transformers' progress bars can be turned off
    show_log(is_rank_zero=is_rank_zero())
    try:
        result = api.audit(run, step, trust_remote_code=trust_remote_code)
    except (OSError, RunFailed, RankError) as error:  # their usual exit code would say that the bits differ
        raise UserError(f"The audit did not finish: {summarise(error)}") from error
    if is_rank_zero():
        print(printable(str(result)))
    leave(int(not result.matches))


def _range(positions: str | None) -> tuple[int, int] | None:
    if positions is None:
        return None
    if not (match := re.fullmatch(r"(\d+):(\d+)", positions)):
        raise UserError(f"--positions: got {positions!r}, but it should be a range such as 0:16.")
    return int(match[1]), int(match[2])
