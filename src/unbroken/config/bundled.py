"""Finds the recipes and DeepSpeed presets that ship with the package."""

from pathlib import Path


def bundled_configs() -> Path:
    """The `configs` folder: inside the package in a wheel, at the root of a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
