"""`unbroken prepare`, and how examples are printed."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from unbroken.cli.arguments import ConfigFile, Overrides
from unbroken.errors import UserError

if TYPE_CHECKING:
    from rich.console import Console

    from unbroken.planning.preview import Preview


# Prints examples with their targets marked. Whatever they hold is printed as text.


def plain_console() -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_parts(console: "Console", parts: list[list[tuple[str, bool]]]) -> None:
    from rich.text import Text

    from unbroken.tracking.console import printable, shortened

    for stretches in parts:
        text = Text()
        for stretch, is_target in stretches:
            shown = printable(shortened(stretch))
            if is_target:
                text.append(f"«{shown}»", style="green")
            else:
                text.append(shown)
        console.print(text)


# `unbroken prepare`.


def prepare(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, help="Examples to print from each source.")] = 2,
    task: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only one share, from 0/N. Default: as in a Slurm array.")
    ] = None,
    ray: Annotated[int | None, typer.Option(min=1, metavar="TASKS", help="Spread it over a Ray cluster.")] = None,
    weights: Annotated[bool, typer.Option(help="Also download the models' weights, for nodes with no network.")] = True,
) -> None:
    """Tokenise the data, and show what is trained on."""
    from unbroken.config import load_config
    from unbroken.launch.slurm.task import array_share

    settings = load_config(config, overrides or ())
    share = _share(task) if task else array_share()
    if ray:
        from unbroken.launch.ray.prepare import prepare_on_ray

        prepare_on_ray(settings, ray)
    from unbroken.planning.preview import fetch_weights, outlook, prepare_share, previews

    if not (inputs := prepare_share(settings, *share)):
        print("This task's share is done. The last task to finish reports on the whole.")
        return
    for preview in previews(settings, inputs, show):
        _print(preview)
    from unbroken.tracking.console import printable

    print(*map(printable, outlook(settings, inputs)), sep="\n", flush=True)
    if weights:
        fetch_weights(settings)


def _share(task: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", task)) or int(match[1]) >= int(match[2]):
        raise UserError(f"--task: got {task!r}, but it should be one of 0/N to N-1/N, such as 0/8.")
    return int(match[1]), int(match[2])


def _print(preview: "Preview") -> None:
    from unbroken.tracking.console import printable

    console = plain_console()
    console.print(printable(preview.summary), style="bold")
    console.print(f"Prepared in {printable(preview.folder)}")
    for note in preview.notes:
        console.print(printable(note))
    for warning in preview.warnings:
        console.print(f"warning: {printable(warning)}", style="yellow")
    if preview.histogram:
        console.print("\nLengths in tokens, before any truncation:", style="dim")
        console.print("\n".join(preview.histogram))
    for number, parts in enumerate(preview.examples, 1):
        console.print(f"\nExample {number}, with its targets in «»:", style="dim")
        print_parts(console, parts)
    console.print()
