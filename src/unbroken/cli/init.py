"""`unbroken init`."""

from pathlib import Path
from typing import Annotated

import typer


def init(
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="Leave it out to list them.")] = None,
) -> None:
    """Write a commented RECIPE.yaml to start from, and a schema for editors. `demo` needs no download."""
    from unbroken.recipes import SCHEMA, recipes, write_recipe

    if recipe is None:
        print("\n".join(f"{name:<20}{summary}" for name, summary in recipes().items()))
        return
    file = write_recipe(recipe, Path())
    advice = "Now run" if file.stem == "demo" else "Set data.train in it to your data, then run"
    print(f"Wrote {file} and {SCHEMA}. {advice}: unbroken train {file}")
