"""What an optimizer is. It updates flat ranges of parameters, and knows nothing of engines or checkpoints."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from unbroken.config.schema import OptimizerConfig
from unbroken.optim.matrices import WholeMatrices


@dataclass(frozen=True)
class ParameterGroup:
    """Flat fp32 ranges that share a rate and a weight decay. The lists have an entry for each range that is not empty.

    Attributes:
        gradients: The rule may overwrite them.
        state: The optimizer's own tensors, by kind. Each is like its weight, and starts at zero.
        steps: Scalars that count the updates so far. A rule that needs them raises them.
        grad_scale: A scalar that the gradients must first be divided by, or None.
        skip: A scalar that is 1 if nothing may change, or None. Only a rule that is `fused` gets these two.
        matrices: How the ranges join into matrices, for a rule that `needs_whole_matrices`.
        same_bits: Whether such a rule's results must not depend on where ranges end, or on what else a rank holds.
    """

    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    state: dict[str, list[torch.Tensor]]
    steps: list[torch.Tensor]
    lr: float
    weight_decay: float
    grad_scale: torch.Tensor | None = None
    skip: torch.Tensor | None = None
    matrices: WholeMatrices | None = None
    same_bits: bool = False


class UpdateRule(ABC):
    """An optimizer's arithmetic.

    Attributes:
        state_kinds: The tensors that it keeps for each parameter. Checkpoints store them under these names.
        fused: Whether it unscales and skips on the device, so that the host need not wait for the gradient's norm.
        needs_whole_matrices: Whether it takes only the blocks' matrices, and leaves all else to `for_the_rest`.
    """

    state_kinds: tuple[str, ...]
    fused = False
    needs_whole_matrices = False

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config

    def for_the_rest(self) -> "UpdateRule":
        """Return the rule for the parameters that are not matrices of the blocks."""
        return self

    @abstractmethod
    def update(self, group: ParameterGroup) -> None:
        """Change the group's weights and state in place. Every rank calls this, even with no range."""
