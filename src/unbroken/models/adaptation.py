"""One run's adapter on one architecture: what it adds, what else it trains, and what it takes to save it."""

import copy
import operator
import re
from collections.abc import Callable
from pathlib import Path

import peft
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from unbroken.config.schema import LoraConfig
from unbroken.errors import UserError
from unbroken.models.adapter import AdaptedWeights, MergedWeights, write_adapter
from unbroken.models.lora import adapter_layers, check_parameters, inject, new_adapter, saved_adapter
from unbroken.models.lora_names import base_name, is_adapters, saved_name
from unbroken.models.skeleton import Architecture, aliases, vocabulary_modules, vocabulary_tensors
from unbroken.models.tensor_files import TensorFiles
from unbroken.models.wrapped import beside_the_text, text_only_names
from unbroken.shards import TensorSource
from unbroken.storage import Draft


class Adaptation:
    """A new adapter from `config`, or the one saved in `folder`."""

    def __init__(
        self, architecture: Architecture, config: LoraConfig | None, folder: Path | None, train_vocabulary: bool
    ) -> None:
        self._key = "model.adapter" if folder else "model.lora"
        self._config = saved_adapter(folder) if folder else new_adapter(config or LoraConfig())
        self._files = TensorFiles(folder) if folder else None
        self._train_vocabulary = train_vocabulary
        self.architecture = architecture
        if self._saved_untied():
            self.architecture = architecture.changed(tie_word_embeddings=False)

    @property
    def made_for(self) -> str | None:
        """The base model that a saved adapter names."""
        return self._config.base_model_name_or_path

    def skeleton(self) -> PreTrainedModel:
        model = self.architecture.skeleton()
        self.add_to(model)
        return model

    def weights(self, base: TensorSource, seed: int) -> TensorSource:
        model = self.skeleton()
        return AdaptedWeights(model, base, self._files, seed, self._other_names(model))

    def starts_as_base(self) -> bool:
        """Whether switching the adapter off gives the starting model, now and after any amount of training."""
        trained = (name for name, parameter in self.skeleton().named_parameters() if parameter.requires_grad)
        # DoRA starts as the base only up to rounding, which shows in half precision.
        return not self._files and not self._config.use_dora and all(map(is_adapters, trained))

    def write(self, weights: TensorSource, folder: Draft, dtype: torch.dtype, base: str, revision: str | None) -> None:
        """Write peft's files, for the base model named `base`."""
        model = self.architecture.skeleton()
        config = self.add_to(model)
        tied = aliases(model)
        layers = adapter_layers(model)
        kept = {name for name, p in model.named_parameters() if p.requires_grad and not is_adapters(name)}
        kept |= {name for name, _ in model.named_parameters() if self._files and saved_name(name) in self._files.shapes}
        # peft restores a module of the base only if it is named, and each end of a tie is a module of its own.
        ends = vocabulary_modules(model)
        for path, module in model.named_modules():
            whole = any(module is end for end in ends) and path not in layers
            named = any(path.endswith(name) for name in config.modules_to_save or [])
            if whole and not named and tied.get(f"{path}.weight", f"{path}.weight") in kept:
                config.modules_to_save = [*(config.modules_to_save or []), path]
        config.base_model_name_or_path = base
        config.revision = revision
        config.inference_mode = True
        # With no task, peft's auto classes load the class that is named below, and not a wrapper's text alone.
        config.task_type = "CAUSAL_LM" if self._loads_as_causal(model) else None
        config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
        write_adapter(model, config, kept, weights, folder, dtype)

    def merged(self, weights: TensorSource) -> tuple[Architecture, TensorSource]:
        """The plain model that computes the same. An adapter on one end of a tie breaks the tie."""
        model = self.skeleton()
        architecture = self.architecture
        if any(base_name(name) != name for pair in aliases(model).items() for name in pair):
            architecture = architecture.changed(tie_word_embeddings=False)
        return architecture, MergedWeights(model, weights)

    def add_to(self, model: PreTrainedModel) -> peft.LoraConfig:
        """Add the adapter to a skeleton of `architecture`, and return its config as peft saves it."""
        vocabulary = [model.get_parameter(name) for name in vocabulary_tensors(model)]
        try:
            wanted = self._in_the_wrapper(model)
        except re.error as error:
            raise UserError(f"{self._key}: {error.pattern!r} is not a regular expression: {error}.") from error
        if not self._files and self.architecture.knows_wrappers:  # a run from the first release goes on as it began
            check_parameters(model, wanted)
        config = inject(model, wanted, self._key, self._towers_to_spare(model))
        if self._train_vocabulary:
            for parameter in vocabulary:
                parameter.requires_grad_(True)
        return config

    def _other_names(self, model: PreTrainedModel) -> dict[str, str]:
        return text_only_names(model) if self.architecture.is_wrapped else {}

    def _loads_as_causal(self, model: PreTrainedModel) -> bool:
        if self.architecture.is_wrapped:
            return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is type(model)
        return not self.architecture.masked

    def _in_the_wrapper(self, model: PreTrainedModel) -> peft.LoraConfig:
        """The config with the wrapper's paths for any that are those of its language model alone."""
        if not self.architecture.is_wrapped:
            return self._config
        names = {path: plain for path, plain in text_only_names(model).items() if plain.startswith("model.")}
        modules = dict(model.named_modules())

        def translated(pattern: str, matches: Callable[[str, str], object]) -> list[str]:
            """The paths that a name or a pattern stands for, if it matches only the other names."""
            if any(matches(pattern, path) for path in names):
                return [pattern]
            return [path for path, plain in names.items() if matches(pattern, plain)] or [pattern]

        config = copy.deepcopy(self._config)
        for field in ("target_modules", "exclude_modules", "modules_to_save", "target_parameters"):
            given = getattr(config, field)
            if isinstance(given, str) and (paths := translated(given, _matches_whole)) != [given]:
                setattr(config, field, {path for path in paths if path in modules})
            elif given and not isinstance(given, str):
                setattr(config, field, type(given)(path for name in given for path in translated(name, operator.eq)))
        for field in ("rank_pattern", "alpha_pattern"):
            values = (getattr(config, field) or {}).items()
            setattr(config, field, {path: value for key, value in values for path in translated(key, _matches_the_end)})
        return config

    def _towers_to_spare(self, model: PreTrainedModel) -> list[str]:
        """The parts of a wrapper that get no adapter: all but those for which a saved one has weights."""
        if not self.architecture.is_wrapped:
            return []
        saved = self._files.shapes if self._files else {}
        return [path for path in beside_the_text(model) if not any(f".{path.rpartition('.')[2]}." in k for k in saved)]

    def _saved_untied(self) -> bool:
        """Whether the saved adapter has trained one end of a tie apart from the other, as peft does by default."""
        if not (files := self._files) or not self._config.modules_to_save:
            return False
        for pair in aliases(self.architecture.skeleton()).items():
            ends = [files.whole(key) for key in map(saved_name, pair) if key in files.shapes]
            if len(ends) == 1 or (ends and not torch.equal(*ends)):
                return True
        return False


def _matches_whole(pattern: str, path: str) -> bool:
    return bool(re.fullmatch(pattern, path))


def _matches_the_end(pattern: str, path: str) -> bool:
    """Match as peft matches the keys of `rank_pattern`."""
    return bool(re.match(rf"(.*\.)?({pattern})$", path))
