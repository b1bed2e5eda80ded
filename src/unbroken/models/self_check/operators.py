"""Checks the attention and grouped-product kernels by themselves, on cases that a model's pack does not bring."""

from dataclasses import replace

import torch

from unbroken.models import attention
from unbroken.models.fast import grouped
from unbroken.models.self_check.compare import Tensors, disagreement

# Uneven, with empty groups first, last and in between, and others on both sides of a kernel's tile of 128 rows.
_GROUP_SIZES = (0, 1, 131, 0, 7, 64, 300, 0)


def attention_reason(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this attention kernel cannot be used, or None if it is right for every kind of call that it takes."""
    layout = attention.Layout.of((9, 5, 7, 12), (None, 0, 0, None), device, (kernel,))
    generator = torch.Generator().manual_seed(0)
    shapes = ((33, 4, 64), (33, 2, 64), (33, 2, 48))
    inputs = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    query, key, value = inputs
    grad_output = torch.randn((33, 4, 48), generator=generator).to(device, dtype)

    def results(output: torch.Tensor) -> Tensors:
        gradients = torch.autograd.grad(output, [*inputs, sinks], grad_output, materialize_grads=True)
        names = ("values", "queries", "keys", "attended values", "sinks")
        return dict(zip(names, (output.detach(), *gradients), strict=True))

    rules = [attention.Rule(causal, 0.2, window) for causal in (True, False) for window in (None, 6)]
    rules += [attention.Rule(True, 0.2, softcap=1.0), attention.Rule(False, 0.2, dropout=0.3)]
    sinks = torch.randn(4, generator=generator).to(device, dtype).requires_grad_()
    for rule, sunk in [*((rule, None) for rule in rules), (rules[1], sinks)]:
        if attention.kernels.choose((kernel,), query, value, rule) != kernel:
            continue
        ours = results(attention.attend(query, key, value, layout, rule, kernel, sunk))
        if not rule.dropout:
            reason = disagreement(ours, results(attention.by_span(query, key, value, layout, rule, sunk)), dtype)
        else:
            plain = attention.by_span(query, key, value, layout, replace(rule, dropout=0.0))
            reason = _dropout_reason(ours, plain, value, grad_output)
        if reason:
            return f"{reason} under {rule}"
    return None


def _dropout_reason(ours: Tensors, plain: torch.Tensor, value: torch.Tensor, grad_output: torch.Tensor) -> str | None:
    """The masks are the kernel's own, so check what must hold for any mask."""
    output = ours["values"].float()
    plain = plain.detach().float()
    if (output - plain).norm() < 0.1 * plain.norm() or abs((output * plain).sum() / plain.square().sum() - 1) > 0.15:
        return "its dropout is absent or wrongly scaled"
    # For one mask the output is linear in the values, so these two sums agree only if backward drew the same mask.
    forward = (output * grad_output).sum((0, 2)).view(2, 2).sum(1)
    backward = (ours["attended values"].float() * value.detach()).sum((0, 2))
    if not (forward - backward).norm() < 0.02 * output.norm():
        return "its backward does not repeat its forward's dropout"
    return None


def grouped_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why torch's grouped product cannot be used, or None if it gives the loop's results for each group."""
    generator = torch.Generator().manual_seed(0)
    ends = torch.tensor(_GROUP_SIZES).cumsum(0, dtype=torch.int32)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def results(rows: torch.Tensor, matrices: torch.Tensor, grad_output: torch.Tensor, looped: bool) -> Tensors:
        inputs = (rows.detach().requires_grad_(), matrices.detach().requires_grad_())
        output = grouped.product(*inputs, ends if looped else ends.to(device), looped)
        grad_rows, grad_matrices = torch.autograd.grad(output, inputs, grad_output)
        # Group by group, or an error in a small one would be lost among the others.
        named = {}
        groups = zip(output.detach().split(_GROUP_SIZES), grad_rows.split(_GROUP_SIZES), grad_matrices, strict=True)
        for number, (values, of_rows, of_matrix) in enumerate(groups):
            named[f"values in group {number}"] = values
            named[f"the rows of group {number}"] = of_rows
            named[f"the matrix of group {number}"] = of_matrix
        return named

    # An expert's widths and an adapter's, for which the kernel has different tiles.
    for inputs, outputs in ((256, 192), (256, 8), (8, 256)):
        rows = draw(sum(_GROUP_SIZES), inputs)
        grad_output = draw(sum(_GROUP_SIZES), outputs)
        inputs_first = draw(len(ends), inputs, outputs)
        outputs_first = draw(len(ends), outputs, inputs).mT
        for matrices in (inputs_first, outputs_first):
            ours = results(rows, matrices, grad_output, looped=False)
            if reason := disagreement(ours, results(rows, matrices, grad_output, looped=True), dtype):
                return reason
    return None
