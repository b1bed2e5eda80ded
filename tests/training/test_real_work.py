"""Real text and real models from the Hub."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.kills import Kill, KilledJob
from tests.support.prepared import chat
from tests.support.runs import assert_identical, assert_same_curve
from unbroken import evaluate, load_config

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_shakespeare_pretrains_from_scratch_with_falling_evaluation_loss(shop, tokenizer):
    with open(tiny.public_data("tinyshakespeare.txt")) as file:
        text = file.read()
    (shop.folder / "train.txt").write_text(text[:-8000])
    (shop.folder / "eval.txt").write_text(text[-8000:])
    settings = {"data.train": shop.folder / "train.txt", "data.eval": shop.folder / "eval.txt", "model.init": "scratch"}
    settings |= {"train.batch_size": 16, "train.max_steps": 100, "eval.every_steps": 25, "optimizer.lr": 1e-2}
    settings |= {"model.overrides.initializer_range": 0.02, "optimizer.warmup_steps": 10}
    losses = shop.run(settings=settings).train("fsdp", 2).curve("eval_loss")
    assert losses == sorted(losses, reverse=True)
    frequencies = torch.tensor(tokenizer(text[-8000:])["input_ids"]).bincount().float()
    assert losses[-1] < torch.distributions.Categorical(frequencies).entropy()  # the best that ignoring context can do


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_smollm_fine_tunes_under_both_engines_and_its_export_loads(shop):
    chats = [chat(f"What lies near the {word}?", f"Near the {word} lies a purple anvil.") for word in tiny.WORDS[-6:]]
    trained, held_out = chats[2:], chats[:2]
    settings = {"model.path": SMOLLM, "eval.every_epoch": False}
    for key, rows in (("train", trained), ("eval", held_out)):
        settings[f"data.{key}"] = shop.data(key, [{"messages": messages} for messages in rows])
    settings |= {"train.batch_size": 4, "train.max_steps": 4, "optimizer.lr": 1e-4, "optimizer.warmup_steps": 0}
    run = shop.run(settings=settings | {"checkpoint.keep": 1}).train("fsdp", 2, stop_at=2).train("zero3", 2)
    assert len(load_config(run.folder / "config.yaml").model.revision) == 40  # pinned to a commit

    def reply_loss(path, rows):
        tokenizer, model = (
            AutoTokenizer.from_pretrained(path),
            AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32),
        )
        total = targets = 0
        for messages in rows:
            prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
            ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"][:-1]])  # less the newline
            logits = model(ids).logits[0, prompt - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, ids[0, prompt:], reduction="sum").item()
            targets += len(logits)
        return total / targets

    before, after = reply_loss(SMOLLM, held_out), reply_loss(run.folder / "export", held_out)
    assert run.curve("loss")[0] == pytest.approx(reply_loss(SMOLLM, trained), rel=1e-4)
    assert run.curve("eval_loss") == pytest.approx([after], rel=1e-4)
    assert after < before / 2


@pytest.mark.parametrize(("objective", "file"), [("dpo", "openai_dpo.jsonl"), ("kto", "kto_messages_label.json")])
@pytest.mark.thorough
def test_reward_margins_rise_on_real_preferences(shop, objective, file):
    data = tiny.public_data(file)
    settings = {"objective": {"name": objective, "max_prompt_length": 64}, "data.train": data, "data.max_length": 128}
    run = shop.run(
        settings=settings | {"train.max_steps": 24, "train.batch_size": 32, "checkpoint.every_steps": 8}
    ).train()
    checkpoints = sorted((run.folder / "checkpoints").iterdir())
    margins = [evaluate(checkpoint, data)["eval_rewards/margins"] for checkpoint in checkpoints]
    assert 0 < margins[0] < margins[1] < margins[2]


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_distilbert_trains_on_wikitext(shop):
    with open(tiny.public_data("wikitext2_valid.txt")) as file:
        (shop.folder / "eval.txt").write_text(file.read()[-6000:])
    settings = {"model.path": "distilbert/distilbert-base-uncased", "objective.name": "mlm", "eval.every_steps": 1}
    settings |= {"data.train": tiny.public_data("wikitext2_valid.txt"), "data.eval": shop.folder / "eval.txt"}
    run = shop.run(
        settings=settings | {"train.max_steps": 5, "optimizer.lr": 3e-5, "optimizer.warmup_steps": 1}
    ).train()
    assert run.curve("eval_loss")[-1] < run.curve("eval_loss")[0]  # the first step's rate is 0
    assert run.curve("eval_masked_accuracy")[-1] > 0.3
    assert run.lines("events.jsonl")[0]["fast_path"]


@pytest.mark.parametrize(
    ("objective", "file"),
    [
        ("causal", "wikitext2_valid.txt"),
        ("causal", "sharegpt_toolcall.json"),
        ("mlm", "c4_text.jsonl"),
        ("dpo", "openai_dpo.jsonl"),
        ("kto", "kto_messages_label.json"),
    ],
)
@pytest.mark.timeout(900)
@pytest.mark.thorough
def test_the_default_layout_compiled_follows_the_eager_curve_and_outlives_a_kill_bit_for_bit(shop, objective, file):
    settings = {"objective.name": objective, "data.train": tiny.public_data(file), "data.max_length": 1024}
    settings |= {"data.limit": 64, "train.max_steps": 8, "checkpoint.every_steps": 3}
    if objective == "mlm":
        settings |= {"model.path": tiny.save_model("bert", shop.folder / "bert"), "data.max_length": 128}
    compiled = settings | {"train.compile": True}
    clean = KilledJob(shop.run("clean", compiled), 2, seconds=800).finish().run
    killed = (
        KilledJob(shop.run("killed", compiled), 2, seconds=800).plan([Kill("rank", "step", 5, 1, 0.5)]).finish().run
    )
    assert [ready["kernels"]["compiled_blocks"] for ready in killed.events("ready")] == [True, True]
    assert (killed.events("fallback"), killed.events("auto")[0]["shard_size"]) == ([], 1)
    assert killed.events("restore")[0]["step"] >= 3
    assert_identical(killed, clean)
    assert_same_curve(killed.lines(), shop.run("eager", settings).train().lines())
