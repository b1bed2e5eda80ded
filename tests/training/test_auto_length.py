"""`data.max_length: auto`, and what a few long rows may cost the others."""

import logging
from functools import partial

import pytest
import torch

import unbroken
from tests.support import tiny
from tests.support.faults import before
from tests.support.prepared import chat
from tests.support.runs import Run, assert_identical, assert_same_curve
from unbroken import UserError
from unbroken.models import recompute
from unbroken.runs.inputs import gather_inputs
from unbroken.training import hardware
from unbroken.training.announce import log_data
from unbroken.training.step import TrainStep

AUTO = {"data.max_length": "auto"}


def chats(*words):
    return [{"messages": chat(f"{number}", " a" * count)} for number, count in enumerate(words)]


def length_of(tokenizer, row):
    return len(tokenizer.apply_chat_template(row["messages"])["input_ids"])


@pytest.fixture
def roomy(shop):
    return AUTO | {"model.path": tiny.save_model("llama", shop.folder / "roomy", max_position_embeddings=4096)}


def test_rows_take_the_longest_and_text_a_window_and_the_stored_config_gives_the_same_run(shop, tokenizer, roomy):
    rows = chats(3, 1200, 9)
    sources = [{"path": shop.data("rows", rows)}, {"path": shop.data("text", tiny.text_rows(150))}]
    run = shop.run(settings=roomy | {"data.train": sources, "train.max_steps": 2}).train(stop_at=1).train()
    saved = run.dir.saved_config().data
    assert (saved.max_length, saved.window) == (length_of(tokenizer, rows[1]), 1024)
    assert len(list(shop.folder.glob("cache/prepared/*"))) == 2
    assert_identical(Run(run.folder / "config.yaml", shop.folder / "again", {}).train(), run)


def settled(shop, settings):
    config = shop.run(settings=settings).config()
    inputs = gather_inputs(config, weights=False)
    log_data(config, inputs)
    return inputs.settled(config).data.max_length


def test_a_models_positions_bound_it(shop, caplog):
    assert settled(shop, AUTO | {"data.train": shop.data("text", tiny.text_rows(50))}) == 130
    assert not caplog.text
    assert settled(shop, AUTO | {"data.train": shop.data("rows", chats(3, 200))}) == 130
    assert "cuts the end off 1 example" in caplog.text
    assert "the model has 130 positions" in caplog.text


def test_a_limit_of_the_users_says_what_it_costs_and_what_would_fit(shop, tokenizer, caplog):
    rows = [*chats(3, 70, 80), {"messages": chat(" a" * 70, "1")}]
    settled(shop, {"data.train": shop.data("rows", rows)})
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "64 tokens cuts the end off 2 examples and drops 1 example" in warning
    assert f"data.max_length={length_of(tokenizer, rows[2])}" in warning


def test_rows_that_are_added_later_are_not_cut_either(shop, tokenizer):
    first, later = ({"path": shop.data(name, rows)} for name, rows in (("a", chats(3, 4)), ("b", chats(60))))
    run = shop.run(settings=AUTO | {"data.train": [first], "train.batch_size": 3}).train(stop_at=2)
    with pytest.raises(UserError, match=r"data\.max_length was \d+ and is now 10"):
        run.train(changes={"data.max_length": 10})
    run.train(changes={"data.train": [first, later], "data.add_sources": True})
    assert run.dir.saved_config().data.max_length == length_of(tokenizer, chats(60)[0]) < max(run.curve("tokens"))


def test_text_gets_its_own_window_in_a_run_that_began_on_short_rows(shop):
    run = shop.run(settings=AUTO | {"data.train": shop.data("rows", chats(3, 4)), "train.max_steps": 1}).train()
    text = shop.data("text", tiny.text_rows(30))
    by_default, whole, short = (unbroken.evaluate(run.folder, text, {"data.window": n}) for n in (None, 130, 20))
    assert by_default == whole != short


def _with_memory(total, world):
    hardware.total_bytes = lambda: total


def test_a_length_that_does_not_fit_is_refused_before_training_with_one_that_does(shop, roomy):
    run = shop.run(settings=roomy | {"data.train": shop.data("rows", chats(3, 4000, 9))})
    with pytest.raises(UserError, match=r"an example of 4,0\d\d tokens needs about .*data\.max_length=\d+") as raised:
        run.train(patch=partial(_with_memory, 6e6))
    assert not run.dir.latest()
    shorter = {"data.max_length": int(str(raised.value).rpartition("=")[2].rstrip(".")), "train.max_steps": 1}
    assert len(run.train(changes=shorter, patch=partial(_with_memory, 6e6)).lines()) == 1


def _logging_recomputation(log, world):
    def note(text):
        if world.is_rank_zero:
            with log.open("a") as file:
                file.write(text)

    def checkpoint(*arguments, **options):
        note("r")
        return torch.utils.checkpoint.checkpoint(*arguments, **options)

    recompute.checkpoint = checkpoint
    before(TrainStep, "step", lambda *_: note("|"))


@pytest.mark.parametrize(("engine", "ranks"), [("auto", 1), ("fsdp", 2), ("zero3", 2)])
@pytest.mark.slow
def test_only_the_micro_batch_with_an_outlier_is_recomputed_on_every_rank(shop, roomy, engine, ranks):
    rows = chats(*range(1, 10), 900, *range(1, 19))
    settings = roomy | {"data.train": shop.data("rows", rows), "data.shuffle": False}
    log = shop.folder / "log"
    run = shop.run(settings=settings).train(engine, ranks, patch=partial(_logging_recomputation, log))
    assert log.read_text() == "||rr||||rr"
    assert_same_curve(run.lines(), shop.run("all", settings | {"train.activation_checkpointing": True}).train().lines())
