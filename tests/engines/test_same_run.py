"""The promise: a run is a function of its config, not of ranks, engine or micro-batch size."""

import itertools
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import oracles, tiny
from tests.support.faults import before, spoil
from tests.support.runs import assert_identical, assert_same_curve
from unbroken.training.step import TrainStep

# 23 rows in batches of 7, twice over: seven steps, the last one short.
IN_ORDER = {"data.shuffle": False, "train.max_steps": None, "train.epochs": 2}
DROPOUT = {"model.overrides": {"attention_dropout": 0.2}}


@pytest.fixture(scope="module")
def oracle(module_shop, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(module_shop.model)
    rows = [oracles.labelled(tokenizer, row) for row in module_shop.rows * 2]
    return oracles.plain_loop(model, oracles.in_batches(rows, 7)), model


@pytest.mark.parametrize(
    ("engine", "ranks", "tokens", "checkpointing"),
    [
        ("fsdp", 1, 4096, False),
        ("fsdp", 1, 1, True),
        ("fsdp", 2, 60, False),
        ("fsdp", 2, 4096, True),
        ("fsdp", 3, 1, True),
        ("hsdp", 4, 1, False),
        ("hsdp", 4, 4096, True),
        ("auto", 3, 60, False),
        ("auto", 2, 4096, True),
        ("kept_weights", 3, 60, True),
        ("kept", 3, 1, False),
        ("hsdp_kept", 4, 1, True),
        ("ddp", 3, 1, True),
        ("zero1", 2, 60, False),
        ("zero1", 3, 4096, True),
        ("zero2", 2, 4096, False),
        ("zero2", 3, 1, True),
        ("zero3", 1, 60, False),
        ("zero3", 2, 4096, False),
        ("zero3", 3, 1, True),
        ("zero2_offload", 2, 60, True),
        ("zero3_offload", 2, 60, True),
    ],
)
@pytest.mark.sample(8)
def test_every_layout_equals_a_plain_transformers_loop(shop, oracle, engine, ranks, tokens, checkpointing):
    changes = {"train.micro_batch_tokens": tokens, "train.activation_checkpointing": checkpointing}
    run = shop.run(settings=IN_ORDER).train(engine, ranks, changes)
    lines, trained = oracle
    assert_same_curve(run.lines(), lines, ["lr"])
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "export")
    torch.testing.assert_close(exported.state_dict(), trained.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 2), ("zero3", 3)])
@pytest.mark.slow
def test_the_plain_path_gives_the_same_run(shop, oracle, engine, ranks):
    changes = {"model.fast_path": False, "train.micro_batch_tokens": 90, "train.activation_checkpointing": True}
    assert_same_curve(shop.run(settings=IN_ORDER).train(engine, ranks, changes).lines(), oracle[0])


def _forbid_recompiling_after_the_first_step(world):
    before(
        TrainStep,
        "step",
        lambda self, batches, step, *rest: step == 2 and torch.compiler.set_stance("fail_on_recompile"),
    )


@pytest.mark.thorough
def test_compiled_blocks_give_the_same_run(shop, oracle):
    changes = {"train.compile": True, "train.activation_checkpointing": True}
    run = shop.run(settings=IN_ORDER).train("fsdp", 2, changes, patch=_forbid_recompiling_after_the_first_step)
    assert_same_curve(run.lines(), oracle[0])


@pytest.mark.parametrize("chat", [False, True], ids=["strings", "messages"])
def test_it_equals_trl(shop, chat):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = tiny.tokenizer(tiny.ENDS_AT_ITS_STOP)
    rows = tiny.completion_rows(42)
    if chat:
        roles = {"prompt": "user", "completion": "assistant"}
        rows = [{key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in rows]
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(shop.model),
        SFTConfig(**oracles.trl_arguments(shop.folder / "trl", 7, 6)),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    run = shop.run(settings={"data.train": shop.data("rows", rows), "data.shuffle": False})
    run.train("fsdp", 2, {"model.chat_template": tiny.ENDS_AT_ITS_STOP})
    assert_same_curve(run.lines(), oracles.trl_lines(trainer))


@pytest.mark.slow
def test_a_run_moved_between_every_two_engines_keeps_its_curve(shop):
    # Each of the five is followed by each of the others once.
    names = ["fsdp", "zero1", "zero2", "zero3", "ddp"]
    tour = [names[index * stride % 5] for stride in (1, 2, 3, 4) for index in range(5)]
    tour += ["fsdp", "zero3_offload", "hsdp", "zero2_offload", "fsdp"]
    assert set(itertools.pairwise(tour)) >= set(itertools.permutations(names, 2))
    settings = {"train.max_steps": len(tour), "model.init": "scratch"}
    run = shop.run("moved", settings)
    for step, (engine, ranks) in enumerate(zip(tour, itertools.cycle([2, 3, 1, 3]), strict=False), 1):
        changes = {"train.micro_batch_tokens": 40 * (1 + step % 3)}
        run.train(engine, 4 if engine == "hsdp" else ranks, changes, stop_at=step if step < len(tour) else None)
    assert_same_curve(run.lines(), shop.run("clean", settings).train().lines(), ["lr", "tokens", "step"])


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [("auto", 3), ("kept", 3), ("fsdp", 3), ("hsdp", 4), ("ddp", 3), ("zero1", 3), ("zero2", 3), ("zero3", 3)],
)
@pytest.mark.sample(2)
def test_resuming_on_one_layout_is_bit_identical_with_dropout(shop, engine, ranks):
    settings = DROPOUT | {"train.micro_batch_tokens": 50, "train.activation_checkpointing": True}
    resumed = shop.run("resumed", settings).train(engine, ranks, stop_at=3).train(engine, ranks)
    assert_identical(resumed, shop.run("clean", settings).train(engine, ranks))


def test_dropout_is_really_on_and_survives_recomputation(shop):
    dropped = shop.run("dropped", DROPOUT).train()
    assert dropped.curve("loss")[0] != shop.run("calm").train().curve("loss")[0]
    assert_identical(shop.run("recomputed", DROPOUT | {"train.activation_checkpointing": True}).train(), dropped)


@pytest.mark.parametrize(
    ("rows", "engine", "ranks"), [(1, "fsdp", 2), (1, "zero3", 3), (5, "zero3", 2), (5, "fsdp", 3), (7, "zero2", 3)]
)
@pytest.mark.slow
def test_ranks_with_little_or_nothing_to_do_keep_step(shop, tokenizer, rows, engine, ranks):
    settings = IN_ORDER | {"data.train": shop.data("few", shop.rows[:rows]), "train.batch_size": 4, "train.epochs": 3}
    run = shop.run(settings=settings).train(engine, ranks, {"train.micro_batch_tokens": 1})
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in shop.rows[:rows] * 3], 4)
    assert_same_curve(run.lines(), oracles.plain_loop(AutoModelForCausalLM.from_pretrained(shop.model), batches))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("engine", ["auto", "kept", "fsdp", "ddp", "zero1", "zero2", "zero3", "zero3_offload"])
@pytest.mark.sample(4)
@pytest.mark.slow
def test_half_precision_follows_fp32_on_fp32_master_weights(shop, oracle, engine, precision):
    settings = IN_ORDER | {"train.precision": precision, "train.micro_batch_tokens": 60}
    run = shop.run(settings=settings).train(engine, 2, stop_at=1)
    # The first step's rate is 0, so the master weights must still be the loaded ones, to the last bit.
    original = dict(AutoModelForCausalLM.from_pretrained(shop.model).named_parameters())
    torch.testing.assert_close({n: run.state()["weight", n] for n in original}, original, rtol=0, atol=0)
    run.train(engine, 2)
    assert run.curve("loss") == pytest.approx([line["loss"] for line in oracle[0]], rel=5e-3)
    assert run.curve("grad_norm") == pytest.approx([line["grad_norm"] for line in oracle[0]], rel=5e-2)


@pytest.mark.parametrize("engine", ["fsdp", "ddp", "zero3"])
def test_updates_too_small_for_bf16_still_add_up(shop, engine):
    settings = {"train.precision": "bf16", "optimizer.lr": 1e-5, "optimizer.schedule": "constant"}
    norm = shop.run(settings=settings).train(engine, 2).state()["weight", "model.norm.weight"]
    assert (norm != 1).all()
    assert (norm.bfloat16() == 1).all()


@pytest.fixture(scope="module")
def skipping(module_shop):
    return module_shop.run("skipping").train(patch=partial(spoil, {3}, torch.nan))


@pytest.mark.parametrize("engine", ["auto", "fsdp", "ddp", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"])
@pytest.mark.sample(3)
@pytest.mark.slow
def test_a_step_without_a_finite_gradient_is_skipped(shop, skipping, engine):
    run = shop.run().train(engine, 2, stop_at=2)
    before = run.state()
    run.train(engine, 2, stop_at=3, patch=partial(spoil, {1}, torch.nan))
    torch.testing.assert_close(run.state(), before, rtol=0, atol=0)
    unbroken = shop.run("unbroken").train(engine, 2, patch=partial(spoil, {3}, torch.nan))
    assert unbroken.curve("grad_norm")[2] is None
    assert unbroken.json("train_results.json")["skipped_steps"] == 1
    assert_same_curve(unbroken.lines(), skipping.lines())


@pytest.mark.slow
def test_the_loss_scale_halves_on_overflow_and_moves_between_engines(shop):
    run = shop.run(settings={"train.precision": "fp16"})
    run.train("zero2", 2, stop_at=2, patch=partial(spoil, {2}, 1e9))
    run.train("fsdp", 3, stop_at=4, patch=partial(spoil, {1}, 1e9)).train("zero3", 2)
    assert run.curve("loss_scale") == [65536, 65536, 32768, 16384, 16384, 16384]
    assert [norm is None for norm in run.curve("grad_norm")] == [False, True, True, False, False, False]


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 2), ("zero3", 3), ("zero2", 2)])
@pytest.mark.slow
def test_a_mixture_of_experts_trains_when_ranks_use_different_experts(shop, tokenizer, engine, ranks):
    folder = tiny.save_model("mixtral", shop.folder / "mixtral", router_aux_loss_coef=0.0)
    rows = [{"prompt": word, "completion": " a"} for word in tiny.WORDS[:21]]
    settings = IN_ORDER | {"model.path": folder, "data.train": shop.data("short", rows)}
    run = shop.run(settings=settings).train(
        engine, ranks, {"train.micro_batch_tokens": 1, "train.activation_checkpointing": True}
    )
    model = AutoModelForCausalLM.from_pretrained(folder)
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in rows * 2], 7)
    assert_same_curve(run.lines(), oracles.plain_loop(model, batches))
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "export")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_the_router_loss_is_applied_as_transformers_applies_it(shop, tokenizer, engine):
    folder = tiny.save_model("mixtral", shop.folder / "mixtral", router_aux_loss_coef=0.5, output_router_logits=True)
    settings = {"model.path": folder, "data.shuffle": False, "train.max_steps": 3}
    run = shop.run(settings=settings).train(engine, 1, {"train.activation_checkpointing": True})
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in shop.rows[:21]], 7)
    expected = oracles.plain_loop(AutoModelForCausalLM.from_pretrained(folder), batches)
    assert_same_curve(run.lines(), expected, ["router_loss"])
