"""What is particular to hybrids, mixtures of experts and wrapped models."""

import inspect
import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.models.test_scorer import sequences
from tests.support import families, tiny
from tests.support.oracles import in_batches, labelled, padded, plain_loop
from tests.support.prepared import chat
from tests.support.runs import assert_identical, assert_same_curve
from unbroken import UserError
from unbroken.data.load.pack import pack
from unbroken.exporting.generate import GenerateOptions, generate
from unbroken.models.build.files import read_config
from unbroken.models.build.meta_model import Architecture
from unbroken.models.fast import mixers
from unbroken.models.scorer import Scorer
from unbroken.models.self_check import Probe, why_not_fast
from unbroken.models.transforms import Kernels, Recipe
from unbroken.runs import sources

IN_ORDER = {"data.shuffle": False, "train.max_steps": 3}
EXPERTS = ["q_proj", "gate_proj", "up_proj", "down_proj"]


def batches(shop, tokenizer):
    return in_batches([labelled(tokenizer, row) for row in shop.rows], 7)[:3]


def run_of(shop, family, settings=None, name="run"):
    base = shop.folder / family
    if not base.exists():
        families.save(family, base)
    return shop.run(name, IN_ORDER | {"model.path": base} | (settings or {}))


@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_moe", "qwen3_5", "gemma4"])
@pytest.mark.sample(2)
@pytest.mark.slow
def test_it_is_stopped_on_two_fsdp_ranks_and_finished_under_zero_3(shop, tokenizer, family):
    run = run_of(shop, family, {"train.micro_batch_tokens": 64, "train.activation_checkpointing": True})
    run.train(ranks=2, stop_at=1).train("zero3", ranks=2)
    assert_same_curve(run.lines(), plain_loop(families.load(family, shop.folder / family), batches(shop, tokenizer)))


@pytest.mark.parametrize("family", ["qwen3_next", "llama4"])
@pytest.mark.slow
def test_preferences_share_their_prompts_and_score_as_on_the_plain_path(shop, family):
    settings = {"objective.name": "dpo", "data.train": shop.data("pairs", tiny.pair_rows(21))}
    fast = run_of(shop, family, settings).train()
    plain = run_of(shop, family, settings | {"model.fast_path": False}, "plain").train()
    assert_same_curve(fast.lines(), plain.lines(), ["rewards/margins"])
    assert all(shared < apart for shared, apart in zip(fast.curve("tokens"), plain.curve("tokens"), strict=True))


@pytest.mark.slow
def test_the_routers_metrics_are_the_whole_batchs_on_any_layout(shop, tokenizer):
    run = run_of(shop, "qwen3_moe", {"train.micro_batch_tokens": 40}).train(ranks=3)
    inputs = padded(batches(shop, tokenizer)[0])
    output = families.load("qwen3_moe", shop.folder / "qwen3_moe")(**inputs, output_router_logits=True)
    real = inputs["attention_mask"].flatten().bool()
    loads = [logits[real].topk(2).indices.flatten().bincount(minlength=6).float() for logits in output.router_logits]
    first = run.lines()[0]
    assert first["router_loss"] == pytest.approx(0.5 * output.aux_loss.item(), rel=1e-5)
    assert first["experts/max_load"] == pytest.approx(np.mean([load.max() / load.mean() for load in loads]), rel=1e-5)
    apart = {"train.micro_batch_tokens": 40, "train.router_loss_over": "micro_batch"}
    assert run_of(shop, "qwen3_moe", apart, "apart").train().lines()[0]["router_loss"] > first["router_loss"]


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3_moe", {"target_modules": EXPERTS}),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("llama4", {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
@pytest.mark.sample(1)
@pytest.mark.slow
def test_adapters_of_experts_pass_to_and_from_peft(shop, tokenizer, family, lora):
    new = run_of(shop, family, {"model.lora": lora | {"r": 3}, "train.max_steps": 1}, "new").train()
    model = families.load(family, shop.folder / family)
    theirs = peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **lora))
    theirs.save_pretrained(shop.folder / "theirs")
    made, expected = (
        load_file(f / "adapter_model.safetensors") for f in (new.folder / "export", shop.folder / "theirs")
    )
    assert {key: t.shape for key, t in made.items()} == {k: t.shape for k, t in expected.items() if "vision" not in k}
    assert any(".experts." in key for key in made)

    run = run_of(shop, family, {"model.adapter": shop.folder / "theirs"})
    run.train(ranks=2, stop_at=1).train("zero3", ranks=2)
    assert_same_curve(run.lines(), plain_loop(theirs, batches(shop, tokenizer)))
    ours = peft.PeftModel.from_pretrained(families.load(family, shop.folder / family), run.folder / "export")
    inputs = padded(batches(shop, tokenizer)[0])
    torch.testing.assert_close(ours(**inputs).loss, theirs(**inputs).loss, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("family", "alone"), [("qwen3_5", False), ("qwen3_5", True), ("gemma3", False)])
def test_an_adapter_loads_if_it_was_made_on_the_wrapper_or_on_its_text_alone(shop, tokenizer, family, alone):
    run = run_of(shop, family, {"model.adapter": shop.folder / "theirs"})
    auto = AutoModelForCausalLM if alone else families.auto_class(family)
    settings = {"target_modules": ["q_proj", "v_proj"]}
    if alone:
        settings = {
            "target_modules": r"model\.layers\.\d\.mlp\.up_proj",
            "rank_pattern": {"model.layers.1.mlp.up_proj": 3},
        }
        settings["alpha_pattern"] = {"^model.layers.0.mlp.up_proj": 32}
    lora = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    theirs = peft.get_peft_model(auto.from_pretrained(shop.folder / family), lora)
    theirs.save_pretrained(shop.folder / "theirs")
    assert_same_curve(run.train().lines(), plain_loop(theirs, batches(shop, tokenizer)))
    before, after = (
        load_file(f / "adapter_model.safetensors") for f in (shop.folder / "theirs", run.folder / "export")
    )
    assert len(after) == len(before)
    assert all(torch.equal(after[key], before[key]) for key in filter(families.is_beside_the_text, before))


def test_a_parameter_that_no_expert_has_is_refused(shop):
    with pytest.raises(UserError, match=r"no parameter named experts\.gate_up_proj.*experts\.up_proj"):
        run_of(shop, "nemotron_h", {"model.lora.target_parameters": ["experts.gate_up_proj"]}).train()


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.slow
def test_new_tokens_get_rows_in_the_embeddings_for_each_layer_too(shop, lora):
    sizes = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], tiny.VOCABULARY)
    families.save("gemma4", shop.folder / "gemma4", **sizes)
    rows = shop.data("rows", [{"prompt": "the<|new|>", "completion": " red"}] * 7)
    settings = {"model.special_tokens": ["<|new|>"], "data.train": rows, "model.lora": lora, "export.merge": bool(lora)}
    export = run_of(shop, "gemma4", settings).train().folder / "export"
    assert families.load("gemma4", export)(torch.tensor([[1, tiny.VOCABULARY]])).logits.shape[2] == tiny.VOCABULARY + 1


def test_freezing_counts_text_layers_and_takes_either_name(shop):
    run = run_of(shop, "gemma3", {"model.freeze_layers": 1, "model.trainable": [r"^model\.layers\.\d\.mlp"]}).train()
    trained = {name.rpartition(".mlp.")[0] for name in run.dir.latest().manifest.tensors}
    assert trained == {"model.language_model.layers.1"}


@pytest.mark.slow
def test_a_wrapped_model_is_exported_whole_after_its_base_has_gone(shop):
    clean = run_of(shop, "qwen3_5", name="clean").train()
    run = run_of(shop, "qwen3_5").train(stop_at=1)
    shutil.rmtree(shop.folder / "qwen3_5")
    assert_identical(run.train(), clean)
    for name in ("model.safetensors", families.PROCESSOR):
        assert (run.folder / "export" / name).read_bytes() == (clean.folder / "export" / name).read_bytes()


def test_a_wrapped_model_generates_with_its_adapter(shop):
    run = run_of(shop, "mistral3", {"model.lora.r": 2}).train()
    replies = [
        generate(str(folder), GenerateOptions("the red", chat=False, max_new_tokens=4))
        for folder in (run.folder, run.folder / "export")
    ]
    assert replies[0] == replies[1] != ""


def test_rows_with_images_are_refused_by_a_model_that_could_see_them(shop):
    seeing = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}, chat("a", "1")[1]]
    rows = shop.data("rows", [{"messages": chat("a", "1")}, {"messages": seeing}])
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2: .* the row has images"):
        run_of(shop, "gemma3", {"data.train": rows}).train()


def _as_the_first_release(world):
    parameters = inspect.signature(sources.Sources).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    sources.Sources.__init__.__defaults__ = tuple((defaults | {"building": 1}).values())


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.slow
def test_a_run_keeps_the_model_that_the_first_release_built_for_it(shop, family):
    settings = {"model.freeze_layers": 1}
    clean = run_of(shop, family, settings, "clean").train(patch=_as_the_first_release)
    run = run_of(shop, family, settings).train(stop_at=1, patch=_as_the_first_release).train()
    assert_identical(run, clean)
    assert run.state().keys() != run_of(shop, family, settings, "new").train().state().keys()


def test_the_start_up_check_catches_a_leak_in_values_or_in_gradients(monkeypatch):
    one_by_one = mixers._one_by_one

    def leaking(strength, detach):
        def run(forward, sequences, args, kwargs):
            before = kwargs["hidden_states"].roll(1, dims=1)
            return one_by_one(forward, sequences, args, kwargs) + strength * detach(before)

        monkeypatch.setattr(mixers, "_one_by_one", run)
        return why_not_fast(Architecture(families.config("lfm2")), 64)

    assert "gradients leak" in leaking(1e-5, lambda x: x - x.detach())
    assert "values leak" in leaking(0.1, torch.Tensor.detach)


def test_kernels_that_do_not_keep_examples_apart_are_not_used(monkeypatch):
    architecture = Architecture(families.config("qwen3_next"))
    probe = Probe(architecture.meta_model, False, True, True, torch.device("cpu"), torch.float32, False, 128, 32)
    assert "can't keep packed sequences apart" in probe.unsupported_reason(Kernels(), Kernels(recurrent=True))
    monkeypatch.setattr(mixers, "_in_one_call", lambda forward, sequences, args, kwargs: forward(*args, **kwargs))
    assert "leak" in probe.unsupported_reason(Kernels(), Kernels(recurrent=True))


def test_kernels_are_given_the_boundaries_in_the_form_that_they_take(monkeypatch):
    """These stand in for causal-conv1d and flash-linear-attention, by what those document."""

    def convolution(hidden, weight, bias, activation, seq_idx, **_):
        assert seq_idx.dtype == torch.int32
        pieces = hidden.split(seq_idx[0].unique_consecutive(return_counts=True)[1].tolist(), dim=2)
        return torch.cat([mixers.causal_convolution(piece, weight, bias, activation) for piece in pieces], dim=2)

    def delta_rule(*inputs, g, beta, cu_seqlens, **_):
        pieces = zip(*(each.split(cu_seqlens.diff().tolist(), dim=1) for each in (*inputs, g, beta)), strict=True)
        return torch.cat([mixers.gated_delta_rule(*piece, True)[0] for piece in pieces], dim=1), None

    packed = pack(sequences(), padded=False)
    expected = Scorer(families.model("qwen3_5"), Recipe(fast=True))(packed).logprobs
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", convolution)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", delta_rule)
    scorer = Scorer(families.model("qwen3_5"), Recipe(fast=True, kernels=Kernels(recurrent=True)))
    torch.testing.assert_close(scorer(packed).logprobs, expected)


@pytest.mark.parametrize(("tokens", "forgetting"), [(1, 0.1), (100, 0.01), (100, 8.0)])
def test_the_delta_rule_is_its_recurrence(tokens, forgetting):
    torch.manual_seed(0)
    shapes = [(2, 8), (2, 8), (4, 6), (4,), (4,)]
    inputs = [torch.randn(1, tokens, *shape, requires_grad=True) for shape in shapes]
    query, key, value, g, beta = *inputs[:3], -forgetting * inputs[3].exp(), inputs[4].sigmoid()
    state, outputs = torch.zeros(4, 8, 6), []
    for t in range(tokens):
        q, k = (torch.nn.functional.normalize(x[0, t], dim=-1).repeat_interleave(2, 0)[..., None] for x in (query, key))
        state = state * g[0, t, :, None, None].exp()
        state = state + k * (beta[0, t, :, None] * (value[0, t] - (state * k).sum(1)))[:, None]
        outputs.append((state * q).sum(1) / 8**0.5)
    expected, ours = torch.stack(outputs)[None], mixers.gated_delta_rule(query, key, value, g, beta, True)[0]
    upstream = torch.randn_like(ours)
    results = [(x, torch.autograd.grad(x, inputs, upstream, retain_graph=True)) for x in (ours, expected)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("qwen3_vl", {"rope_scaling": YARN}, YARN | {"rope_theta": 1e6, "mrope_section": [2, 1, 1]}),
        (
            "qwen3_vl",
            {"text_config": {"rope_parameters": {"rope_theta": 5.0}}},
            {"rope_theta": 5.0, "mrope_section": [2, 1, 1]},
        ),
        ("gpt_oss", {"rope_theta": 5.0}, {"rope_theta": 5.0, "rope_type": "yarn", "factor": 32.0}),
        ("gpt_oss", {"rope_scaling": None}, {"rope_theta": 150000.0, "rope_type": "default"}),
        ("mixtral", {"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_theta": 1e6, "rope_type": "linear"}),
        ("gemma3", {"rope_theta": 5.0, "rope_parameters": {"sliding_attention": {}}}, {"rope_theta": 5.0}),
        ("gemma3", {"rope_scaling": YARN}, YARN | {"rope_theta": 1e6}),
        ("gemma3", {"rope_parameters": {"full_attention": YARN}}, YARN | {"rope_theta": 1e6}),
    ],
)
def test_an_override_of_rope_keeps_what_it_does_not_name(tmp_path, family, overrides, expected):
    families.config(family).save_pretrained(tmp_path)
    rope = read_config(tmp_path, "model.path", overrides, False).get_text_config().rope_parameters
    assert rope.get("full_attention", rope).items() >= expected.items()
    assert rope.get("sliding_attention") in (None, {"rope_type": "default", "rope_theta": 1e4})


def test_overrides_reach_a_config_in_the_older_form_and_a_wrappers_text(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": None}))
    assert read_config(tmp_path, "model.path", {"rope_scaling": YARN}, False).rope_parameters["rope_theta"] == 1e6
    families.config("qwen3_5").save_pretrained(tmp_path)
    text = read_config(tmp_path, "model.path", {"num_hidden_layers": 3}, False).text_config
    assert (text.hidden_size, text.layer_types[1:]) == (32, ["full_attention", "linear_attention"])
    with pytest.raises(UserError, match=r"model\.overrides\.text_config\.hiden_size: .*hidden_size"):
        read_config(tmp_path, "model.path", {"text_config": {"hiden_size": 8}}, False)
