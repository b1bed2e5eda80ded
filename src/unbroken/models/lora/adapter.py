"""One run's adapter: what it adds to the model, and its weights on the way in and out."""

import copy
import math
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import peft
import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from unbroken.config.schema import LoraConfig
from unbroken.errors import UserError
from unbroken.models.build.freeze import beside_the_text, text_only_names
from unbroken.models.build.head import head_modules
from unbroken.models.build.meta_model import Architecture, aliases, materialise, vocabulary_modules, vocabulary_tensors
from unbroken.models.lora.layers import adapter_layers, check_parameters, inject, new_adapter, saved_adapter
from unbroken.models.lora.names import base_name, is_adapters, saved_name
from unbroken.models.weights.mean import MeanWeights
from unbroken.models.weights.pretrained import Mismatches
from unbroken.models.weights.tensor_files import TensorFiles
from unbroken.seeds import derive_seed
from unbroken.shards import WEIGHT, TensorSource
from unbroken.storage import StagingFolder
from unbroken.tensorfile import encode_header, write_tensors

# An adapter's weights: fresh or saved on the way in; in peft's files, or merged, on the way out.


class AdaptedWeights:
    """A `TensorSource` for a model with an adapter: the base's weights, and the adapter's from files or the seed."""

    def __init__(
        self,
        model: PreTrainedModel,
        base: TensorSource,
        saved: TensorFiles | None,
        seed: int,
        other_names: dict[str, str],
    ) -> None:
        """`other_names` has the names that parameters may be saved under instead."""
        self._model = model
        self._base = base
        self._saved = saved
        self._seed = seed
        self._keys = _saved_keys(model, saved, other_names) if saved else {}

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        if self._saved and name in self._keys:
            return self._saved.read(self._keys[name], start, stop)
        if is_adapters(name):
            return self._fresh(name).flatten()[start:stop]
        return self._base.read(base_name(name), start, stop)

    def _fresh(self, name: str) -> torch.Tensor:
        """Draw from peft's distributions, under which the adapter starts by changing nothing."""
        path, _, part = name.partition(".lora_")
        values = torch.zeros(self._model.get_parameter(name).shape)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "lora", name))
        layer = self._model.get_submodule(path)
        if part.startswith("A.") and self._model.peft_config["default"].init_lora_weights == "gaussian":
            return values.normal_(std=1 / layer.r["default"], generator=generator)
        if part.startswith("A."):
            return nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=generator)
        if part.startswith("embedding_B."):
            return values.normal_(generator=generator)
        if part.startswith("magnitude_vector."):
            shape = layer.get_base_layer().weight.shape
            weight = self._base.read(f"{path}.weight", 0, shape.numel()).view(shape).float()
            return weight.norm(dim=1 if isinstance(layer.get_base_layer(), nn.Linear) else 0)
        return values


def _saved_keys(model: PreTrainedModel, saved: TensorFiles, other_names: dict[str, str]) -> dict[str, str]:
    """Map each parameter to its key in the adapter's files, which must hold the whole adapter and no more."""
    tied = aliases(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    spellings = [*other_names.items(), *((name, name) for name in parameters)]
    names = {saved_name(form): name for name, spelt in spellings for form in (spelt, base_name(spelt))}
    keys = {tied.get(names[key], names[key]): key for key in saved.shapes if key in names}
    found = Mismatches(
        missing=[name for name in parameters if is_adapters(name) and name not in keys],
        unexpected=[key for key in saved.shapes if key not in names],
        misshapen=[name for name, key in keys.items() if saved.shapes[key] != parameters[name].shape],
    )
    if str(found):
        raise UserError(f"model.adapter: {saved.path} does not fit model.path: {found}.")
    return keys


def write_adapter(
    model: PreTrainedModel,
    config: peft.LoraConfig,
    kept: set[str],
    source: TensorSource,
    folder: StagingFolder,
    dtype: torch.dtype,
) -> None:
    """Write peft's files: the adapter, and the base's parameters that are named in `kept`."""
    tied = aliases(model)
    wanted = {
        saved_name(name): (tied.get(name, name), parameter)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if is_adapters(name) or tied.get(name, name) in kept
    }
    header = encode_header({key: like.to(dtype) for key, (_, like) in wanted.items()}, {"format": "pt"})
    with folder.open("adapter_model.safetensors") as file:
        write_tensors(file, header, (source.read(name, 0, like.numel()).to(dtype) for name, like in wanted.values()))
    config.save_pretrained(str(folder.path))


class MergedWeights:
    """A `TensorSource` for the model without its adapter, whose effect peft has folded into each layer's weights."""

    def __init__(self, model: PreTrainedModel, source: TensorSource) -> None:
        self._model = model
        self._source = source
        self._outermost = {path: layer for path, layer in adapter_layers(model).items() if "base_layer" not in path}
        self._names = {base_name(name): name for name in model.state_dict()}
        self._tied = aliases(model)

    @torch.no_grad()
    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        path, _, leaf = name.rpartition(".")
        if path not in self._outermost:
            return self._read(self._names[name], start, stop)
        layer = copy.deepcopy(self._outermost[path])
        for part, parameter in layer.named_parameters():
            materialise(parameter, torch.device("cpu"))
            parameter.view(-1).copy_(self._read(f"{path}.{part}", 0, parameter.numel()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for nested in adapter_layers(layer).values():  # a module with several adapted parameters has one each
                nested.merge()
        return getattr(layer.get_base_layer(), leaf).detach().flatten()[start:stop]

    def _read(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._source.read(self._tied.get(name, name), start, stop)


class JoinedFactors:
    """A `TensorSource` for the mean of several adapters, which is one with all of their ranks side by side.

    The mean of the products B A is the product of [B1 B2 ...] / n and [A1; A2; ...], and not that of the means.
    """

    def __init__(self, model: PreTrainedModel, sources: Sequence[TensorSource]) -> None:
        self._model = model
        self._sources = sources

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        path, _, part = name.partition(".lora_")
        if not part or part.endswith(".bias"):
            return MeanWeights(self._sources).read(name, start, stop)
        shape = self._model.get_parameter(name).shape
        factors = [source.read(name, 0, shape.numel()).float() for source in self._sources]
        if part.startswith(("A.", "embedding_A.")):  # [experts, rank, inputs]
            experts = getattr(self._model.get_submodule(path), "num_experts", 1)
            joined = torch.cat([factor.view(experts, -1) for factor in factors], dim=1)
        else:  # [outputs, rank, experts]
            joined = torch.cat([factor.view(shape[0], -1) for factor in factors], dim=1) / len(factors)
        return joined.flatten()[start:stop]


# One run's adapter on one architecture: what it adds, what else it trains, and what it takes to save it.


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

    def meta_model(self) -> PreTrainedModel:
        model = self.architecture.meta_model()
        self.add_to(model)
        return model

    def weights(self, base: TensorSource, seed: int) -> TensorSource:
        model = self.meta_model()
        return AdaptedWeights(model, base, self._files, seed, self._other_names(model))

    def starts_as_base(self) -> bool:
        """Whether switching the adapter off gives the starting model, now and after any amount of training."""
        trained = (name for name, parameter in self.meta_model().named_parameters() if parameter.requires_grad)
        # DoRA starts as the base only up to rounding, which shows in half precision.
        return not self._files and not self._config.use_dora and all(map(is_adapters, trained))

    def write(
        self, weights: TensorSource, folder: StagingFolder, dtype: torch.dtype, base: str, revision: str | None
    ) -> None:
        """Write peft's files, for the base model named `base`."""
        model = self.architecture.meta_model()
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
        if self.architecture.has_a_head:
            config.task_type = "SEQ_CLS"
        config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
        write_adapter(model, config, kept, weights, folder, dtype)

    def averaged(self, weights: Sequence[TensorSource]) -> tuple["Adaptation", TensorSource]:
        """Return the adapter whose change to each matrix is the mean of those that these weights make."""
        count = len(weights)
        if count == 1:
            return self, weights[0]
        if self._config.use_dora:
            raise UserError("--checkpoint: the mean of several DoRA adapters is no adapter. Add --merge.")
        config = copy.deepcopy(self._config)
        config.r *= count
        config.rank_pattern = {name: rank * count for name, rank in (config.rank_pattern or {}).items()}
        # peft scales the product by alpha over the rank, or over its root. That is to stay as it is.
        factor = math.sqrt(count) if config.use_rslora else count
        config.lora_alpha *= factor
        config.alpha_pattern = {name: alpha * factor for name, alpha in (config.alpha_pattern or {}).items()}
        wider = copy.copy(self)
        wider._config = config  # noqa: SLF001  (a class's own)
        return wider, JoinedFactors(self.meta_model(), weights)

    def merged(self, weights: Sequence[TensorSource]) -> tuple[Architecture, Sequence[TensorSource]]:
        """The plain models that compute the same. An adapter on one end of a tie breaks the tie."""
        model = self.meta_model()
        architecture = self.architecture
        if any(base_name(name) != name for pair in aliases(model).items() for name in pair):
            architecture = architecture.changed(tie_word_embeddings=False)
        return architecture, [MergedWeights(model, each) for each in weights]

    def add_to(self, model: PreTrainedModel) -> peft.LoraConfig:
        """Add the adapter to a meta model of `architecture`, and return its config as peft saves it."""
        vocabulary = [model.get_parameter(name) for name in vocabulary_tensors(model)]
        try:
            wanted = self._in_the_wrapper(model)
        except re.error as error:
            raise UserError(f"{self._key}: {error.pattern!r} is not a regular expression: {error}.") from error
        if head := [name for name in head_modules(model) if name not in (wanted.modules_to_save or ())]:
            wanted = replace(wanted, modules_to_save=[*(wanted.modules_to_save or ()), *head])  # it trains whole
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
        for pair in aliases(self.architecture.meta_model()).items():
            ends = [files.whole(key) for key in map(saved_name, pair) if key in files.shapes]
            if len(ends) == 1 or (ends and not torch.equal(*ends)):
                return True
        return False


def _matches_whole(pattern: str, path: str) -> bool:
    return bool(re.fullmatch(pattern, path))


def _matches_the_end(pattern: str, path: str) -> bool:
    """Match as peft matches the keys of `rank_pattern`."""
    return bool(re.match(rf"(.*\.)?({pattern})$", path))
