"""Saves under kills, outages and damage."""

import errno
import itertools
import os
import shutil
import threading
import time
from functools import partial

import pytest

from tests.support import tiny
from tests.support.faults import before, on_each_storage_change, signal_in
from tests.support.ranks import KILLED
from tests.support.runs import assert_identical
from unbroken import Outcome, RunFailed, UserError, clock
from unbroken.checkpoint import saver
from unbroken.checkpoint.format import committed
from unbroken.checkpoint.saver import Saver
from unbroken.errors import RankError
from unbroken.storage import Location
from unbroken.tracking.journal import FileJournal, read_lines
from unbroken.training.step import TrainStep

DROPOUT = {"model.overrides": {"attention_dropout": 0.2}}


def _wait_for_folder(folder, *_):
    while not folder.exists():
        time.sleep(0.002)


def _die_at(point, rank, world):
    """At the given change to storage, counted over the background save of step 2 and the pruning after it."""
    counter, armed = itertools.count(), [True]
    before(saver, "folder_of", lambda root, step: step == 3 and armed.clear())
    if world.rank == rank:
        on_each_storage_change(lambda path: armed and next(counter) == point and os._exit(KILLED))
    else:  # so that making the folder is always one of the victim's points
        before(saver, "write_rank", _wait_for_folder)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("rank", "at_least"), [(0, 16), (1, 7)])  # the folder, 3 for each file written, 6 deletions
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_kill_at_every_point_of_saving_and_pruning_resumes_to_the_same_bits(shop, rank, at_least):
    settings = DROPOUT | {"checkpoint.every_steps": 1, "checkpoint.keep": 1, "train.max_steps": 3}
    clean, first = shop.run("clean", settings).train(ranks=2), shop.run("first", settings).train(ranks=2, stop_at=1)
    survivors = set()
    for point in itertools.count():
        run = shop.run(f"killed-{point}", settings)
        shutil.copytree(first.folder, run.folder)
        try:
            run.train(ranks=2, patch=partial(_die_at, point, rank))
            break  # the protocol has no further points
        except ChildProcessError:
            survivors.add(tuple(int(folder.name[5:]) for folder in committed(Location.of(run.folder / "checkpoints"))))
        assert_identical(run.train(ranks=2), clean)
        assert len(list((run.folder / "checkpoints").rglob("*"))) == 4  # one folder, its manifest, two shards
    assert point >= at_least
    assert survivors == {(1,), (1, 2), (2,)} if rank == 0 else (1,) in survivors and () not in survivors


def _hold_the_write_of_step_2_until_step_4(world):
    reached = threading.Event()
    before(TrainStep, "step", lambda self, batches, step, *rest: step == 4 and reached.set())

    def hold(folder, *rest):
        assert not folder.name.endswith("2") or reached.wait(30), "training waited for the save"

    before(saver, "write_rank", hold)


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.slow
def test_training_goes_on_during_a_save_and_does_not_change_it(shop, engine):
    run = shop.run(settings={"checkpoint.every_steps": 2}).train(
        engine, 2, patch=_hold_the_write_of_step_2_until_step_4
    )
    for later in (4, 6):
        shutil.rmtree(run.folder / f"checkpoints/step-0000000{later}")
    expected = shop.run("stopped").train(engine, 2, stop_at=2).state()
    assert all((value == expected[key]).all() for key, value in run.state().items())


def test_repeated_signals_during_a_save_change_nothing(shop):
    run = shop.run().train(ranks=2, stop_at=2, patch=partial(signal_in, Saver, "wait"))
    assert (run.outcome, run.checkpoints()) == (Outcome.INTERRUPTED, [1])
    assert_identical(run.train(ranks=2), shop.run("clean").train(ranks=2))


def _fill_the_disk(rank, failures, world):
    counter = itertools.count()

    def fail(path):
        if "step-00000004/" in path and next(counter) < failures:
            raise OSError(errno.ENOSPC, "No space left on device")

    if world.rank == rank:
        on_each_storage_change(fail)


FLAKY = {"checkpoint": {"every_steps": 2, "keep": 1, "retries": 2, "retry_seconds": 0.05}}


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failed_save_is_reported_and_retried(shop, rank):
    run = shop.run(settings=FLAKY).train(ranks=2, patch=partial(_fill_the_disk, rank, 1))
    assert [event["step"] for event in run.events("save")] == [2, 4, 6]
    assert f"Rank {rank} cannot save step 4" in run.events("save_failed")[0]["message"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.slow
def test_a_save_that_keeps_failing_ends_the_run_and_costs_no_checkpoint(shop, rank):
    run = shop.run(settings=FLAKY)
    with pytest.raises(RunFailed, match=r"No space left on device.* Gave up after 3 tries"):
        run.train(ranks=2, patch=partial(_fill_the_disk, rank, 10**6))
    assert [folder.name for folder in committed(Location.of(run.folder / "checkpoints"))] == ["step-00000002"]
    assert_identical(run.train(ranks=2), shop.run("clean").train(ranks=2))


def test_a_log_keeps_its_lines_through_a_full_disk(tmp_path):
    journal = FileJournal(Location.of(tmp_path / "log"))
    working = journal._file
    with open("/dev/full", "ab", buffering=0) as journal._file:
        journal.append({"step": 1})
        with pytest.raises(OSError, match="No space"):
            journal.sync()
    journal._file = working
    journal.append({"step": 2})
    assert list(read_lines(Location.of(tmp_path / "log"))) == [{"step": 1}, {"step": 2}]


def _write_somewhere_else(folder, world):
    saver.VISIBILITY_SECONDS = 0.2
    if not world.is_rank_zero:
        saver.folder_of = lambda root, step: Location.of(folder)


def test_a_run_directory_that_the_nodes_do_not_share_is_named(shop):
    with pytest.raises(UserError, match="cannot see what ranks 1 wrote"):
        shop.run().train(ranks=2, patch=partial(_write_somewhere_else, shop.folder / "node-local"))


DAMAGE = {
    "flipped": ("rank-00001-*", lambda file: file.write_bytes(file.read_bytes()[:-9] + b"damaged!!")),
    "missing": ("rank-00000-*", os.remove),
    "no manifest": ("manifest.json", os.remove),
    "manifest": ("manifest.json", lambda file: file.write_text(file.read_text()[:100])),
}


def damage(run, step, kind):
    pattern, harm = DAMAGE[kind]
    harm(next((run.folder / f"checkpoints/step-{step:08d}").glob(pattern)))


@pytest.mark.parametrize(
    ("engine", "kind"),
    [("fsdp", "flipped"), ("zero3", "flipped"), ("zero2", "missing"), ("ddp", "manifest"), ("fsdp", "no manifest")],
)
@pytest.mark.sample(2)
def test_all_ranks_fall_back_from_a_damaged_checkpoint_which_is_set_aside(shop, engine, kind):
    settings = DROPOUT | {"checkpoint.every_steps": 2}
    run = shop.run("damaged", settings).train(engine, 2, stop_at=4)
    damage(run, 4, kind)
    assert_identical(run.train(engine, 2), shop.run("clean", settings).train(engine, 2))
    assert (run.folder / "checkpoints/step-00000004.damaged").is_dir()
    assert [(event["step"], event["lost_steps"]) for event in run.events("restore")] == [(2, 2)]


def test_a_run_with_no_usable_checkpoint_never_starts_again_from_zero(shop):
    run = shop.run(settings={"checkpoint.every_steps": 2}).train(stop_at=4)
    damage(run, 4, "missing")
    damage(run, 2, "manifest")
    for _ in range(2):
        with pytest.raises(UserError, match="none is usable"):
            run.train(ranks=2)
    assert run.curve("step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_retention_keeps_the_last_every_nth_each_epochs_and_the_best_across_restarts(shop):
    # Training on other words than the evaluation's makes its loss fall, then rise.
    rows = [{"prompt": "the", "completion": " " + " ".join(tiny.WORDS[:3])}] * 23
    settings = {
        "data.train": shop.data("narrow", rows),
        "data.eval": shop.data("eval", shop.rows),
        "eval.every_steps": 1,
    }
    rules = {"every_steps": 1, "keep": 2, "keep_every_steps": 6, "keep_every_epoch": True, "keep_best": "eval_loss"}
    run = (
        shop.run(settings=settings | {"checkpoint": rules, "train.max_steps": 16, "optimizer.lr": 1e-2})
        .train(stop_at=9)
        .train()
    )
    losses = run.curve("eval_loss")
    best = losses.index(min(losses)) + 1
    others = {15, 16} | {6, 12} | {4, 7, 10, 14}
    assert best not in others
    assert run.checkpoints() == sorted(others | {best})
    assert run.json("train_results.json")["best_step"] == best

    # Another metric starts a new search, and dropping a rule deletes nothing that it kept.
    run.train(
        changes={
            "checkpoint": {
                "keep": 1,
                "keep_best": "eval_perplexity",
                "keep_every_steps": None,
                "keep_every_epoch": False,
            },
            "train.max_steps": 17,
        }
    )
    assert run.json("train_results.json")["best_step"] == 17
    assert run.checkpoints() == sorted({best, 6, 12, 4, 7, 10, 14, 17})


def _hang_in_a_write(world):
    before(saver, "write_rank", lambda *_: time.sleep(100))


def test_a_write_that_hangs_does_not_leave_the_run_unsaved_for_ever(shop):
    run = shop.run(settings={"checkpoint": {"every_minutes": 1e-9, "timeout_minutes": 0.005}, "train.max_steps": 10**5})
    with pytest.raises(RankError, match=r"outlasted checkpoint\.timeout_minutes"):
        run.train(patch=_hang_in_a_write)


def _hang_in_a_write_beside_long_steps(world):
    _hang_in_a_write(world)
    clock._LONGEST_GAP = 0.02
    saver._SECONDS_BETWEEN_READINGS = 0.005
    before(saver.Saver, "timer_due", lambda *_: time.sleep(0.5))


def test_the_time_in_long_steps_counts_towards_a_saves_timeout(shop):
    run = shop.run(settings={"checkpoint": {"every_minutes": 1e-9, "timeout_minutes": 0.01}, "train.max_steps": 10**5})
    with pytest.raises(RankError, match=r"outlasted checkpoint\.timeout_minutes"):
        run.train(patch=_hang_in_a_write_beside_long_steps)
    assert len(run.lines()) < 15  # at one gap for each step, it would take 30


def test_a_checkpoint_that_cannot_be_read_is_named_and_left_in_place(shop):
    run = shop.run().train(stop_at=2)
    shard = next(run.folder.glob("checkpoints/*/rank-*"))
    shard.unlink()
    shard.symlink_to(shard)
    with pytest.raises(RunFailed, match=f"Cannot read {shard}"):
        run.train(ranks=2)
    assert run.checkpoints() == [2]
