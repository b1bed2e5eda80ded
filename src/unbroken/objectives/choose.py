"""Finds the objective that the config names."""

from unbroken.objectives.base import Objective
from unbroken.objectives.causal import Causal


def objective_class(name: str) -> type[Objective]:
    return {"causal": Causal}[name]
