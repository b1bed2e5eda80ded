"""The model that a run starts from: its architecture, its tokenizer and its first weights."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from unbroken.config.schema import ModelConfig
from unbroken.errors import UserError
from unbroken.models.files import read_config, read_tokenizer
from unbroken.models.pretrained import PretrainedWeights
from unbroken.models.scratch import ScratchWeights
from unbroken.models.skeleton import Architecture
from unbroken.models.tensor_files import TensorFiles
from unbroken.shards import TensorSource

log = logging.getLogger(__name__)


@dataclass
class StartingModel:
    config: ModelConfig
    folder: Path
    tokenizer_folder: Path
    masked: bool
    seed: int

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        key = "model.tokenizer" if self.config.tokenizer else "model.path"
        return read_tokenizer(self.tokenizer_folder, key, self.config.trust_remote_code)

    @cached_property
    def architecture(self) -> Architecture:
        config = read_config(self.folder, "model.path", self.config.overrides, self.config.trust_remote_code)
        return Architecture(config, self.masked, self.config.trust_remote_code)

    def skeleton(self) -> PreTrainedModel:
        return self.architecture.skeleton()

    def weights(self) -> TensorSource:
        if self.config.init == "scratch":
            return ScratchWeights(self.architecture, self.seed)
        return PretrainedWeights(self.architecture.skeleton(), TensorFiles(self.folder))

    def check_weights(self) -> None:
        if self.config.init == "scratch":
            return
        found = PretrainedWeights(self.architecture.skeleton(), TensorFiles(self.folder)).mismatches()
        if found.missing or found.misshapen:
            raise UserError(f"model.path: the weights in {self.folder} do not fit the model: {found}.")
        if found.unexpected:
            log.info("Not using some of the model's saved tensors (%s).", found)
