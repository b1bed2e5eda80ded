"""Every objective keeps the promise, with and without LoRA, and however its reference is kept."""

import math
import os
import signal
from functools import partial

import pytest

from tests.support import tiny
from tests.support.runs import assert_identical, assert_same_curve
from unbroken import Outcome, UserError
from unbroken.training import reference as precompute
from unbroken.training.placement import Placement

ROWS = {"causal": tiny.completion_rows, "mlm": tiny.text_rows, "dpo": tiny.pair_rows, "kto": tiny.vote_rows}
LORA = {"model.lora": {"r": 3, "alpha": 6}, "optimizer.lr": 1e-2}
FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5}


def job(shop, objective, **model):
    settings = {"objective.name": objective, "data.train": shop.data(objective, ROWS[objective](23))}
    settings |= {"data.eval": shop.data(f"{objective}-eval", ROWS[objective](5, seed=1)), "eval.every_epoch": False}
    if objective == "mlm":
        settings |= {"model.path": tiny.save_model("bert", shop.folder / "bert", **model), "data.max_length": 30}
    return settings


def metrics_of(run):
    measured = ("tflops", "_seconds", "_second", "_gib", "_percent")
    return sorted(
        {name for line in run.lines() for name in line if not name.endswith(measured)} - {"loss", "grad_norm"}
    )


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("objective", ["causal", "mlm", "dpo", pytest.param("kto", marks=pytest.mark.always)])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_one_curve_on_1_2_and_3_ranks_under_every_engine_and_across_resumes(shop, objective, tuning):
    lora = tuning == "lora"
    settings = job(shop, objective) | (LORA if lora else {}) | {"train.max_steps": 12}
    clean, moved = shop.run("clean", settings).train(), shop.run("moved", settings)
    tour = [("zero3", 2), ("fsdp", 3), ("zero3", 1), ("fsdp", 2), ("zero3", 3), ("zero2" if lora else "ddp", 2)]
    for leg, (engine, ranks) in enumerate(tour, 1):
        changes = {"train.activation_checkpointing": True, "train.micro_batch_tokens": 1 if leg % 2 else 100}
        moved.train(engine, ranks, changes, stop_at=2 * leg if leg < len(tour) else None)
    assert_same_curve(moved.lines(), clean.lines(), metrics_of(clean))
    assert objective not in FIRST_LOSS or moved.curve("loss")[0] == pytest.approx(FIRST_LOSS[objective], abs=1e-6)


@pytest.mark.slow
def test_masks_and_dropout_are_the_same_after_a_resume_and_with_evaluation_on(shop):
    settings = job(shop, "mlm", hidden_dropout_prob=0.2) | {"model.lora": {"dropout": 0.2}, "train.max_steps": 8}
    resumed = shop.run("resumed", settings | {"eval.every_steps": 1}).train("zero3", 2, stop_at=5).train("zero3", 2)
    assert_identical(resumed, shop.run("clean", settings | {"data.eval": None}).train("zero3", 2))


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.slow
def test_all_three_references_give_the_same_losses_and_may_change_at_a_restart(shop, objective):
    settings = job(shop, objective) | LORA | {"model.lora.dropout": 0.3, "model.overrides.attention_dropout": 0.3}
    copy = shop.run("copy", settings | {"objective.reference_mode": "copy"}).train("ddp", 2)
    assert copy.curve("loss")[0] == pytest.approx(FIRST_LOSS[objective], abs=1e-6)  # dropout is off on both sides
    for mode, engine in (("adapter_off", "ddp"), ("precompute", "zero3")):
        run = shop.run(mode, settings | {"objective.reference_mode": mode}).train(engine, 2)
        assert_same_curve(run.lines(), copy.lines(), metrics_of(copy))
    mixed = shop.run("mixed", settings).train(stop_at=3).train("fsdp", 3, {"objective.reference_mode": "precompute"})
    assert_same_curve(mixed.lines(), copy.lines())


@pytest.mark.parametrize("engine", ["fsdp", "zero3", "ddp"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.slow
def test_the_reference_equals_the_policy_in_bf16_too(shop, engine, lora):
    run = shop.run(settings=job(shop, "dpo") | (LORA if lora else {}) | {"train.precision": "bf16"}).train(engine, 2)
    assert run.curve("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert run.curve("loss")[-1] < 0.69


def test_the_references_scores_never_change(shop):
    run = shop.run(settings=job(shop, "dpo") | {"train.batch_size": 23}).train("zero3", 2, stop_at=3).train("fsdp", 2)
    reference = [line["logps/chosen"] - line["rewards/chosen"] / 0.1 for line in run.lines()]
    assert reference == pytest.approx([run.curve("logps/chosen")[0]] * 6, rel=1e-6)
    assert abs(run.curve("rewards/chosen")[-1]) > 0.01


def _count_scored(file, interrupt, world):
    score = precompute.score_sequences

    def counted(model, batch, view):
        with file.open("a") as log:
            log.write("x" * len(batch.examples) * (not batch.filler))
        if interrupt:
            os.kill(os.getpid(), signal.SIGTERM)
        return score(model, batch, view)

    precompute.score_sequences, precompute._DRAWS_PER_RANK = counted, 4


def _forbid_a_second_model(world):
    def refuse(*_):
        raise AssertionError("a second model was loaded")

    Placement.frozen = refuse


@pytest.mark.slow
def test_precomputing_continues_after_a_preemption_and_scores_each_pair_once(shop):
    settings, log = job(shop, "dpo"), shop.folder / "scored"
    run = shop.run(settings=settings | {"objective.reference_mode": "precompute"})
    assert run.train("fsdp", 2, patch=partial(_count_scored, log, True)).outcome is Outcome.INTERRUPTED
    assert len(log.read_text()) == 8
    run.train("zero3", 3, stop_at=2, patch=partial(_count_scored, log, False))
    assert len(log.read_text()) == 23 + 5
    run.train(patch=_forbid_a_second_model)
    assert_same_curve(run.lines(), shop.run("clean", settings).train().lines())


@pytest.mark.parametrize(
    "more", [{"modules_to_save": ["lm_head", "norm"]}, {"bias": "all"}, {"use_dora": True}, None], ids=str
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_the_reference_is_the_starting_model_when_switching_the_adapter_off_would_not_be(shop, more):
    folder = tiny.save_model("llama", shop.folder / "biased", attention_bias=True)
    settings = job(shop, "dpo") | {"model.path": folder, "train.batch_size": 23, "optimizer.lr": 1e-2}
    if more:
        settings["model.lora"] = more
    else:
        settings["model.adapter"] = shop.run("earlier", LORA | {"model.path": folder}).train().folder
    lines = shop.run(settings=settings).train("zero3", 2).lines()
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert lines[-1]["logps/chosen"] - lines[-1]["rewards/chosen"] / 0.1 == pytest.approx(lines[0]["logps/chosen"])
    with pytest.raises(UserError, match="adapter_off would not give the reference"):
        shop.run("refused", settings | {"objective.reference_mode": "adapter_off"}).train()


@pytest.mark.parametrize("labels", [[True, False], [True, True], [False, False]], ids=str)
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.slow
def test_kto_works_when_a_rank_or_the_whole_run_sees_one_label(shop, engine, labels):
    rows = [row | {"label": label} for row, label in zip(shop.rows, labels, strict=False)]
    settings = {"objective.name": "kto", "data.train": shop.data("votes", rows), "train.batch_size": 2}
    run = shop.run(settings=settings).train(engine, 2)
    assert all(value is not None for line in run.lines() for value in line.values())
    assert [f"rewards/{side}" in run.lines()[0] for side in ("chosen", "rejected")] == [True in labels, False in labels]
    assert run.curve("loss")[-1] < 0.49
