"""Makes an elementwise rule give each element the same bits on a CPU, wherever in a range it lies.

torch's CPU kernels take whole vectors with fused multiply-adds, and what is left over with other instructions, which
round otherwise. So each range is cut at its last whole vector, and the rest is padded to one.
"""

from dataclasses import replace

import torch

from unbroken.optim.rule import ParameterGroup, UpdateRule

# A multiple of what any CPU's kernels take at a time.
_VECTOR = 128


class Aligned(UpdateRule):
    def __init__(self, rule: UpdateRule) -> None:
        super().__init__(rule.config)
        self._rule = rule
        self.state_kinds = rule.state_kinds
        self.fused = rule.fused

    def update(self, group: ParameterGroup) -> None:
        weights = _Cut(group.weights)
        state = {kind: _Cut(ranges) for kind, ranges in group.state.items()}
        steps = [group.steps[owner].clone() for owner in weights.owners]
        cut = replace(
            group,
            weights=weights.pieces,
            gradients=_Cut(group.gradients).pieces,
            state={kind: each.pieces for kind, each in state.items()},
            steps=steps,
        )
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # several would cut a range again, anywhere
        try:
            self._rule.update(cut)
        finally:
            torch.set_num_threads(threads)
        for each in (weights, *state.values()):
            each.write_back()
        for owner, count in zip(weights.owners, steps, strict=True):
            group.steps[owner].copy_(count)


class _Cut:
    """Ranges as `pieces` of whole vectors. `owners` says which range each piece is of."""

    def __init__(self, ranges: list[torch.Tensor]) -> None:
        self.pieces: list[torch.Tensor] = []
        self.owners: list[int] = []
        self._padded: list[tuple[torch.Tensor, torch.Tensor]] = []
        for owner, values in enumerate(ranges):
            body, rest = values.tensor_split([len(values) - len(values) % _VECTOR])
            if len(body):
                self.pieces.append(body)
                self.owners.append(owner)
            if len(rest):
                padded = torch.cat([rest, rest[-1:].expand(_VECTOR - len(rest))])
                self._padded.append((rest, padded))
                self.pieces.append(padded)
                self.owners.append(owner)

    def write_back(self) -> None:
        for rest, padded in self._padded:
            rest.copy_(padded[: len(rest)])
