import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, Conv1D

from tests.support import tiny
from unbroken.data.load.pack import IGNORE, Sequence, completions, next_tokens, pack
from unbroken.models import attention
from unbroken.models.attention import layout
from unbroken.models.build.meta_model import Architecture, blocks
from unbroken.models.fast import head
from unbroken.models.fast.head import LogitTransform
from unbroken.models.scorer import Scorer
from unbroken.models.self_check import why_not_fast
from unbroken.models.self_check.stand_ins import shrunk
from unbroken.models.transforms import Recipe


def sequences(masked=False):
    rng = np.random.default_rng(0)
    rows = [rng.integers(6, tiny.VOCABULARY, length) for length in (19, 11, 11, 2, 30, 12, 9, 14)]
    if masked:
        return [Sequence(row, np.where(rng.random(len(row)) < 0.4, row[::-1], IGNORE)) for row in rows]
    return [*(next_tokens(row, rng.random(len(row)) < 0.7) for row in rows[:5]), *completions(*rows[5:])]


def own_logprobs(model, sequences):
    """The model's own forward, one sequence at a time."""
    values = []
    for sequence in map(Sequence.joined, sequences):
        logits = model(input_ids=torch.from_numpy(sequence.tokens)[None]).logits[0]
        rows = np.flatnonzero(sequence.labels != IGNORE)
        values.append(logits.log_softmax(-1)[rows, sequence.labels[rows]])
    return torch.cat(values)


def gradients(value, model):
    return torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("summed", [False, True], ids=["per_target", "summed"])
@pytest.mark.parametrize("kind", [*tiny.CAUSAL, *tiny.MASKED])
def test_both_paths_give_the_models_own_values_and_gradients(kind, summed, monkeypatch):
    monkeypatch.setattr(head, "_MIN_CHUNK_ROWS", 16)
    monkeypatch.setattr(head, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(head, "KEPT_LOGITS", {"cpu": 32 * tiny.VOCABULARY})  # some chunks are kept, and some not
    model, batch = tiny.model(kind), sequences(kind in tiny.MASKED)
    model.set_attn_implementation("eager")
    expected = own_logprobs(model, batch)
    expected = expected.sum() if summed else expected
    weights = torch.rand(expected.shape) - 2
    expected_gradients = gradients((expected * weights).sum(), model)
    for fast in (False, True):
        scorer = Scorer(copy.deepcopy(model), Recipe(fast))
        logprobs = scorer(pack(batch, padded=not fast), summed).logprobs
        torch.testing.assert_close(logprobs, expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(
            gradients((logprobs * weights).sum(), scorer), expected_gradients, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, *tiny.MASKED])
def test_the_self_check_admits_it(kind):
    assert why_not_fast(Architecture(tiny.config(kind), kind in tiny.MASKED), 64) is None


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "gemma2", "qwen3_moe", "phi3", "opt", "modernbert", "roberta", "ernie4_5_moe"]
)
@pytest.mark.slow
def test_the_self_check_shrinks_a_full_size_config(kind):
    config = AutoConfig.for_model(kind)
    small = Architecture(shrunk(config, 4096), kind in tiny.MASKED)
    assert sum(parameter.numel() for parameter in small.meta_model().parameters()) < 40e6
    assert why_not_fast(Architecture(config, kind in tiny.MASKED), 2048) is None


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("gemma3n_text", {}), ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2})],
)
def test_sizes_that_differ_between_layers_are_shrunk_too(kind, changes):
    small = Architecture(shrunk(AutoConfig.for_model(kind, **changes), 4096))
    assert sum(parameter.numel() for parameter in small.meta_model().parameters()) < 100e6


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("minimax", {"num_local_experts": 4, "layer_types": ["linear_attention", "full_attention"]}, "leak"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32},
            "rotary",
        ),
        ("stablelm", {}, "where an example ends"),
        ("bloom", {}, "attention cannot be replaced"),
    ],
)
def test_a_model_that_cannot_be_packed_is_told_why(kind, changes, reason):
    assert reason in why_not_fast(Architecture(tiny.config(kind, **changes)), 64)


def test_the_self_check_catches_a_logit_transform_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(LogitTransform, "of", lambda config: LogitTransform())
    assert "values differ" in why_not_fast(Architecture(tiny.config("gemma2", final_logit_softcapping=30.0)), 64)


def test_the_self_check_catches_right_values_with_wrong_gradients(monkeypatch):
    by_span = attention.by_span
    monkeypatch.setattr(attention, "by_span", lambda q, k, v, *rest: by_span(q, k, v.detach(), *rest))
    assert "gradients of its parameters differ" in why_not_fast(Architecture(tiny.config("llama")), 64)


@pytest.mark.parametrize("fast", [True, False])
def test_changing_one_example_leaves_its_neighbours_unchanged(fast):
    scorer, batch = Scorer(tiny.model("llama"), Recipe(fast)), sequences()
    changed = [batch[0], Sequence(batch[1].tokens[::-1].copy(), batch[1].labels), *batch[2:]]
    packs = [pack(rows, padded=not fast) for rows in (batch, changed)]
    before, after = (packed.per_sequence(scorer(packed).logprobs) for packed in packs)
    assert (before != after).tolist() == [number == 1 for number in range(len(batch))]


@pytest.mark.parametrize("fast", [True, False])
def test_a_micro_batch_without_targets_adds_zero(fast):
    scorer = Scorer(tiny.model("llama"), Recipe(fast))
    total = scorer(pack([next_tokens(np.arange(5), np.zeros(5, bool))], padded=not fast), summed=True).logprobs
    total.backward()
    assert total == 0
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in scorer.parameters())


def test_both_paths_describe_the_logits_alike():
    fast, plain = (
        Scorer(tiny.model("cohere"), Recipe(f))(pack(sequences(), not f), details=True) for f in (True, False)
    )
    assert len(fast.predictions) == len(fast.logprobs)
    torch.testing.assert_close(fast[1:3], plain[1:3])


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, *tiny.MASKED])
def test_the_last_feed_forward_layer_runs_at_the_targets_alone(kind):
    model, packed = tiny.model(kind), pack(sequences(kind in tiny.MASKED), padded=False)
    *_, block = blocks(model)
    rows = []
    last_layer = [module for module in block.modules() if isinstance(module, torch.nn.Linear | Conv1D)][-1]
    last_layer.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    Scorer(model, Recipe(fast=True))(packed)
    assert len(packed.labels) < sum(packed.lengths)
    assert rows == [sum(packed.lengths) if kind == "mixtral" else len(packed.labels)]


@pytest.mark.parametrize(("kind", "changes"), [("albert", {}), ("bert", {"chunk_size_feed_forward": 1})])
def test_a_layer_that_is_run_again_or_in_chunks_keeps_the_fast_path(kind, changes):
    config = AutoConfig.for_model(kind, hidden_size=32, num_attention_heads=4, num_hidden_layers=3, **changes)
    assert why_not_fast(Architecture(config, masked=True), 64) is None


def test_recomputation_finds_its_own_targets_after_another_forward():
    plain, recomputed = (Scorer(tiny.model("llama"), Recipe(fast=True, recomputed_blocks=count)) for count in (0, 2))
    total = recomputed(pack(sequences(), padded=False), summed=True).logprobs
    with torch.no_grad():
        recomputed(pack(sequences()[:2], padded=False))
    expected = gradients(plain(pack(sequences(), padded=False), summed=True).logprobs, plain)
    torch.testing.assert_close(gradients(total, recomputed), expected, rtol=0, atol=0)


def test_a_shared_prompt_is_laid_out_once():
    prompt, chosen, rejected = np.arange(10), np.arange(20, 23), np.arange(30, 34)
    packed = pack(completions(prompt, chosen, rejected), padded=False)
    assert packed.tokens.tolist() == [[*range(9), 9, 20, 21, 9, 30, 31, 32]]
    assert packed.positions.tolist() == [[*range(9), 9, 10, 11, 9, 10, 11, 12]]
    assert packed.labels.tolist() == [*chosen, *rejected]


def test_an_encoders_attention_with_dropout_has_the_bits_of_torchs_own():
    def result(attend):
        torch.manual_seed(0)
        inputs = [each.transpose(1, 2).requires_grad_() for each in torch.randn(3, 2, 19, 4, 8)]
        output = attend(*inputs)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    ours = result(lambda *inputs: layout._attend(*inputs, layout.Rule(False, 0.3, None, None, 0.1), None))
    theirs = result(lambda *inputs: torch.nn.functional.scaled_dot_product_attention(*inputs, dropout_p=0.1, scale=0.3))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
