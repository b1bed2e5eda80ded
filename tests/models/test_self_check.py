"""The variable-length kernels, stood in for by their documentation, and the check that each must pass at start-up."""

import sys
from types import ModuleType

import pytest
import torch

from tests.models.test_scorer import gradients, own_logprobs, sequences
from tests.support import tiny
from unbroken.data.load.pack import pack
from unbroken.models.attention import kernels
from unbroken.models.attention.kernels import FLASH_2, FLASH_3
from unbroken.models.build.meta_model import Architecture
from unbroken.models.fast import head
from unbroken.models.scorer import Scorer
from unbroken.models.self_check import Probe
from unbroken.models.self_check.compare import TOLERANCES
from unbroken.models.self_check.operators import attention_reason
from unbroken.models.transforms import NO_KERNELS, Kernels, Recipe

CPU = torch.device("cpu")


def with_logsumexp(
    query, key, value, query_starts, key_starts, scale, causal, left, right, softcap=0.0, drop=0.0, seed=0, given=None
):
    """FlashAttention's variable-length call: windows count from the bottom right corner, and -1 is unbounded.

    Its backward takes the softmax's denominators from a `given` log-sum-exp.
    """
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query.shape[-1] == key.shape[-1] == value.shape[-1]
    assert query.shape[-1] % 8 == 0
    groups, generator = query.shape[1] // key.shape[1], torch.Generator().manual_seed(seed)
    key, value = (tensor.repeat_interleave(groups, 1).split(key_starts.diff().tolist()) for tensor in (key, value))
    outputs, sums = [], []
    for q, k, v in zip(query.split(query_starts.diff().tolist()), key, value, strict=True):
        ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
        hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right) | causal & (ahead > 0)
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        scores = scores.masked_fill(hidden, -torch.inf)
        own = scores.logsumexp(-1, keepdim=True)
        weights = (scores - own).exp()
        if given is not None:  # whatever it holds beyond the keys' own sum is a constant
            done = sum(each.shape[1] for each in sums)
            rest = (given[:, done : done + len(q), None] - own.detach()).expm1().clamp(min=0) * own.detach().exp()
            weights = weights * own.exp() / (own.exp() + rest)
        sums.append(own[..., 0])
        weights = weights * (torch.rand(weights.shape, generator=generator) >= drop) / (1 - drop)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v.float()))
    return torch.cat(outputs).to(query.dtype), torch.cat(sums, dim=1)


def documented(*arguments, **options):
    return with_logsumexp(*arguments, **options)[0]


def _differentiated(grad_output, inputs, *settings):
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(documented(*inputs, *settings), inputs, grad_output)


class StandIn:
    """CPU kernels under torch's real schemas for FlashAttention-2. The attributes are faults that a test can set."""

    ignores_window = False
    forgets_mask = False

    def __init__(self):
        self.calls = []

    def forward(self, q, k, v, q_starts, k_starts, most_q, most_k, drop, causal, _, *, scale, **window):
        assert (most_q, most_k) == (max(2, q_starts.diff().max()), max(2, k_starts.diff().max()))
        self.calls.append((q.shape[1], k.shape[1]))
        seed = int(torch.randint(1, 2**31, ())) if drop else 0
        output, sums = with_logsumexp(
            q, k, v, q_starts, k_starts, scale, causal, *self._window(**window), 0.0, drop, seed
        )
        state = torch.tensor([seed, 0], dtype=torch.uint64)
        return output, sums, state, torch.empty(0), torch.empty(0)

    def backward(
        self, grad, q, k, v, _, sums, q_starts, k_starts, ___, ____, drop, causal, state, _____, *, scale, **w
    ):
        seed = 0 if self.forgets_mask else int(state[0])
        return _differentiated(
            grad, (q, k, v), q_starts, k_starts, scale, causal, *self._window(**w), 0.0, drop, seed, sums
        )

    def _window(self, window_size_left, window_size_right):
        return (-1, -1) if self.ignores_window else (window_size_left, window_size_right)


@pytest.fixture
def flash():
    stand_in = StandIn()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", stand_in.forward, "CPU")
        library.impl("_flash_attention_backward", stand_in.backward, "CPU")
        yield stand_in


# The arguments of FlashAttention-3's operators that we pass, by their names and defaults in its hopper/flash_api.cpp.
FLASH_3_OPTIONS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None, "
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1, "
    "float softcap=0.0"
)
FLASH_3_FORWARD = f"fwd(Tensor q, Tensor k, Tensor v, *, {FLASH_3_OPTIONS}, int num_splits=0) -> (Tensor, Tensor)"
FLASH_3_BACKWARD = (
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, Tensor(a!) dq, Tensor(b!) dk, "
    f"Tensor(c!) dv, *, {FLASH_3_OPTIONS}, bool deterministic=False) -> ()"
)


def _flash_3_settings(
    cu_seqlens_q, cu_seqlens_k, softmax_scale, is_causal=False, window_size_left=-1, window_size_right=-1, **others
):
    window = (window_size_left, window_size_right)
    return cu_seqlens_q, cu_seqlens_k, softmax_scale, is_causal, *window, others.get("softcap", 0.0)


def _flash_3_forward(q, k, v, **options):
    return with_logsumexp(q, k, v, *_flash_3_settings(**options))


def _flash_3_backward(grad, q, k, v, _, sums, *gradients, **options):
    computed = _differentiated(grad, (q, k, v), *_flash_3_settings(**options), 0.0, 0, sums)
    for gradient, values in zip(gradients, computed, strict=True):
        gradient.copy_(values)


def test_flash_attention_3_gives_the_plain_values_and_gradients(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", ModuleType("flash_attn_interface"))
    with torch.library._scoped_library("flash_attn_3", "DEF") as library:
        library.impl(library.define(FLASH_3_FORWARD), _flash_3_forward, "CPU")
        library.impl(library.define(FLASH_3_BACKWARD), _flash_3_backward, "CPU")
        assert attention_reason(FLASH_3, CPU, torch.float32) is None


def probe(kind, dtype=torch.float32, **changes):
    masked = kind in tiny.MASKED
    meta_model = Architecture(tiny.config(kind, **changes), masked).meta_model
    return Probe(meta_model, masked, True, True, CPU, dtype, False, 128, 64)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "modernbert", "deepseek_v3"])
def test_each_layer_makes_one_call_with_its_keys_unrepeated(kind, flash):
    latent = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8}
    latent |= {"qk_nope_head_dim": 4, "v_head_dim": 6, "first_k_dense_replace": 2}
    model, batch = tiny.model(kind, **latent if kind == "deepseek_v3" else {}), sequences(kind in tiny.MASKED)
    model.set_attn_implementation("eager")
    expected = own_logprobs(model, batch)
    expected_gradients = gradients(expected.sum(), model)
    logprobs = Scorer(model, Recipe(True, Kernels((FLASH_2,))))(pack(batch, padded=False)).logprobs
    torch.testing.assert_close(logprobs, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradients(logprobs.sum(), model), expected_gradients, rtol=1e-4, atol=1e-4)
    assert flash.calls == [(4, 2 if kind in ("llama", "mistral") else 4)] * 2


def test_attention_dropout_takes_the_one_call_too(flash):
    model = tiny.model("bert", attention_probs_dropout_prob=0.1).train()
    Scorer(model, Recipe(True, Kernels((FLASH_2,))))(pack(sequences(masked=True), padded=False))
    assert len(flash.calls) == 2


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_right_kernel_passes(flash, dtype):
    assert probe("gpt2", dtype, attn_pdrop=0.1).unsupported_reason(NO_KERNELS, Kernels((FLASH_2,))) is None


@pytest.mark.parametrize(
    ("fault", "reason"), [("ignores_window", "values differ"), ("forgets_mask", "does not repeat")]
)
def test_a_wrong_kernel_is_caught_in_bf16(flash, fault, reason):
    setattr(flash, fault, True)
    assert reason in attention_reason(FLASH_2, CPU, torch.bfloat16)


@pytest.mark.parametrize("kernel", [FLASH_2, FLASH_3])
def test_a_kernel_that_cannot_run_here_gives_a_reason(kernel):
    assert "it failed with" in probe("llama").unsupported_reason(NO_KERNELS, Kernels((kernel,)))


@pytest.mark.parametrize(
    ("allowed", "changes", "chosen"),
    [
        ((FLASH_3, FLASH_2), {}, FLASH_3),
        ((FLASH_3, FLASH_2), {"dropout": 0.1}, FLASH_2),
        ((FLASH_3, FLASH_2), {"softcap": 30.0}, FLASH_3),
        ((FLASH_2,), {"softcap": 30.0}, kernels.RECOMPUTED),
        ((), {}, kernels.CPU_FLASH),
    ],
)
def test_the_fastest_kernel_that_takes_a_call_is_chosen(allowed, changes, chosen):
    tensor = torch.empty(3, 2, 64)
    assert kernels.choose(allowed, tensor, tensor, kernels.Rule(True, 1.0, **changes)) == chosen


def _compiling_with(monkeypatch, change):
    """Stand in for Inductor with eager code whose result `change` may spoil."""
    monkeypatch.setattr(
        "unbroken.models.fast.compiled.compile_function", lambda f, dynamic: lambda *a, **k: change(f(*a, **k))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_with_right_values_and_wrong_gradients_are_caught(monkeypatch, dtype):
    compiled = Kernels(compiled_blocks=True)
    _compiling_with(monkeypatch, lambda hidden: hidden)
    assert probe("llama", dtype).unsupported_reason(NO_KERNELS, compiled) is None
    _compiling_with(monkeypatch, lambda hidden: 0.8 * hidden + 0.2 * hidden.detach())
    assert "gradients of" in probe("llama", dtype).unsupported_reason(NO_KERNELS, compiled)


def test_a_fused_head_that_forgets_the_soft_cap_is_caught(monkeypatch):
    _compiling_with(monkeypatch, lambda chunk: chunk)
    formula = head._formula
    assert probe("gemma2").unsupported_reason(NO_KERNELS, Kernels(fused_head=True)) is None
    monkeypatch.setattr(
        head, "_formula", lambda raw, labels, w: formula(raw, labels, w._replace(transform=head.LogitTransform()))
    )
    assert "values differ" in probe("gemma2").unsupported_reason(NO_KERNELS, Kernels(fused_head=True))


@pytest.mark.slow
@pytest.mark.thorough
def test_inductors_rounding_in_bf16_stays_well_inside_the_tolerance(monkeypatch):
    monkeypatch.setitem(TOLERANCES, torch.bfloat16, TOLERANCES[torch.bfloat16] / 3)
    wide = probe("qwen3", torch.bfloat16, hidden_size=256, intermediate_size=512, head_dim=64)
    assert wide.unsupported_reason(NO_KERNELS, Kernels(fused_head=True, compiled_blocks=True)) is None


@pytest.mark.parametrize("spoilt", [(False, True), (False, False), (True, False)], ids=str)
def test_every_form_of_the_fused_head_is_checked(monkeypatch, spoilt):
    def formula(raw, labels, wanted):
        return right(raw.roll(int((wanted.details, wanted.gradient) == spoilt), 1), labels, wanted)

    right = head._formula
    _compiling_with(monkeypatch, lambda chunk: chunk)
    monkeypatch.setattr(head, "_formula", formula)
    assert "differ" in probe("llama").unsupported_reason(NO_KERNELS, Kernels(fused_head=True))


def test_the_blocks_graph_without_gradients_is_checked(monkeypatch):
    _compiling_with(monkeypatch, lambda hidden: hidden if torch.is_grad_enabled() else hidden.roll(1, 1))
    assert "without gradients differ" in probe("llama").unsupported_reason(NO_KERNELS, Kernels(compiled_blocks=True))
