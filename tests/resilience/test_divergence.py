import math
import os
import random
import shutil
from functools import partial

import pytest

from tests.support import tiny
from tests.support.faults import before, scale_loss
from tests.support.ranks import KILLED
from tests.support.runs import assert_identical, assert_same_curve
from unbroken import UserError, export
from unbroken.data.load.order import Skips
from unbroken.exporting.publish import choose_checkpoint
from unbroken.runs.recovery import Recovery
from unbroken.training.schedule import spans
from unbroken.training.step import TrainStep


@pytest.fixture
def job(shop):
    """Rows in order, two to a step, so that step n holds rows 2n - 2 and 2n - 1."""
    settings = {"data.train": shop.data("rows", tiny.completion_rows(60)), "data.shuffle": False, "train.batch_size": 2}
    return settings | {"train.max_steps": 14, "checkpoint.every_steps": 3, "resilience.max_bad_steps": 2}


def _poison(rows, factor, world):
    scale_loss(lambda batch: factor if any(example.index in rows for example in batch.examples) else 1)


def _poison_and_die_once_the_rollback_is_recorded(rows, world):
    _poison(rows, math.nan, world)
    before(Recovery, "starting_point", lambda self: self.run_dir.rollbacks() and os._exit(KILLED))


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.slow
def test_a_run_of_bad_steps_rolls_back_and_skips_their_data_and_so_does_any_replay(shop, job, engine):
    rows = range(12, 16)  # steps 7 and 8; the checkpoint of step 6 is suspect too
    run = shop.run("rolled", job).train(engine, 2, patch=partial(_poison, rows, math.nan))
    assert run.json("rollbacks.json") == [{"step": 8, "to_step": 3, "start": 10, "stop": 16}]
    assert (run.folder / "checkpoints/step-00000006.diverged").is_dir()
    clean = shop.run("clean", job | {"data.skip": [[10, 16]]}).train(engine, 2)
    assert_identical(run, clean)

    killed = shop.run("killed", job | {"checkpoint.every_steps": 2})
    with pytest.raises(ChildProcessError):
        killed.train(engine, 2, patch=partial(_poison_and_die_once_the_rollback_is_recorded, rows))
    assert_identical(killed.train(engine, 2, patch=partial(_poison, rows, math.nan)), clean)


def test_a_second_divergence_stops_the_run_with_advice(shop, job):
    poison, run = partial(_poison, [2, 4, 20, 22], math.inf), shop.run(settings=job)
    with pytest.raises(UserError, match=r"diverged again.*add \[18, 24\] to data.skip"):
        run.train(ranks=2, patch=poison)
    assert run.train(changes={"data.skip": [[18, 24]]}, patch=poison).json("train_results.json")["skipped_steps"] == 0


def test_skipped_ranges_are_as_if_the_rows_were_not_there(shop, job):
    rows = tiny.completion_rows(60)
    run = shop.run("skipping", job | {"data.skip": [[9, 12], [0, 1], [11, 14]]}).train(stop_at=4).train(ranks=2)
    assert_same_curve(
        run.lines(), shop.run("clean", job | {"data.train": shop.data("fewer", rows[1:9] + rows[14:])}).train().lines()
    )


def test_batches_pass_over_any_skips():
    rng = random.Random(0)
    for _ in range(300):
        ranges = [(first, first + rng.randint(1, 9)) for first in rng.choices(range(40), k=rng.randint(0, 5))]
        skips, start, count, size = Skips(ranges), rng.randrange(20), rng.randint(1, 30), rng.randint(1, 7)
        expected = [p for p in range(start, 200) if not any(a <= p < b for a, b in ranges)][:count]
        batches = spans(start, skips.advance(start, count), size, skips)
        found = [[p for kept in skips.kept(*span) for p in range(*kept)] for span in batches]
        assert found == [expected[first : first + size] for first in range(0, count, size)]


@pytest.mark.parametrize(
    ("engine", "precision"),
    [("fsdp", "fp32"), ("zero2", "fp32"), ("zero3_offload", "fp32"), ("zero1", "bf16"), ("zero3", "bf16")],
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_a_gradient_spike_is_skipped_like_a_non_finite_step_when_asked(shop, job, engine, precision):
    job = job | {"train.precision": precision}
    spike = partial(_poison, [22, 23], 1000)
    run = (
        shop.run("spiked", job | {"resilience.spike_factor": 10})
        .train(engine, 2, stop_at=11)
        .train(engine, 2, patch=spike)
    )
    assert [line["step"] for line in run.lines() if "skipped" in line] == [12]
    assert run.curve("grad_norm")[11] > 100
    expected = shop.run("nan", job).train(engine, 2, patch=partial(_poison, [22, 23], math.nan))
    assert run.curve("loss")[12:] == expected.curve("loss")[12:]


@pytest.mark.parametrize(("steps", "warmup"), [(4, 2), (30, 2), (9, 0)])
@pytest.mark.slow
def test_blown_up_weights_are_never_exported_and_a_lower_rate_then_helps(shop, steps, warmup):
    run = shop.run(settings={"train.max_steps": steps, "checkpoint.every_steps": 1, "resilience.max_rollbacks": 0})
    run.settings["optimizer.warmup_steps"] = warmup  # with one, the first step's rate is 0 and its weights are sound
    with pytest.raises(UserError, match=rf"diverged.*continues from step {1 if warmup else 0}\.$"):
        run.train(changes={"optimizer.lr": 1e30})
    assert not (run.folder / "export").exists()
    assert_identical(run.train(), shop.run("clean", run.settings).train())


def test_a_checkpoint_that_a_rollback_has_ruled_out_is_never_exported(shop, job):
    run = shop.run(settings=job)
    with pytest.raises(ChildProcessError):
        run.train(patch=partial(_poison_and_die_once_the_rollback_is_recorded, range(12, 16)))
    assert run.checkpoints() == [3, 6]
    assert export(run.folder).endswith("step-00000003")
    with pytest.raises(UserError, match="went back to before step 6"):
        export(run.folder, 6)


def test_the_best_step_is_never_one_whose_checkpoint_has_gone(shop, job):
    job |= {"data.eval": shop.data("eval", shop.rows[:2]), "eval.every_steps": 2, "checkpoint.keep_best": "eval_loss"}
    run = shop.run(settings=job | {"optimizer.lr": 0}).train(stop_at=7)  # so that no later step is better than the 2nd
    shutil.rmtree(run.folder / "checkpoints/step-00000002")
    best = run.train().json("train_results.json")["best_step"]
    assert choose_checkpoint(str(run.folder), "best").manifest.step == best


def _steeper_from_step_12(world):
    steps = []
    before(TrainStep, "step", lambda self, batches, step, *rest: steps.append(step))
    scale_loss(lambda batch: 10 if steps[-1] >= 12 else 1)


def test_gradients_that_stay_high_cost_a_rollback_and_a_few_steps_but_never_the_run(shop, job):
    run = shop.run(settings=job | {"resilience.spike_factor": 3, "train.max_steps": 20})
    run.train(patch=_steeper_from_step_12)
    assert [line["step"] for line in run.lines() if "skipped" in line] == [12, 13]
    assert run.json("train_results.json")["rollbacks"] == 1


def test_a_lost_record_of_rollbacks_changes_nothing(shop, job):
    poison = partial(_poison, range(12, 16), math.nan)
    run = shop.run(settings=job).train(stop_at=10, patch=poison)
    (run.folder / "rollbacks.json").write_text("[{")
    assert_identical(run.train(patch=poison), shop.run("clean", job | {"data.skip": [[10, 16]]}).train())
