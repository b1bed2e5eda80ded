"""A model that is tuned on chats stops by itself under plain transformers and peft."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.prepared import chat
from tests.support.runs import assert_identical
from unbroken import UserError
from unbroken.data.load.dataset import DamagedData
from unbroken.data.prepare import write
from unbroken.runs import inputs
from unbroken.runs.inputs import gather_inputs
from unbroken.training.checkpoints import CheckpointManager

ROWS = [{"messages": chat(f"{word}?", "red stone")} for word in tiny.WORDS[:7]]
FIT = {"train.max_steps": 40, "optimizer.lr": 2e-2, "optimizer.weight_decay": 0}
LORA = {"model.lora.r": 8}


def base(folder, kind):
    """A base whose EOS ends a document. Its chat markers are there, or never were trained, or are absent."""
    model = tiny.model("qwen3", initializer_range=0.2)
    tokenizer = tiny.tokenizer(template=None if kind == "no template" else tiny.CHATML)
    if kind == "untrained":
        with torch.no_grad():
            model.lm_head.weight[3:6] = model.lm_head.weight[5].clone()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def reply(folder):
    family = peft.AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat("the?"), add_generation_prompt=True, return_tensors="pt")
    generated = family.from_pretrained(folder).generate(**prompt, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(generated[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize(
    ("kind", "settings", "ending"),
    [
        ("template", {}, "<|im_end|>"),
        ("no template", {}, "<|im_end|>"),
        ("untrained", LORA, "<|im_end|></s>"),
        ("untrained", LORA | {"export.merge": True}, "<|im_end|>"),
    ],
)
@pytest.mark.slow
def test_a_tuned_base_stops(shop, kind, settings, ending):
    settings = FIT | settings | {"model.path": base(shop.folder / "base", kind), "data.train": shop.data("chats", ROWS)}
    export = shop.run(settings=settings).train(stop_at=2).train().folder / "export"
    assert reply(export) == "red stone" + ending
    assert AutoTokenizer.from_pretrained(export).eos_token == "<|im_end|>"
    assert json.loads((export / "generation_config.json").read_text())["eos_token_id"] == [2, 4]


@pytest.mark.parametrize(("eos", "cosine", "is_untrained"), [(4, 0.99, False), (4, 1.0, True), (2, 0.99, True)])
def test_a_chat_model_whose_stop_has_moved_little_needs_only_an_adapter(shop, eos, cosine, is_untrained):
    model = tiny.model("qwen3", eos_token_id=eos)
    with torch.no_grad():
        model.lm_head.weight[3:6] = 0
        model.lm_head.weight[3:6, 0] = torch.tensor([1, cosine, 1])
        model.lm_head.weight[4, 1] = (1 - cosine**2) ** 0.5
    model.save_pretrained(shop.folder / "base")
    tiny.tokenizer().save_pretrained(shop.folder / "base")
    config = shop.run().config(LORA | {"model.path": shop.folder / "base", "data.train": shop.data("chats", ROWS)})
    start = gather_inputs(config, weights=True).sources.starting_model(config)
    assert start.cannot_learn_to_stop() == is_untrained


def test_a_new_eos_joins_the_ids_that_were_there(shop):
    model = tiny.save_model("qwen3", shop.folder / "base", eos_token_id=[2, 5])
    settings = {"model.path": model, "model.eos_token": "<|done|>", "model.special_tokens": ["<|mark|>"]}
    export = shop.run(settings=settings).train().folder / "export"
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert (tokenizer.eos_token, len(tokenizer.tokenize("<|mark|>"))) == ("<|done|>", 1)
    assert AutoModelForCausalLM.from_pretrained(export).generation_config.eos_token_id == [2, 5, tokenizer.eos_token_id]


def _as_the_first_release(world):
    """Store the data at that release's address, with other targets, and mark checkpoints as it would."""
    state, renderer = CheckpointManager._state, write.Renderer
    inputs.RENDERING = 3
    write.rendering_version = lambda source: 1
    CheckpointManager._state = lambda self, progress: state(self, progress).model_copy(update={"rendering": 1})
    write.Renderer = lambda tokenizer, rendering: renderer(tokenizer, type(rendering)("causal", 64, None, "all"))


def test_a_run_with_earlier_targets_keeps_them_or_says_how_to_go_on(shop):
    chats = {"data.train": shop.data("chats", ROWS)}
    run = shop.run(settings=chats).train(stop_at=2, patch=_as_the_first_release)
    with pytest.raises(UserError, match=r"an earlier release prepared its chats.*model\.path="):
        run.train(changes={"data.cache": shop.folder / "empty"})
    assert_identical(run.train(stop_at=4).train(), shop.run("clean", chats | {"data.mask": "all"}).train())


def test_earlier_targets_that_are_purged_under_a_run_are_not_blamed_on_the_raw_data(shop):
    run = shop.run(settings={"data.train": shop.data("chats", ROWS)}).train(stop_at=2, patch=_as_the_first_release)
    corpus = gather_inputs(run.config(), weights=False).corpora(run.config())["data.train"]
    next(shop.folder.glob("cache/prepared/*/*.tokens")).unlink()
    with pytest.raises(DamagedData, match="An earlier release chose its targets"):
        corpus.datasets[0].read(0)


def test_chats_that_follow_plain_rows_count_as_chats(shop):
    rows = [{"prompt": "the", "completion": " hill"}, {"messages": chat("the?", "red", "a?", "stone")}]
    run = shop.run(settings={"data.train": shop.data("mixed", rows)})
    whole = gather_inputs(run.config(), weights=False)
    split = gather_inputs(run.config({"data.split_turns": True}), weights=False)
    assert whole.sources.conversations
    assert whole.data != split.data
