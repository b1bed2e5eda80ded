"""An adapter's weights: fresh or saved on the way in; in peft's files, or merged, on the way out."""

import copy
import math
import warnings

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.errors import UserError
from unbroken.models.lora import adapter_layers
from unbroken.models.lora_names import base_name, is_adapters, saved_name
from unbroken.models.pretrained import Mismatches
from unbroken.models.skeleton import aliases, materialise
from unbroken.models.tensor_files import TensorFiles
from unbroken.seeds import derive_seed
from unbroken.shards import WEIGHT, TensorSource
from unbroken.storage import Draft
from unbroken.tensorfile import encode_header, write_tensors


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
    folder: Draft,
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
