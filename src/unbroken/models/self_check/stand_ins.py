"""The models that the self-check runs: a small copy with all the layers, and random weights at the real width."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from unbroken.models import nf4, transformers_internals
from unbroken.models.build.head import output_layer
from unbroken.models.build.meta_model import experts, language_model, largest, materialise, move_buffers, per_layer
from unbroken.models.nf4.quantized import PACKED, quantized_weights

VOCABULARY = 96
_WINDOW = 6
# The most that each of these may be in the small copy. All layers stay, since late ones can be of another kind.
_CEILINGS = {
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["n_inner", "ffn_dim", "hidden_dim", "q_lora_rank", "kv_lora_rank"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 16),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    **dict.fromkeys(["intermediate_size_mlp", "shared_intermediate_size", "moe_shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["moe_latent_size", "hidden_size_per_layer_input", "hc_lowrank", "block_multiple_of"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "ssm_state_size"], 16),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "indexer_n_heads"], 2),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], 2),
}
_VECTOR_DEVIATION = 0.1
# A recurrent layer's state then lasts for tens of tokens, so it matters whether a kernel carries it between chunks.
_LOG_DECAY_RATE = -3.0


def shrunk(original: PreTrainedConfig, max_length: int) -> PreTrainedConfig:
    """Return the config of a small copy with all the same layers."""
    whole = copy.deepcopy(original)
    config = whole.get_text_config()
    changes = {name: ceiling for name, ceiling in _CEILINGS.items() if largest(config, name) > ceiling}
    if heads := largest(config, "num_attention_heads"):
        changes |= {"num_attention_heads": 2, "hidden_size": 2 * (config.hidden_size // heads)}
        if key_heads := largest(config, "num_key_value_heads"):
            changes["num_key_value_heads"] = 2 if key_heads == heads else 1
        if largest(config, "word_embed_proj_dim") == config.hidden_size:
            changes["word_embed_proj_dim"] = changes["hidden_size"]
    # A window that real examples outgrow must be one that the probes outgrow.
    window = "local_attention" if hasattr(config, "local_attention") else "sliding_window"
    for name in (window, "attention_chunk_size"):
        if 0 < largest(config, name) < 2 * max_length:
            changes[name] = _WINDOW
    if largest(config, "floor_scale"):  # which a pack outgrows, even if no example does
        changes["floor_scale"] = _WINDOW
    if largest(config, "indexer_budget"):
        changes["indexer_budget"] = 2 * config.indexer_compress_ratio
    _change_every_layer(config, changes | _narrow_mamba(config, changes.get("hidden_size")))
    for name in whole.sub_configs:
        tower = getattr(whole, name)
        if tower is not None and config is not whole and tower is not config:
            _change_every_layer(tower, {depth: 1 for depth in ("depth", "num_hidden_layers") if largest(tower, depth)})
    return whole


def _narrow_mamba(config: PreTrainedConfig, hidden: int | None) -> dict[str, int]:
    """Give Mamba two heads in one group, as wide as its settings demand."""
    if not hidden or not largest(config, "mamba_n_heads", "mamba_num_heads"):
        return {}
    inner = hidden * largest(config, "mamba_expand", "expand")
    sizes = {"mamba_n_heads": 2, "mamba_num_heads": 2, "mamba_n_groups": 1, "n_groups": 1}
    sizes |= {"mamba_d_ssm": inner, "mamba_d_head": inner // 2, "mamba_head_dim": inner // 2}
    return {name: size for name, size in sizes.items() if largest(config, name)}


def _change_every_layer(config: PreTrainedConfig, changes: dict[str, int]) -> None:
    varying = {name: per_layer(config, name) for name in getattr(config, "per_layer_attributes", None) or ()}
    if varying:
        config.per_layer_config = None
    for name, value in changes.items():
        listed = getattr(config, name, None)
        setattr(config, name, [value] * len(listed) if isinstance(listed, list) else value)
    if varying:
        config.per_layer_config = {
            layer: {name: values[layer] for name, values in varying.items() if name not in changes}
            for layer in range(config.num_hidden_layers)
        }


def make_errors_show(small: PreTrainedModel) -> None:
    """Change a small copy's fresh weights so that rounding stays small and a wrong result does not."""
    modules: list[Any] = list(small.modules())
    for module in modules:
        if hasattr(module, "q_norm") and hasattr(module, "scaling") and hasattr(module, "head_dim"):
            # With larger scores and random weights, a deep model would blow rounding up past the tolerance.
            module.scaling = min(module.scaling, module.head_dim**-0.5)
    head = output_layer(small)
    with torch.no_grad():
        for parameter in small.parameters():
            if parameter.ndim > 1 and not parameter.any():  # a layer that starts switched off would hide a leak
                nn.init.normal_(parameter, std=0.02)
        # Logits large enough for a scale or a soft cap to show.
        nn.init.normal_(head.weight, std=2 / head.in_features**0.5)


@torch.no_grad()
def fill_at_random(model: PreTrainedModel, idle: set[nn.Parameter], device: torch.device, dtype: torch.dtype) -> None:
    """Give memory and values to all of a meta model's parameters but the `idle` ones.

    Like a trained model's, they keep activations and attention scores of the order of 1. With larger scores the softmax
    is one-hot, and rounding alone decides which key wins.
    """
    owner = language_model(model)
    expert_count = experts(model.config.get_text_config())
    quantized = quantized_weights(model)
    factors = _query_factors(model)
    for name, parameter in model.named_parameters():
        if parameter in idle:
            continue
        factor = factors.get(parameter, 1.0)
        materialise(parameter, device, dtype)
        if each := quantized.get(name.removesuffix(PACKED)):
            _fill_with_words(parameter, factor * _deviation(name, each.shape, expert_count))
        elif parameter.ndim == 1 and name.endswith(".weight"):
            _fill_norm(owner, model.get_submodule(name.removesuffix(".weight")), factor)
        elif parameter.ndim == 1 and name.endswith("scale"):
            parameter.normal_(1, _VECTOR_DEVIATION)
        elif name.endswith(".A_log"):
            parameter.normal_(_LOG_DECAY_RATE, _VECTOR_DEVIATION)
        elif parameter.ndim == 1:
            parameter.normal_(0, factor * _VECTOR_DEVIATION)
        elif deviation := _deviation(name, parameter.shape, expert_count):
            parameter.normal_(0, factor * deviation)
    head = output_layer(model).weight
    head.normal_(0, 1 / head.shape[-1] ** 0.5)
    move_buffers(model, device)


def _query_factors(model: PreTrainedModel) -> dict[nn.Parameter, float]:
    """Return what to multiply the queries' weights by, where attention is not scaled by the root of the head size.

    The scale itself must stay, since it is a constant of the graph that training will take from the cache.
    """
    factors: dict[nn.Parameter, float] = {}
    modules: list[Any] = list(model.modules())
    for module in modules:
        if not isinstance(getattr(module, "scaling", None), int | float) or not hasattr(module, "head_dim"):
            continue
        # A norm would undo any change to the projection before it.
        for name in ("q_norm", "q_proj"):
            layer = getattr(module, name, None)
            layer = getattr(layer, "base_layer", layer)
            if layer is not None and (parameters := list(layer.parameters())):
                factors |= dict.fromkeys(parameters, module.head_dim**-0.5 / module.scaling)
                break
    return factors


def _fill_norm(owner: PreTrainedModel, norm: Any, gain: float) -> None:
    """Make a norm multiply by about `gain`. Some multiply by their weight, and others, as Gemma 3's, by one more."""
    # The model's own initialiser knows which weight leaves the values as they are.
    norm.weight.fill_(1)
    transformers_internals.initialise(owner, norm)
    gains = torch.empty_like(norm.weight).normal_(gain, gain * _VECTOR_DEVIATION)
    norm.weight.sub_(1).add_(gains)


def _deviation(name: str, shape: tuple[int, ...], expert_count: int) -> float:
    """Return the standard deviation of a random matrix.

    A router and an indexer stay zero, or rounding would choose other experts and other keys.
    """
    if shape[:-1] == (expert_count,) or ".indexer." in name:
        return 0.0
    return 0.7 / max(shape[-2:]) ** 0.5


def _fill_with_words(words: torch.Tensor, deviation: float) -> None:
    """Draw codes at random. Their levels have a deviation of about a half."""
    blocks = len(words) // nf4.WORDS
    codes = torch.randint(256, (blocks, nf4.BLOCK // 2), dtype=torch.uint8, device=words.device)
    words.copy_(nf4.join(codes, deviation * (1.5 + torch.rand(blocks, device=words.device))))
