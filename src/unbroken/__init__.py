"""Train Hugging Face models on clusters that can be taken away at any moment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unbroken.api import audit, batch, evaluate, export, fork, read_metrics, report, train
    from unbroken.config import Config, load_config
    from unbroken.errors import RunFailed, UserError
    from unbroken.runs.outcome import Audit, Outcome

__all__ = [
    "Audit",
    "Config",
    "Outcome",
    "RunFailed",
    "UserError",
    "audit",
    "batch",
    "evaluate",
    "export",
    "fork",
    "load_config",
    "read_metrics",
    "report",
    "train",
]

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "Config": "config",
    "load_config": "config",
    "RunFailed": "errors",
    "UserError": "errors",
    "Outcome": "runs.outcome",
    "Audit": "runs.outcome",
    "audit": "api",
    "train": "api",
    "evaluate": "api",
    "export": "api",
    "read_metrics": "api",
    "fork": "api",
    "batch": "api",
    "report": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unbroken' has no attribute {name!r}")
    return getattr(import_module(f"unbroken.{_HOMES[name]}"), name)
