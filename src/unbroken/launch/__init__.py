"""Starts the ranks, or sees that this process already is one."""

from unbroken.launch.entry import speaks, start, train

__all__ = ["speaks", "start", "train"]
