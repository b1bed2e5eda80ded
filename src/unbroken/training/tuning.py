"""Resolves the `auto` settings. They depend on the model and the kind of device, never on free memory."""

import torch
from transformers import PreTrainedConfig

from unbroken.config.schema import TrainConfig
from unbroken.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# What a transformer block keeps for backward, in values for each token and unit of width.
_ACTIVATIONS_PER_WIDTH = 20
# The plain path holds all its logits, several times over in fp32.
_PLAIN_PATH_LOGITS = 1 << 29


def precision(config: TrainConfig, device: torch.device) -> torch.dtype:
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if config.precision == "auto":
        return torch.bfloat16 if native_bf16 else torch.float32
    if config.precision == "bf16" and device.type == "cuda" and not native_bf16:
        raise UserError("train.precision: this GPU has no bf16. Use fp16 or fp32.")
    return _DTYPES[config.precision]


def micro_batch_tokens(config: TrainConfig, model: PreTrainedConfig, fast: bool, device: torch.device) -> int:
    """On a CPU, few enough tokens to stay near the cache; on a GPU, enough to hide launches and gathers."""
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    if device.type == "cpu":
        return 512
    tokens = 16384 if _width(model) <= 2048 else 8192
    return tokens if fast else min(tokens, _PLAIN_PATH_LOGITS // model.vocab_size)


def checkpoints_activations(
    config: TrainConfig, model: PreTrainedConfig, tokens: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """`auto` recomputes when a micro-batch's activations would take over a third of the GPU, or 4 GiB on a CPU."""
    if config.activation_checkpointing != "auto":
        return config.activation_checkpointing
    allowance = torch.cuda.get_device_properties(device).total_memory / 3 if device.type == "cuda" else 2**32
    layers = getattr(model, "num_hidden_layers", 32)
    return tokens * layers * _width(model) * _ACTIVATIONS_PER_WIDTH * dtype.itemsize > allowance


def _width(model: PreTrainedConfig) -> int:
    return getattr(model, "hidden_size", 4096)
