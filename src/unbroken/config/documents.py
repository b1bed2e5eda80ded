"""Reads the YAML and JSON documents that settings are written in, and finds those that ship with the package."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from unbroken.errors import WRONG_PATH, UserError, json_problem, summarise

_MOST_VALUES = 1_000_000
_TAG = "tag:yaml.org,2002:"
# YAML 1.2's scalars. Under PyYAML's 1.1, `1e-4` is a string, `no` is false, `007` is 7 and `2026-01-01` is a date.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}
_RESOLVERS = [(_TAG + tag, re.compile(rf"({pattern})\Z")) for tag, pattern in _SCALARS.items()]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {None: _RESOLVERS}  # noqa: RUF012 - PyYAML's own class attribute

    def construct_document(self, node: yaml.Node) -> Any:
        if _values_in(node, {}) > _MOST_VALUES:
            raise ValueError(f"its aliases expand to more than {_MOST_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _values_in(node: yaml.Node, counted: dict[yaml.Node, float]) -> float:
    """Count the values that a node holds once its aliases are expanded, without expanding them."""
    if node not in counted:
        counted[node] = math.inf  # if it holds itself
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        counted[node] = 1 + sum(_values_in(child, counted) for child in children)
    return counted[node]


class _Dumper(yaml.SafeDumper):
    """Quotes every string that either version of YAML would read as something else."""


for _tag, _pattern in _RESOLVERS:
    _Dumper.add_implicit_resolver(_tag, _pattern, None)


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: not valid YAML: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{where}: not UTF-8 text ({error.reason}). Save the file as UTF-8.") from error
    except (ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:  # a tag on the wrong value
        raise UserError(f"{where}: not valid YAML: {summarise(error)}.") from error


def dump_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_document(path: Path) -> dict[str, Any]:
    """The mapping that a YAML or JSON file holds."""
    try:
        raw = path.read_bytes()
    except WRONG_PATH as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if path.suffix.lower() == ".json":
        try:
            document = json.loads(raw)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: {json_problem(error)}.") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}: not valid JSON: {summarise(error)}.") from error
    else:
        document = parse_yaml(raw, str(path))
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected settings as `key: value`, and found none.")
    return document


def flatten(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in nested settings, under its dotted key."""
    for key, value in document.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def bundled_configs() -> Path:
    """The `configs` folder: inside the package in a wheel, at the root of a checkout."""
    package = Path(__file__).parents[1]
    if (package / "configs").is_dir():
        return package / "configs"
    return package.parents[1] / "configs"
