"""A model without its weights, and what its config says of it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from unbroken.data.load.pack import Pooling
from unbroken.errors import UserError, summarise

# Reads what architectures spell in different ways out of a language model's config.


# The types of layer in which no token attends to another.
WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe")


def per_layer(config: PreTrainedConfig, name: str) -> list[Any]:
    """A field's value in each layer, or None. A config may hold one for all, a list, or overrides for some layers."""
    if getattr(config, "is_heterogeneous", False):
        return [getattr(layer, name, None) for layer in config.per_layer_config]
    value = getattr(config, name, None)
    if isinstance(value, list):
        return value
    return [value] * (getattr(config, "num_hidden_layers", None) or 1)


def largest(config: PreTrainedConfig, *names: str) -> int:
    """The largest size that any layer has under any of these names, or 0."""
    return max((size for name in names for size in per_layer(config, name) if isinstance(size, int)), default=0)


def experts(config: PreTrainedConfig) -> int:
    """Return the number of routed experts in a layer, or 0 for a dense model."""
    return largest(config, "num_local_experts", "num_experts", "n_routed_experts")


def experts_for_a_token(config: PreTrainedConfig) -> int:
    return largest(config, "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk") or 1


def layer_types(config: PreTrainedConfig) -> list[str | None]:
    listed = getattr(config, "layers_block_type", None) or getattr(config, "layer_types", None)
    return listed or [None] * (largest(config, "num_hidden_layers") or 1)


def router_weight(config: PreTrainedConfig) -> float:
    """The coefficient of a mixture of experts' balancing loss, or 0."""
    if not hasattr(config, "output_router_logits"):
        return 0.0
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None) or 0.0


# A model without its weights: parameters on the meta device, buffers real.


_LARGEST_BUFFER = 1 << 26
# By name, since transformers puts wrappers of its own in the place of torch's.
_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}
# The size of Gemma's second table of embeddings.
PER_LAYER_VOCABULARY = "vocab_size_per_layer_input"


@dataclass(frozen=True)
class Architecture:
    """A kind and size of model.

    Attributes:
        knows_wrappers: Whether a multimodal checkpoint is built as its own class, with only its text to train. The
            first release built whatever `AutoModelForCausalLM` made of it.
        has_a_head: Whether it scores whole sequences. It is then `masked` if it attends in both directions.
        pad_token_id: What such a model skips at a sequence's end.
    """

    config: PreTrainedConfig
    masked: bool = False
    trust_remote_code: bool = False
    knows_wrappers: bool = True
    has_a_head: bool = False
    pad_token_id: int | None = None

    @property
    def is_wrapped(self) -> bool:
        """Whether the language model lies inside a multimodal one."""
        config = self.config
        if self.masked or not self.knows_wrappers or config.is_encoder_decoder or config.get_text_config() is config:
            return False
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return False
        wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__
        return all(name == wrapper or not name.endswith("ForCausalLM") for name in config.architectures or [])

    @property
    def is_an_encoder(self) -> bool:
        """Whether it can train only as a masked model."""
        if heads := getattr(self.config, "auto_map", None):
            return "AutoModelForMaskedLM" in heads and "AutoModelForCausalLM" not in heads
        return type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False)

    def build(self, **options: Any) -> PreTrainedModel:
        """The model in fp32, with real and freshly initialised weights."""
        config = copy.deepcopy(self.config)
        model = self.family.from_config(
            config, dtype=torch.float32, trust_remote_code=self.trust_remote_code, **options
        )
        if self.pad_token_id is not None:  # only now, or that token's embedding would get no gradient
            model.config.get_text_config().pad_token_id = self.pad_token_id
        return model

    @property
    def family(self) -> Any:
        """The auto class that loads it."""
        if self.has_a_head:
            return AutoModelForSequenceClassification
        if self.masked:
            return AutoModelForMaskedLM
        if self.is_wrapped:
            return AutoModelForImageTextToText
        return AutoModelForCausalLM

    def changed(self, **fields: Any) -> Self:
        """Return a copy with other values in the config of its language model."""
        config = copy.deepcopy(self.config)
        for name, value in fields.items():
            setattr(config.get_text_config(), name, value)
            if hasattr(config, name):
                setattr(config, name, value)
        return replace(self, config=config)

    def meta_model(self) -> PreTrainedModel:
        try:
            with init_empty_weights(include_buffers=False), _NoWastedWork():
                model = self.build()
        except Exception as error:  # a constructor given impossible sizes can raise anything
            kind = "a masked language model" if self.masked else "a causal language model"
            if self.has_a_head:
                kind = "a sequence classifier"
            reason = summarise(error)
            advice = "Check objective.name and model.overrides."
            if "Unrecognized configuration" in str(error):
                reason = "transformers has no such head for it"
                if type(self.config) in MODEL_FOR_MASKED_LM_MAPPING:
                    advice = "Set objective.name=mlm."
            raise UserError(
                f"model.path: cannot build {self.config.model_type} as {kind}: {reason}. {advice}"
            ) from error
        self._check(model.config.get_text_config())
        model.tie_weights()  # moving each parameter to the meta device untied them
        return model

    def _check(self, config: PreTrainedConfig) -> None:
        """Refuse what transformers builds without complaint, but cannot train."""
        if not self.masked and type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True):
            raise UserError(
                f"model.path: {config.model_type} attends in both directions, so it would see the tokens that it is to "
                "predict. Set objective.name: mlm, or make it a decoder with model.overrides.is_decoder: true."
            )
        counts = (per_layer(config, name) for name in ("num_attention_heads", "num_key_value_heads"))
        for heads, shared in zip(*counts, strict=False):
            if heads and shared and heads % shared:
                problem = f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({shared})"
                raise UserError(f"model.overrides: {problem}.")


class _NoWastedWork(TorchFunctionMode):
    """Skips what is of no use on the meta device: allocating stacked experts, and drawing initial values.

    torch draws for a meta tensor in Python, which would be most of the time that a meta model takes.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        if function in (torch.empty, torch.zeros):
            shape = function(*args, **(kwargs or {}) | {"device": "meta"})
            if shape.ndim == 3 and shape.numel() > _LARGEST_BUFFER:
                return shape
        return function(*args, **kwargs or {})


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers, which are the units of sharding, activation checkpointing and compilation."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from blocks(child)


def expert_layers(module: nn.Module) -> list[nn.Module]:
    """Return the modules that hold all the experts of a layer in stacked matrices."""
    return [layer for layer in module.modules() if hasattr(layer, "is_transposed") or runs_every_expert(layer)]


def runs_every_expert(layer: nn.Module) -> bool:
    """Llama 4 gives every token to every expert, scaled by a score that is zero for all but a few."""
    return any(kind.__name__ == "Llama4TextExperts" for kind in type(layer).__mro__)


def language_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model itself, or if it is a wrapper, the innermost one that holds the tokens' embeddings."""
    if model.config.get_text_config() is model.config:
        return model
    embeddings = model.get_input_embeddings()
    inner = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [each for each in inner if embeddings in each.modules()][-1]


def pooling_of(model: PreTrainedModel) -> Pooling:
    return Pooling(Architecture(model.config).is_an_encoder, model.config.get_text_config().pad_token_id)


def pools_by_mean(config: PreTrainedConfig) -> bool:
    return getattr(config, "classifier_pooling", None) == "mean"


def has_dropout(model: PreTrainedModel) -> bool:
    rates = [rate for name, rate in model.config.get_text_config().to_dict().items() if "attention_drop" in name]
    return any(rates) or any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


def stored_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a model's files, unlike those that it computes, such as rotary frequencies."""
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def aliases(model: nn.Module) -> dict[str, str]:
    """Each further name of a tied parameter, and its first name, which is the one that we use."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter]}


def materialise(parameter: nn.Parameter, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Give a meta parameter zeroed memory. It stays the same object, so ties hold. Integers stay integers."""
    if dtype is None or not parameter.is_floating_point():
        dtype = parameter.dtype
    values = torch.zeros(parameter.shape, dtype=dtype, device=device)
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def first_position(model: PreTrainedModel) -> int:
    """Return the first token's position id. RoBERTa and its kin count from just past the padding id."""
    embeddings = getattr(model.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if padding is None:
        return 0
    return padding + 1


def position_limit(model: PreTrainedModel) -> int | None:
    """The longest sequence that a model with a learned table of positions can take."""
    tables = ("wpe", "position_embeddings", "embed_positions", "positions_embed")
    if any(name.rpartition(".")[2] in tables and isinstance(m, nn.Embedding) for name, m in model.named_modules()):
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        return positions and positions - first_position(model)
    return None


def vocabulary_modules(model: PreTrainedModel) -> list[nn.Module]:
    """The modules that have a row for each token: the embeddings, any that the layers have besides, and the head."""
    ends = [module for module in (model.get_input_embeddings(), model.get_output_embeddings()) if module is not None]
    config = model.config.get_text_config()
    if getattr(config, PER_LAYER_VOCABULARY, None) == config.vocab_size:
        ends += [module for name, module in model.named_modules() if name.endswith(".embed_tokens_per_layer")]
    return ends


def vocabulary_tensors(model: PreTrainedModel) -> set[str]:
    parameters = {parameter for module in vocabulary_modules(model) for parameter in module.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter in parameters}


def rope_depends_on_length(config: PreTrainedConfig, max_length: int) -> bool:
    """Return whether RoPE changes its frequencies once a batch outgrows the original context."""
    rope = getattr(config, "rope_parameters", None) or {}
    for layer in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if layer.get("rope_type") in ("dynamic", "longrope"):
            original = layer.get("original_max_position_embeddings") or config.max_position_embeddings
            if max_length > min(original, config.max_position_embeddings):
                return True
    return False
