"""Reward models and classifiers, against TRL, the Trainer, and plain transformers on their exports."""

import json
import random

import numpy as np
import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import unbroken
from tests.support import families, oracles, tiny
from tests.support.runs import assert_same_bits, assert_same_curve
from tests.training.test_shipping import call
from unbroken import UserError
from unbroken.models.build.head import Head
from unbroken.models.build.meta_model import Architecture
from unbroken.models.self_check import why_not_fast

NAMES = ["bird", "river", "stone"]


def save_classifier(kind, folder, **changes):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(tiny.config(kind, **changes)).save_pretrained(folder)
    tokenizer = tiny.tokenizer(wrap="<s> $A </s>" if kind in tiny.MASKED else "<s> $A")
    if kind == "bert":
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
            "input_ids",
            "token_type_ids",
            "attention_mask",
        ]
    tokenizer.save_pretrained(folder)
    return folder


def judged_chats(count, seed=0):
    def said(role, text):
        return [{"role": role, "content": text}]

    return [
        {"prompt": said("user", row["prompt"]), "chosen": said("assistant", row["chosen"])}
        | {"rejected": said("assistant", row["rejected"]), "margin": number % 3 / 2}
        for number, row in enumerate(tiny.pair_rows(count, seed))
    ]


def labelled(count, seed=0, pairs=False):
    rng = random.Random(seed)
    rows = [{"text": tiny.sentence(rng, 2, 5), "label": NAMES[number % 7 % 3]} for number in range(count)]
    rows = [row | {"text": f"{row['text']} {row['label']}"} if number % 4 else row for number, row in enumerate(rows)]
    return [row | {"text_pair": tiny.sentence(rng)} for row in rows] if pairs else rows


def scores(folder, *texts):
    """What plain transformers gives for a padded batch."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return model.config, model(
            **AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
        ).logits


@pytest.mark.parametrize(
    "kind",
    [*tiny.MASKED, "modernbert mean", "llama", "gpt2", "gemma2", "mixtral", "gpt_neox", "qwen3_next", "gemma3"],
)
def test_classifiers_take_the_fast_path(kind):
    config = families.config(kind) if kind in ("qwen3_next", "gemma3") else tiny.config(kind.split()[0])
    if kind.startswith("modernbert"):
        config.classifier_pooling = "mean" if "mean" in kind else "cls"
    Head.unnamed(3).put_into(config)
    assert (
        why_not_fast(Architecture(config, kind.split()[0] in tiny.MASKED, has_a_head=True, pad_token_id=2), 64) is None
    )


def test_rewards_follow_trl_across_a_kill_and_other_engines_and_ranks(shop):
    from trl import RewardConfig, RewardTrainer

    base = save_classifier("llama", shop.folder / "base", num_labels=1)
    rows = judged_chats(42)
    settings = {"objective.name": "reward", "objective.center_rewards_coefficient": 0.1, "data.shuffle": False}
    run = shop.run(
        settings=settings | {"model.path": base, "data.train": shop.data("rows", rows), "data.max_length": 128}
    )
    run.train("fsdp", 2, stop_at=2).train("zero3", 2, stop_at=4).train("fsdp", 2, {"engine.context_parallel": 2})
    arguments = oracles.trl_arguments(shop.folder / "trl", 7, 6) | {"max_length": 128}
    trainer = RewardTrainer(
        str(base), RewardConfig(**arguments, center_rewards_coefficient=0.1), train_dataset=Dataset.from_list(rows)
    )
    assert_same_curve(run.lines(), oracles.trl_lines(trainer), ["accuracy", "margin", "mean_reward"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    apart = sum(
        len(tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"])
        for row in rows
        for side in ("chosen", "rejected")
    )
    assert sum(run.curve("tokens")) < 0.8 * apart  # each prompt has run once


@pytest.mark.parametrize(("kind", "regresses"), [("bert", False), ("llama", True)])
def test_a_classifier_follows_the_trainer_across_a_kill_and_other_engines_and_ranks(shop, kind, regresses):
    head = {"num_labels": 1} if regresses else {"id2label": dict(enumerate(NAMES[::-1]))}
    base = save_classifier(kind, shop.folder / "base", **head)
    rows = labelled(42, pairs=kind == "bert")
    if regresses:
        rows = [row | {"label": len(row["text"]) / 16} for row in rows]
    settings = {"objective.name": "classify", "model.path": base, "data.shuffle": False, "data.max_length": 24}
    run = shop.run(settings=settings | {"data.train": shop.data("rows", rows)})
    run.train("zero2", 2, stop_at=2).train("fsdp", 3, stop_at=4).train("ddp", 2)

    tokenizer = AutoTokenizer.from_pretrained(base)
    encoded = [
        dict(tokenizer(row["text"], row.get("text_pair"), truncation=True, max_length=24))
        | {"label": row["label"] if regresses else NAMES[::-1].index(row["label"])}
        for row in rows
    ]
    assert regresses or any(1 in row["token_type_ids"] for row in encoded)
    arguments = oracles.trl_arguments(shop.folder / "peer", 7, 6)
    del arguments["max_length"]
    model = AutoModelForSequenceClassification.from_pretrained(base)
    trainer = Trainer(
        model, TrainingArguments(**arguments), train_dataset=Dataset.from_list(encoded), processing_class=tokenizer
    )
    assert_same_curve(run.lines(), oracles.trl_lines(trainer))


@pytest.mark.slow
def test_a_classifier_chains_from_mlm_and_its_metrics_are_of_the_whole_set(shop):
    masked = {
        "objective.name": "mlm",
        "model.path": tiny.save_model("bert", shop.folder / "bert"),
        "train.max_steps": 1,
    }
    first = shop.run("mlm", masked | {"data.train": shop.data("text", tiny.text_rows(30))}).train("auto")
    held_out = labelled(19, seed=1)
    settings = {"objective.name": "classify", "model.path": first.folder, "data.train": shop.data("rows", labelled(42))}
    settings |= {"data.eval": shop.data("held", held_out), "train.max_steps": 60}
    run = shop.run("classify", settings).train("fsdp", 2)
    config, logits = scores(run.folder / "export", [row["text"] for row in held_out])
    assert list(config.id2label.values()) == NAMES
    true = np.array([NAMES.index(row["label"]) for row in held_out])
    predicted = logits.argmax(-1).numpy()
    assert len(set(predicted)) > 1
    f1 = [
        2 * ((predicted == each) & (true == each)).sum() / ((predicted == each).sum() + (true == each).sum())
        for each in range(3)
    ]
    expected = {"eval_loss": torch.nn.functional.cross_entropy(logits, torch.tensor(true)).item()}
    expected |= {"eval_accuracy": (predicted == true).mean(), "eval_macro_f1": np.mean(f1)}
    assert {name: value for name, value in run.lines()[-1].items() if "eval_" in name} == pytest.approx(
        expected, rel=1e-4
    )
    assert unbroken.evaluate(run.folder / "export", shop.folder / "held.jsonl") == pytest.approx(expected, rel=1e-4)
    assert call("generate", run.folder, held_out[0]["text"]).split()[0] == NAMES[predicted[0]]
    shown = json.loads(call("batch", run.folder, "--step=1", "--score", "--json"))[0]
    assert shown["values"]["label"] == labelled(42)[shown["row"] - 1]["label"]
    assert shown["loss"] > 0


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.slow
def test_an_adapter_with_a_new_head_keeps_its_bits_and_loads_in_plain_transformers_and_peft(shop, quantize):
    base = shop.folder / "base"
    tiny.model("gpt2", pad_token_id=None, resid_pdrop=0.1).save_pretrained(base)
    tiny.tokenizer(template=None, pad=None).save_pretrained(base)
    held_out = tiny.pair_rows(9, seed=1)
    settings = {"objective.name": "reward", "model.path": base, "model.lora": {"r": 4}, "model.quantize": quantize}
    settings |= {"data.train": tiny.write_rows(shop.folder / "rows.jsonl", tiny.pair_rows(42)), "train.max_steps": 3}
    settings |= {"data.eval": tiny.write_rows(shop.folder / "held.jsonl", held_out), "train.deterministic": True}
    run = shop.run("cut", settings).train("fsdp", 2, stop_at=2).train("auto")
    assert_same_bits(run, shop.run("whole", settings).train("auto"))
    texts = [row["prompt"] + row[side] for row in held_out for side in ("chosen", "rejected")]
    export = run.folder / "export"
    inputs = AutoTokenizer.from_pretrained(export)(texts, padding=True, return_tensors="pt")
    under_peft = peft.AutoPeftModelForSequenceClassification.from_pretrained(export)(**inputs).logits
    for logits in (under_peft, scores(export, texts)[1], scores(unbroken.export(run.folder, merge=True), texts)[1]):
        chosen, rejected = logits.view(-1, 2).unbind(1)
        assert (chosen - rejected).mean().item() == pytest.approx(run.curve("eval_margin")[-1], rel=1e-3)
        assert logits.mean().item() == pytest.approx(run.curve("eval_mean_reward")[-1], rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ("text,label\na,10\nb,2\nc,2.0\nd,-1\n", ["-1", "2", "10"]),
        ("Text,Label\na,TRUE\nb,false\nc,True\n", ["false", "true"]),
        ("review,label\na, Good\nb,bad\nc,good \nd,Good\n", ["bad", "Good"]),
        ('premise;hypothesis;label\na;b;"0,5"\nc;d;1\n', ["label"]),
        ("text,label\na,007\nb,7\n", ["7", "007"]),
        ("text,label\na,3.800\nb,1e-1\n", ["label"]),
        ("prompt,response,label\na,b,x\nc,d,y\n", ["x", "y"]),
        ("text,score\na,1\nb,5\n", ["label"]),
    ],
)
@pytest.mark.slow
def test_labels_are_names_numbers_booleans_or_scores(shop, rows, labels):
    (shop.folder / "rows.csv").write_text(rows)
    settings = {"objective.name": "classify", "data.train": str(shop.folder / "rows.csv"), "train.max_steps": 1}
    run = shop.run(settings=settings | {"optimizer.lr": "auto"}).train("auto")
    saved = json.loads((run.folder / "export/config.json").read_text())
    assert list(saved["id2label"].values()) == labels
    assert saved["problem_type"] == ("regression" if len(labels) == 1 else "single_label_classification")


def test_a_label_that_is_missing_or_was_never_trained_on_is_a_bad_row_that_names_its_line(shop):
    settings = {"objective.name": "classify", "data.train": shop.data("rows", labelled(9)), "train.max_steps": 1}
    held = shop.data("held", [{"text": "x", "label": "bird"}, {"text": "y", "label": "fish"}, {"text": "z"}])
    with pytest.raises(UserError, match=r"held\.jsonl, line 2: label is 'fish', which is none of the model's: bird"):
        shop.run(settings=settings | {"data.eval": held}).train("auto")
    with pytest.raises(UserError, match=r"held\.jsonl, line 3: the row has no label"):
        shop.run(settings=settings | {"data.train": held}).train("auto")
    run = shop.run(settings=settings | {"data.eval": held, "data.bad_rows": "skip"}).train("auto")
    assert run.curve("eval_accuracy")[-1] in (0, 1)
    more = {"data.train": [{"path": settings["data.train"]}, {"path": held}], "data.add_sources": True}
    with pytest.raises(UserError, match=r"held\.jsonl, line 2: label is 'fish'"):
        run.train("auto", changes=more | {"train.max_steps": 2})


@pytest.mark.parametrize(
    ("labels", "error"),
    [
        (["x", "y", "N/A"], "line 3: the row has no label"),
        (["x", "y", "#REF!"], "line 3: label is #REF!, which is a spreadsheet's error"),
        ([300, "1,000"], "line 2: label is 1,000, whose comma may mark thousands"),
        ([0, 1, -1, 2], "line 3: label is -1, which beside 0, 1 and 2 often means that it is missing"),
        ([0.5, "high"], "line 2: label must be a number"),
        (["x", "X"], "nothing to tell apart"),
    ],
)
def test_labels_that_would_teach_the_wrong_thing_are_refused(shop, labels, error):
    rows = [{"text": tiny.WORDS[number], "label": label} for number, label in enumerate(labels)]
    with pytest.raises(UserError, match=error):
        shop.run(settings={"objective.name": "classify", "data.train": shop.data("rows", rows)}).train("auto")


def test_a_trained_head_keeps_the_meaning_of_its_outputs_or_is_replaced(shop):
    base = save_classifier("bert", shop.folder / "base", id2label=dict(enumerate(NAMES)))
    rows = [row | {"text": f"{row['text']} </s> rain"} for row in labelled(7)]
    settings = {"objective.name": "classify", "model.path": base, "data.train": shop.data("rows", rows)}
    settings["train.max_steps"] = 1  # at a rate of zero
    logits = scores(base, [row["text"] for row in rows])[1]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([NAMES.index(row["label"]) for row in rows]))
    assert shop.run("same", settings).train("auto").curve("loss") == pytest.approx([loss.item()], rel=1e-5)
    settings["objective.labels"] = NAMES[::-1]
    with pytest.raises(UserError, match="the model's head has bird, river, stone, in that order"):
        shop.run("reordered", settings).train("auto")
    run = shop.run("new", settings | {"model.allow_mismatch": True}).train("auto")
    old, new = map(AutoModelForSequenceClassification.from_pretrained, (base, run.folder / "export"))
    assert torch.equal(old.bert.pooler.dense.weight, new.bert.pooler.dense.weight)
    assert not torch.isin(new.classifier.weight, old.classifier.weight).any()
