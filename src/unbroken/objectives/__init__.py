"""What a run minimises. Each objective is a short module over the scorer."""

from unbroken.objectives.base import MAIN, Context, Objective, Sum, Terms
from unbroken.objectives.choose import objective_class

__all__ = ["MAIN", "Context", "Objective", "Sum", "Terms", "objective_class"]
