"""The commands that act on a run directory."""

from typing import Annotated

import typer

from unbroken.cli.arguments import Run
from unbroken.errors import RunFailed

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
    from unbroken.checkpoint.verify import verify as findings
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
