"""Ranks check each other's micro-batches. A wrong one is named, and the run ends with its clean twin's bits."""

import math
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import unbroken
from tests.support import families, tiny
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, assert_same_bits
from unbroken import UserError, exact
from unbroken.data.load.dealing import Budget, Rechecks, deal
from unbroken.distributed import World
from unbroken.models.scorer import Scorer
from unbroken.objectives import Sum, Terms
from unbroken.objectives.causal import Causal
from unbroken.resilience.notices import Notices
from unbroken.resilience.trust import CHECKS_TO_TRUST, Trust
from unbroken.training.attempt import run_attempt
from unbroken.training.recheck import Mismatch, Result
from unbroken.training.step import TrainStep
from unbroken.training.trainer import Disagreement, WrongResult

SAME_BITS = {
    "train.deterministic": True,
    "train.micro_batch_tokens": 40,
    "train.max_steps": 8,
    "checkpoint.every_steps": 1,
    "checkpoint.keep": 2,
}


def with_a_fault(world, config, steps, factor=1 + 1e-6, once=False, with_gradients=True):
    """Run an attempt in which rank 1 scales its scores in these steps, and return how it has ended."""
    take_step, forward = TrainStep.step, Scorer.forward
    now = [0]
    struck = set()

    def step(self, micro_batches, number, *arguments):
        now[0] = number
        return take_step(self, micro_batches, number, *arguments)

    def faulty(self, *arguments):
        scores = forward(self, *arguments)
        strikes = now[0] in steps and torch.is_grad_enabled() == with_gradients and not (once and now[0] in struck)
        if world.rank != 1 or not strikes:
            return scores
        struck.add(now[0])
        return scores._replace(logprobs=scores.logprobs * factor)

    TrainStep.step, Scorer.forward = step, faulty
    try:
        return run_attempt(config, world, Notices()).value
    except (WrongResult, Disagreement) as error:
        return type(error).__name__


def faulty_attempt(run, ranks, steps, engine="fsdp", **fault):
    return on_ranks(ranks, partial(with_a_fault, **fault), run.config(ENGINES[engine]), steps)


@pytest.fixture(scope="module")
def twin(module_shop):
    return module_shop.run("twin", SAME_BITS).train("auto")


OUTVOTED = ["Disagreement", "WrongResult", "Disagreement"]


def test_a_persistent_small_error_is_caught_by_the_defaults(shop, twin):
    run = shop.run("run", SAME_BITS)
    assert faulty_attempt(run, 3, range(4, 9)) == OUTVOTED
    (event,) = run.events("wrong_result")
    assert event["ranks"] == [1]
    assert event["to_step"] < 4
    assert "rank 1 on" in event["message"]
    assert_same_bits(run.train("auto", 2), twin)
    assert [folder.name[-1] for folder in sorted(run.folder.glob("checkpoints/step-????????"))] == ["7", "8"]


@pytest.mark.slow
def test_a_rare_error_that_went_unseen_is_undone_too(shop, twin):
    """The error of step 3 goes unseen, and the checkpoints around it are pruned before the next one is caught."""
    run = shop.run("run", SAME_BITS | {"resilience.recheck": 0.01})
    run.train("auto", 2, {"resilience.recheck": 0}, stop_at=1)
    assert faulty_attempt(run, 2, (3, 8), once=True) == OUTVOTED[:2]
    assert run.curve("digest")[2] != twin.curve("digest")[2]
    assert [(event["step"], event["to_step"]) for event in run.events("wrong_result")] == [(8, 1)]
    assert_same_bits(run.train("fsdp", 3), twin)


@pytest.mark.slow
def test_steps_that_are_undone_are_taken_again_with_the_settings_that_they_had(shop):
    change = {"optimizer.lr": 0.003, "train.batch_size": 5}
    twin = shop.run("twin", SAME_BITS).train("auto", stop_at=3)
    run = shop.run("run", SAME_BITS).train("auto", 2, stop_at=3)
    run.settings = twin.settings = SAME_BITS | change
    assert faulty_attempt(run, 2, [8], once=True) == OUTVOTED[:2]
    assert run.events("wrong_result")[0]["to_step"] < 3
    run.train("auto", stop_at=2)
    assert_same_bits(run.train("auto"), twin.train("auto"))
    assert run.train("auto").json("state.json")["to_replay"] == []


@pytest.mark.slow
def test_going_back_to_the_beginning_refuses_another_base_and_loses_nothing(shop, twin):
    base = shutil.copytree(shop.model, shop.folder / "base")
    run = shop.run("run", SAME_BITS | {"model.path": str(base)}).train("auto", 2, stop_at=3)
    weights = load_file(base / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, base / "model.safetensors", {"format": "pt"})
    assert faulty_attempt(run, 2, [8], once=True) == OUTVOTED[:2]
    assert run.events("wrong_result")[0]["to_step"] == 0
    with pytest.raises(UserError, match=r"model\.path no longer holds what it did"):
        run.train("auto")
    assert not list(run.folder.glob("checkpoints/*.doubted"))
    shutil.copy(shop.model / "model.safetensors", base)
    assert_same_bits(run.train("auto"), twin)


@pytest.mark.slow
def test_a_fork_goes_back_to_its_own_first_step(shop, twin):
    parent = shop.run("parent", SAME_BITS).train("auto", 2, stop_at=3)
    fork = shop.run("fork", SAME_BITS)
    unbroken.fork(parent.folder, fork.folder)
    assert faulty_attempt(fork, 2, (5, 8), once=True) == OUTVOTED[:2]
    assert [event["to_step"] for event in fork.events("wrong_result")] == [3]
    assert_same_bits(fork.train("auto"), twin)


def test_where_all_is_checked_no_step_is_lost(shop, twin):
    run = shop.run("run", SAME_BITS | {"resilience.recheck": 1, "checkpoint.every_steps": None})
    assert faulty_attempt(run, 2, [5], "ddp", once=True) == OUTVOTED[:2]
    assert [(event["step"], event["to_step"]) for event in run.events("wrong_result")] == [(5, 4)]
    assert_same_bits(run.train("auto"), twin)


def test_two_ranks_cannot_decide_on_a_persistent_error(shop, twin):
    run = shop.run("run", SAME_BITS)
    assert faulty_attempt(run, 2, range(9)) == ["Disagreement"] * 2
    assert "no other rank can decide" in run.events("wrong_result")[0]["message"]
    assert_same_bits(run.train("auto"), twin)


@pytest.mark.slow
def test_a_nan_from_a_device_costs_no_step(shop, twin):
    run = shop.run("run", SAME_BITS)
    assert faulty_attempt(run, 2, [3], factor=math.nan, once=True) == ["finished"] * 2
    assert [(event["step"], event["ranks"]) for event in run.events("wrong_result")] == [(3, [])]
    assert_same_bits(run, twin)


def test_an_error_in_ktos_prepass_is_caught(shop):
    kto = {"objective.name": "kto", "data.train": shop.data("votes", tiny.vote_rows(23)), "resilience.recheck": 1}
    run = shop.run("run", SAME_BITS | kto)
    assert faulty_attempt(run, 3, [2], factor=1.001, with_gradients=False) == OUTVOTED


@pytest.mark.slow
def test_checking_changes_nothing_in_an_moe(shop):
    settings = SAME_BITS | {"model.path": str(families.save("qwen3_moe", shop.folder / "moe")), "train.max_steps": 3}
    checked = shop.run("checked", settings | {"resilience.recheck": 1}).train("fsdp", 3)
    assert_same_bits(checked, shop.run("alone", settings).train("auto"))


class WrongOnTheThirdRank(Causal):
    def terms(self, batch, context):
        terms = super().terms(batch, context)
        is_wrong = torch.distributed.get_rank() == 2
        return Terms([Sum(terms.loss[0].value * (1 + 1e-5 * is_wrong), per="targets")], {})


@pytest.mark.slow
def test_one_machine_goes_on_without_its_bad_device(shop, twin):
    run = shop.run("run", SAME_BITS | {"objective.name": f"{__name__}:WrongOnTheThirdRank"})
    overrides = [f"{key}={value}" for key, value in run.settings.items()]
    command = [sys.executable, "-m", "unbroken", "train", str(shop.file), *overrides, "--nproc=3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ | {"PYTHONPATH": "."})
    assert done.returncode == 0, done.stderr
    assert "Rank 2 is left out" in done.stderr
    assert [event["ranks"] for event in run.events("start")] == [3, 2]
    assert_same_bits(run, twin)


@pytest.mark.parametrize(
    ("digests", "ranks", "is_decided"),
    [
        ([(0, 5), (1, 6), (0, 5), (1, 6), (2, 5)], [1], True),
        ([(0, 5), (1, 6), (0, 5), (1, 5)], [1], True),
        ([(0, 5), (1, 6), (0, 5), (1, 7)], [1], True),
        ([(0, 5), (1, 6), (0, 5), (1, 6)], [0, 1], False),
    ],
)
def test_the_commonest_result_wins(digests, ranks, is_decided):
    assert Mismatch.decided([Result(*each) for each in digests]) == Mismatch(ranks, is_decided)


def test_a_checkpoint_is_trusted_once_enough_checks_have_passed_after_it():
    trust = Trust(0).after(1, {"a"}, 1, None).after(2, {"a", "b"}, 1, saved_step=1)
    assert (trust.kept_steps, trust.last_sound_step({"a"}, 2), trust.last_sound_step({"b"}, 2)) == ({1}, 0, 1)
    assert trust.last_sound_step({"new"}, 2) == 2
    trust = trust.after(3, set(), CHECKS_TO_TRUST - 2, 2)
    assert trust.step == 0
    trust = trust.after(4, set(), 1, 3).after(5, set(), 1, 4)
    assert (trust.step, trust.kept_steps, trust.last_sound_step({"a"}, 5)) == (1, {1, 4}, 1)


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_are_the_same_on_any_ranks_and_checked_on_another(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 50) for _ in range(rng.randint(1, 60))]
    budget = Budget(rng.choice([20, 64, 200]), padded=seed % 4 == 0)
    (alone,) = deal(lengths, 1, budget, None, 0)
    assert sorted(place for slot in alone for place in slot.places) == list(range(len(lengths)))
    assert all(len(slot.places) == 1 or sum(lengths[at] for at in slot.places) <= budget.tokens for slot in alone)
    for ranks, share in ((2, 0.02), (3, 1), (5, 0.3), (8, 0.02)):
        rechecks = Rechecks(share, [f"node{rank // 2}" for rank in range(ranks)])
        checked = 0
        for turn in range(50):
            by_rank = deal(lengths, ranks, budget, rechecks, turn)
            in_order = [slot for together in zip(*by_rank, strict=True) for slot in together]
            assert [(s.number, s.places) for s in in_order if not s.filler] == [(s.number, s.places) for s in alone]
            homes = {(slot.number, rank) for rank, slots in enumerate(by_rank) for slot in slots if slot.is_checked}
            assert set(Counter(number for number, _ in homes).values()) <= {2}
            checked += len(homes) // 2
            if share < 1 and share * len(alone) <= -len(alone) % ranks:  # idle ranks are enough
                assert len(in_order) < len(alone) + ranks
        assert checked >= (1 if share == 1 else 0.8) * math.floor(share * 50 * len(alone)) - ranks * (share < 1)


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1e20])
def test_the_norm_and_the_checksum_ignore_how_values_are_cut(scale):
    values = torch.randn(200_001, generator=torch.Generator().manual_seed(0)) ** 3 * scale
    parts = list(values.tensor_split([0, 7, 70_001]))
    world = World.alone()
    assert exact.norm(parts, world) == exact.norm([values], world)
    assert exact.norm(parts, world) == pytest.approx(values.double().norm().item(), rel=1e-7)
    whole = exact.combined([exact.checksum([values], world.device)])
    assert exact.combined(exact.checksum([part], world.device) for part in parts) == whole
    values.view(torch.int32)[:2] += torch.tensor([1, -1], dtype=torch.int32)
    assert exact.combined([exact.checksum([values], world.device)]) != whole
    values[5] = math.nan
    assert exact.norm(parts, world) == math.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksum_sees_any_bit_that_is_stuck_in_two_values(dtype):
    values = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)).to(dtype)
    bits = values.view(torch.int32 if dtype is torch.float32 else torch.int16)
    cpu = torch.device("cpu")
    for bit in range(8 * dtype.itemsize):
        flipped = (bits ^ (torch.ones_like(bits) << bit)).view(dtype)
        missed = sum(exact.checksum([a], cpu) == exact.checksum([b], cpu) for a, b in zip(values, flipped, strict=True))
        assert missed <= 1 + (dtype is torch.bfloat16), bit  # two values may differ in that bit alone, and swap
