"""LoRA through peft, on a meta model. Every use of peft's private names is in this file.

peft trains a copy of each of `modules_to_save` beside the frozen original. Here the module itself trains instead,
so nothing is held twice, the chunked head still applies, and a tied head stays tied.

Experts are adapted as peft adapts them. Mixtral and the Qwen mixtures that are not multimodal take their usual modules'
names, such as `gate_proj`. Any mixture takes `target_parameters`, in which Nemotron-H has `experts.up_proj` for
`experts.gate_up_proj`.
"""

import copy
import dataclasses
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

import peft
import torch
from accelerate import init_empty_weights
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from pydantic import TypeAdapter, ValidationError
from torch import nn
from transformers import PreTrainedModel

from unbroken.config.documents import read_document
from unbroken.config.schema import LoraConfig
from unbroken.errors import UserError, did_you_mean, summarise
from unbroken.models.fast.mixers import is_recurrent
from unbroken.swapping import swapped
from unbroken.torch_internals import parameter_replaced

# Fields whose meaning needs no more than one layer's weights at a time.
_SUPPORTED = {"r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "exclude_modules", "bias"}
_SUPPORTED |= {"use_rslora", "use_dora", "lora_bias", "init_lora_weights", "fan_in_fan_out", "target_parameters"}
_SUPPORTED |= {"layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "task_type"}
_DESCRIPTIVE = {"peft_type", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping"}
_DESCRIPTIVE |= {"ensure_weight_tying", "megatron_core", "qalora_group_size"}
_TYPES: dict[str, Any] = dict.fromkeys(["use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"], bool)
_TYPES |= {"bias": Literal["none", "all", "lora_only"], "layers_to_transform": list[int] | int | None}
_TYPES |= {"rank_pattern": dict[str, int], "alpha_pattern": dict[str, float], "exclude_modules": list[str] | str | None}
# The models in whose Mamba layers peft refuses to adapt `out_proj`.
_REFUSED_FOR_MAMBA = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def new_adapter(config: LoraConfig) -> peft.LoraConfig:
    names = {"alpha": "lora_alpha", "dropout": "lora_dropout"}
    extra = config.model_extra or {}
    settings = {names.get(name, name): value for name, value in config.model_dump(exclude=set(extra)).items()}
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)} - settings.keys()
    for name, value in extra.items():
        if name not in known:
            raise UserError(f"model.lora.{name}: unknown key.{did_you_mean(name, [*(_SUPPORTED & known), *names])}")
        try:  # peft checks no types, and would take "no" for true
            settings[name] = TypeAdapter(_TYPES.get(name, Any)).validate_python(value)
        except ValidationError as error:
            raise UserError(f"model.lora.{name}: got {value!r}. {error.errors()[0]['msg']}.") from None
    if settings.get("init_lora_weights") is False:
        raise UserError("model.lora.init_lora_weights: false is not supported; it may be true or gaussian.")
    return _checked(settings, "model.lora")


def saved_adapter(folder: Path) -> peft.LoraConfig:
    if not (folder / "adapter_config.json").is_file():
        raise UserError(f"model.adapter: {folder} has no adapter_config.json, so it is not a peft adapter.")
    settings = read_document(folder / "adapter_config.json")
    if settings.get("peft_type") != "LORA":
        raise UserError(f"model.adapter: {folder} is of type {settings.get('peft_type')}; only LoRA is supported.")
    config = _checked(settings, "model.adapter")
    config.base_model_name_or_path = settings.get("base_model_name_or_path")
    return config


def _checked(settings: dict[str, object], key: str) -> peft.LoraConfig:
    for name, value in settings.items():
        if value and name not in _SUPPORTED | _DESCRIPTIVE:
            raise UserError(f"{key}: {name} is not supported. These are: {', '.join(sorted(_SUPPORTED))}.")
    if (init := settings.get("init_lora_weights", True)) not in (True, False, "gaussian"):
        raise UserError(f"{key}: init_lora_weights: {init} is not supported; it may be true or gaussian.")
    with _reported(key):
        return peft.LoraConfig(**{name: value for name, value in settings.items() if name in _SUPPORTED})


@contextmanager
def _reported(key: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about tied weights and layouts, which are handled here
            yield
    except (ValueError, TypeError, NotImplementedError, re.error) as error:
        raise UserError(f"{key}: {summarise(error)}") from error


def inject(model: PreTrainedModel, config: peft.LoraConfig, key: str, excluded: Sequence[str] = ()) -> peft.LoraConfig:
    """Add the adapter and freeze all else. Returns the config with its modules spelled out, as peft saves it.

    Nothing at or under the `excluded` paths is adapted, here or wherever that config is loaded.
    """
    config = copy.deepcopy(config)
    paths = [name for name, _ in model.named_modules()]
    listed: list[str] = []
    if key == "model.lora":  # a saved adapter is taken as it is
        for names in (config.target_modules, config.exclude_modules, config.modules_to_save):
            if names and not isinstance(names, str):
                listed += sorted(names)
        if config.target_modules == "all-linear":
            excluded = [*excluded, *_unadaptable(model)]
    if excluded:
        config.exclude_modules = _excluding(config.exclude_modules, excluded)
    targets = copy.copy(config.target_modules or [])
    with _reported(key), _without_bitsandbytes(), init_empty_weights(include_buffers=False):
        peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    # peft says nothing of a name that matches no module, as long as another does.
    for name in listed:
        is_now_a_parameter = name in targets and name not in config.target_modules  # of stacked experts
        if not is_now_a_parameter and not any(f".{path}".endswith(f".{name}") for path in paths):
            leaves = {path.rpartition(".")[2] for path in paths}
            raise UserError(f"{key}: the model has no module named {name}.{did_you_mean(name, leaves)}")
    for path, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(path, module.original_module.requires_grad_(True))
        elif type(module) is peft.tuners.lora.Linear and not config.lora_bias:
            module.__class__ = _DoraLinear if config.use_dora else _LoraLinear
        elif type(module) is ParamWrapper and module.get_param().ndim == 2:
            module.__class__ = _AdaptedMatrix
    return config


def _without_bitsandbytes() -> AbstractContextManager[object]:
    """Keep peft from importing bitsandbytes, which no layer here is from. On some CPUs that asks the Hub for code."""
    return swapped(peft.tuners.lora.model, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)


def check_parameters(model: PreTrainedModel, config: peft.LoraConfig) -> None:
    """Refuse a name in `target_parameters` that matches nothing, of which peft says nothing either."""
    parameters = [name for name, _ in model.named_parameters()]
    for name in config.target_parameters or []:
        if not any(f".{path}".endswith(f".{name}") for path in parameters):
            ends = {".".join(path.split(".")[-2:]) for path in parameters}
            raise UserError(f"model.lora: the model has no parameter named {name}.{did_you_mean(name, ends)}")


def _unadaptable(model: PreTrainedModel) -> list[str]:
    """The linear layers on which peft's LoRA fails: routers that return more than a product, and Mamba's last."""
    paths = []
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and hasattr(module, "top_k"):
            paths.append(path)
        elif hasattr(module, "out_proj") and model.config.model_type in _REFUSED_FOR_MAMBA and is_recurrent(module):
            paths.append(f"{path}.out_proj")
    return paths


def _excluding(given: Any, paths: Sequence[str]) -> str:
    """One pattern for the modules that peft's `exclude_modules` names, and for all at or under these paths."""
    patterns = {re.sub(r"(?<=\.)\d+", r"\\d+", re.escape(path)) + r"(\..*)?" for path in paths}
    if isinstance(given, str):
        patterns.add(f"({given})")
    else:
        patterns |= {rf"(.*\.)?{re.escape(name)}" for name in given or []}
    return "|".join(sorted(patterns))


class _LoraLinear(peft.tuners.lora.Linear):  # type: ignore[misc]
    """A LoRA layer that scales at the rank. peft scales the output, which takes a pass over it each way."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.base_layer(x)
        if self.disable_adapters:
            return result
        narrow = self.lora_A["default"](self.lora_dropout["default"](x)) * self.scaling["default"]
        return result + self.lora_B["default"](narrow)


class _DoraLinear(peft.tuners.lora.Linear):  # type: ignore[misc]
    """peft's DoRA, without the identity matrix that it multiplies by, and without keeping a dequantized weight."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.base_layer(x)
        if self.disable_adapters:
            return result
        down = self.lora_A["default"]
        up = self.lora_B["default"]
        scaling = self.scaling["default"]
        with torch.no_grad():  # the paper treats the norms as constants
            weight = self.base_layer.weight
            if self.fan_in_fan_out:
                weight = weight.mT
            # As a batch of one, since selective checkpointing would keep the result of `addmm`: a whole weight.
            norms = torch.baddbmm(weight[None], up.weight[None], down.weight[None], alpha=scaling)[0].norm(dim=1)
        gains = self.lora_magnitude_vector["default"].weight / norms
        dropped = self.lora_dropout["default"](x)
        base = result if dropped is x else self.base_layer(dropped)
        if self.base_layer.bias is not None:
            base = base - self.base_layer.bias
        return result + ((gains - 1) * base + gains * up(down(dropped) * scaling)).to(result.dtype)


class _AdaptedMatrix(ParamWrapper):  # type: ignore[misc]
    """The adapter of a matrix such as a router's. peft makes a class in each call, which no compiler can follow."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters:
            return self.base_layer(*args, **kwargs)
        change = self.lora_B["default"].weight @ self.lora_A["default"].weight * self.scaling["default"]
        with parameter_replaced(self.get_base_layer(), self.parameter_name, self.get_param() + change):
            return self.base_layer(*args, **kwargs)


def adapter_layers(model: nn.Module) -> dict[str, BaseTunerLayer]:
    return {path: module for path, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


@contextmanager
def adapter_off(layers: list[BaseTunerLayer]) -> Iterator[None]:
    """Switch the adapter off for the length of a block.

    peft's own switch also flips `requires_grad`, which the engines have built their plans on.
    """
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
