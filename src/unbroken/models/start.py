"""The model that a run starts from: its tokenizer, its architecture, what trains, and its first weights."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from unbroken.config.schema import ModelConfig
from unbroken.distributed import World
from unbroken.errors import UserError
from unbroken.models.base_weights import BaseWeights
from unbroken.models.files import has_tokenizer, read_config, read_tokenizer
from unbroken.models.recipe import Recipe
from unbroken.models.skeleton import Architecture, vocabulary_tensors
from unbroken.models.tensor_files import TensorFiles
from unbroken.models.transforms import transform
from unbroken.models.vocabulary import Vocabulary, compare_vocabularies, give_chat_template
from unbroken.models.write import write_companions, write_model
from unbroken.shards import TensorSource
from unbroken.storage import Draft, strictly

if TYPE_CHECKING:
    from unbroken.models.adaptation import Adaptation

log = logging.getLogger(__name__)

BUFFERS = "buffers.safetensors"


@dataclass
class StartingModel:
    """The model that a run starts from. Each part is worked out when it is first asked for.

    Attributes:
        conversations: Whether the data needs a chat template.
        key: The config key that names `folder`, for errors.
        has_only_buffers: Whether `folder` holds no parameters, because a checkpoint has them all.
    """

    config: ModelConfig
    folder: Path
    tokenizer_folder: Path
    adapter_folder: Path | None
    masked: bool
    conversations: bool
    seed: int
    key: str = "model.path"
    has_only_buffers: bool = False

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        key = "model.tokenizer" if self.config.tokenizer else "model.path"
        tokenizer = read_tokenizer(self.tokenizer_folder, key, self.config.trust_remote_code)
        give_chat_template(tokenizer, self.config.chat_template, needed=self.conversations)
        return tokenizer

    @property
    def supplied_template(self) -> str | None:
        """The text of the chat template that the config gives, as text or as a file."""
        if self.config.chat_template in (None, "chatml"):
            return None
        return self.tokenizer.chat_template

    @cached_property
    def saved_as(self) -> Architecture:
        config = read_config(self.folder, self.key, self.config.overrides, self.config.trust_remote_code)
        return Architecture(config, self.masked, self.config.trust_remote_code)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        own = None
        if has_tokenizer(self.folder):
            own = read_tokenizer(self.folder, self.key, self.config.trust_remote_code)
        rows = self.saved_as.config.get_text_config().vocab_size
        vocabulary = compare_vocabularies(self.tokenizer, own, rows)
        if "vocab_size" not in self.config.overrides:
            return vocabulary
        if rows <= max(self.tokenizer.get_vocab().values()):
            raise UserError(f"model.overrides.vocab_size: the tokenizer needs {len(self.tokenizer)}. Leave it out.")
        return Vocabulary(rows, None, vocabulary.has_new_tokens, vocabulary.token_ids)

    @cached_property
    def architecture(self) -> Architecture:
        """The architecture with the run's vocabulary, and without an adapter."""
        return self.saved_as.changed(vocab_size=self.vocabulary.size, **self.vocabulary.token_ids)

    @cached_property
    def adaptation(self) -> "Adaptation | None":
        if not (self.config.lora or self.adapter_folder):
            return None
        from unbroken.models.adaptation import Adaptation  # peft takes seconds to import

        # The adapter must carry embeddings that differ from the base's, so they may as well train.
        changed = self.vocabulary.has_new_tokens or self.vocabulary.origins is not None
        return Adaptation(self.architecture, self.config.lora, self.adapter_folder, train_vocabulary=changed)

    def skeleton(self) -> PreTrainedModel:
        """The model as it trains, with `requires_grad` set."""
        architecture = self.adaptation.architecture if self.adaptation else self.architecture
        return transform(architecture.skeleton(), Recipe(self.config, self.adaptation))

    def has_dropout(self) -> bool:
        """Whether training draws random numbers, which differ with the layout."""
        rates = [
            v for name, v in self.architecture.config.get_text_config().to_dict().items() if "attention_drop" in name
        ]
        return any(rates) or any(isinstance(m, torch.nn.Dropout) and m.p > 0 for m in self.skeleton().modules())

    def base_weights(self) -> BaseWeights:
        origins = self.vocabulary.origins
        return BaseWeights(self.config, self.folder, self.saved_as, self.architecture, origins, self.seed, self.key)

    def weights(self) -> TensorSource:
        if self.has_only_buffers:
            return TensorFiles(self.folder / BUFFERS)
        base = self.base_weights()
        if self.adaptation:
            return self.adaptation.weights(base, self.seed)
        return base

    def check(self) -> None:
        """Raise for whatever would go wrong in building and filling the model, and say what will change."""
        model = self.skeleton()
        if self.has_only_buffers:
            return
        rows = self.saved_as.config.get_text_config().vocab_size
        self.base_weights().check()
        self.weights()
        if self.vocabulary.size != rows:
            log.info(
                "%s: the embeddings go from %d to %d rows, for the tokenizer", self.key, rows, self.vocabulary.size
            )
        base = self.adaptation.made_for if self.adaptation else None
        if base and base != self.config.path and Path(base).resolve() != self.folder.resolve():
            log.warning("model.adapter was made for %s, but model.path is %s.", base, self.config.path)
        frozen = not all(model.get_parameter(name).requires_grad for name in vocabulary_tensors(model))
        if self.vocabulary.has_new_tokens and frozen:
            log.warning("The tokenizer has new tokens, but their embeddings are frozen and will not be learnt.")

    def write_merged(self, weights: TensorSource, folder: Draft, dtype: torch.dtype, world: World) -> None:
        """Write the model with these weights for plain `from_pretrained`, any adapter folded in."""
        whole = self.adaptation.merged(weights) if self.adaptation else (self.architecture, weights)
        self._write_whole(*whole, folder, dtype, world)

    def write_base(self, folder: Draft, dtype: torch.dtype, world: World) -> None:
        """Write the model that the adapter sits on."""
        self._write_whole(self.architecture, self.base_weights(), folder, dtype, world)

    def write_tokenizer(self, folder: Draft) -> None:
        strictly(lambda: self.tokenizer.save_pretrained(folder.path), folder.path)

    def _write_whole(
        self, architecture: Architecture, weights: TensorSource, folder: Draft, dtype: torch.dtype, world: World
    ) -> None:
        model = architecture.skeleton()
        write_model(model, weights, folder, dtype, world.rank, world.size)
        if world.is_leader:
            write_companions(model, self.folder, folder.path, self.vocabulary.token_ids)
            self.write_tokenizer(folder)
