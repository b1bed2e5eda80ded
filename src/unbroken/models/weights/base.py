"""Where the weights of the model without its adapter come from."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.config.schema import ModelConfig
from unbroken.errors import UserError
from unbroken.models import transformers_internals
from unbroken.models.build.files import head_of
from unbroken.models.build.head import MULTI_LABEL, is_part_of_the_head, output_layer
from unbroken.models.build.meta_model import Architecture, aliases, vocabulary_tensors
from unbroken.models.build.vocabulary import ResizedWeights
from unbroken.models.nf4.formats import SavedModelFiles
from unbroken.models.weights.pretrained import Mismatches, PretrainedWeights
from unbroken.seeds import derive_seed
from unbroken.shards import WEIGHT, TensorSource

log = logging.getLogger(__name__)


# Fresh weights from the architecture's own initialisation, one module at a time and the same on any layout.


class ScratchWeights:
    """A `TensorSource` that initialises whichever module is asked for, on a meta model of its own."""

    def __init__(self, architecture: Architecture, seed: int) -> None:
        self._model = architecture.meta_model()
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


# Where the weights of the model without its adapter come from: a warm start, the saved model, or the seed.


@dataclass
class BaseWeights:
    """A `TensorSource` that takes each tensor from the first of the three that has it.

    Attributes:
        saved_as: The architecture of the files in `folder`.
        architecture: The same, with the run's vocabulary, whose rows come from `origins` (see `Vocabulary`).
        key: The config key that names `folder`.
    """

    config: ModelConfig
    folder: Path
    saved_as: Architecture
    architecture: Architecture
    origins: torch.Tensor | None
    seed: int
    key: str

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        name = self._tied.get(name, name)  # an adapter may have untied what the files tie
        if self._warm and self._warm.has(name):
            return self._warm.read(name, start, stop)
        if self.config.init == "pretrained" and self._saved.has(name) and name not in self._of_another_head:
            return self._resized.read(name, start, stop)
        return self._fresh.read(name, start, stop)

    def check(self) -> None:
        """Refuse files that do not fit the model, unless the user allows it; say what is not used."""
        if self._warm and str(found := self._warm.mismatches()):
            self._mismatch("model.weights", self.config.weights, str(found))
        if self.config.init == "pretrained" and (not self._warm or self._warm.mismatches().incomplete):
            found = self._saved.mismatches()
            if self.saved_as.has_a_head and not head_of(self.folder):  # the head is to be a new one
                model = self.saved_as.meta_model()
                found = Mismatches(
                    [name for name in found.missing if not is_part_of_the_head(model, name)], [], found.misshapen
                )
            if found.incomplete and self._has_debertas_other_head():
                raise UserError(
                    f"{self.key}: {self.folder} holds the newer of DeBERTa's two heads, and its config does not say "
                    "so. Set model.overrides.legacy: false."
                )
            if found.incomplete:
                self._mismatch(self.key, self.folder, str(found))
            elif found.unexpected:
                log.info("%s has tensors that this model does not use (%s).", self.key, found)

    def saved_in_nf4(self) -> set[str]:
        """Return the tensors that the saved model has in 4 bits."""
        states = self._files.states
        return {name for name in self._saved.shapes if all(key in states for key in self._saved.keys_of(name))}

    def is_scaled(self) -> bool:
        """Return whether the saved model is in FP8 or MXFP4."""
        return bool(self._files.scaled)

    def _has_debertas_other_head(self) -> bool:
        is_legacy = getattr(self.saved_as.config, "legacy", False) and not self.config.allow_mismatch
        return is_legacy and any(key.startswith("lm_predictions.") for key in self._files.shapes)

    def _mismatch(self, key: str, path: object, report: str) -> None:
        if not self.config.allow_mismatch:
            raise UserError(
                f"{key}: the weights in {path} do not fit the model: {report}. "
                "To load those that do, and start the others from random values, set model.allow_mismatch: true."
            )
        log.warning("%s: loading only the weights that fit (%s).", key, report)

    @cached_property
    def _of_another_head(self) -> set[str]:
        """The output layer's tensors, if the saved one is for other classes, even just as many."""
        saved = head_of(self.folder)
        if not (saved and self.saved_as.has_a_head and self.config.allow_mismatch):
            return set()
        config = self.saved_as.config
        if saved.can_be_called(tuple(config.id2label.values())) and saved.problem_type != MULTI_LABEL:
            return set()
        model = self.saved_as.meta_model()
        own = set(output_layer(model).parameters())
        return {name for name, parameter in model.named_parameters() if parameter in own}

    @cached_property
    def _tied(self) -> dict[str, str]:
        return aliases(self.architecture.meta_model())

    @cached_property
    def _warm(self) -> PretrainedWeights | None:
        if not self.config.weights:
            return None
        model = self.architecture.meta_model()
        return PretrainedWeights(model, SavedModelFiles(Path(self.config.weights).expanduser(), model))

    @cached_property
    def _files(self) -> SavedModelFiles:
        return SavedModelFiles(self.folder, self.saved_as.meta_model())

    @cached_property
    def _saved(self) -> PretrainedWeights:
        return PretrainedWeights(self.saved_as.meta_model(), self._files)

    @cached_property
    def _resized(self) -> TensorSource:
        if self.origins is None:
            return self._saved
        names = vocabulary_tensors(self.saved_as.meta_model()) & vocabulary_tensors(self.architecture.meta_model())
        shapes = {name: self._saved.shapes.get(name, ()) for name in names}
        return ResizedWeights(self._saved, shapes, self.origins)

    @cached_property
    def _fresh(self) -> ScratchWeights:
        return ScratchWeights(self.architecture, self.seed)
