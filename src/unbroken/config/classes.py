"""Imports the classes that a config names."""

import os
import sys
from importlib import import_module
from typing import Any

from unbroken.errors import UserError, summarise


def import_class(name: str, key: str) -> Any:
    """Return what `package.module:Class` names. The module may lie in the working directory."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"{key}: cannot import {name}: {summarise(error)}.") from error
