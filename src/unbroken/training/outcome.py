"""How an attempt ends, when it does not raise."""

from enum import IntEnum


class Outcome(IntEnum):
    """The values are the command line's exit codes."""

    FINISHED = 0
    INTERRUPTED = 75
