"""Fresh weights from the architecture's own initialisation, one module at a time and the same on any layout."""

import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.errors import UserError
from unbroken.models import transformers_internals
from unbroken.models.skeleton import Architecture
from unbroken.seeds import derive_seed
from unbroken.shards import WEIGHT


class ScratchWeights:
    """A `TensorSource` that initialises whichever module is asked for, on a skeleton of its own."""

    def __init__(self, architecture: Architecture, seed: int) -> None:
        self._model = architecture.skeleton()
        self._buffers = dict(self._model.named_buffers())
        self._seed = seed
        self._latest: dict[str, torch.Tensor] = {}

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        if name in self._buffers:
            return self._buffers[name].flatten()[start:stop]
        if name not in self._latest:
            self._latest.clear()
            self._latest = self._initialise(name.rpartition(".")[0])
        if (values := self._latest[name].flatten()[start:stop]).isnan().any():
            raise UserError(f"{type(self._model).__name__} does not say how to initialise {name}; start from weights.")
        return values

    @torch.no_grad()
    def _initialise(self, path: str) -> dict[str, torch.Tensor]:
        module = self._model.get_submodule(path)
        empty = dict(module.named_parameters(recurse=False))
        real = {name: nn.Parameter(torch.full(meta.shape, torch.nan), False) for name, meta in empty.items()}
        for name, parameter in real.items():
            setattr(module, name, parameter)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._seed, "init", path))
            self._apply_initialisers(path)
            if any(p.isnan().any() for p in real.values()) and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # the architecture leaves this to torch's default
                self._apply_initialisers(path)
        values = {f"{path}.{name}".lstrip("."): getattr(module, name).data for name in real}
        for name, parameter in empty.items():
            setattr(module, name, parameter)
        return values

    def _apply_initialisers(self, path: str) -> None:
        """Apply the initialisers of a module and of its ancestors.

        They run inside out, as in transformers: a parent may overwrite its children, as GPT-2 rescales its projections.
        """
        parts = path.split(".") if path else []
        lineage = [self._model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
        for depth, module in enumerate(lineage):
            owner = next(ancestor for ancestor in lineage[depth:] if isinstance(ancestor, PreTrainedModel))
            transformers_internals.initialise(owner, module)
