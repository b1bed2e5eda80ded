"""Muon (Jordan et al., 2024) for the blocks' matrices, and AdamW for the rest.

Its update is scaled to the size of AdamW's, as in "Muon is Scalable for LLM Training" (Liu et al., 2025), so the two
share one rate and one weight decay.

A matrix that the model holds fused, such as an expert's gate and up projections, counts as one.
"""

import math

import torch

from unbroken.optim.adamw import AdamW
from unbroken.optim.rule import ParameterGroup, UpdateRule

# The polynomial a·s + b·s³ + c·s⁵, which in five rounds takes nearly every singular value s to about one.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
# The root mean square of a typical update of AdamW's.
_ADAMW_RMS = 0.2


class Muon(UpdateRule):
    state_kinds = ("momentum",)
    needs_whole_matrices = True

    def for_the_rest(self) -> UpdateRule:
        return AdamW(self.config)

    def update(self, group: ParameterGroup) -> None:
        assert group.matrices is not None
        if group.same_bits:
            self._update_with_the_same_bits(group)
            return
        beta = self.config.momentum
        for gradient, momentum in zip(group.gradients, group.state["momentum"], strict=True):
            momentum.lerp_(gradient, 1 - beta)
            gradient.lerp_(momentum, beta)  # Nesterov's look ahead
        group.matrices.replace(group.gradients, orthogonalise)
        for weight, direction in zip(group.weights, group.gradients, strict=True):
            weight.mul_(1 - group.lr * group.weight_decay).sub_(direction, alpha=group.lr)

    def _update_with_the_same_bits(self, group: ParameterGroup) -> None:
        """Round after each product and each sum. A CPU fuses the two in most of a range, but not at its end."""
        assert group.matrices is not None
        beta = self.config.momentum
        for gradient, momentum in zip(group.gradients, group.state["momentum"], strict=True):
            gradient.mul_(1 - beta)
            momentum.mul_(beta).add_(gradient)
            gradient.add_(momentum * beta)
        group.matrices.replace(group.gradients, _orthogonalise_one_by_one)
        for weight, direction in zip(group.weights, group.gradients, strict=True):
            weight.mul_(1 - group.lr * group.weight_decay).sub_(direction.mul_(group.lr))


def _orthogonalise_one_by_one(matrices: torch.Tensor) -> torch.Tensor:
    """A batched product's kernel, and so its rounding, goes by the size of the batch and by where a matrix starts."""
    for matrix in matrices.split(1):
        matrix.copy_(orthogonalise(matrix.clone()))
    return matrices


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Bring each of [count, rows, columns] near its orthogonal factor by Newton-Schulz, at the size of AdamW's step."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    # `norm` would add in sequence on a CPU, and lose digits.
    norms = x.float().square().sum((1, 2), keepdim=True).sqrt()
    x = x / norms.clamp(min=1e-12).to(x.dtype)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, polynomial, x, beta=_A)
    x *= _ADAMW_RMS * math.sqrt(x.shape[2])
    return x.mT if is_tall else x
