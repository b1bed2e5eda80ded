"""How a value travels between ranks: as JSON, since whoever reaches their store could make a pickle run any code.

Anything that JSON lacks is an array that begins with its kind. Decoding builds plain data and this package's own
records and errors, and calls nothing else.
"""

import base64
import dataclasses
import json
import re
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from unbroken.storage import Location

_PACKAGE = "unbroken."
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any) -> bytes:
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def decode(data: bytes) -> Any:
    """Raises `ValueError` for anything that `encode` does not write."""
    try:
        return _built(json.loads(data))
    except (TypeError, LookupError, AttributeError, ImportError) as error:
        raise ValueError(f"This is not a value from another rank: {error}") from error


def _plain(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *map(_plain, value)]
    if isinstance(value, dict):
        return ["dict", *([_plain(key), _plain(inner)] for key, inner in value.items())]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return ["array", value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, re.Pattern):
        return ["pattern", value.pattern]
    if isinstance(value, Location):  # by its URL, so that no file system is built from another rank's options
        return ["location", value.origin, value.path, _plain(value.fence)]
    if not kind.__module__.startswith(_PACKAGE):  # such as another library's enum in a config, which is saved so too
        return _plain(to_jsonable_python(value))
    return ["own", kind.__module__, kind.__name__, _plain(_contents(value))]


def _contents(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Exception):
        return str(value)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, BaseModel):
        return [dict(value), value.model_fields_set, value.__pydantic_private__]
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _built(plain: Any) -> Any:
    if not isinstance(plain, list):
        return plain
    match plain:
        case [str(kind), *items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(_built, items))
        case ["dict", *pairs]:
            return {_built(key): _built(inner) for key, inner in pairs}
        case ["array", dtype, shape, data]:  # numpy refuses to make objects of a buffer
            return np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
        case ["bytes", data]:
            return base64.b64decode(data)
        case ["path", path]:
            return Path(path)
        case ["pattern", pattern]:
            return re.compile(pattern)
        case ["location", origin, path, fence]:
            return dataclasses.replace(Location.of(origin), path=path, fence=_built(fence))
        case ["own", module, name, contents]:
            return _instance(_own_class(module, name), _built(contents))
    raise ValueError(f"This is not a value from another rank: it begins with {plain[:1]}.")


def _own_class(module: str, name: str) -> type:
    """Find a class that this package defines. Its modules also hold what they import, which does not count."""
    if not module.startswith(_PACKAGE) or "__" in module:
        raise ValueError(f"{module} is not a module whose values travel between ranks.")
    found = getattr(import_module(module), name)
    if not isinstance(found, type) or found.__module__ != module:
        raise ValueError(f"{name} is not a class of {module}.")
    return found


def _instance(kind: type, contents: Any) -> Any:
    if issubclass(kind, Enum | Exception):
        return kind(contents)
    if issubclass(kind, tuple):
        return kind(*contents)
    if issubclass(kind, BaseModel):  # it was valid when it was sent, and validating again could change it
        fields, fields_set, private = contents
        model = kind.model_construct(fields_set, **fields)
        model.__pydantic_private__ = private
        return model
    if dataclasses.is_dataclass(kind):
        return kind(**contents)
    raise ValueError(f"{kind.__name__} is not a record.")
