"""What long sequences rest on: divided tokens and experts in every family, and memory that is linear in the length."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from tests.models.test_scorer import sequences
from tests.support import families, tiny
from tests.support.ranks import on_ranks
from tests.training.test_memory import PeakBytes
from unbroken.config.schema import LoraConfig
from unbroken.data.load.pack import completions, next_tokens, pack
from unbroken.models import attention
from unbroken.models.attention import kernels
from unbroken.models.attention import layout as spans
from unbroken.models.attention.exchange import HeadShares
from unbroken.models.build.freeze import keep_only_the_text
from unbroken.models.build.meta_model import materialise
from unbroken.models.fast.mixers import mixers
from unbroken.models.lora.layers import inject, new_adapter
from unbroken.models.parallel import Parallel, RankGroup
from unbroken.models.parallel.expert_parallel import divided_layers
from unbroken.models.recompute import Recomputation
from unbroken.models.scorer import Scorer
from unbroken.models.transforms import Recipe


def scores_and_gradients(scorer, packed):
    scores = scorer(packed, details=True)
    loss = (scores.logprobs * torch.linspace(-2, -1, len(packed.labels))).sum()
    (loss if scores.router_loss is None else loss + scores.router_loss).backward()
    gradients = {name: p.grad if p.grad is not None else torch.zeros_like(p) for name, p in scorer.named_parameters()}
    return scores, gradients


def text_model(family):
    model = families.model(family)
    if family in families.WRAPPERS:
        keep_only_the_text(model)
    return model


def _every_family_divided(world):
    group = RankGroup(world.size, world.rank, dist.group.WORLD)
    packed = pack(sequences(), padded=False)
    checked = []
    for family in families.TEXTS:
        if mixers(text_model(family)):
            continue
        whole = Scorer(text_model(family), Recipe(fast=True))
        expected, expected_gradients = scores_and_gradients(whole, packed)
        scorer = Scorer(
            text_model(family), Recipe(True, recomputed_blocks=1, parallel=Parallel(group, group), tile_tokens=5)
        )
        expert_shards = {}
        for path, layer in divided_layers(scorer).items():
            for name, expert_shard in layer.division.expert_shards.items():
                expert_shards[f"{path}.{name}"] = layer.division.own
                getattr(layer, name).data.copy_(whole.get_parameter(f"{path}.{name}").data[layer.division.own])
                assert expert_shard.shape[0] == layer.num_experts
        scores, gradients = scores_and_gradients(scorer, packed)
        for name, gradient in gradients.items():
            if name in expert_shards:
                expected_gradients[name] = expected_gradients[name][expert_shards[name]]
            else:
                dist.all_reduce(gradient)
        named = {"msg": lambda message, family=family: f"{family}: {message}"}
        torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4, **named)
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-3, **named)
        checked.append(family)
    return checked


@pytest.mark.slow
def test_on_three_ranks_every_family_without_recurrent_layers_gives_its_own_values_and_gradients():
    assert {"gpt_oss", "llama4", "deepseek_v3", "gemma4", "qwen3_vl"} < set(on_ranks(3, _every_family_divided)[0])


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks", "share"),
    [
        (32, 8, 8, (1, 4, 1)),
        (32, 8, 16, (2, 2, 1)),
        (9, 3, 2, (3, 5, 5)),
        (28, 4, 8, (7, 4, 4)),
        (4, 2, 3, (1, 2, 1)),
        (2, 1, 4, (2, 1, 1)),
    ],
)
def test_each_rank_gets_the_fewest_heads(heads, key_heads, ranks, share):
    assert HeadShares.of(heads, key_heads, ranks)[1:] == share


RULES = [
    attention.Rule(True, 0.3),
    attention.Rule(True, 0.3, window=11),
    attention.Rule(False, 0.3, window=11),
    attention.Rule(True, 0.3, softcap=2.0),
]


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_attention_in_tiles_equals_attention_at_once(monkeypatch, rule, has_sinks):
    torch.manual_seed(0)
    layout = attention.Layout.of((30, 37, 5, 41), (None, 0, 0, None), torch.device("cpu"), ())
    inputs = [torch.randn(113, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks = [torch.randn(4, requires_grad=True)] if has_sinks else []
    upstream = torch.randn(113, 4, 8)

    def results(output):
        return output, torch.autograd.grad(output, inputs + sinks, upstream)

    expected = results(spans.by_span(*inputs, layout, rule, *sinks))
    monkeypatch.setattr(spans, "LONGEST_UNTILED", 16)
    monkeypatch.setattr(spans, "QUERIES_IN_A_TILE", 8)
    torch.testing.assert_close(results(spans.by_span(*inputs, layout, rule, *sinks)), expected)
    for kernel in {kernels.choose((), inputs[0], inputs[2], rule), kernels.RECOMPUTED}:
        torch.testing.assert_close(results(attention.attend(*inputs, layout, rule, kernel, *sinks)), expected)


def peak_bytes(scorer, batch):
    packed = pack(batch, padded=False)
    with PeakBytes() as mode:
        scorer(packed, summed=True).logprobs.backward()
    scorer.zero_grad()
    return mode.peak


def one_sequence(length):
    return [next_tokens(np.arange(length) % 300, np.ones(length, bool))]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_dropout": 0.1}),
        ("mistral", {}),
        ("gemma2", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", {}),
    ],
    ids=str,
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_memory_is_linear_in_the_length_with_a_shared_prompt(family, changes):
    scorer = Scorer(families.model(family, **changes), Recipe(fast=True, recomputed_blocks=2)).train()
    peaks = []
    for length in (1100, 2200):
        tokens = np.arange(length) % 300
        peaks.append(peak_bytes(scorer, completions(tokens, tokens, tokens[:9])))
    assert peaks[1] < 2.1 * peaks[0]


def _peak_of_a_share(world):
    group = RankGroup(world.size, world.rank, dist.group.WORLD) if world.size > 1 else None
    model = tiny.model("llama", num_hidden_layers=4, num_key_value_heads=4, intermediate_size=128)
    return peak_bytes(Scorer(model, Recipe(fast=True, parallel=Parallel(group))), one_sequence(4096))


@pytest.mark.slow
def test_the_activations_of_one_long_sequence_fall_with_the_ranks():
    alone, two, four = (max(on_ranks(ranks, _peak_of_a_share)) for ranks in (1, 2, 4))
    assert two < 1.1 * alone / 2
    assert four < 1.1 * alone / 4


def test_tiles_keep_only_a_feed_forward_layers_input():
    def peak(tile_tokens):
        model = tiny.model("llama", intermediate_size=2048)
        return peak_bytes(Scorer(model, Recipe(fast=True, tile_tokens=tile_tokens)), one_sequence(1024))

    assert peak(64) < peak(None) / 5


def test_offloading_lets_go_of_each_blocks_input():
    def inputs_alive(offloads):
        model = tiny.model("llama", num_hidden_layers=4)
        inputs = []
        for block in model.model.layers[1:]:
            block.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
        scorer = Scorer(model, Recipe(fast=True, recomputed_blocks=4, offloads=offloads))
        logprobs = scorer(pack(one_sequence(50), padded=False)).logprobs
        assert logprobs.requires_grad
        return sum(not each.expired() for each in inputs)

    assert (inputs_alive(False), inputs_alive(True)) == (3, 0)


class _DropsTwice(torch.nn.Module):
    """A block with dropout inside the attention operator, as on a GPU, and again after it."""

    def forward(self, hidden):
        layout = attention.Layout.of((5, 7), (None, None), hidden.device, ())
        rule = attention.Rule(causal=True, scale=0.3, dropout=0.5)
        attended = attention.attend(hidden, hidden, hidden, layout, rule, kernels.RECOMPUTED)
        return torch.nn.functional.dropout(attended, 0.5)


def test_selective_recomputation_draws_the_same_masks_after_attention_with_dropout():
    gradients = []
    for count in (0, 1):
        model = torch.nn.ModuleList([_DropsTwice()])
        Recomputation(count, selective=True).install(model)
        torch.manual_seed(0)
        hidden = torch.randn(12, 2, 8, requires_grad=True)
        gradients += torch.autograd.grad(model[0](hidden).sum(), hidden)
    torch.testing.assert_close(*gradients)


def test_selective_recomputation_keeps_no_copy_of_the_weights_that_dora_adapts():
    def peak(layers):
        model = tiny.model("llama", intermediate_size=8192, num_hidden_layers=layers)
        inject(model, new_adapter(LoraConfig(use_dora=True)), "model.lora")
        for parameter in model.parameters():
            if parameter.is_meta:
                materialise(parameter, torch.device("cpu"))
        scorer = Scorer(model, Recipe(fast=True, recomputed_blocks=layers, selective=True))
        packed = pack(one_sequence(4), padded=False)
        with PeakBytes() as meter:
            scorer(packed)
        return meter.peak

    one_weight = 8192 * 32 * 4  # a block has three of this size
    assert (peak(4) - peak(1)) / 3 < one_weight
