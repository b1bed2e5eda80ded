"""Calls a library that reads or writes a folder by itself, without letting it take an I/O error for a missing file."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from unittest.mock import patch

from unbroken.storage.retries import can_pass, is_a_failed_transfer, persistently

R = TypeVar("R")

_ONE_AT_A_TIME = threading.RLock()


def strictly(call: Callable[[], R], where: object) -> R:
    """Repeat the call after any I/O error, even one that `os.path.isfile` has swallowed. Its other errors are its own.

    transformers would otherwise load a tokenizer without its chat template, or blame the folder.
    """

    def watched() -> tuple[Any, Exception | None]:
        caller = threading.get_ident()
        swallowed: list[OSError] = []

        def stat(*arguments: Any, **options: Any) -> os.stat_result:
            try:
                return real_stat(*arguments, **options)
            except OSError as error:
                if threading.get_ident() == caller and can_pass(error):
                    swallowed.append(error)
                raise

        result = None
        failure = None
        with _ONE_AT_A_TIME:
            real_stat = os.stat
            try:
                with patch.object(os, "stat", stat):
                    result = call()
            except Exception as error:
                failure = error
        if swallowed:
            raise swallowed[0]
        if failure and is_a_failed_transfer(failure):
            raise failure
        return result, failure

    result, failure = persistently(watched, where)
    if failure:
        raise failure
    return result
