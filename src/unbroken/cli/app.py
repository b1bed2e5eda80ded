"""The commands, and the exit code of each kind of failure."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from unbroken.cli import clusters, models, runs
from unbroken.cli.arguments import ConfigFile, Overrides
from unbroken.cli.clusters import drill
from unbroken.cli.plan import init, plan
from unbroken.cli.prepare import prepare
from unbroken.cli.runs import batch, fork, report, status
from unbroken.errors import RankError, RunFailed, Unhealthy, UserError, describe
from unbroken.resilience.notices import Notices, ignore_notices

_COMMANDS_THAT_TRAIN = ("train", "slurm-job", "slurm-agent", "ray", "node")

app = typer.Typer(
    help="Train Hugging Face models on clusters that can be taken away at any moment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"unbroken {version('unbroken')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None: ...


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks to start here. Default: every GPU, or 1.")] = None,
) -> None:
    """Start the run, or continue it after any interruption.

    Exits 0 when it has finished or been paused, 75 when a notice made it save and leave, 2 if the config or data is
    wrong, and 1 when restarts did not help.
    """
    notices = Notices().listen()
    from unbroken.config import load_config
    from unbroken.launch import is_rank_zero, leave, start
    from unbroken.tracking.console import printable

    try:
        settings = load_config(config, overrides or ())
        if is_rank_zero():  # the imports alone take ten seconds
            print(
                printable(f"Starting {settings.run_dir}: loading PyTorch, and then {settings.model.path}"), flush=True
            )
        outcome = start(settings, nproc, notices, supervised=True)
    finally:
        ignore_notices()
    leave(outcome.exit_code)


command: Callable[..., None]
for command in (init, prepare, plan):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(clusters.slurm)
for command in (
    clusters.slurm_job,
    clusters.ray,
    clusters.node,
    status,
    report,
    runs.save,
    runs.stop,
    runs.abort,
    runs.verify,
):
    app.command()(command)
app.command(hidden=True)(clusters.slurm_agent)
app.command("eval")(models.evaluate)
for command in (models.export, models.generate, fork, batch, runs.audit, drill):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    if (arguments or sys.argv[1:] or [""])[0] in _COMMANDS_THAT_TRAIN:
        from unbroken.tracking.console import forgiving_console

        forgiving_console()  # to the very end, where a failed flush would change the exit code
    try:
        app(arguments, prog_name="unbroken")
    except (UserError, RunFailed, RankError, Unhealthy, OSError) as error:
        from unbroken.launch import is_rank_zero, leave
        from unbroken.tracking.console import printable

        if is_rank_zero() or isinstance(error, OSError | Unhealthy):  # all ranks share the others
            message = describe(error) if isinstance(error, OSError) else str(error)
            print(f"error: {printable(message)}", file=sys.stderr)
        leave(2 if isinstance(error, UserError) else 1)
