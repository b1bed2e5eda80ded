"""Resolves the `auto` settings. They depend on the model and the kind of device, never on free memory."""

import torch
from transformers import PreTrainedConfig

from unbroken.config.schema import TrainConfig
from unbroken.errors import UserError
from unbroken.models.settings import largest

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The plain path holds all its logits, several times over in fp32.
_PLAIN_PATH_LOGITS = 1 << 29


def precision(config: TrainConfig, device: torch.device) -> torch.dtype:
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if config.precision == "auto":
        return torch.bfloat16 if native_bf16 else torch.float32
    if config.precision == "bf16" and device.type == "cuda" and not native_bf16:
        raise UserError("train.precision: this GPU has no bf16. Use fp16 or fp32.")
    return DTYPES[config.precision]


def micro_batch_tokens(config: TrainConfig, model: PreTrainedConfig, fast: bool, device: torch.device) -> int:
    """On a CPU, few enough tokens to stay near the cache; on a GPU, enough to hide launches and gathers."""
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    if device.type == "cpu":
        return 512
    tokens = 16384 if _width(model) <= 2048 else 8192
    return tokens if fast else min(tokens, _PLAIN_PATH_LOGITS // model.vocab_size)


def recomputes(config: TrainConfig, model: PreTrainedConfig, tokens: int, width: int, memory: float) -> bool | str:
    """`auto` recomputes when a micro-batch's activations, of `width` bytes each, would take a third of `memory`."""
    if config.activation_checkpointing != "auto":
        return config.activation_checkpointing
    return activation_bytes(model, tokens, width, recompute=False) > memory / 3


def device_memory(device: torch.device) -> float:
    """A CPU counts as 12 GiB."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 12 * 2**30


def activation_bytes(model: PreTrainedConfig, tokens: int, width: int, recompute: bool | str) -> float:
    """What the blocks keep for backward, and the one block that is being recomputed."""
    hidden = _width(model)
    inner = (largest(model, "intermediate_size") or 4 * hidden) * (largest(model, "num_experts_per_tok") or 1)
    whole, selective = 11 * hidden + 4 * inner, 6 * hidden + 2 * inner
    kept = selective if recompute == "selective" else hidden if recompute else whole
    return tokens * width * ((largest(model, "num_hidden_layers") or 32) * kept + bool(recompute) * whole)


def _width(model: PreTrainedConfig) -> int:
    return largest(model, "hidden_size") or 4096
