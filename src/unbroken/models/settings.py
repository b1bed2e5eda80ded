"""Reads what architectures spell in different ways out of a language model's config."""

from typing import Any

from transformers import PreTrainedConfig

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
