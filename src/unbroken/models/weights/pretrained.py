"""A model's saved weights under their in-memory names, read one range at a time.

Names and shapes on disk can differ from those in memory (experts are stored apart and held fused), so this goes
through transformers' own converters. It is the only reader that knows them.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from unbroken.errors import UserError, some_of
from unbroken.models.build.meta_model import aliases
from unbroken.models.transformers_internals import may_be_missing, may_be_unexpected
from unbroken.models.weights.tensor_files import TensorFiles, rows_covering
from unbroken.models.weights.unexpected import UnexpectedKeys
from unbroken.shards import WEIGHT

# What DDP, torch.compile and training frameworks put before every name.
_WRAPPERS = re.compile(r"(module\.|_orig_mod\.|model\.)")
_COMPUTED_BUFFERS = [r"rotary_emb\.inv_freq", r"position_ids$", r"\.masked_bias$"]
_CAUSAL_MASKS = r"\.(attn|attention)\.(bias|causal_mask)$"


@dataclass(frozen=True)
class Mismatches:
    """How a set of files differs from a model."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    @property
    def incomplete(self) -> bool:
        return bool(self.missing or self.misshapen)

    def __str__(self) -> str:
        found = {"missing": self.missing, "unexpected": self.unexpected, "mis-shaped": self.misshapen}
        return "; ".join(f"{len(names)} {kind}: {some_of(names)}" for kind, names in found.items() if names)


@dataclass
class _Conversion:
    """Tensors on disk, each with the pattern it matched, that together make one or more tensors in memory."""

    converter: WeightConverter
    name: str
    inputs: list[tuple[str, str]] = field(default_factory=list)

    def by_pattern(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key, pattern in self.inputs:
            keys.setdefault(pattern, []).append(key)
        return keys

    def stacks_experts(self, shape: tuple[int, ...]) -> bool:
        """Whether each row of an output of this shape is made from one expert's tensors alone."""
        first, *later = self.converter.operations
        stacks = isinstance(first, MergeModulelist) and first.dim == 0
        keeps_rows = all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in later)
        return stacks and keeps_rows and all(len(keys) == shape[0] for keys in self.by_pattern().values())


class PretrainedWeights:
    """A `TensorSource` over saved weights, for a meta model."""

    def __init__(self, model: PreTrainedModel, files: TensorFiles) -> None:
        self._model = model
        self._files = files
        self._expected = model.state_dict()
        self._origins: dict[str, str | _Conversion] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._latest: dict[str, torch.Tensor] = {}
        self._unexpected: list[str] = []
        self._plan()
        self._merge_tied()

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        origin = self._origins[name]
        if isinstance(origin, str):
            return self._files.read(origin, start, stop)
        if origin.stacks_experts(self.shapes[name]):
            return rows_covering(partial(self._experts, origin, name), self.shapes[name], start, stop)
        if name not in self._latest:
            self._latest.clear()
            self._latest = self._convert(origin, self._files.whole)
        return self._latest[name].flatten()[start:stop]

    def mismatches(self) -> Mismatches:
        tied = aliases(self._model)
        wanted = {name: tuple(tensor.shape) for name, tensor in self._expected.items() if name not in tied}
        optional = may_be_missing(self._model)
        harmless = [*may_be_unexpected(self._model), *_COMPUTED_BUFFERS]
        return Mismatches(
            missing=[name for name in wanted if name not in self.shapes and not _matches(name, optional)],
            unexpected=[key for key in self._unexpected if not _matches(key, harmless)],
            misshapen=[
                f"{name} ({list(self.shapes[name])} in the file, {list(shape)} in the model)"
                for name, shape in wanted.items()
                if self.shapes.get(name, shape) != shape
            ],
        )

    def leftovers(self, any_name: bool) -> UnexpectedKeys:
        """Return how the files store the model. Unless `any_name` will do, only names as in memory are noted."""
        names = {name: key for name, key in self._origins.items() if isinstance(key, str) and (any_name or key == name)}
        tied = aliases(self._model)
        names = {name: key for name, key in names.items() if name not in tied and key not in tied}
        unused = [key for key in self._unexpected if not _matches(key, [*_COMPUTED_BUFFERS, _CAUSAL_MASKS])]
        return UnexpectedKeys(names, {key: key for key in unused}, self._files)

    def keys_of(self, name: str) -> list[str]:
        """Return the keys on disk that a tensor is made from."""
        origin = self._origins.get(name)
        if isinstance(origin, _Conversion):
            return [key for key, _ in origin.inputs]
        return [origin] if origin else []

    def has(self, name: str) -> bool:
        """Whether the files hold this tensor, in the shape that the model needs."""
        return name in self._expected and self.shapes.get(name) == tuple(self._expected[name].shape)

    def _experts(self, conversion: _Conversion, name: str, first: int, last: int) -> torch.Tensor:
        inputs = [(key, pattern) for pattern, keys in conversion.by_pattern().items() for key in keys[first:last]]
        return self._convert(replace(conversion, inputs=inputs), self._files.whole)[name]

    def _plan(self) -> None:
        transforms = get_model_conversion_mapping(self._model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        conversions: dict[str, _Conversion] = {}
        for key in sorted(self._files.shapes, key=dot_natural_key):
            name, pattern = self._rename(key, renamings, converters)
            if name not in self._expected:
                self._unexpected.append(key)
            elif pattern is None:
                self._origins[name] = key
                self.shapes[name] = self._files.shapes[key]
            else:
                converter = next(converter for converter in converters if pattern in converter.source_patterns)
                conversions.setdefault(name, _Conversion(converter, name)).inputs.append((key, pattern))
        for conversion in conversions.values():
            outputs = self._convert(conversion, lambda key: torch.empty(self._files.shapes[key], device="meta"))
            self._origins |= dict.fromkeys(outputs, conversion)
            self.shapes |= {name: tuple(tensor.shape) for name, tensor in outputs.items()}

    def _rename(
        self, key: str, renamings: list[WeightRenaming], converters: list[WeightConverter]
    ) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, renamings, converters, prefix, self._expected)
        if name in self._expected:
            return name, pattern
        if key not in self._expected and (wrapper := _WRAPPERS.match(key)):
            return self._rename(key[wrapper.end() :], renamings, converters)
        return key, None

    def _convert(self, conversion: _Conversion, load: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(conversion.converter)
        for key, pattern in conversion.inputs:
            converter.add_tensor(conversion.name, key, pattern, partial(load, key))
        outputs = converter.convert(conversion.name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in outputs.items()}

    def _merge_tied(self) -> None:
        """A tied tensor may be saved under either of its names, or under both if the copies agree."""
        for alias, name in aliases(self._model).items():
            if alias in self._origins and name not in self._origins:
                self._origins[name] = self._origins[alias]
                self.shapes[name] = self.shapes[alias]
            elif self.has(alias) and self.has(name):
                sample = min(4096, self._expected[name].numel())
                if not torch.equal(self.read(alias, 0, sample), self.read(name, 0, sample)):
                    raise UserError(
                        f"The config ties {alias} to {name}, but in {self._files.path} they differ. "
                        "Set model.overrides.tie_word_embeddings: false."
                    )


def _matches(name: str, patterns: list[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
