"""The config's reference, from the schema itself: as JSON Schema for editors, and as tables for the manual."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from statistics import mode
from typing import Any, NamedTuple

from pydantic import BaseModel

from unbroken.config.data import SourceConfig
from unbroken.config.explain import sections_in
from unbroken.config.schema import Config
from unbroken.config.section import declared

# Sections that no user sets, and that only the JSON Schema describes.
WRITTEN_BY_THE_RUN = ("history", "rollbacks", "step_downs")


def json_schema() -> dict[str, Any]:
    """Return the config's JSON Schema, for editors.

    Nothing is required, since a file may extend another or leave a key to the command line.
    """
    schema = json.loads(json.dumps(Config.model_json_schema()).replace('"oneOf"', '"anyOf"'))
    for section in _all_sections(Config):
        entry = schema if section is Config else schema["$defs"][section.__name__]
        entry.pop("required", None)
        for name, meaning in _meanings(section).items():
            entry["properties"][name]["description"] = meaning
    schema["properties"]["extends"] = {"type": "string", "description": "A file to read first."}
    return schema


class _Key(NamedTuple):
    name: str
    default: Any
    on_resume: str
    meaning: str


def tables() -> dict[str, str]:
    """A Markdown table for each section, by its key; "" has the keys at the top and "source" a source's own."""
    sections: dict[str, list[_Key]] = {}
    for key in _keys(Config, ""):
        section, dot, _ = key.name.partition(".")
        keys = sections.setdefault(section if dot else "", [])
        if key not in keys:
            keys.append(key)
    in_data = {key.name.removeprefix("data.") for key in sections["data"]}
    sections["source"] = [key for key in _keys(SourceConfig, "") if key.name not in in_data]
    return {name: _table(keys) for name, keys in sections.items() if name not in WRITTEN_BY_THE_RUN}


def _table(keys: list[_Key]) -> str:
    usual = mode(key.on_resume for key in keys)
    lines = [f"| Key | On resume: *{usual}*, unless marked |", "|---|---|"]
    for key in keys:
        setting = key.name
        if key.default not in (None, [], {}):
            setting += ": " + json.dumps(key.default).strip('"')
        meaning = key.meaning
        if key.on_resume != usual:
            meaning += f" *{key.on_resume.capitalize()}.*"
        lines.append(f"| `{setting}` | {meaning.strip()} |")
    return "\n".join(lines)


def _keys(section: type[BaseModel], prefix: str) -> Iterator[_Key]:
    for name, field in section.model_fields.items():
        inner = [each for each in sections_in(field.annotation) if each is not SourceConfig]
        for each in inner:
            yield from _keys(each, f"{prefix}{name}.")
        meaning = _meanings(section).get(name, "")
        # Objectives share keys, such as `name`, and only the one with a docstring gets a row.
        if inner or (prefix == "objective." and not meaning):
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        policy = declared(field)
        assert policy is not None
        yield _Key(prefix + name, default, policy.value, meaning)


def _all_sections(section: type[BaseModel]) -> Iterator[type[BaseModel]]:
    yield section
    for field in section.model_fields.values():
        for inner in sections_in(field.annotation):
            yield from _all_sections(inner)


@cache
def _meanings(section: type[BaseModel]) -> dict[str, str]:
    """The string below each field. pydantic can read these too, but would do so at every start."""
    meanings = {}
    for owner in (each for each in section.__mro__[::-1] if each.__module__.startswith("unbroken.")):
        definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        assert isinstance(definition, ast.ClassDef)
        for field, below in pairwise(definition.body):
            match field, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    meanings[name] = " ".join(text.split())
    return meanings
