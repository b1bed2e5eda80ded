"""A preset or a user's DeepSpeed JSON, checked against the run's config and completed from it."""

from pathlib import Path
from typing import Any

import torch

from unbroken.config.documents import bundled_configs, flatten, read_document
from unbroken.config.schema import OptimizerConfig
from unbroken.errors import UserError, did_you_mean

_ZERO = "zero_optimization"
_SIZES = ["reduce_bucket_size", "allgather_bucket_size", "sub_group_size", "stage3_prefetch_bucket_size"]
_SIZES += ["stage3_max_live_parameters", "stage3_max_reuse_distance"]
_SIZES += ["stage3_param_persistence_threshold", "stage3_model_persistence_threshold"]
_SWITCHES = ["overlap_comm", "contiguous_gradients", "reduce_scatter", "allgather_partitions", "round_robin_gradients"]
_SWITCHES += ["memory_efficient_linear", "offload_optimizer.pin_memory", "offload_param.pin_memory"]
# Keys that change only speed and memory, with what they may be. They go to DeepSpeed as they are.
_TUNABLE: dict[str, tuple[Any, ...] | type] = {
    f"{_ZERO}.stage": (1, 2, 3),
    f"{_ZERO}.offload_optimizer.device": ("none", "cpu"),
    f"{_ZERO}.offload_param.device": ("none", "cpu"),
    **{f"{_ZERO}.{name}": int for name in _SIZES},
    **{f"{_ZERO}.{name}": (True, False) for name in _SWITCHES},
}
# Keys that govern what DeepSpeed does not do here: printing, saving, and fp16's scale, which all engines share.
_WITHOUT_EFFECT = {
    *["steps_per_print", "wall_clock_breakdown", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"],
    f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
}
_SET_ELSEWHERE = {
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens",
    "gradient_accumulation_steps": "train.batch_size and train.micro_batch_tokens",
    "scheduler": "optimizer.schedule",
    "activation_checkpointing": "train.activation_checkpointing",
}


def zero_config(name: str | None, optimizer: OptimizerConfig, dtype: torch.dtype, batch_size: int) -> dict[str, Any]:
    """The complete config for `deepspeed.initialize`."""
    path = _find(name or "zero3")
    document = read_document(path)
    ours = _implied(optimizer, dtype, batch_size)
    zero: dict[str, Any] = {}
    problems = []
    for key, value in flatten(document):
        if value == "auto" or key in _WITHOUT_EFFECT or _section_is_off(key, dtype):
            continue
        if problem := _problem(key, value, ours):
            problems.append(f"{key}: {problem}")
        elif key in _TUNABLE:
            *sections, last = key.split(".")[1:]
            place = zero.setdefault(sections[0], {}) if sections else zero
            place[last] = int(value) if _TUNABLE[key] is int else value
    zero = {key: value for key, value in zero.items() if not isinstance(value, dict) or value.get("device") == "cpu"}
    if "stage" not in zero and not any(problem.startswith(f"{_ZERO}.stage:") for problem in problems):
        problems.append(f"{_ZERO}.stage: required; it may be 1, 2 or 3.")
    if zero.get("stage", 3) != 3 and "offload_param" in zero:
        problems.append(f"{_ZERO}.offload_param: only stage 3 can offload parameters.")
    if problems:
        raise UserError(f"engine.config: in {path}:" + "".join(f"\n  {problem}" for problem in problems))
    if zero["stage"] == 1:  # it reduces once, after the last micro-batch, so there is nothing to overlap with
        zero["overlap_comm"] = False
    return {
        _ZERO: zero,
        # The batch is ours: DeepSpeed adds gradients until it is told to step, and divides by nothing but the ranks.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": optimizer.max_grad_norm or 0.0,
        # Without the check, stages 1 and 2 would not test the norm, which is how `ZeroEngine.step` learns it.
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }


def _find(name: str) -> Path:
    presets = {preset.stem: preset for preset in sorted((bundled_configs() / "deepspeed").glob("*.json"))}
    if name in presets:
        return presets[name]
    if (path := Path(name).expanduser()).is_file():
        return path
    raise UserError(f"engine.config: {name} is neither a file nor a preset ({', '.join(presets)}).")


def _implied(optimizer: OptimizerConfig, dtype: torch.dtype, batch_size: int) -> dict[str, tuple[Any, str]]:
    """The values that a user's JSON may repeat but not contradict, and the keys of ours that set them."""
    return {
        "train_batch_size": (batch_size, "train.batch_size"),
        "gradient_clipping": (optimizer.max_grad_norm or 0, "optimizer.max_grad_norm"),
        "bf16.enabled": (dtype == torch.bfloat16, "train.precision"),
        "fp16.enabled": (dtype == torch.float16, "train.precision"),
        "optimizer.type": (optimizer.name, "optimizer.name"),
        "optimizer.params.lr": (optimizer.lr, "optimizer.lr"),
        "optimizer.params.betas": (list(optimizer.betas), "optimizer.betas"),
        "optimizer.params.eps": (optimizer.eps, "optimizer.eps"),
        "optimizer.params.weight_decay": (optimizer.weight_decay, "optimizer.weight_decay"),
        "communication_data_type": ("fp32", "gradients are always added in fp32"),
        "data_types.grad_accum_dtype": ("fp32", "gradients are always added in fp32"),
        "fp16.loss_scale": (0, "the loss scale is always dynamic"),
        "fp16.initial_scale_power": (16, "every engine's loss scale"),
        "fp16.loss_scale_window": (1000, "every engine's loss scale"),
        "fp16.min_loss_scale": (1, "every engine's loss scale"),
    }


def _section_is_off(key: str, dtype: torch.dtype) -> bool:
    return key.startswith("fp16.") and key != "fp16.enabled" and dtype != torch.float16


def _problem(key: str, value: Any, ours: dict[str, tuple[Any, str]]) -> str | None:
    if key in ours:
        expected, origin = ours[key]
        agrees = value == expected or (isinstance(value, str) and value.lower() == str(expected).lower())
        if agrees:
            return None
        return f'{value!r} contradicts {expected!r} ({origin}). Remove it or write "auto".'
    allowed = _TUNABLE.get(key)
    if isinstance(allowed, tuple):
        if value in allowed:
            return None
        return f"{value!r} is not supported; it may be {', '.join(map(repr, allowed))}."
    if allowed is int:
        if isinstance(value, int | float) and 0 <= value < 2**63:
            return None
        return f"{value!r} is not a size."
    if origin_key := _SET_ELSEWHERE.get(key.split(".")[0]):
        return f"this is set by {origin_key}. Remove it."
    return f"not supported. Remove it.{did_you_mean(key, [*_TUNABLE, *ours])}"
