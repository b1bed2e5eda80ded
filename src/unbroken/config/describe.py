"""The config's reference, from the schema itself: as JSON Schema for editors, and as tables for the manual."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from unbroken.config.data import SourceConfig
from unbroken.config.explain import sections_in
from unbroken.config.schema import Config
from unbroken.config.section import declared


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


def tables() -> dict[str, str]:
    """A Markdown table for each section, by its key; "" has the keys at the top and "source" those of a source."""
    rows: dict[str, dict[str, str]] = {}
    for key, row in _rows(Config, ""):
        rows.setdefault(key.partition(".")[0] if "." in key else "", {}).setdefault(row, key)
    rows["source"] = {row: key for key, row in _rows(SourceConfig, "")}
    return {
        name: "\n".join(["| Key | Default | On resume | Meaning |", "|---|---|---|---|", *lines])
        for name, lines in rows.items()
    }


def _rows(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, str]]:
    for name, field in section.model_fields.items():
        inner = [each for each in sections_in(field.annotation) if each is not SourceConfig]
        for each in inner:
            yield from _rows(each, f"{prefix}{name}.")
        meaning = _meanings(section).get(name, "")
        # Objectives share keys, such as `name`, and only the one with a docstring gets a row.
        if inner or (prefix == "objective." and not meaning):
            continue
        default = "" if field.is_required() else json.dumps(field.get_default(call_default_factory=True)).strip('"')
        policy = declared(field)
        yield prefix + name, f"| `{prefix}{name}` | {default} | {policy and policy.value} | {meaning} |"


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
