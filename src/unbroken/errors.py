"""The failures that are reported as a message rather than a traceback."""

import difflib
import json
import re
from collections.abc import Iterable
from typing import Any

# In a URL: what precedes the host, and the query, which is where a signed link keeps its signature.
# Azure's schemes name a container there, as in abfs://container@account, which is no secret.
_NOT_AZURE = r"(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)(?<!\baz://)"
_USER_INFO = re.compile(rf"(?<=://)(?:[^\s/@:]*:[^\s@]*(?<!/)@|{_NOT_AZURE}[^\s/@:]+@)+")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"=]*=[^\s'\"]*")
_WHOLE_URL = re.compile(r"[\w+.:-]+://")
_WHOLE_USER_INFO = re.compile(r"://[^/@:]*:(?!\d+/).*@")
_WHOLE_QUERY = re.compile(r"^(https?://[^?]*\?).+")

# What opening a file raises if its name is at fault. Any other `OSError` is the storage's, and may pass.
WRONG_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


class UserError(Exception):
    """The config or the data is wrong, so trying again cannot help. The message says what to change."""


class RunFailed(Exception):
    """Something outside the config keeps failing, and retrying has not helped."""


class Outage(RunFailed):
    """A store or the Hub is out of reach, and every rank knows it. A restart may find it back."""


class StorageError(OSError):
    """A disk, a store or the Hub has failed, in a way that can pass, for longer than a request waits."""


class Offline(UserError):
    """Something must be fetched from the Hub, and its client is told to stay offline."""


class LeaseLost(UserError):
    """Another job has taken the run over."""

    @classmethod
    def of(cls, run: object) -> "LeaseLost":
        return cls(
            f"Another job has taken over {run}, or it has been moved or deleted, so this one stops without saving."
        )


class RankError(Exception):
    """Another rank failed, and has reported why."""


class Unhealthy(Exception):
    """This rank's machine has failed the check at the start, or has since been caught computing wrongly."""


class Interrupted(Exception):
    """A notice arrived during long work that can be picked up again later."""


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence that suggests the candidate nearest to a misspelt word, or nothing."""
    nearest = difflib.get_close_matches(word, list(candidates), n=1)
    if nearest:
        return f" Did you mean {nearest[0]}?"
    return ""


def without_secrets(value: Any) -> Any:
    """Star out the credentials of any URL in a text, or in nested settings."""
    if isinstance(value, dict):
        return {key: without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(inner) for inner in value]
    if isinstance(value, str) and "://" in value:
        if _WHOLE_URL.match(value) and "\n" not in value and ": " not in value:  # so spaces are part of it
            value = _WHOLE_QUERY.sub(r"\1***", _WHOLE_USER_INFO.sub("://***@", value, 1))
        return _QUERY.sub(r"\1***", _USER_INFO.sub("***@", value))
    return value


def summarise(error: BaseException) -> str:
    """A library's error as one line, for quoting inside one of ours."""
    text = " ".join(without_secrets(str(error)).split()) or type(error).__name__
    if len(text) <= 300:
        return text
    return text[:297] + "..."


def describe(error: OSError) -> str:
    """Word an error of the operating system or a store as a sentence."""
    if error.strerror and error.filename:
        return f"Cannot use {without_secrets(str(error.filename))}: {error.strerror}."
    return without_secrets(error.strerror or str(error)).rstrip(".") + "."


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """The first few of many names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def json_problem(error: json.JSONDecodeError) -> str:
    """What is wrong with some JSON, quoting the place."""
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos : error.pos + 20]
    if before.endswith(",") and rest[:1] in ("]", "}"):
        return f"not valid JSON: a comma before {rest[0]}"
    return f"not valid JSON: {error.msg} at column {error.colno}, which holds {repr(rest) if rest else 'nothing'}"
