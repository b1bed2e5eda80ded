"""What a run minimises. Each objective is a short module over the scorer.

The names here are all that an objective of your own needs.
"""

import inspect

from unbroken.config.section import import_class
from unbroken.data.example import Example
from unbroken.data.load.batches import MicroBatch
from unbroken.data.load.pack import Sequence, completions, next_tokens
from unbroken.data.values import Class, Number
from unbroken.errors import UserError
from unbroken.models.fast.divergence import Divergence
from unbroken.objectives.base import MAIN, Context, Job, Objective, Sum, Terms
from unbroken.objectives.causal import Causal
from unbroken.objectives.classify import Classify
from unbroken.objectives.distill import Distill
from unbroken.objectives.dpo import Dpo
from unbroken.objectives.kto import Kto
from unbroken.objectives.mlm import Mlm
from unbroken.objectives.reference_free import Orpo, Simpo
from unbroken.objectives.reward import Reward

_BUILT_IN: dict[str, type[Objective]] = {
    "causal": Causal,
    "mlm": Mlm,
    "dpo": Dpo,
    "kto": Kto,
    "orpo": Orpo,
    "simpo": Simpo,
    "distill": Distill,
    "reward": Reward,
    "classify": Classify,
}


def objective_class(name: str) -> type[Objective]:
    """A built-in objective, or the class at `package.module:Class`, which may lie in the working directory."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    found = import_class(name, "objective.name")
    if not (inspect.isclass(found) and issubclass(found, Objective)):
        raise UserError(f"objective.name: {name} is not a subclass of unbroken.objectives.Objective.")
    if inspect.isabstract(found) or not hasattr(found, "kind"):
        raise UserError(f"objective.name: {name} must define kind, views and terms.")
    if found.uses_reference and (found.uses_teacher or found.head):
        raise UserError(f"objective.name: {name} has a reference, and so can have neither a teacher nor a head.")
    if found.uses_teacher and (found.head or found.kind == "masked"):
        raise UserError(f"objective.name: {name} has a teacher, and so must predict next tokens.")
    if found.kind == "texts" and not found.head:
        raise UserError(f"objective.name: {name} takes whole texts, and so must have a head.")
    return found


__all__ = [
    "MAIN",
    "Class",
    "Context",
    "Divergence",
    "Example",
    "Job",
    "MicroBatch",
    "Number",
    "Objective",
    "Sequence",
    "Sum",
    "Terms",
    "completions",
    "next_tokens",
    "objective_class",
]
