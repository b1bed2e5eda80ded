"""LoRA, freezing, new vocabularies, warm starts and chained stages."""

import json
import math
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import oracles, tiny
from tests.support.prepared import chat
from tests.support.runs import assert_same_curve
from unbroken import UserError
from unbroken.runs.inputs import gather_inputs

LORA = {"model.lora": {"r": 3, "alpha": 6}, "optimizer.lr": 1e-2}


def starting(shop, changes):
    config = shop.run().config(changes)
    start = gather_inputs(config, weights=True).sources.starting_model(config)
    start.check()
    return start


def weights_of(start):
    source = start.weights()
    return {n: source.read(n, 0, p.numel()).view(p.shape) for n, p in start.meta_model().named_parameters()}


HELD_OUT = tiny.completion_rows(4, seed=5)


def evaluated(shop):
    return {"data.eval": shop.data("eval", HELD_OUT), "eval.every_epoch": False}


def eval_loss(model, tokenizer, shop):
    return model.eval()(**oracles.padded([oracles.labelled(tokenizer, row) for row in HELD_OUT])).loss.item()


def first_eval_loss(shop, name, changes):
    """Of the model that a run starts from: the first step's rate is 0."""
    return shop.run(name, evaluated(shop) | changes | {"train.max_steps": 1}).train().curve("eval_loss")[0]


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 2), ("zero3", 3)])
@pytest.mark.slow
def test_an_adapter_from_peft_keeps_training_as_peft_would(shop, tokenizer, engine, ranks):
    config = peft.LoraConfig(r=3, target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(shop.model), config)
    model.save_pretrained(shop.folder / "adapter")
    settings = {"model.adapter": shop.folder / "adapter", "data.shuffle": False, "train.activation_checkpointing": True}
    run = shop.run(settings=settings | {"train.max_steps": 3} | evaluated(shop)).train(engine, ranks)
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in shop.rows[:21]], 7)
    assert_same_curve(run.lines(), oracles.plain_loop(model, batches))
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "export")
    assert eval_loss(exported, tokenizer, shop) == pytest.approx(eval_loss(model, tokenizer, shop), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "rank_pattern": {"q_proj": 5}}),
        ("llama", {"modules_to_save": ["embed_tokens", "norm"], "init_lora_weights": "gaussian"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("qwen3", {"use_dora": True, "layers_to_transform": [1], "target_modules": ["o_proj"]}),
        ("gpt2", {"bias": "all"}),
        ("mixtral", {}),
    ],
    ids=str,
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_a_new_adapter_starts_as_the_base_and_ends_the_same_in_peft_merged_and_continued(shop, tokenizer, kind, fields):
    folder = tiny.save_model(kind, shop.folder / kind)
    settings = LORA | evaluated(shop) | {"model.path": folder, "eval.every_steps": 1, "train.max_steps": 3}
    settings["model.lora"] = LORA["model.lora"] | fields
    run = shop.run(settings=settings).train("zero3", 2, stop_at=2).train("fsdp", 2)
    first, *_, last = run.curve("eval_loss")
    assert first == pytest.approx(eval_loss(AutoModelForCausalLM.from_pretrained(folder), tokenizer, shop), rel=1e-5)
    assert last < first - 1e-3
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "export")
    assert eval_loss(exported, tokenizer, shop) == pytest.approx(last, rel=1e-5)
    assert first_eval_loss(shop, "merged", {"model.path": run.folder}) == pytest.approx(last, rel=1e-5)
    continued = {"model.path": folder, "model.adapter": run.folder / "export"}
    assert first_eval_loss(shop, "continued", continued) == pytest.approx(last, rel=1e-5)


def test_a_new_adapter_is_drawn_as_peft_draws_it(shop):
    ours = weights_of(starting(shop, {"model.lora": {"r": 64}}))
    theirs = peft.inject_adapter_in_model(peft.LoraConfig(r=64, target_modules="all-linear"), tiny.model("llama"))
    for name, parameter in theirs.named_parameters():
        assert (ours[name].std().item(), ours[name].max().item()) == pytest.approx(
            (parameter.std().item(), parameter.max().item()), rel=0.06
        )


@pytest.mark.slow
def test_a_checkpoint_holds_only_the_adapter_and_a_clean_process_loads_the_export(shop):
    base = shutil.copytree(shop.model, shop.folder / "base")
    run = shop.run(settings=LORA | evaluated(shop) | {"model.path": base}).train("zero3", 3)
    assert {".lora_" in name for _, name in run.state()} == {True}
    results = run.json("train_results.json")
    assert results["trainable_parameters"] == sum(
        t.numel() for t in load_file(run.folder / "export/adapter_model.safetensors").values()
    )
    assert results["total_parameters"] == results["trainable_parameters"] + tiny.model("llama").num_parameters()

    batch = oracles.padded([oracles.labelled(AutoTokenizer.from_pretrained(base), row) for row in HELD_OUT])
    torch.save(batch, shop.folder / "batch.pt")
    script = "import peft, sys, torch; model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])\n"
    script += "print(model(**torch.load(sys.argv[2])).loss.item())"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, run.folder / "export", shop.folder / "batch.pt"], timeout=120
    )
    assert float(printed.split()[-1]) == pytest.approx(run.curve("eval_loss")[-1], rel=1e-5)

    tiny.save_model("llama", base, seed=1)
    with pytest.raises(UserError, match=r"model\.path no longer holds what it did"):
        run.train()


def test_an_adapter_on_a_base_that_exists_nowhere_else_is_exported_with_it(shop, tokenizer):
    run = shop.run(settings=LORA | evaluated(shop) | {"model.init": "scratch"}).train()
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "export")
    assert eval_loss(exported, tokenizer, shop) == pytest.approx(run.curve("eval_loss")[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "trains"),
    [
        ({"model.freeze_embeddings": True, "model.freeze_layers": 1}, ("model.layers.1.", "model.norm")),
        ({"model.trainable": [r"layers\.0\.mlp", "lm_head"]}, ("model.layers.0.mlp", "model.embed_tokens")),
    ],
)
@pytest.mark.slow
def test_frozen_weights_stay_as_they_were_across_engines(shop, tokenizer, changes, trains):
    run = shop.run(settings=changes | {"data.shuffle": False, "train.activation_checkpointing": True})
    run.train("zero3", 2, stop_at=2).train("zero1", 2, stop_at=4).train("fsdp", 3)
    model = AutoModelForCausalLM.from_pretrained(shop.model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(trains))
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in (shop.rows * 2)[:42]], 7)
    assert_same_curve(run.lines(), oracles.plain_loop(model, batches))
    assert {name for _, name in run.state()} == {name for name, p in model.named_parameters() if p.requires_grad}
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "export")
    assert all(torch.equal(exported.get_parameter(n), p) for n, p in model.named_parameters() if not p.requires_grad)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.trainable": ["mlp", "atention"]}, "model.trainable: atention matches no parameter"),
        ({"model.trainable": ["("]}, "model.trainable: .*valid regular expression"),
        ({"model.freeze_layers": 3}, "only 2 layers"),
        ({"model.trainable": ["mlp"], "model.freeze_layers": 2}, "nothing to train"),
        ({"model.lora.target_modules": ["q_proj", "kproj"]}, "no module named kproj. Did you mean k_proj"),
        ({"model.lora.modules_to_save": ["head"]}, "no module named head"),
        ({"model.lora.use_doar": True}, "model.lora.use_doar: unknown key. Did you mean use_dora"),
        ({"model.lora.init_lora_weights": "pissa"}, "pissa is not supported"),
        ({"model.lora.use_dora": "perhaps"}, "model.lora.use_dora: got 'perhaps'"),
        ({"model.lora.lora_alpha": 32}, "Did you mean alpha"),
        ({"model.lora.exclude_modules": ["qproj"]}, "no module named qproj"),
        ({"model.overrides.num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        ({"model.adapter": "."}, "no adapter_config.json"),
        ({"model.chat_template": "gone.jinja"}, "model.chat_template: gone.jinja"),
        ({"model.weights": "gone.pt"}, "No such weight file"),
    ],
)
def test_a_wrong_adaptation_is_named(shop, changes, message):
    with pytest.raises(UserError, match=message):
        starting(shop, changes)


def extended_tokenizer(shop):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([" garden", " window", "<tool>"])
    tokenizer.save_pretrained(shop.folder / "extended")
    return tokenizer


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.slow
def test_an_extended_tokenizer_resizes_trains_its_rows_under_lora_resumes_and_exports(shop, tied):
    folder, tokenizer = (
        tiny.save_model("llama", shop.folder / "base", tie_word_embeddings=tied),
        extended_tokenizer(shop),
    )
    settings = LORA | evaluated(shop) | {"model.path": folder, "model.tokenizer": shop.folder / "extended"}
    run = shop.run(settings=settings).train("zero3", 3, stop_at=3).train("fsdp", 2)
    assert_same_curve(run.lines(), shop.run("clean", settings).train().lines())
    assert (("weight", "lm_head.weight") in run.state()) != tied
    new_rows = run.state()["weight", "model.embed_tokens.weight"][tiny.VOCABULARY :]
    assert len(new_rows) == 3
    assert not torch.equal(new_rows[0], new_rows[1])  # they started equal
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "export")
    assert eval_loss(exported, tokenizer, shop) == pytest.approx(run.curve("eval_loss")[-1], rel=1e-5)


def test_a_named_reference_is_resized_like_the_policy(shop):
    extended_tokenizer(shop)
    settings = {"objective": {"name": "dpo", "reference": str(shop.model)}, "model.tokenizer": shop.folder / "extended"}
    run = shop.run(settings=settings | {"data.train": shop.data("pairs", tiny.pair_rows(7))}).train("zero3", 2)
    assert run.curve("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert AutoModelForCausalLM.from_pretrained(run.folder / "export").lm_head.out_features == tiny.VOCABULARY + 3


def test_under_another_tokenizer_each_known_token_keeps_its_row(shop, tokenizer, monkeypatch):
    monkeypatch.setattr(tiny, "WORDS", ["zebra", "the", "quilt"])
    other = tiny.tokenizer(pad=None)
    other.save_pretrained(shop.folder / "other")
    rows = weights_of(starting(shop, {"model.tokenizer": shop.folder / "other"}))["model.embed_tokens.weight"]
    saved, known = tiny.model("llama").get_input_embeddings().weight.detach(), tokenizer.get_vocab()
    assert len(rows) == len(other) < len(saved)
    assert other.get_vocab()["Ġthe"] != known["Ġthe"]
    for token, row in other.get_vocab().items():
        torch.testing.assert_close(rows[row], saved[known[token]] if token in known else saved.mean(0))


def test_embeddings_that_are_merely_padded_are_left_alone(shop):
    folder = tiny.save_model("llama", shop.folder / "padded", vocab_size=512)
    extended_tokenizer(shop)
    for tokenizer in (None, shop.folder / "extended"):
        rows = weights_of(starting(shop, {"model.path": folder, "model.tokenizer": tokenizer}))[
            "model.embed_tokens.weight"
        ]
        assert torch.equal(rows, load_file(folder / "model.safetensors")["model.embed_tokens.weight"])


def test_a_model_without_template_or_padding_gets_chatml_only_when_it_needs_one(shop):
    bare = tiny.tokenizer(template=None, pad=None)
    bare.save_pretrained(shop.folder / "bare")
    for file in (shop.folder / "bare").glob("token*.json"):
        file.write_text(file.read_text().replace("im_start", "unused0").replace("im_end", "unused1"))
    tiny.model("llama").save_pretrained(shop.folder / "bare")
    assert starting(shop, {"model.path": shop.folder / "bare"}).vocabulary.size == tiny.VOCABULARY

    settings = {"model.path": shop.folder / "bare", "data.train": shop.data("chats", [{"messages": chat("a", "hill")}])}
    export = shop.run(settings=settings | {"model.fast_path": False}).train().folder / "export"
    tokenizer, model = AutoTokenizer.from_pretrained(export), AutoModelForCausalLM.from_pretrained(export)
    assert tokenizer.apply_chat_template(chat("a"), tokenize=False) == "<|im_start|>user\na<|im_end|>\n"
    assert model.generation_config.eos_token_id == [2, *tokenizer.encode("<|im_end|>", add_special_tokens=False)]
    assert model.config.vocab_size == len(tokenizer) == tiny.VOCABULARY + 2

    (shop.folder / "mine.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    export = shop.run("mine", settings | {"model.chat_template": shop.folder / "mine.jinja"}).train().folder / "export"
    assert AutoTokenizer.from_pretrained(export).apply_chat_template(chat("a", "b"), tokenize=False) == "a</s>b</s>"


def test_code_from_a_models_repository_runs_only_when_trusted(shop, monkeypatch):
    folder = shutil.copytree(shop.model, shop.folder / "custom")
    (folder / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class MyConfig(LlamaConfig):\n    model_type = 'mine'\n"
        "class MyModel(LlamaForCausalLM):\n    config_class = MyConfig\n"
    )
    mapping = {
        "model_type": "mine",
        "auto_map": {"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.MyModel"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | mapping))
    with pytest.raises(UserError, match=r"set model\.trust_remote_code: true"):
        shop.run().train(changes={"model.path": folder})
    run = shop.run().train("fsdp", 2, {"model.path": folder, "model.trust_remote_code": True})
    assert_same_curve(run.lines(), shop.run("stock").train().lines())
    assert (run.folder / "export/mine.py").exists()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.model.", None])
def test_a_warm_start_tolerates_wrappers(shop, prefix):
    other, path = tiny.model("llama", seed=9), shop.folder / "warm.pt"
    if prefix is None:
        other.save_pretrained(path := shop.folder / "sharded", max_shard_size="30KB")
    else:
        torch.save(
            {"state_dict": {prefix + name: value for name, value in other.state_dict().items()}, "epoch": 3}, path
        )
    torch.testing.assert_close(weights_of(starting(shop, {"model.weights": path})), dict(other.named_parameters()))


def test_a_warm_start_that_does_not_fit_is_reported_and_loaded_only_if_allowed(shop):
    state = tiny.model("llama", seed=9).state_dict() | {
        "extra.weight": torch.ones(1),
        "model.norm.weight": torch.ones(3),
    }
    del state["model.layers.0.mlp.up_proj.weight"]
    torch.save(state, shop.folder / "warm.pt")
    report = (
        r"1 missing: model.layers.0.mlp.up_proj.weight; 1 unexpected: extra.weight; 1 mis-shaped: model.norm.weight"
    )
    with pytest.raises(UserError, match=report):
        starting(shop, {"model.weights": shop.folder / "warm.pt"})
    ours = weights_of(starting(shop, {"model.weights": shop.folder / "warm.pt", "model.allow_mismatch": True}))
    assert torch.equal(ours["model.layers.1.mlp.up_proj.weight"], state["model.layers.1.mlp.up_proj.weight"])
    assert torch.equal(
        ours["model.layers.0.mlp.up_proj.weight"], tiny.model("llama").model.layers[0].mlp.up_proj.weight
    )


def test_a_pickle_that_holds_more_than_tensors_is_not_run(shop):
    torch.save({"path": shop}, shop.folder / "warm.pt")
    with pytest.raises(UserError, match="not a readable file of plain tensors"):
        starting(shop, {"model.weights": shop.folder / "warm.pt"})


@pytest.mark.slow
def test_stages_chain_and_each_outlives_the_one_before(shop):
    text = {"model.init": "scratch", "data.train": shop.data("text", tiny.text_rows(40)), "eval.every_steps": 3}
    pretrain = shop.run("pretrain", text | evaluated(shop) | {"checkpoint.every_steps": 3}).train("zero3", 2)
    earlier = {"model.path": pretrain.folder / "checkpoints/step-00000003"}
    assert first_eval_loss(shop, "earlier", earlier) == pytest.approx(pretrain.curve("eval_loss")[0], rel=1e-5)

    sft = shop.run("sft", LORA | evaluated(shop) | {"model.path": pretrain.folder, "eval.every_steps": 1})
    assert sft.train("fsdp", 2, stop_at=2).curve("eval_loss")[0] == pytest.approx(
        pretrain.curve("eval_loss")[-1], rel=1e-5
    )
    shutil.rmtree(pretrain.folder)
    assert (sft.train().folder / "export/base/model.safetensors").exists()
    pairs = {
        "objective": {"name": "dpo", "reference": str(sft.folder)},
        "data.train": shop.data("pairs", tiny.pair_rows(7)),
    }
    dpo = shop.run("dpo", pairs | {"model.path": sft.folder}).train("zero3", 2, stop_at=2).train()
    assert dpo.curve("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    with pytest.raises(UserError, match="names another model now"):
        dpo.train(changes={"model.path": shop.folder / "earlier"})


def test_settings_that_would_undo_an_earlier_stage_are_refused(shop):
    earlier = shop.run("earlier", LORA).train().folder
    for key, value in {"model.init": "scratch", "model.weights": shop.model, "model.adapter": earlier}.items():
        with pytest.raises(UserError, match=f"To start from them, add {key}="):
            starting(shop, {"model.path": earlier, key: value})


def test_no_is_false_in_a_field_of_pefts(shop):
    assert not any("magnitude" in name for name in weights_of(starting(shop, {"model.lora.use_dora": "no"})))


def test_an_encoder_is_not_trained_to_predict_tokens_that_it_can_see(shop):
    changes = {"model.path": tiny.save_model("bert", shop.folder / "bert")}
    with pytest.raises(UserError, match=r"both directions.*objective\.name: mlm"):
        starting(shop, changes)
    assert starting(shop, changes | {"model.overrides.is_decoder": True}).meta_model().config.is_decoder


def test_a_reference_with_too_few_positions_is_refused(shop):
    short = tiny.save_model("gpt2", shop.folder / "short", max_position_embeddings=16)
    with pytest.raises(UserError, match=r"objective\.reference has only 16 positions"):
        starting(
            shop,
            {"objective": {"name": "dpo", "reference": str(short)}, "data.train": shop.data("p", tiny.pair_rows(2))},
        )
