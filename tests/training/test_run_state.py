"""A run's course follows from its config, its history and its manifests, wherever its folder goes."""

import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support import tiny
from tests.support.faults import before, scale_loss
from tests.support.ranks import KILLED, on_ranks
from tests.support.runs import Run, as_saved, assert_identical
from tests.support.waiting import until
from unbroken import UserError, clock, load_config
from unbroken.config import Config
from unbroken.config.explain import sections_in
from unbroken.config.section import OnResume, declared
from unbroken.resilience.notices import Notices
from unbroken.runs.inputs import gather_inputs
from unbroken.runs.lease import owning, recent_owner
from unbroken.storage import Location
from unbroken.tracking.events import Summary
from unbroken.training.step import TrainStep

STEPS = 16


def again(run, folder, **settings):
    """The run that a config.yaml describes, in a new folder or in its own."""
    return Run(run.folder / "config.yaml", folder, settings)


def _with_faults(poisoned, short_of_memory_from, killed_at, world):
    def fail(self, micro_batches, step, *_):
        if step == killed_at:
            os._exit(KILLED)
        if step >= short_of_memory_from and max(sum(batch.packs["main"].lengths) for batch in micro_batches) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    scale_loss(lambda batch: math.nan if any(example.index in poisoned for example in batch.examples) else 1)
    before(TrainStep, "step", fail)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(2)
@pytest.mark.slow
def test_after_any_history_a_replay_and_every_fork_repeat_the_run_to_the_bit(shop, seed):
    rng = random.Random(seed)
    settings = {"model.path": tiny.save_model("gpt2", shop.folder / "gpt2", resid_pdrop=0.2), "data.shuffle": False}
    settings |= {"data.train": shop.data("rows", tiny.completion_rows(200)), "train.max_steps": STEPS}
    settings |= {"checkpoint.every_steps": 2, "checkpoint.keep_every_steps": 4, "resilience.max_bad_steps": 2}
    first_poisoned = rng.randrange(20, 70)
    poisoned = range(first_poisoned, first_poisoned + 8)  # two steps in a row at any batch size here, and never four
    faults = partial(_with_faults, poisoned, rng.randrange(2, STEPS - 2))
    held_out = shop.data("held_out", tiny.completion_rows(202)[rng.randrange(2) :: 40])
    changes = [{"optimizer.lr": 1e-3}, {"train.batch_size": 6}, {"data.exclude": "rows.jsonl:100-103"}]
    changes += [{"data.eval": held_out}, {"eval.every_steps": 3}, {"resilience.max_rollbacks": 2}, {}]
    run = shop.run("run-0", settings)
    for number, step in enumerate(sorted(rng.sample(range(3, STEPS), 4)), 1):
        try:
            is_killed = rng.random() < 0.4
            run.train(stop_at=None if is_killed else step, patch=partial(faults, step if is_killed else None))
        except ChildProcessError:
            assert is_killed
        moved = shop.folder / f"run-{number}"
        rng.choice([shutil.move, shutil.copytree])(run.folder, moved)
        if rng.random() < 0.3:
            (moved / "events.jsonl").write_text("")
        run = Run(run.file, moved, run.settings | rng.choice(changes))
    run.train(patch=partial(faults, None))
    assert run.json("rollbacks.json")
    assert run.dir.saved_config().step_downs

    # The copies meet no lack of memory, and only the bad rows that the run has not skipped.
    poison = partial(_with_faults, poisoned, math.inf, None)
    assert_identical(again(run, shop.folder / "replay").train(patch=poison), run)
    for step in (4, 8, 12):
        fork = shop.folder / f"fork-{step}"
        unbroken.fork(run.folder, fork, step=step)
        assert_identical(Run(fork / "config.yaml", fork, {}).train(patch=poison), run)


def test_a_replay_stops_where_patience_did_after_the_evaluations_have_changed(shop):
    settings = {"data.eval": shop.data("eval", tiny.completion_rows(3, seed=5)), "optimizer.lr": 0}
    settings |= {"eval.patience": 3, "eval.every_epoch": False, "train.max_steps": 20, "eval.every_steps": 1}
    run = shop.run(settings=settings).train(stop_at=2).train(changes={"eval.every_steps": 4})
    assert again(run, shop.folder / "replay").train().curve("step") == run.curve("step") == list(range(1, 9))


def test_an_override_on_a_config_with_a_history_applies_at_once(shop):
    run = shop.run().train(stop_at=5).train(changes={"optimizer.lr": 1e-3, "train.max_steps": 8})
    changes = {"train.max_steps": 3, "optimizer.lr": 1e-5}
    assert_identical(again(run, shop.folder / "replay", **changes).train(), shop.run("clean", changes).train())


FREE = {
    "run_dir": None,
    "model": {"trust_remote_code": True},
    "data": {"workers": 1, "add_sources": True, "cache": "other"},
    "train": {"activation_checkpointing": True, "offload_activations": False},
    "checkpoint": {"every_steps": 1, "every_minutes": 1e-6, "snapshot_every_steps": 1, "keep": 1, "retries": 0}
    | {"keep_every_steps": 2, "keep_every_epoch": True, "retry_seconds": 1, "timeout_minutes": 5},
    "eval": {"baseline": False, "prompts": ["the"], "max_new_tokens": 2},
    "resilience": {"max_restarts": 0, "hang_seconds": None, "time_limit_minutes": 99, "recheck": 1},
}
# They are the layout, under which the promise is the same curve; or they act outside the steps.
OTHERWISE_TESTED = ("engine.", "tracking.", "export.", "library.", "history.", "rollbacks.", "step_downs.")
OTHERWISE_TESTED += ("resilience.cloud",)


def free_keys(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = list(sections_in(field.annotation))
        if declared(field) is OnResume.FREE and not inner:
            yield prefix + name
        for each in inner if declared(field) in (None, OnResume.FREE) else ():
            yield from free_keys(each, f"{prefix}{name}.")


def test_no_key_that_is_declared_free_changes_a_run_that_skips_steps_and_rolls_back(shop, monkeypatch):
    monkeypatch.chdir(shop.folder)
    changes = {f"{section}.{name}": value for section, keys in FREE.items() for name, value in (keys or {}).items()}
    assert {key for key in free_keys(Config) if not key.startswith(OTHERWISE_TESTED)} == {"run_dir", *changes}
    settings = {"data.train": shop.data("rows", tiny.completion_rows(90)), "data.shuffle": False, "train.max_steps": 9}
    settings |= {"resilience.max_bad_steps": 2, "data.eval": shop.data("eval", tiny.completion_rows(2, seed=5))}
    poison = partial(_with_faults, range(35, 49), math.inf, None)
    run = shop.run(settings=settings).train(stop_at=1).train(changes=changes | {"checkpoint.keep": 4}, patch=poison)
    assert_identical(run, shop.run("clean", settings).train(patch=poison))


def test_a_step_whose_rows_are_all_excluded_changes_and_counts_for_nothing(shop):
    settings = {"data.shuffle": False, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    emptied = settings | {"data.exclude": "train.jsonl:8-14", "train.max_steps": 3}
    run = shop.run(settings=emptied).train("zero3", 2)
    fewer = {"data.train": shop.data("fewer", shop.rows[:7] + shop.rows[14:]), "train.max_steps": 2}
    clean = shop.run("clean", settings | fewer).train("zero3", 2)
    assert (run.curve("loss"), run.curve("examples")) == (clean.curve("loss"), [7, 0, 7])
    torch.testing.assert_close(run.state(), clean.state(), rtol=0, atol=0)
    assert run.dir.latest().manifest.progress["health"]["typical_norm"] > 0
    assert run.json("train_results.json")["skipped_steps"] == 0
    with pytest.raises(UserError, match="names every example of the 3 steps"):
        shop.run("none", emptied | {"data.exclude": "train.jsonl:1-21"}).train()


def _blow_up_in(step, abort, world):
    step_of = TrainStep.step

    def stepped(self, micro_batches, number, lr, *others):
        if abort and number == step + 1:
            abort.touch()
            time.sleep(1.2)  # requests are looked for once a second
        return step_of(self, micro_batches, number, 1e30 if number == step else lr, *others)

    TrainStep.step = stepped


@pytest.mark.parametrize(("ending", "blown_at"), [("last", 6), ("last", 5), ("abort", 3), ("patience", 3)])
@pytest.mark.slow
def test_no_ending_exports_weights_that_have_diverged(shop, ending, blown_at):
    settings = {"resilience.max_rollbacks": 0, "checkpoint.every_steps": 1}
    if ending == "patience":
        settings |= {"data.eval": shop.data("eval", shop.rows[:2]), "eval.every_steps": 1, "eval.patience": 2}
    run = shop.run(settings=settings)
    with pytest.raises(UserError, match="diverged"):
        run.train(ranks=2, patch=partial(_blow_up_in, blown_at, ending == "abort" and run.folder / "abort"))
    assert not (run.folder / "export").exists()
    assert run.dir.newest_step() < blown_at


def test_one_bad_batch_at_the_end_costs_sound_weights_nothing(shop):
    settings = {"data.shuffle": False, "train.max_steps": 3}
    run = shop.run(settings=settings).train(patch=partial(_with_faults, [20], math.inf, None))
    assert (run.json("train_results.json")["skipped_steps"], run.events("rollback")) == (1, [])


def test_an_excluded_row_that_has_moved_to_another_file_is_not_taken_for_its_successor(shop):
    run = shop.run(settings={"data.exclude": "train.jsonl:2"}).train(stop_at=2)
    files = [shop.data("first", shop.rows[:10]), shop.data("train", shop.rows[10:])]
    with pytest.raises(UserError, match=r"train\.jsonl:2 now names other rows"):
        run.train(changes={"data.train": files})
    run.train(changes={"data.train": files, "data.exclude": "first.jsonl:2"})
    shop.data("train", shop.rows)
    assert_identical(run, shop.run("clean", {"data.exclude": "train.jsonl:2"}).train())


def test_ten_thousand_exclusions_look_at_each_file_once(shop, monkeypatch):
    rows = [{"input_ids": [7, 8 + number % 300, 8 + number // 300]} for number in range(20_001)]
    excluded = [f"rows.jsonl:{row}" for row in range(2, 20_001, 2)]
    config = shop.run().config({"data.train": shop.data("rows", rows), "data.exclude": excluded})
    sizes, size = [], Location.size
    monkeypatch.setattr(Location, "size", lambda self: sizes.append(self.name) or size(self))
    corpus = gather_inputs(config, weights=False).corpora(config)["data.train"]
    assert [index for index in range(len(corpus)) if not corpus.excludes(index)] == list(range(0, 20_001, 2))
    assert sizes.count("rows.jsonl") < 10


def test_a_copied_runs_own_config_trains_the_copy_with_the_copys_inputs(shop):
    run = shop.run(settings={"data.train": shop.folder / f"run/inputs/rows-{'0' * 32}.jsonl"})
    (shop.folder / "run/inputs").mkdir(parents=True)
    tiny.write_rows(run.settings["data.train"], as_saved(shop.rows))
    run.train(stop_at=3)
    copy = Path(shutil.move(run.folder, shop.folder / "copy"))
    config = load_config(copy / "config.yaml")
    assert (config.run_dir, config.data.train) == (str(copy), f"{copy}/inputs/rows-{'0' * 32}.jsonl")
    assert_identical(Run(copy / "config.yaml", copy, {}).train(), shop.run("clean").train())
    assert not run.folder.exists()


def test_a_fork_trains_from_any_folder(shop, monkeypatch):
    monkeypatch.chdir(shop.folder)
    shutil.copytree(shop.model, "model")
    run = shop.run(settings={"data.train": "train.*l", "model.path": "model", "model.lora": {"r": 2}}).train(stop_at=3)
    (shop.folder / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    unbroken.fork(run.folder, "fork")
    fork = Run(Path("fork/config.yaml"), shop.folder / "elsewhere/fork", {}).train()
    monkeypatch.chdir(shop.folder)
    assert_identical(fork, run.train())


def test_a_finished_run_that_is_given_another_precision_stays_as_it_is(shop):
    run = shop.run(settings={"data.eval": shop.data("eval", shop.rows[:2])}).train()
    exported, losses = (run.folder / "export/model.safetensors").stat().st_mtime_ns, run.curve("eval_loss")
    run.train(changes={"train.precision": "bf16"})
    assert ((run.folder / "export/model.safetensors").stat().st_mtime_ns, run.curve("eval_loss")) == (exported, losses)


def _with_another_shape(world):
    from unbroken.models.build.start import StartingModel

    read = StartingModel._read_architecture
    StartingModel._read_architecture = lambda self, overrides: read(self, overrides | {"intermediate_size": 41})


def test_a_sound_checkpoint_of_another_shape_is_refused_and_left_alone(shop):
    run = shop.run().train(stop_at=2)
    with pytest.raises(UserError, match=r"is sound, but is of another model.*down_proj"):
        run.train(patch=_with_another_shape)
    assert run.checkpoints() == [2]


def _count_keys(world):
    counts = []
    for _ in range(2):
        for number in range(30):
            assert world.on_rank_zero(lambda number=number: number) == number
            world.run_and_sync(lambda: None)
        counts.append(world.on_rank_zero(world.store.num_keys))
    return counts


def test_the_ranks_store_does_not_grow():
    first, second = on_ranks(2, _count_keys)[0]
    assert max(first, second) < 10


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.slow
def test_a_job_whose_folder_has_gone_writes_nothing_more(shop, is_replaced):
    run = shop.run()
    command = [sys.executable, "-m", "unbroken", "train", shop.file, "train.max_steps=9999", "checkpoint.every_steps=2"]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as job:
        try:
            until(lambda: run.dir.newest_step())
            ranks = [pid for _, pid in run.events("start")[0]["processes"]]
            for pid in (job.pid, *ranks):
                os.kill(pid, signal.SIGSTOP)
            shutil.rmtree(run.folder)
            files = files_of(run.train().folder) if is_replaced else {}
            for pid in (job.pid, *ranks):
                os.kill(pid, signal.SIGCONT)
            assert "has been moved or deleted" in job.communicate(timeout=100)[1]
        finally:
            job.kill()
    assert job.returncode == 2
    assert files_of(run.folder) == files


def test_a_clock_that_is_set_back_moves_no_limit_and_kills_no_run(tmp_path, monkeypatch):
    notices, wall = Notices(clock.now() - 100), time.time
    notices.time_limit = 60
    with owning(Location.of(tmp_path), "a"):
        monkeypatch.setattr(time, "time", lambda: wall() - 3600)
        assert notices.pending()
        assert recent_owner(Location.of(tmp_path))["attempt"] == "a"
    starts = [{"event": "start", "time": began, "began": began} for began in (5000, 1000)]
    ends = [
        {"event": "end", "time": start["time"] + 100, "useful_seconds": 80 * n} for n, start in enumerate(starts, 1)
    ]
    assert Summary.of([starts[0], ends[0], starts[1], ends[1]]).goodput()["goodput"] == 0.8
