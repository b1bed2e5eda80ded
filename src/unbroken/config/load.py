"""A file, the files it extends and the command line's overrides, merged into one `Config`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unbroken.config.documents import dump_yaml, parse_yaml, read_document
from unbroken.config.explain import explain
from unbroken.config.schema import Config
from unbroken.errors import UserError


def load_config(path: str | Path, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Config:
    """Read and validate a YAML or JSON config.

    `overrides` holds strings such as "optimizer.lr=3e-4", or maps dotted keys to values.
    Raises `UserError`, naming each wrong key.
    """
    file = Path(path).expanduser()
    if file.is_dir():
        nearby = [str(each) for each in (Path(f"{file}.yaml"), file / "config.yaml") if each.is_file()]
        raise UserError(f"{path} is a folder, not a config file." + (f" Did you mean {nearby[0]}?" if nearby else ""))
    return config_from(_read_with_bases(file, ()), overrides, str(path))


def config_from(settings: dict[str, Any], overrides: Iterable[str] | Mapping[str, Any], where: str) -> Config:
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for key, value in pairs:
        for part in reversed(key.split(".")):
            value = {part: str(value) if isinstance(value, Path) else value}
        settings = _merge(settings, value)
    # A section whose keys are all commented out reads as null.
    settings = {key: value for key, value in settings.items() if value is not None or key not in Config.model_fields}
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{where}: {explain(error)}") from None


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back as the same config."""
    return dump_yaml(config.model_dump(mode="json"))


def _read_with_bases(path: Path, extenders: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extenders:
        raise UserError(f"{path} extends itself, directly or through another file.")
    settings = read_document(path)
    base = settings.pop("extends", None)
    if base is None:
        return settings
    if not isinstance(base, str):
        raise UserError(f"{path}: extends must name one file.")
    return _merge(_read_with_bases(path.parent / Path(base).expanduser(), (*extenders, path.resolve())), settings)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_sections else value
    return merged


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"Cannot read the override {override!r}: write it as key=value, such as optimizer.lr=3e-4.")
    structured = text.startswith(("[", "{", '"', "'"))
    # Anything else with YAML's punctuation in it (`*.jsonl`, `run #2`, `a: b`) is meant as text.
    if structured or all(character.isalnum() or character in "+-._~" for character in text):
        return key, parse_yaml(text, f"The override {override!r}")
    return key, text
