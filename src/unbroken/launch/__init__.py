"""Starts the ranks, or sees that this process already is one."""

from unbroken.launch.entry import leave, speaks, start, train

__all__ = ["leave", "speaks", "start", "train"]
