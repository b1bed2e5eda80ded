"""A file, the files it extends and the command line's overrides, merged into one `Config`."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unbroken.config.documents import dump_yaml, flatten, parse_yaml, read_document
from unbroken.config.explain import explain
from unbroken.config.schema import Config
from unbroken.errors import WRONG_PATH, UserError, summarise, without_secrets
from unbroken.migrations import with_current_names

# Stands in for a required key that a mapping leaves to the arguments of `unbroken.train`.
NOT_GIVEN = "(given in memory)"
# Where a run keeps what was.
STORED_INPUT = re.compile(r"/inputs/(\w+-[0-9a-f]{32}(?:\.jsonl)?)$")


def load_config(path: str | Path | Mapping[str, Any], overrides: Iterable[str] | Mapping[str, Any] = ()) -> Config:
    """Read and validate a YAML or JSON config, or a mapping with the same keys.

    `overrides` holds strings such as "optimizer.lr=3e-4", or maps dotted keys to values. A mapping may leave out the
    model and the data, if they are to be passed to `train`. Raises `UserError`, naming each wrong key.
    """
    if not isinstance(path, Mapping | str | os.PathLike):
        raise UserError(f"config: got a {type(path).__name__}. Pass a file's path or a mapping.")
    if isinstance(overrides, str):
        overrides = [overrides]
    if isinstance(path, Mapping):
        return _from_mapping(path, overrides)
    overrides = overrides if isinstance(overrides, Mapping) else list(overrides)
    settings = _read_from_a_store(str(path)) if "://" in str(path) else _read_from_a_file(path)
    if str(path).endswith("config.yaml"):
        settings = with_current_names(settings)
    if folder := _run_that_holds(str(path), settings):
        settings = moved_to(settings, folder)
    # A run's past is in its checkpoints, so for all that is still to come, an override beats the history.
    return config_from(settings, overrides, without_secrets(str(path))).from_here_on(overridden_keys(overrides), 0)


def overridden_keys(overrides: Iterable[str] | Mapping[str, Any]) -> list[str]:
    return [key for key, _ in flatten(_overridden({}, overrides))]


def moved_to(settings: dict[str, Any], run_dir: str) -> dict[str, Any]:
    """Return a run's settings for another folder, which has its own copy of what was passed in memory."""

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        stored = STORED_INPUT.search(value) if isinstance(value, str) else None
        is_the_runs = stored and _last_name(value[: stored.start()]) == _last_name(str(settings["run_dir"]))
        return f"{run_dir}/inputs/{stored[1]}" if stored and is_the_runs else value

    return moved(settings) | {"run_dir": run_dir}


def _last_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _run_that_holds(path: str, settings: dict[str, Any]) -> str | None:
    """Return the folder of a run's own config.yaml, which trains that run wherever it has been copied or moved."""
    folder, _, name = path.rpartition("/")
    if name != "config.yaml" or "run_dir" not in settings:
        return None
    if "://" in path:  # a run writes every key, and nobody else would write this one
        return folder if "history" in settings else None
    local = Path(folder or ".").expanduser()
    is_a_run = any((local / each).exists() for each in ("checkpoints", "events.jsonl"))
    is_as_it_says = Path(str(settings["run_dir"])).expanduser().resolve() == local.resolve()
    return str(local) if is_a_run and not is_as_it_says else None


def _read_from_a_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = Path(path).expanduser()
    if file.is_dir():
        nearby = [str(each) for each in (Path(f"{file}.yaml"), file / "config.yaml") if each.is_file()]
        raise UserError(f"{path} is a folder, not a config file." + (f" Did you mean {nearby[0]}?" if nearby else ""))
    return _read_with_bases(file, ())


def _read_from_a_store(url: str) -> dict[str, Any]:
    """Read a config such as a fork's own. It cannot extend another."""
    from unbroken.storage import Location  # which takes a while to import

    name = without_secrets(url)
    try:
        content = Location.of(url).read_bytes()
    except WRONG_PATH as error:
        raise UserError(f"Cannot read {name}: {summarise(error)}.") from error
    settings = parse_yaml(content, name)
    if not isinstance(settings, dict):
        raise UserError(f"{name}: expected settings as `key: value`, and found none.")
    return settings


def _from_mapping(mapping: Mapping[str, Any], overrides: Iterable[str] | Mapping[str, Any]) -> Config:
    settings = _overridden({}, _plain(mapping))
    settings = _overridden(_with_bases(settings, Path("config"), ()), overrides)
    required = ["model.path", "data.train"]
    keys = {key for key, value in flatten(settings) if value is not None}
    needs_evaluation = "checkpoint.keep_best" in keys or "eval.patience" in keys
    if needs_evaluation and "data.holdout" not in keys:
        required.append("data.eval")
    for key in required:
        section = settings.get(key.partition(".")[0]) or {}
        if isinstance(section, dict) and not any(f"{given}.".startswith(f"{key}.") for given in keys):
            settings = _overridden(settings, {key: NOT_GIVEN})
    return config_from(settings, (), "config")


def _plain(value: Any) -> Any:
    """Return nested settings as a file would hold them."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, Path):
        return str(value)
    return value


def _overridden(settings: dict[str, Any], overrides: Iterable[str] | Mapping[str, Any]) -> dict[str, Any]:
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
    for key, value in pairs:
        value = _plain(value)
        for part in reversed(str(key).split(".")):
            value = {part: value}
        settings = _merge(settings, value)
    return settings


def config_from(settings: dict[str, Any], overrides: Iterable[str] | Mapping[str, Any], where: str) -> Config:
    settings = _overridden(settings, overrides)
    # A section whose keys are all commented out reads as null.
    settings = {key: value for key, value in settings.items() if value is not None or key not in Config.model_fields}
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{where}: {explain(error)}") from None


def dump_config(config: Config) -> str:
    """Return YAML that `load_config` reads back as the same config."""
    return dump_yaml(config.model_dump(mode="json"))


def _read_with_bases(path: Path, extenders: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extenders:
        raise UserError(f"{path} extends itself, directly or through another file.")
    return _with_bases(read_document(path), path, extenders)


def _with_bases(settings: dict[str, Any], path: Path, extenders: tuple[Path, ...]) -> dict[str, Any]:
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


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"Cannot read the override {override!r}: write it as key=value, such as optimizer.lr=3e-4.")
    structured = text.startswith(("[", "{", '"', "'"))
    # Anything else with YAML's punctuation in it (`*.jsonl`, `run #2`, `a: b`) is meant as text.
    if structured or all(character.isalnum() or character in "+-._~" for character in text):
        return key, parse_yaml(text, f"The override {override!r}")
    return key, text
