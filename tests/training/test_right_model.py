"""A default run gives the model that was meant and says whether it helped, or it is refused."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import unbroken
from tests.support import oracles, tiny
from tests.support.prepared import chat
from tests.support.runs import Run, assert_identical
from unbroken import UserError
from unbroken.objectives.causal import Causal

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "north"}}}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALLING = [*chat("a"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "4"}, chat("a", "1")[1]]


def test_the_exports_template_renders_the_tools_and_calls_that_were_trained_on(shop):
    rows = {"data.train": shop.data("rows", [{"messages": CALLING, "tools": TOOLS}]), "data.max_length": 300}
    run = shop.run(settings=rows | {"train.batch_size": 1}).train(stop_at=2).train()
    (trained,) = unbroken.batch(run.folder, 1)
    assert '"name": "tide"}' in trained["text"]
    assert '{"port": "north"}' in trained["text"][slice(*trained["targets"][0])]
    later = shop.run("later", {"model.path": run.folder, "train.max_steps": 1}).train()
    for export in (
        run.folder / "export",
        unbroken.export(run.folder, output=shop.folder / "out"),
        later.folder / "export",
    ):
        served = AutoTokenizer.from_pretrained(str(export))
        assert served.apply_chat_template(CALLING, tools=TOOLS, tokenize=False) == trained["text"]


def test_a_template_that_has_a_place_for_all_of_the_data_is_exported_as_it_was(shop):
    run = shop.run(settings={"data.train": shop.data("rows", [{"messages": chat("a", "1")}])}).train()
    assert AutoTokenizer.from_pretrained(run.folder / "export").chat_template == tiny.CHATML


def test_a_token_that_the_user_added_stays_a_token_in_a_later_stage(shop):
    rows = {"data.train": shop.data("rows", [{"messages": chat("a", "the <|name|> hill")}]), "train.max_steps": 1}
    first = shop.run("first", rows | {"model.special_tokens": ["<|name|>"]}).train()
    second = shop.run("second", rows | {"model.path": first.folder / "export"}).train()
    as_text = shop.run("text", rows).train()
    assert first.curve("tokens") == second.curve("tokens")
    assert first.curve("tokens")[0] < as_text.curve("tokens")[0]


def test_new_tokens_in_the_data_are_refused_while_the_embeddings_are_frozen(shop):
    settings = {"model.special_tokens": ["<|name|>"], "model.freeze_embeddings": True, "train.max_steps": 1}
    rows = shop.data("rows", [{"messages": chat("a", "<|name|>")}])
    with pytest.raises(UserError, match=r"new to the model.*freeze_embeddings"):
        shop.run(settings=settings | {"data.train": rows}).train()
    assert len(shop.run("without", settings).train().lines()) == 1


def test_a_classifier_does_not_lose_its_head_unless_the_user_says_so(shop):
    AutoModelForSequenceClassification.from_pretrained(shop.model).save_pretrained(shop.folder / "classifier")
    tiny.tokenizer().save_pretrained(shop.folder / "classifier")
    run = shop.run(settings={"model.path": shop.folder / "classifier", "train.max_steps": 1})
    with pytest.raises(UserError, match="is a LlamaForSequenceClassification, and this run would drop that head"):
        run.train()
    assert len(run.train(changes={"model.allow_mismatch": True}).lines()) == 1


class Tempered(Causal):
    def __init__(self, job):
        super().__init__(job)
        self.parts = {"head": torch.nn.Linear(2, 2).requires_grad_(job.config.trains)}


def test_an_objectives_own_parameters_are_refused_unless_they_are_frozen(shop):
    objective = {"name": f"{__name__}:Tempered"}
    with pytest.raises(UserError, match=r"holds parameters in self\.parts\.head"):
        shop.run(settings={"objective": objective | {"trains": True}}).train()
    assert len(shop.run(settings={"objective": objective | {"trains": False}}).train().lines()) == 6


def test_an_adapter_that_was_trained_over_nf4_is_continued_only_over_that(shop):
    first = shop.run("first", {"model.lora": {"r": 2}, "model.quantize": "nf4", "train.max_steps": 1}).train()
    run = shop.run(settings={"model.adapter": first.folder, "train.max_steps": 1})
    with pytest.raises(UserError, match=r"trained over a 4-bit base.*model\.quantize: nf4"):
        run.train()
    assert len(run.train(changes={"model.quantize": "nf4"}).lines()) == 1


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd"])
@pytest.mark.slow
def test_a_longer_run_reaches_its_new_schedule_gradually_and_replays_alike(shop, schedule):
    settings = {"optimizer.schedule": schedule, "optimizer.decay_ratio": 0.5, "train.batch_size": 1}
    longer = {"train.max_steps": 40}
    run = shop.run(settings=settings).train(changes={"train.max_steps": 12})
    rates = run.train(changes=longer, stop_at=14).train(changes=longer).curve("lr")
    assert max(after / before for before, after in pairwise(rates[2:])) <= 1.5 + 1e-9
    assert rates[25:] == shop.run("whole", settings | longer).train().curve("lr")[25:]
    assert_identical(Run(run.folder / "config.yaml", shop.folder / "replay", {}).train(), run)


def test_another_schedule_that_the_user_asks_for_applies_at_once(shop):
    run = shop.run().train().train(changes={"train.max_steps": 7, "optimizer.schedule": "constant"})
    assert run.curve("lr")[-1] == 3e-3


@pytest.mark.slow
def test_the_baseline_is_the_starting_models_loss_and_changes_no_bit_of_the_run(shop, tokenizer):
    rows = tiny.completion_rows(5, seed=4)
    model = tiny.save_model("gpt2", shop.folder / "gpt2", resid_pdrop=0.2)
    settings = {"data.eval": shop.data("eval", rows), "model.path": model}
    run = shop.run(settings=settings).train("zero3", 2, stop_at=2).train("zero3", 2)
    assert_identical(run, shop.run("without", settings | {"eval.baseline": False}).train("zero3", 2))
    batch = oracles.padded([oracles.labelled(tokenizer, row) for row in rows])
    expected = AutoModelForCausalLM.from_pretrained(model)(**batch).loss.item()
    status = run.dir.status()
    assert run.json("train_results.json")["baseline"]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert status.baseline == {"eval_loss": pytest.approx(expected, rel=1e-5)}
    assert status.evaluation == {"step": 6, "eval_loss": run.curve("eval_loss")[-1]}


@pytest.mark.slow
def test_three_keys_say_what_they_chose_and_whether_it_helped(shop):
    job = {"run_dir": "run", "model": {"path": str(shop.model)}}
    job["data"] = {"train": tiny.write_rows(shop.folder / "pairs.jsonl", tiny.pair_rows(40)), "cache": "cache"}
    Path(shop.folder, "three.json").write_text(json.dumps(job))

    def output(*arguments):
        command = [sys.executable, "-m", "unbroken", *arguments]
        return subprocess.check_output(command, cwd=shop.folder, text=True, timeout=200)

    printed = output("train", "three.json", "objective.name=dpo", "data.holdout=0.2")
    assert printed.startswith("Starting run")
    for line in ("data.max_length: auto is", "optimizer.lr: auto is 1e-06", "step 0  eval_loss 0.69315"):
        assert line in printed
    for line in ("reward accuracy", " lr ", "eval_loss went from 0.69315 before training to"):
        assert line in printed
    assert "0.6931 before training" in output("status", "run")
    assert "There is no evaluation" in output("train", "three.json", "objective.name=dpo", "run_dir=other")
