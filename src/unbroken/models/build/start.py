"""The model that a run starts from: its tokenizer, its architecture, what trains, and its first weights."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from unbroken.config.schema import ModelConfig
from unbroken.data.chat import Stops, stops_of
from unbroken.data.load.pack import Pooling
from unbroken.errors import UserError, some_of
from unbroken.models.build.files import head_of, read_config
from unbroken.models.build.freeze import freeze, keep_only_the_text, text_only_names
from unbroken.models.build.head import Head
from unbroken.models.build.meta_model import PER_LAYER_VOCABULARY, Architecture, has_dropout
from unbroken.models.build.tokenizer_files import (
    TEKKEN,
    has_tokenizer,
    read_tokenizer,
    what_it_loses,
)
from unbroken.models.build.vocabulary import (
    CHATML,
    Vocabulary,
    add_special_tokens,
    compare_vocabularies,
    give_chat_template,
    has_untrained_rows,
    saved_eos_ids,
)
from unbroken.models.lora.names import base_name
from unbroken.models.nf4 import quantized
from unbroken.models.nf4.formats import MERGED_INTO_NF4, RoundedWeights, SavedModelFiles, is_published_in_nf4
from unbroken.models.nf4.quantized import Quantized, quantized_weights
from unbroken.models.weights.base import BaseWeights
from unbroken.models.weights.pretrained import PretrainedWeights
from unbroken.models.weights.tensor_files import TensorFiles
from unbroken.models.weights.unexpected import UnexpectedKeys
from unbroken.shards import TensorSource

if TYPE_CHECKING:
    from unbroken.models.lora.adapter import Adaptation

log = logging.getLogger(__name__)

BUFFERS = "buffers.safetensors"
# The version of the rules by which a config becomes a model. A run keeps the one that it began with. Version 1 took a
# multimodal checkpoint as `AutoModelForCausalLM` does, towers and all, and let an override of RoPE reset the rest.
BUILDING = 2
# The key of tokenizer_config.json under which an export lists them, so that a later stage reads its data alike.
TOKENS_IN_TEXT = "tokens_in_text"


@dataclass
class StartingModel:
    """The model that a run starts from. Each part is worked out when it is first asked for.

    Attributes:
        conversations: Whether the data needs a chat template.
        key: The config key that names `folder`, for errors.
        has_only_buffers: Whether `folder` lacks the parameters that train, because a checkpoint has them all.
        trains_vocabulary: Whether the embeddings and the head train beside an adapter, even with no new token.
        extends_template: Whether the data needed more than the chat template has a place for.
        head: What scores whole sequences, in the place of the language model's head.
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
    trains_vocabulary: bool = False
    building: int = BUILDING
    extends_template: bool = False
    head: Head | None = None

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self.shipped_tokenizer()
        give_chat_template(tokenizer, self.config.chat_template, needed=self.conversations)
        add_special_tokens(tokenizer, self.config.special_tokens, self.config.eos_token)
        return tokenizer

    def shipped_tokenizer(self) -> PreTrainedTokenizerBase:
        return read_tokenizer(self.tokenizer_folder, self._tokenizer_key, self.config.trust_remote_code)

    @property
    def _tokenizer_key(self) -> str:
        return "model.tokenizer" if self.config.tokenizer else "model.path"

    def check_tokenizer(self) -> None:
        """Refuse a tokenizer under which the model would learn from other text than it is given."""
        key = self._tokenizer_key
        if loss := what_it_loses(self.tokenizer):
            raise UserError(
                f"{key}: the tokenizer in {self.tokenizer_folder} does not give its text back: {loss}. "
                "Set model.tokenizer to the one that the model was trained with."
            )
        is_mistrals = (self.tokenizer_folder / TEKKEN).is_file()
        if is_mistrals and self.tokenizer.chat_template == CHATML and not self.config.chat_template:
            raise UserError(
                f"{key}: only Mistral's library knows the chat format of {TEKKEN}. "
                "Run `pip install mistral-common`, or set model.chat_template."
            )

    @property
    def supplied_template(self) -> str | None:
        """The text of the chat template that the config gives, as text or as a file."""
        if self.config.chat_template in (None, "chatml"):
            return None
        return self.tokenizer.chat_template

    @property
    def tokens_in_text(self) -> tuple[str, ...]:
        """The special tokens that the data is meant to hold: those that the user has added to the model."""
        earlier = self.tokenizer.init_kwargs.get(TOKENS_IN_TEXT) or ()
        added = self.tokenizer.get_added_vocab()
        new = (token for token, token_id in added.items() if token_id in self.vocabulary.new_ids)
        return tuple(sorted({*self.config.special_tokens, *earlier, *new}))

    @cached_property
    def saved_as(self) -> Architecture:
        return self._read_architecture(self.config.overrides)

    @cached_property
    def without_overrides(self) -> Architecture:
        return self._read_architecture({})

    def _read_architecture(self, overrides: dict[str, Any]) -> Architecture:
        trust = self.config.trust_remote_code
        config = read_config(self.folder, self.key, overrides, trust, joins_rope=self.building > 1)
        architecture = Architecture(config, self.masked, trust, knows_wrappers=self.building > 1)
        if not self.head:
            return architecture
        self.head.put_into(config)
        pad_token_id = self._pad_token_id(config)
        return replace(architecture, masked=architecture.is_an_encoder, has_a_head=True, pad_token_id=pad_token_id)

    def _pad_token_id(self, config: PreTrainedConfig) -> int | None:
        """A head must know the padding, to score a batch. One that has been trained keeps what it knows."""
        own = getattr(config.get_text_config(), "pad_token_id", None)
        candidates = [self.tokenizer.pad_token_id, own, self.tokenizer.eos_token_id]
        if head_of(self.folder):
            candidates.insert(0, own)
        return next((each for each in candidates if each is not None and 0 <= each < len(self.tokenizer)), None)

    @cached_property
    def saved_head(self) -> Head | None:
        """The head that the model has already, or that its adapter has."""
        folder = self.folder
        if self.adapter_folder and (self.adapter_folder / "base/config.json").is_file():
            folder = self.adapter_folder / "base"
        elif self.config.init != "pretrained":
            return None
        return head_of(folder)

    @property
    def pooling(self) -> Pooling | None:
        return Pooling(self.saved_as.masked, self.saved_as.pad_token_id) if self.head else None

    @property
    def has_a_new_head(self) -> bool:
        """Whether the saved model would need another config to load this one's head, or to pad for it."""
        config = read_config(self.folder, self.key, {}, self.config.trust_remote_code)
        saved = head_of(self.folder)
        has_the_same_padding = getattr(config.get_text_config(), "pad_token_id", None) == self.saved_as.pad_token_id
        return bool(self.head and not (saved and saved.labels == self.head.labels and has_the_same_padding))

    @cached_property
    def _own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The one that the model was saved with, if any."""
        if not has_tokenizer(self.folder):
            return None
        return read_tokenizer(self.folder, self.key, self.config.trust_remote_code)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        rows = self.saved_as.config.get_text_config().vocab_size
        vocabulary = compare_vocabularies(self.tokenizer, self._own_tokenizer, rows)
        if "vocab_size" not in self.config.overrides:
            return vocabulary
        if rows <= max(self.tokenizer.get_vocab().values()):
            raise UserError(f"model.overrides.vocab_size: the tokenizer needs {len(self.tokenizer)}. Leave it out.")
        return Vocabulary(rows, None, vocabulary.new_ids, vocabulary.token_ids)

    @cached_property
    def architecture(self) -> Architecture:
        """The architecture with the run's vocabulary, and without an adapter."""
        saved = self.saved_as.config.get_text_config()
        sizes = {"vocab_size": self.vocabulary.size}
        if self.building > 1 and getattr(saved, PER_LAYER_VOCABULARY, None) == saved.vocab_size:
            sizes[PER_LAYER_VOCABULARY] = self.vocabulary.size
        return self.saved_as.changed(**sizes, **self.vocabulary.token_ids)

    @cached_property
    def adaptation(self) -> "Adaptation | None":
        if not (self.config.lora or self.adapter_folder):
            return None
        from unbroken.models.lora.adapter import Adaptation  # peft takes seconds to import

        # The adapter must carry embeddings that differ from the base's, so they may as well train.
        changed = self.vocabulary.has_new_tokens or self.vocabulary.origins is not None
        return Adaptation(self.architecture, self.config.lora, self.adapter_folder, changed or self.trains_vocabulary)

    @cached_property
    def saved_stops(self) -> tuple[str, ...]:
        """The tokens at which the saved model stops, as far as the run's tokenizer has them."""
        ids = saved_eos_ids(self.folder, self.saved_as.config)
        if (origins := self.vocabulary.origins) is not None:
            ids = [int(new) for old in ids for new in (origins == old).nonzero()]
        return tuple(filter(None, self.tokenizer.convert_ids_to_tokens(ids)))

    @cached_property
    def stops(self) -> Stops:
        """The tokens that stop the trained model's generation."""
        if self.conversations:
            return stops_of(self.tokenizer, self.saved_stops)
        return Stops(self.tokenizer.eos_token, None, self.saved_stops)

    @property
    def eos_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(list(dict.fromkeys([*self.saved_stops, *self.stops.all])))

    @property
    def final_token(self) -> str | None:
        """The base's own stop, which an adapter must learn to follow a reply with if that ends in another.

        peft and the servers take the generation config from the base, and so know no other.
        """
        has_an_adapter = self.config.lora or self.adapter_folder
        if self.head or not (self.conversations and has_an_adapter) or self.stops.after_text in self.saved_stops:
            return None
        return next(iter(self.saved_stops), None)

    def cannot_learn_to_stop(self) -> bool:
        """Return whether a new adapter alone could not make the model produce the token that ends a reply."""
        if self.head or not (self.conversations and self.config.lora and self.stops.after_text):
            return False
        if self.vocabulary.has_new_tokens:
            return False
        ids = self.tokenizer.convert_tokens_to_ids([self.stops.after_text])
        is_a_stop = self.stops.after_text in self.saved_stops
        return has_untrained_rows(self.architecture.meta_model(), self.base_weights(), self.tokenizer, ids, is_a_stop)

    def meta_model(self) -> PreTrainedModel:
        """The model as it trains, with `requires_grad` set."""
        architecture = self.adaptation.architecture if self.adaptation else self.architecture
        model = architecture.meta_model()
        if self.adaptation:
            self.adaptation.add_to(model)
        if architecture.is_wrapped:
            keep_only_the_text(model)
        freeze(model, self.config, text_only_names(model) if architecture.is_wrapped else {})
        if self.is_quantized:  # last, since it goes by what trains
            quantized.mark(model, self._quantizes)
        return model

    @cached_property
    def is_published_in_nf4(self) -> bool:
        return self.config.init == "pretrained" and is_published_in_nf4(self.folder)

    @cached_property
    def is_published_with_scales(self) -> bool:
        """Whether the base is in FP8 or MXFP4. It is read as its values, and is then like any other."""
        if self.has_only_buffers or not self.config.reads_base_weights:
            return False
        return self.base_weights().is_scaled()

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.quantize) or self.is_published_in_nf4

    @cached_property
    def _saved_in_nf4(self) -> set[str] | None:
        """What a published base has in 4 bits, or None if it is not one or has come without its weights."""
        has_weights = any(self.folder.glob("*.safetensors")) or any(self.folder.glob("*model*.bin"))
        if not self.is_published_in_nf4 or self.config.weights or not has_weights:
            return None
        return self.base_weights().saved_in_nf4()

    def _quantizes(self, name: str, parameter: nn.Parameter) -> bool:
        if self.adaptation and parameter.requires_grad:
            return False
        if self.adaptation and parameter.ndim == 3:  # bitsandbytes leaves stacked experts, the bulk of a mixture
            return True
        return self._saved_in_nf4 is None or base_name(name) in self._saved_in_nf4

    def check_can_teach(self) -> None:
        """Refuse a teacher in whose distribution an id means another token than in the student's."""
        if self.saved_as.is_an_encoder or head_of(self.folder):
            raise UserError(f"{self.key}: {self.config.path} predicts no next token. Name a causal language model.")
        ours = self.tokenizer.get_vocab()
        theirs = ours if self._own_tokenizer is None else self._own_tokenizer.get_vocab()
        others = {token for token, _ in ours.items() ^ theirs.items()} | set(
            self.tokenizer.convert_ids_to_tokens(sorted(self.vocabulary.new_ids))
        )
        if others:
            raise UserError(
                f"{self.key}: {len(others):,} tokens differ between the teacher and the student, such as "
                f"{some_of(map(repr, sorted(others)), 3)}. Name a teacher with the student's tokenizer, or give the "
                "student the teacher's with model.tokenizer; a chat template's new markers count too."
            )

    def check_trainable(self) -> None:
        if self.is_published_in_nf4 and not self.adaptation:
            raise UserError(f"{self.key}: {self.folder} holds 4-bit weights, which cannot train. Set model.lora.")

    def has_dropout(self) -> bool:
        """Whether training draws random numbers, which differ with the layout."""
        return has_dropout(self.meta_model())

    def leftovers(self) -> UnexpectedKeys:
        """How the base stores its tensors, and those that no model of its own size has a place for."""
        if self.has_only_buffers:
            return UnexpectedKeys.load(self.folder)
        own = self.without_overrides
        is_unwrapped = self.building == 1 and own.config.get_text_config() is not own.config
        if is_unwrapped or not self.config.reads_base_weights:
            return UnexpectedKeys()
        model = own.meta_model()
        found = PretrainedWeights(model, SavedModelFiles(self.folder, model)).leftovers(any_name=own.is_wrapped)
        return replace(found, unused={}) if self.head else found  # it has no use for what predicts tokens

    def base_weights(self) -> BaseWeights:
        origins = self.vocabulary.origins
        return BaseWeights(self.config, self.folder, self.saved_as, self.architecture, origins, self.seed, self.key)

    def weights(self) -> TensorSource:
        if self.has_only_buffers:
            return TensorFiles(self.folder / BUFFERS)
        base = self.base_as_trained_on()
        if self.adaptation:
            return self.adaptation.weights(base, self.seed)
        return base

    def base_as_trained_on(self) -> TensorSource:
        if not self.is_quantized:
            return self.base_weights()
        return RoundedWeights(self.base_weights(), self.quantized, self._saved_in_nf4 or ())

    @cached_property
    def quantized(self) -> dict[str, Quantized]:
        """The weights that are held in NF4, by their names in the base."""
        return {base_name(name): each for name, each in quantized_weights(self.meta_model()).items()}

    def check(self) -> None:
        """Raise for whatever would go wrong in building and filling the model, and say what will change."""
        self.meta_model()
        if self.has_only_buffers:
            return
        if self.config.quantize and (self.folder / MERGED_INTO_NF4).exists():
            raise rounding_again(self.config.path)
        rows = self.saved_as.config.get_text_config().vocab_size
        self.base_weights().check()
        self.weights()
        if self.vocabulary.size != rows:
            log.info(
                "%s: the embeddings go from %d to %d rows, for the tokenizer", self.key, rows, self.vocabulary.size
            )
        base = self.adaptation.made_for if self.adaptation else None
        if self.head and self.adapter_folder and (self.adapter_folder / "base").is_dir():
            base = None  # that copy is the adapter's own, and only has the head besides
        if base and base != self.config.path and Path(base).resolve() != self.folder.resolve():
            log.warning("model.adapter was made for %s, but model.path is %s.", base, self.config.path)
        if self.config.quantize and not self.quantized:
            raise UserError("model.quantize: the model's blocks have no frozen linear layer to quantize.")


def rounding_again(path: str) -> UserError:
    """Return the error for quantizing a model that was trained by QLoRA and then merged."""
    return UserError(
        f"model.quantize: {path} is a 4-bit base with an adapter merged in, and rounding it again "
        "would undo most of that training. Name its base in model.path and its adapter or run in "
        "model.adapter, with model.lora=null; or set model.quantize=null."
    )
