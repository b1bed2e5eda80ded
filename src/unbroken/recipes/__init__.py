"""The bundled recipes, and `unbroken init`, which copies one out."""

import json
from pathlib import Path

from unbroken.config.describe import json_schema
from unbroken.config.documents import bundled_configs
from unbroken.errors import UserError, did_you_mean

SCHEMA = "unbroken.schema.json"
# The files that start a run somewhere, by the names that `init` takes.
LAUNCHERS = {
    "dockerfile": "Dockerfile",
    "kubernetes": "kubernetes.yaml",
    "skypilot": "skypilot.yaml",
    "runtime_env": "runtime_env.yaml",
}


def recipes() -> dict[str, str]:
    """Return the first line of each recipe's comment, by the recipe's name."""
    files = {file.stem: file for file in sorted(bundled_configs().glob("*.yaml"))}
    files |= {name: _bundled_launcher(name) for name in LAUNCHERS}
    return {name: file.read_text("utf-8").partition("\n")[0].removeprefix("# ") for name, file in files.items()}


def write_launcher(name: str, folder: Path) -> Path:
    file = folder / LAUNCHERS[name]
    _refuse_to_replace(file)
    file.write_bytes(_bundled_launcher(name).read_bytes())
    return file


def write_recipe(name: str, folder: Path) -> Path:
    """Write a recipe, and beside it the schema that its first line points editors to."""
    name = name.removesuffix(".yaml")
    if name not in recipes():
        raise UserError(f"{name} is none of the recipes: {', '.join(recipes())}.{did_you_mean(name, recipes())}")
    file = folder / f"{name}.yaml"
    _refuse_to_replace(file)
    if name in ("demo", "characters"):
        _refuse_to_replace(folder / name)
        from unbroken.recipes.inputs import write_characters, write_demo

        write_inputs = write_demo if name == "demo" else write_characters
        write_inputs(folder / name)
    text = (bundled_configs() / file.name).read_text("utf-8").replace(f"configs/{file.name}", file.name)
    (folder / SCHEMA).write_text(json.dumps(json_schema(), indent=2))
    file.write_text(f"# yaml-language-server: $schema={SCHEMA}\n{text}", "utf-8")
    return file


def _bundled_launcher(name: str) -> Path:
    return bundled_configs().with_name("launchers") / LAUNCHERS[name]


def _refuse_to_replace(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} exists already. Move it away, or run this in another folder.")
