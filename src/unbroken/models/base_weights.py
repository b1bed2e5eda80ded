"""Where the weights of the model without its adapter come from: a warm start, the saved model, or the seed."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from unbroken.config.schema import ModelConfig
from unbroken.errors import UserError
from unbroken.models.bitsandbytes_format import SavedModelFiles
from unbroken.models.pretrained import PretrainedWeights
from unbroken.models.scratch import ScratchWeights
from unbroken.models.skeleton import Architecture, aliases, vocabulary_tensors
from unbroken.models.vocabulary import ResizedWeights
from unbroken.shards import WEIGHT, TensorSource

log = logging.getLogger(__name__)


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
        if self.config.init == "pretrained" and self._saved.has(name):
            return self._resized.read(name, start, stop)
        return self._fresh.read(name, start, stop)

    def check(self) -> None:
        """Refuse files that do not fit the model, unless the user allows it; say what is not used."""
        if self._warm and str(found := self._warm.mismatches()):
            self._mismatch("model.weights", self.config.weights, str(found))
        if self.config.init == "pretrained" and (not self._warm or self._warm.mismatches().incomplete):
            if (found := self._saved.mismatches()).incomplete:
                self._mismatch(self.key, self.folder, str(found))
            elif found.unexpected:
                log.info("%s has tensors that this model does not use (%s).", self.key, found)

    def saved_in_nf4(self) -> set[str]:
        """Return the tensors that the saved model has in 4 bits."""
        states = self._files.states
        return {name for name in self._saved.shapes if all(key in states for key in self._saved.keys_of(name))}

    def _mismatch(self, key: str, path: object, report: str) -> None:
        if not self.config.allow_mismatch:
            raise UserError(
                f"{key}: the weights in {path} do not fit the model: {report}. "
                "To load those that do, set model.allow_mismatch: true."
            )
        log.warning("%s: loading only the weights that fit (%s).", key, report)

    @cached_property
    def _tied(self) -> dict[str, str]:
        return aliases(self.architecture.skeleton())

    @cached_property
    def _warm(self) -> PretrainedWeights | None:
        if not self.config.weights:
            return None
        model = self.architecture.skeleton()
        return PretrainedWeights(model, SavedModelFiles(Path(self.config.weights).expanduser(), model))

    @cached_property
    def _files(self) -> SavedModelFiles:
        return SavedModelFiles(self.folder, self.saved_as.skeleton())

    @cached_property
    def _saved(self) -> PretrainedWeights:
        return PretrainedWeights(self.saved_as.skeleton(), self._files)

    @cached_property
    def _resized(self) -> TensorSource:
        if self.origins is None:
            return self._saved
        names = vocabulary_tensors(self.saved_as.skeleton()) & vocabulary_tensors(self.architecture.skeleton())
        shapes = {name: self._saved.shapes.get(name, ()) for name in names}
        return ResizedWeights(self._saved, shapes, self.origins)

    @cached_property
    def _fresh(self) -> ScratchWeights:
        return ScratchWeights(self.architecture, self.seed)
