"""Whole runs over a 4-bit base. The oracle is plain LoRA over weights that bitsandbytes has rounded."""

import json
import os
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import unbroken
from tests.objectives.test_same_run import job
from tests.support import four_bits, oracles, tiny
from tests.support.faults import before
from tests.support.ranks import KILLED
from tests.support.runs import Workshop, assert_identical, assert_same_curve
from unbroken import UserError
from unbroken.exporting.generate import GenerateOptions, generate
from unbroken.models.weights.base import BaseWeights
from unbroken.training.step import TrainStep

LORA = {"model.lora": {"r": 3, "alpha": 6}, "optimizer.lr": 1e-2}
QLORA = LORA | {"model.quantize": "nf4"}


def _die_in_step_4(world):
    before(TrainStep, "step", lambda _, batches, step, *rest: step == 4 and os._exit(KILLED))


@pytest.mark.parametrize(
    ("objective", "kind", "layouts"),
    [
        ("causal", "llama", [("fsdp", 3), ("zero3", 2), ("ddp", 2)]),
        ("dpo", "llama", [("zero3", 3), ("fsdp", 1), ("fsdp", 2)]),
        ("kto", "gpt2", [("ddp", 1), ("zero3_offload", 2), ("zero2", 2)]),
        ("causal", "mixtral", [("zero3", 2), ("hsdp", 4), ("fsdp", 1)]),
    ],
    ids=str,
)
@pytest.mark.sample(1)
@pytest.mark.slow
def test_it_equals_lora_over_rounded_weights_across_a_kill_engines_and_ranks(tmp_path, objective, kind, layouts):
    shop = Workshop(tmp_path, tiny.save_model(kind, tmp_path / "base"))
    settings = job(shop, objective) | {"checkpoint.every_steps": 1, "train.micro_batch_tokens": 100}
    rounded = four_bits.save_rounded(shop.model, tmp_path / "rounded")
    expected = shop.run("plain", settings | LORA | {"model.path": rounded}).train()
    run = shop.run(settings=settings | QLORA).train(*layouts[0], {"train.activation_checkpointing": True}, stop_at=2)
    with pytest.raises(ChildProcessError):
        run.train(*layouts[1], patch=_die_in_step_4)
    run.train(*layouts[2])
    assert_same_curve(run.lines(), expected.lines(), ["eval_loss"])
    assert all(".lora_" in name for name in run.dir.latest().manifest.tensors)


@pytest.mark.parametrize("option", ["use_dora", "use_rslora"])
@pytest.mark.slow
def test_dora_and_rslora_follow_peft_across_engines_and_ranks(shop, tokenizer, option):
    settings = QLORA | {f"model.lora.{option}": True, "optimizer.lr": 3e-3, "data.shuffle": False}
    start = shop.run("start", settings | {"train.max_steps": 1, "optimizer.lr": 0}).train()
    base = four_bits.round_blocks(AutoModelForCausalLM.from_pretrained(shop.model))
    model = peft.PeftModel.from_pretrained(base, start.folder / "export", is_trainable=True)
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in shop.rows * 2], 7)[:6]
    run = shop.run(settings=settings).train("zero3", 2, stop_at=2).train("fsdp", 3)
    assert_same_curve(run.lines(), oracles.plain_loop(model, batches))


@pytest.mark.slow
def test_dropout_and_muon_resume_bit_for_bit(shop):
    settings = QLORA | {"model.lora.dropout": 0.2, "optimizer.name": "muon"}
    run = shop.run(settings=settings).train("zero3", 2, stop_at=3).train("zero3", 2)
    assert_identical(run, shop.run("whole", settings).train("zero3", 2))


def _weigh(folder, world):
    read = []

    def note_read(_, name, start, stop):
        if "_proj" in name:
            read.append(stop - start)

    def note_size(train_step, *_):
        held = [shard.values for shard in train_step.engine.frozen_shards() if "_proj" in shard.name]
        storages = {values.untyped_storage().data_ptr(): values.untyped_storage().nbytes() for values in held}
        (folder / f"rank-{world.rank}").write_text(json.dumps([sum(storages.values()), sum(read)]))

    before(BaseWeights, "read", note_read)
    before(TrainStep, "step", note_size)


@pytest.mark.parametrize(
    ("engine", "ranks", "copies"), [("fsdp", 1, 1), ("fsdp", 2, 1), ("zero3", 2, 1), ("ddp", 2, 2)]
)
@pytest.mark.slow
def test_in_bf16_each_rank_reads_its_own_range_and_holds_under_30_percent(module_shop, shop, engine, ranks, copies):
    settings = QLORA | {"train.precision": "bf16", "train.max_steps": 2}
    run = shop.run(settings=settings).train(engine, ranks, patch=partial(_weigh, shop.folder))
    count = sum(p.numel() for name, p in tiny.model("llama").named_parameters() if "_proj" in name)
    sizes, reads = zip(*(json.loads(file.read_text()) for file in shop.folder.glob("rank-*")), strict=True)
    assert len(sizes) == ranks
    assert max(sizes) <= 0.3 * 2 * count * copies / ranks
    assert sum(reads) == pytest.approx(count, rel=0.07)  # a block on a boundary is read twice
    in_fp32 = module_shop.run("fp32", QLORA | {"train.max_steps": 2})
    if not in_fp32.folder.exists():
        in_fp32.train()
    assert run.curve("loss") == pytest.approx(in_fp32.curve("loss"), rel=0.01)


@pytest.fixture(scope="module")
def trained(module_shop):
    settings = QLORA | {"data.eval": module_shop.data("eval", module_shop.held_out)}
    return module_shop.run("trained", settings).train()


@pytest.mark.slow
def test_peft_over_bitsandbytes_the_merge_eval_and_generate_all_give_the_trained_model(module_shop, trained, tokenizer):
    adapter = trained.folder / "export"
    settings = json.loads((adapter / "base_quantization.json").read_text())
    theirs = peft.PeftModel.from_pretrained(four_bits.load(module_shop.model, **settings), adapter).train()
    assert hasattr(theirs.base_model.model.model.layers[0].mlp.up_proj.base_layer, "quant_state")
    merged = unbroken.export(str(trained.folder), merge=True)
    plain = AutoModelForCausalLM.from_pretrained(str(merged))
    inputs = oracles.padded([oracles.labelled(tokenizer, row) for row in module_shop.held_out])
    data = str(module_shop.folder / "eval.jsonl")
    losses = [theirs(**inputs).loss.item(), plain(**inputs).loss.item()]
    losses += [unbroken.evaluate(str(target), data)["eval_loss"] for target in (trained.folder, adapter)]
    assert losses == pytest.approx([trained.curve("eval_loss")[-1]] * 4, rel=1e-5)
    assert "merged into the base's weights as rounded to NF4" in Path(merged, "README.md").read_text()
    assert "trained over the base in NF4" in (adapter / "README.md").read_text()

    request = GenerateOptions("the red bird", chat=False, max_new_tokens=40, temperature=1)
    texts = [generate(str(target), request) for target in (merged, trained.folder, adapter)]
    assert texts == [texts[0]] * 3
    (adapter / "base_quantization.json").rename(adapter / "aside")
    assert generate(str(adapter), request) != texts[0]
    (adapter / "aside").rename(adapter / "base_quantization.json")


@pytest.mark.slow
def test_a_published_base_gives_the_same_run_and_merges_into_a_plain_model(shop, trained):
    published = four_bits.publish(shop.model, shop.folder / "published")
    run = shop.run(settings=LORA | {"model.path": published, "export.merge": True}).train("fsdp", 2)
    assert_same_curve(run.lines(), trained.lines())
    assert "quantization_config" not in json.loads((run.folder / "export/config.json").read_text())
    merged = (run.folder / "export", unbroken.export(str(trained.folder), merge=True))
    ours, expected = (AutoModelForCausalLM.from_pretrained(str(folder)).state_dict() for folder in merged)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)
    request = GenerateOptions("the red bird", chat=False, max_new_tokens=20)
    rounded = four_bits.save_rounded(shop.model, shop.folder / "rounded")
    assert generate(str(published), request) == generate(str(rounded), request)
    with pytest.raises(UserError, match=r"holds 4-bit weights, which cannot train\. Set model\.lora"):
        shop.run("full", {"model.path": published}).train()


def test_a_second_stage_goes_on_from_the_adapter_since_rounding_the_merge_would_undo_it(shop, trained):
    for name, path in {"run": trained.folder, "export": unbroken.export(str(trained.folder), merge=True)}.items():
        with pytest.raises(UserError, match=r"would undo most of that training.*model\.adapter"):
            shop.run(name, QLORA | {"model.path": path}).train()
    assert not (shop.folder / "run/starting_model").exists()
    with pytest.raises(UserError, match=r"run_dir=NEW model\.path=\S+ model\.quantize=null"):
        trained.train(changes={"model.lora.r": 7})
    settings = {"model.adapter": trained.folder, "model.quantize": "nf4", "optimizer.lr": 0, "train.max_steps": 1}
    second = shop.run("second", settings | {"data.eval": trained.settings["data.eval"]}).train()
    assert second.curve("eval_loss") == pytest.approx(trained.curve("eval_loss")[-1:], rel=1e-6)


def test_quantize_needs_lora_and_cannot_change_on_resume(shop, trained):
    with pytest.raises(UserError, match=r"quantize needs model\.lora"):
        shop.run().config({"model.quantize": "nf4"})
    with pytest.raises(UserError, match=r"model\.quantize: got 'int8', but it should be 'nf4'"):
        shop.run().config(LORA | {"model.quantize": "int8"})
    with pytest.raises(UserError, match=r"model\.quantize was 'nf4' and is now None"):
        trained.train(changes={"model.quantize": None})
