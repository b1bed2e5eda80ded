"""What counts as the same result: one tolerance for each precision, and no leak between a pack's examples."""

from dataclasses import replace

import torch

from unbroken.data.load.pack import Pack
from unbroken.models.scorer import Scorer

# Relative errors. Rounding gives about a fifth of these, and a wrong mask or a lost term many times as much.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08, torch.float16: 0.02}
# A gradient that is all but zero, as that of a key's bias, is measured against this share of the largest.
_FLOOR = 0.01
# Rounding differs with a token's neighbours, as when experts take other groups of tokens.
_VALUE_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05, torch.float16: 0.02}
# A gradient has no such excuse, but a kernel may mask with a tiny number rather than zero.
_GRADIENT_TOLERANCE = 1e-7

Tensors = dict[str, torch.Tensor]


def disagreement(ours: Tensors, theirs: Tensors, dtype: torch.dtype) -> str | None:
    """Say where `ours` differs by more than rounding explains. Tensors not named "values..." are gradients."""
    sizes = {name: tensor.norm(dtype=torch.float32).item() for name, tensor in theirs.items()}
    floor = _FLOOR * max((size for name, size in sizes.items() if not name.startswith("values")), default=0.0)
    for name, expected in theirs.items():
        what = f"its {name} differ"
        size = sizes[name]
        if not name.startswith("values"):
            what = f"its gradients of {name} differ"
            size = max(size, floor)
        if name not in ours:
            return f"{what} from the plain ones by being absent"
        error = (ours[name] - expected).norm(dtype=torch.float32).item() / max(size, 1e-30)
        if not error < TOLERANCES[dtype]:
            return f"{what} from the plain ones by {error:.1e}"
    return None


def leak(scorer: Scorer, pack: Pack, dtype: torch.dtype) -> str | None:
    """Say what reaches the last span that has no prefix from the rest of the pack, or return None."""
    span = max(n for n, prefix in enumerate(pack.prefixes) if prefix is None and n not in pack.prefixes)
    inside = torch.zeros_like(pack.tokens[0], dtype=torch.bool)
    inside[sum(pack.lengths[:span]) : sum(pack.lengths[: span + 1])] = True
    own = inside[pack.target_rows]

    probes: list[torch.Tensor] = []

    def add_probe(_module: object, _inputs: object, embedded: torch.Tensor) -> torch.Tensor:
        probes.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + probes[-1]

    with scorer.model.get_input_embeddings().register_forward_hook(add_probe):
        values = scorer(pack).values[own]
    (gradient,) = torch.autograd.grad(values.sum(), probes[0])
    sizes = gradient[0].float().norm(dim=-1)
    if not sizes[~inside].norm() <= _GRADIENT_TOLERANCE * sizes[inside].norm():
        return "gradients leak between its examples"

    others = torch.where(inside, pack.tokens, pack.tokens.roll(1, dims=1))
    changed = scorer(replace(pack, tokens=others)).values[own].detach()
    if not (changed - values).norm() <= _VALUE_TOLERANCES[dtype] * values.norm():
        return "values leak between its examples"
    return None
