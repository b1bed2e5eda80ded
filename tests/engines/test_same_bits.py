"""With `train.deterministic`, one config gives one set of bits, whatever the ranks and their layout."""

import random

import pytest
import torch

from tests.support import families, tiny
from tests.support.combinations import FEATURES, Combination
from tests.support.runs import assert_same_bits, assert_same_curve
from unbroken import load_config
from unbroken.objectives import MAIN, Sum, Terms
from unbroken.objectives.causal import Causal

SAME_BITS = {"train.deterministic": True, "train.micro_batch_tokens": 40}
DROPOUT = {"model.overrides": {"attention_dropout": 0.1}}
LAYOUTS = [("fsdp", 3), ("auto", 3), ("ddp", 3), ("hsdp", 4), ("kept", 3), ("frozen_whole", 3), ("fsdp", 5)]
VARIATIONS = {
    "precision": [{"train.precision": name} for name in ("fp32", "bf16", "fp16")],
    "memory": [{}, {"train.activation_checkpointing": True}, {"train.activation_checkpointing": "selective"}],
}


class Noisy(Causal):
    """A user's objective with randomness of its own, and a prepass whose mean scales the loss."""

    def prepass(self, batch, context):
        return {"level": Sum(context.policy(batch.packs[MAIN]).logprobs.sum(), per="targets")}

    def terms(self, batch, context):
        logprobs = context.policy(batch.packs[MAIN]).logprobs
        loss = (logprobs * torch.rand_like(logprobs)).sum() / context.prepass["level"]
        return Terms([Sum(loss, per="targets")], {"mean": Sum(logprobs.sum(), per="targets")})


def drawn(number):
    """Return the `number`-th of a seeded series of feature sets, in which each feature's choices come in turn."""
    choices = {}
    for name in ("objective", "family", "tuning", "optimizer"):
        options = list(FEATURES[name])
        random.Random(f"{name} {number // len(options)}").shuffle(options)
        choices[name] = options[number % len(options)]
    if choices["objective"] == "mlm" and choices["family"] in ("hybrid", "mixture"):
        choices["family"] = "dense"
    return Combination(**choices, layout="tiled" if number % 4 == 3 else "data")


@pytest.fixture(scope="module")
def alone(module_shop):
    return module_shop.run("alone", SAME_BITS | DROPOUT | {"train.precision": "bf16"}).train("auto", 1)


@pytest.mark.sample(4)
@pytest.mark.parametrize(("engine", "ranks"), [("auto", 2), *LAYOUTS, ("auto", 8)])
def test_every_layout_gives_the_bits_of_one_rank(module_shop, alone, engine, ranks):
    assert_same_bits(module_shop.run(f"{engine}-{ranks}", alone.settings).train(engine, ranks), alone)


def test_so_does_a_run_that_changes_its_layout_at_each_restart(module_shop, alone):
    run = module_shop.run("moved", alone.settings)
    run.train("fsdp", 3, stop_at=2).train("ddp", 2, stop_at=4).train(
        "auto", 1, {"train.activation_checkpointing": True}
    )
    assert_same_bits(run, alone)
    assert run.checkpoints() == [2, 4, 6]


@pytest.mark.sample(4)
@pytest.mark.parametrize("number", range(36), ids=lambda number: f"{number}-{drawn(number)}")
@pytest.mark.slow
def test_features_keep_the_bits(shop, number):
    rng = random.Random(number)
    settings = drawn(number).settings(shop) | SAME_BITS | {"train.max_steps": 3, "train.micro_batch_tokens": 60}
    settings |= VARIATIONS["precision"][number // 6 % 3]
    if settings["train.precision"] == "fp16":  # whose first steps may only find the loss scale
        settings["train.max_steps"] = 8
    engine, ranks = rng.choice(LAYOUTS)
    memory = {} if drawn(number).layout == "tiled" else rng.choice(VARIATIONS["memory"])
    assert_same_bits(shop.run("many", settings | memory).train(engine, ranks), shop.run("one", settings).train("auto"))


@pytest.mark.thorough
@pytest.mark.parametrize("family", sorted(families.TEXTS))
def test_every_family_keeps_the_bits(shop, family):
    settings = SAME_BITS | {"model.path": str(families.save(family, shop.folder / family)), "train.max_steps": 2}
    assert_same_bits(shop.run("many", settings).train("fsdp", 3), shop.run("one", settings).train("auto"))


@pytest.mark.slow
def test_a_users_objective_keeps_the_bits(shop):
    settings = SAME_BITS | DROPOUT | {"objective.name": f"{__name__}:Noisy", "train.max_steps": 3}
    settings["data.eval"] = shop.data("eval", shop.held_out)
    assert_same_bits(shop.run("many", settings).train("fsdp", 3), shop.run("one", settings).train("auto"))


@pytest.mark.slow
def test_stored_reference_scores_keep_the_bits(shop):
    settings = SAME_BITS | {"objective": {"name": "dpo", "reference_mode": "precompute"}, "train.max_steps": 3}
    settings |= {"data.train": shop.data("pairs", tiny.pair_rows(23)), "train.micro_batch_tokens": 120}
    assert_same_bits(shop.run("many", settings).train("fsdp", 3), shop.run("one", settings).train("auto"))


@pytest.mark.thorough
def test_compiled_blocks_keep_the_bits(shop, monkeypatch, tmp_path):
    """On five ranks FSDP2 flattens the adapter's short matrices, so that the blocks have another graph."""
    settings = SAME_BITS | {"train.compile": True, "train.max_steps": 3, "model.lora.r": 3}
    one = shop.run("one", settings).train("auto")
    assert one.events("ready")[0]["kernels"]["compiled_blocks"]
    assert_same_bits(shop.run("many", settings).train("fsdp", 3), one)


def test_it_is_the_same_run_as_without_the_mode(shop):
    plain = shop.run("plain").train("auto")
    assert_same_curve(shop.run("same", SAME_BITS).train("fsdp", 3).lines(), plain.lines())
    assert "digest" not in plain.lines()[0]


def two_threads(world):
    torch.set_num_threads(2)


@pytest.mark.slow
def test_the_defaults_settle_the_micro_batches_and_the_threads(shop):
    wide = tiny.save_model("llama", shop.folder / "wide", hidden_size=256, intermediate_size=1024)
    settings = {"train.deterministic": True, "model.path": str(wide), "train.batch_size": 46, "train.max_steps": 2}
    one = shop.run("one", settings).train("auto", patch=two_threads)
    assert_same_bits(shop.run("many", settings).train("auto", 3), one)
    assert load_config(one.folder / "config.yaml").train.micro_batch_tokens == 512


@pytest.mark.slow
def test_a_new_micro_batch_size_is_recorded_and_replayed(shop):
    run = shop.run("run", SAME_BITS | DROPOUT).train("auto", stop_at=2)
    run.train("auto", changes={"train.micro_batch_tokens": "auto"}, stop_at=3)
    run.train("auto", changes={"train.micro_batch_tokens": 90})
    assert [(e["step"], e["key"], e["old"]) for e in run.events("change")] == [(3, "train.micro_batch_tokens", 40)]
    replay = shop.run("replay")
    replay.file = run.folder / "config.yaml"
    assert_same_bits(replay.train("fsdp", 3), run)


@pytest.mark.parametrize(
    ("engine", "changes", "reason"), [("zero2", {}, "DeepSpeed"), ("fsdp", {"engine.context_parallel": 2}, "context")]
)
@pytest.mark.slow
def test_what_cannot_keep_the_bits_says_so_and_keeps_the_curve(shop, engine, changes, reason):
    run = shop.run("run", SAME_BITS | changes).train(engine, 2)
    assert reason in run.events("conditions")[0]["conditions"]["why not"]
    assert run.curve("digest") == []
    assert_same_curve(run.lines(), shop.run("one", SAME_BITS).train("auto").lines())
