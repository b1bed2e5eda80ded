"""Starts the ranks, or sees that this process already is one."""

from unbroken.launch.entry import is_rank_zero, leave, start

__all__ = ["is_rank_zero", "leave", "start"]
