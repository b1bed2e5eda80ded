"""`unbroken report`."""

from typing import Annotated

import typer

from unbroken.errors import UserError


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Several are drawn over each other.")],
    output: Annotated[str, typer.Option(help="A file or URL.")] = "report.html",
) -> None:
    """Write one HTML page with the curves, the timeline and the config. It needs no network."""
    from unbroken.storage import Location
    from unbroken.tracking.console import printable
    from unbroken.tracking.report import page
    from unbroken.training.run_dir import RunDir

    if Location.of(output).is_folder():
        raise UserError(f"--output: {output} is a folder. Name a file, such as report.html.")
    folders = [RunDir.existing(run) for run in runs]
    alike = len({folder.root.name for folder in folders}) < len(folders)
    records = [folder.record(run if alike else folder.root.name) for run, folder in zip(runs, folders, strict=True)]
    Location.of(output).write_bytes(page(records).encode(errors="replace"))
    print(printable(f"Wrote {output}"))
