"""`unbroken drill`."""

from pathlib import Path
from typing import Annotated

import typer

from unbroken.cli.arguments import ConfigFile, Overrides


def drill(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks. Default: every GPU, or 2 on a CPU.")] = None,
    fault: Annotated[
        list[str] | None, typer.Option(help="A fault to inject; repeat for more. Default: each once.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the faults' order, steps and ranks.")] = 0,
    keep: Annotated[Path | None, typer.Option(help="An empty folder to keep both runs and their logs in.")] = None,
) -> None:
    """Run a short copy of the job twice, clean and under faults, and compare. Exits 1 if they disagree.

    The faults are notice, closed-console, kill-in-a-step, kill-in-a-save, stopped-rank, corrupted-shard,
    storage-outage, damaged-data, lost-node and another-rank-count.
    """
    from unbroken.config import load_config
    from unbroken.launch import drill as drills
    from unbroken.launch.entry import count_gpus

    settings = load_config(config, overrides or ())
    gpus = count_gpus()
    faults = fault or [name for name in drills.FAULTS if gpus != 1 or name != "another-rank-count"]
    report = drills.drill(settings, faults, nproc or gpus or 2, seed, keep, lambda line: print(line, flush=True))
    print(f"\n{'Fault':<20}{'After step':>11}{'Steps lost':>12}{'Recovery':>10}")
    for result in report.results:
        if result.lost_steps is None:
            cost = f"{'-':>12}{'-':>10}"
        else:
            cost = f"{result.lost_steps:>12}{result.recovery_seconds:>8.1f} s"
        print(f"{result.fault:<20}{result.step:>11}{cost}  {result.remark or ''}".rstrip())
    print("", *report.findings, "", "The curves agree." if report.passed else "The drill FAILED.", sep="\n")
    raise typer.Exit(int(not report.passed))
