"""The start-up check in bf16 at each family's real head size: rounding passes with room, and planted errors fail."""

from dataclasses import replace

import pytest
import torch

from tests.models import test_self_check
from tests.support import families
from unbroken.models import self_check
from unbroken.models.attention import Layout, kernels
from unbroken.models.attention.kernels import FLASH_2
from unbroken.models.build.meta_model import Architecture
from unbroken.models.self_check import Probe
from unbroken.models.self_check.compare import TOLERANCES, disagreement
from unbroken.models.self_check.operators import attention_reason
from unbroken.models.self_check.stand_ins import fill_at_random
from unbroken.models.transforms import NO_KERNELS, Kernels

CPU = torch.device("cpu")
flash = test_self_check.flash

_DELTA = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 32}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}}
_MROPE_64 = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
# What differs from heads of 128.
REAL_HEADS = {
    "qwen3_next": _DELTA,
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA,
    "qwen4": _DELTA | {"indexer_head_dim": 128, "rope_parameters": _MROPE_64},
    "qwen3_vl": _MROPE,
    "gemma2": {"head_dim": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": {"head_dim": 256},
    "gemma4": {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
    "gpt_oss": {"head_dim": 64},
    "phi3": {"head_dim": 96, "hidden_size": 384, "rope_parameters": _LONG_ROPE},
    "deepseek_v3": {"head_dim": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "lfm2": {"head_dim": 64},
    "granitemoehybrid": _MAMBA,
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 32},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 512},
}


def real_probe(family):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128} | REAL_HEADS.get(family, {})
    if "moe_intermediate_size" in families.TEXTS[family]:
        sizes["moe_intermediate_size"] = 128
    meta_model = Architecture(families.config(family, **sizes)).meta_model
    return Probe(meta_model, False, True, True, CPU, torch.bfloat16, False, 192, 96)


@pytest.fixture
def half_the_tolerance(monkeypatch):
    monkeypatch.setitem(TOLERANCES, torch.bfloat16, TOLERANCES[torch.bfloat16] / 2)


# Each has had weights on which rounding was blown up: by a norm about zero, unscaled scores, or a choice of keys.
SENSITIVE = ["gemma3", "gemma4", "qwen4"]
OTHERS = [pytest.param(family, marks=pytest.mark.thorough) for family in families.TEXTS if family not in SENSITIVE]


@pytest.mark.parametrize("family", SENSITIVE + OTHERS)
@pytest.mark.slow
def test_rounding_takes_under_half_of_the_tolerance(family, flash, half_the_tolerance, monkeypatch):
    probe = real_probe(family)
    plain = probe.run(NO_KERNELS)
    assert disagreement(probe.run(Kernels((FLASH_2,))), plain, torch.bfloat16) is None

    # A fused kernel rounds less often than the plain operations. The extreme of that is fp32 on the same weights.
    def in_fp32(model, idle, device, dtype):
        fill_at_random(model, idle, device, torch.bfloat16)
        model.float()

    monkeypatch.setattr(self_check, "fill_at_random", in_fp32)
    assert disagreement(probe.run(NO_KERNELS), plain, torch.bfloat16) is None


def wrong_scale(call):
    return call._replace(rule=replace(call.rule, scale=1.25 * call.rule.scale))


def wrong_window(call):
    return call._replace(rule=replace(call.rule, window=call.rule.window and call.rule.window + 1))


def leaking(call):
    """Make the last two examples one."""
    layout = call.layout
    lengths = (*layout.lengths[:-2], sum(layout.lengths[-2:]))
    prefixes = (None, 0, 0, *[None] * (len(lengths) - 3))
    return call._replace(layout=Layout.of(lengths, prefixes, CPU, layout.kernels))


class Faulty:
    """FlashAttention-2 with an error at large heads only, so that nothing but the model's own probe can catch it."""

    def __init__(self, fault):
        self._right = kernels.KERNELS[FLASH_2]
        self._fault = fault

    def forward(self, call):
        return self._right.forward(self._spoilt(call))

    def backward(self, call, result, grad_output):
        grad_query, grad_key, *others = self._right.backward(self._spoilt(call), result, grad_output)
        if self._fault == "gradient" and call.query.shape[-1] > 64:
            grad_key = 0.8 * grad_key
        return grad_query, grad_key, *others

    def _spoilt(self, call):
        if self._fault == "gradient" or call.query.shape[-1] <= 64:
            return call
        return {"scale": wrong_scale, "window": wrong_window, "leak": leaking}[self._fault](call)


@pytest.mark.parametrize("fault", ["scale", "window", "leak", "gradient"])
@pytest.mark.parametrize(
    "family", ["gemma4", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("gemma3", "mistral", "olmo3"))]
)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_a_planted_error_fails(family, fault, flash, monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, FLASH_2, Faulty(fault))
    assert attention_reason(FLASH_2, CPU, torch.bfloat16) is None
    reason = real_probe(family).unsupported_reason(NO_KERNELS, Kernels((FLASH_2,)))
    assert "differ from the plain ones" in reason


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_gemma_4s_compiled_blocks_take_under_half_of_the_tolerance(half_the_tolerance):
    assert real_probe("gemma4").unsupported_reason(NO_KERNELS, Kernels(compiled_blocks=True)) is None
