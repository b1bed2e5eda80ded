"""What an optimizer is. It updates flat ranges of parameters, and knows nothing of engines or checkpoints."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from unbroken.config.schema import OptimizerConfig

_BIAS_OR_NORM = re.compile(r"bias|norm[^.]*\.[^.]+$", re.IGNORECASE)


@dataclass(frozen=True)
class ParameterGroup:
    """Flat fp32 ranges that share a weight decay. The lists have an entry for each range.

    Attributes:
        state: The optimizer's own tensors, by kind. Each is like its weight, and starts at zero.
        steps: Scalars that count the updates so far. The rule raises them.
        grad_scale: A scalar that the gradients must first be divided by, or None.
        skip: A scalar that is 1 if nothing may change, or None. Reading it on the host would stall a GPU.
    """

    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    state: dict[str, list[torch.Tensor]]
    steps: list[torch.Tensor]
    lr: float
    weight_decay: float
    grad_scale: torch.Tensor | None = None
    skip: torch.Tensor | None = None


class UpdateRule(ABC):
    """An optimizer's arithmetic.

    `state_kinds` names the tensors that it keeps for each parameter. Checkpoints store them under those names.
    """

    state_kinds: ClassVar[tuple[str, ...]]

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config

    @abstractmethod
    def update(self, group: ParameterGroup) -> None:
        """Change the group's weights and state in place."""


def decays(name: str, shape: tuple[int, ...], unused: frozenset[str] = frozenset()) -> bool:
    """Return False for biases, norms and what is `unused`. A vector is a bias or a norm, whatever it is called."""
    return len(shape) > 1 and not _BIAS_OR_NORM.search(name) and name not in unused
