"""What a run minimises. Each objective is a short module over the scorer.

The names here are all that an objective of your own needs.
"""

from unbroken.data.batches import MicroBatch
from unbroken.data.example import Example
from unbroken.data.pack import Sequence, completions, next_tokens
from unbroken.objectives.base import MAIN, Context, Job, Objective, Sum, Terms
from unbroken.objectives.choose import objective_class

__all__ = [
    "MAIN",
    "Context",
    "Example",
    "Job",
    "MicroBatch",
    "Objective",
    "Sequence",
    "Sum",
    "Terms",
    "completions",
    "next_tokens",
    "objective_class",
]
