"""However an attempt ends, the steps before are saved, and what it reports is so."""

import errno
import itertools
import math
import os
import signal
import sys
import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.faults import before, scale_loss
from tests.support.runs import assert_identical
from unbroken import Outcome, RunFailed, UserError
from unbroken.data.load.batches import Batches
from unbroken.engines.ddp import DdpEngine, GradientBuckets, UnshardedEngine
from unbroken.errors import Outage, RankError
from unbroken.launch.restarts import restarting
from unbroken.models.weights import write
from unbroken.objectives.causal import Causal
from unbroken.resilience.notices import Notices
from unbroken.runs.run_dir import RunDir
from unbroken.storage import checksummed_json, retries
from unbroken.tracking.journal import FileJournal
from unbroken.training.step import TrainStep
from unbroken.training.trainer import Trainer


def _lose_the_console(how, world):
    if how == "closed":
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open("/dev/full", os.O_WRONLY)
    sys.stdout = sys.stderr = open(writer, "w", buffering=1)  # noqa: SIM115
    before(TrainStep, "step", lambda *_: print("a library's own line"))


@pytest.mark.parametrize("how", ["closed", "full"])
def test_a_console_that_cannot_be_written_to_costs_no_save(shop, how):
    run = shop.run().train(stop_at=3, patch=partial(_lose_the_console, how))
    assert (run.outcome, run.checkpoints()) == (Outcome.INTERRUPTED, [3])


def _hang_up_at_step_2(world):
    before(TrainStep, "step", lambda self, batches, step, *rest: step == 2 and os.kill(os.getpid(), signal.SIGHUP))


def test_a_hang_up_saves_unless_the_job_is_under_nohup(shop):
    run = shop.run().train(patch=_hang_up_at_step_2)
    assert (run.outcome, run.checkpoints()) == (Outcome.INTERRUPTED, [2])
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Notices() as notices:
            os.kill(os.getpid(), signal.SIGHUP)
            assert not notices.pending()
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_a_crash_beside_a_notice_does_not_pass_for_a_save(shop):
    notices = Notices()

    def crash():
        notices.received.append("SIGTERM")
        raise RankError("Rank 0 failed.")

    with pytest.raises(RunFailed, match="not restarted"):
        restarting(crash, shop.run().config(), notices)


@pytest.mark.parametrize("can_save", [True, False])
def test_a_notice_during_a_restart_saves_the_snapshot_that_the_ranks_never_read(shop, can_save):
    attempt = Mock(side_effect=[RankError("Rank 0 failed."), Outcome.INTERRUPTED])
    save = Mock(side_effect=[7 if can_save else OSError("the disk is full")])
    with nullcontext() if can_save else pytest.raises(RunFailed, match="continues from the latest checkpoint"):
        assert restarting(attempt, shop.run().config(), Notices(), save) is Outcome.INTERRUPTED
    save.assert_called_once()


def _raise_in(place, rank, world):
    def fail():
        raise ZeroDivisionError("the objective's own mistake")

    steps = []
    before(TrainStep, "step", lambda self, batches, step, *rest: steps.append(step))
    if world.rank != rank:
        return
    if place == "step":
        before(Causal, "terms", lambda *_: steps[-1] == 4 and fail())
    elif place == "data":
        before(Batches, "at", lambda self, start, *_: self.training and start == 21 and fail())
    elif place == "evaluation":
        before(Causal, "terms", lambda *_: not torch.is_grad_enabled() and fail())
    else:
        before(Causal, "derived", lambda *_, training: steps[-1] == 3 and fail())


@pytest.mark.parametrize(
    ("engine", "ranks", "place", "rank"),
    [
        ("fsdp", 1, "step", 0),
        ("fsdp", 1, "metrics", 0),
        ("fsdp", 2, "step", 1),
        ("zero3", 2, "data", 0),
        ("ddp", 2, "evaluation", 1),
    ],
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_an_error_on_one_rank_saves_the_steps_before_it(shop, engine, ranks, place, rank):
    settings = {"data.eval": shop.data("eval", shop.rows[:3]), "eval.every_steps": 3, "eval.baseline": False}
    run = shop.run(settings=settings)
    with pytest.raises((ZeroDivisionError, RuntimeError)):  # the second is a peer's, whose connection has closed
        run.train(engine, ranks, patch=partial(_raise_in, place, rank))
    assert (run.checkpoints(), run.curve("step")) == ([3], [1, 2, 3])
    clean = shop.run("clean", settings).train(engine, ranks)
    assert_identical(run.train(engine, ranks), clean)
    assert run.curve("eval_loss") == clean.curve("eval_loss")


def test_a_misspelt_best_metric_is_refused_before_the_first_step(shop):
    run = shop.run(settings={"data.eval": shop.data("eval", shop.rows[:3]), "checkpoint.keep_best": "eval_perplexty"})
    with pytest.raises(UserError, match=r"no metric eval_perplexty.*Did you mean eval_perplexity"):
        run.train(ranks=2)
    assert run.curve("step") == []


def _notice_in_evaluation(kind, log, world):
    """In every evaluation's second batch. Each batch that is scored adds a line to the log."""
    notices, batches = [], itertools.count(1)
    before(Trainer, "train", lambda self: notices.append(self.monitor.notices))

    def scored(*_):
        if torch.is_grad_enabled() or not world.is_rank_zero:
            return
        with log.open("a") as file:
            print(sorted(folder.name for folder in log.parent.glob("run/checkpoints/*")), file=file)
        if next(batches) == 2:
            notices[0].warn("a spot notice") if kind == "warning" else notices[0].received.append("the time limit")

    before(TrainStep, "_begin", lambda self, *_: self.engine.scorer.training or scored())


@pytest.fixture
def long_evaluation(shop):
    """Five batches, at the last step."""
    settings = {"data.eval": shop.data("eval", tiny.completion_rows(35, seed=1)), "eval.every_epoch": False}
    settings["eval.baseline"] = False
    return settings, shop.run("clean", settings).train(ranks=2).curve("eval_loss"), shop.folder / "batches"


def test_a_warning_in_an_evaluation_saves_at_once_and_repeats_no_batch(shop, long_evaluation):
    settings, expected, log = long_evaluation
    run = shop.run(settings=settings).train(ranks=2, patch=partial(_notice_in_evaluation, "warning", log))
    assert run.outcome is Outcome.FINISHED
    assert log.read_text().splitlines() == ["[]"] * 2 + ["['step-00000006']"] * 3
    assert run.curve("eval_loss") == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
def test_an_evaluation_that_outlasts_every_attempt_still_ends(shop, long_evaluation):
    settings, expected, log = long_evaluation
    run, patch = shop.run(settings=settings), partial(_notice_in_evaluation, "leave", log)
    outcomes = [run.train(ranks=ranks, patch=patch).outcome for ranks in (2, 1, 2)]
    assert outcomes == [Outcome.INTERRUPTED, Outcome.INTERRUPTED, Outcome.FINISHED]
    assert len(log.read_text().splitlines()) == 5
    assert run.curve("eval_loss") == pytest.approx(expected, rel=1e-6)
    assert not (run.folder / "unfinished_evaluation.json").exists()


def test_a_baseline_that_outlasts_every_attempt_still_ends_and_is_the_same(shop, long_evaluation):
    settings, _, log = long_evaluation
    settings = settings | {"eval.baseline": True}
    run, patch = shop.run(settings=settings), partial(_notice_in_evaluation, "leave", log)
    assert [run.train(patch=patch).outcome for _ in range(2)] == [Outcome.INTERRUPTED] * 2
    assert (len(log.read_text().splitlines()), run.events("baseline")) == (4, [])
    (baseline,), (expected,) = run.train().events("baseline"), shop.run("whole", settings).train().events("baseline")
    assert baseline["metrics"] == pytest.approx(expected["metrics"], rel=1e-6)


def _notice_in_each_export(log, world):
    """Once one more weight file has been written."""
    write.MAX_FILE_BYTES = 1
    write_tensors = write.write_tensors

    def written(*arguments):
        write_tensors(*arguments)
        with log.open("a") as file:
            print("a file", file=file)
        os.kill(os.getpid(), signal.SIGTERM)

    write.write_tensors = written


def test_an_export_answers_a_notice_and_keeps_its_finished_files(shop):
    run, log = shop.run(), shop.folder / "files"
    outcomes = []
    while Outcome.FINISHED not in outcomes:
        assert not (run.folder / "export").exists()
        outcomes.append(run.train(patch=partial(_notice_in_each_export, log)).outcome)
    files = sorted((run.folder / "export").glob("*.safetensors"))
    assert len(outcomes) == len(files) == len(log.read_text().splitlines()) == 4
    exported = {name: tensor for file in files for name, tensor in load_file(file).items()}
    torch.testing.assert_close(exported, load_file(shop.run("clean").train().folder / "export/model.safetensors"))
    assert not list(run.folder.glob(".*"))


def _notice_while_planning(world):
    from unbroken.data.load.order import Order

    before(Order, "at", lambda *_: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(0.01))


def test_planning_many_passes_of_pairs_answers_a_notice(shop):
    settings = {"data.train": shop.data("rows", tiny.vote_rows(14)), "train.max_steps": 10**6}
    settings["objective"] = {"name": "kto", "reference_mode": "precompute"}
    assert shop.run(settings=settings).train(patch=_notice_while_planning).outcome is Outcome.INTERRUPTED


def _overflow(world):
    scale_loss(lambda batch: 1e30)


def test_a_run_in_which_fp16_always_overflows_is_an_error_and_the_corrected_run_starts_afresh(shop):
    run = shop.run(settings={"checkpoint.every_steps": 2})
    with pytest.raises(UserError, match=r"None of the 6 steps was applied.*use bf16"):
        run.train(changes={"train.precision": "fp16"}, patch=_overflow)
    assert not (run.folder / "export").exists()
    assert run.dir.status().state == "failed"
    assert_identical(run.train(), shop.run("clean").train())


@pytest.mark.parametrize("steps", [1, 12])
def test_a_base_of_nans_is_named_and_leaves_no_skips_behind(shop, steps):
    broken = tiny.save_model("llama", shop.folder / "broken")
    weights = load_file(broken / "model.safetensors")
    save_file({name: tensor * math.nan for name, tensor in weights.items()}, broken / "model.safetensors")
    settings = {"train.max_steps": steps}
    with pytest.raises(UserError, match=r"was applied.*NaN in the weights of model\.path"):
        shop.run(settings=settings).train(changes={"model.path": broken})
    assert_identical(shop.run(settings=settings).train(), shop.run("clean", settings).train())


def _refuse_on_the_leader_alone(world):
    def refuse(*_, **__):
        raise UserError("only rank 0 knows")

    if world.is_rank_zero:
        before(Trainer, "_save", refuse)


def test_an_error_of_one_rank_reaches_those_that_wait_for_it(shop):
    with pytest.raises(UserError, match="only rank 0 knows"):
        shop.run(settings={"train.max_steps": 1}).train("fsdp", 2, patch=_refuse_on_the_leader_alone)


def _fail_after_sending_the_last_gradient(world):
    backward, calls = DdpEngine.backward, itertools.count(1)

    def failing(self, *arguments):
        backward(self, *arguments)
        if self._training_module.require_backward_grad_sync and next(calls) == 3:
            raise ZeroDivisionError

    if world.rank == 1:
        DdpEngine.backward = failing


def _queue_the_reduction_and_fail(world):
    """As under NCCL, a backward returns at once, and the host waits for the other ranks only in the update."""
    finish = GradientBuckets.finish_backward
    GradientBuckets.finish_backward = lambda _: None
    before(UnshardedEngine, "step", lambda engine, *_: finish(engine._buckets))
    _raise_in("step", 1, world)


@pytest.mark.slow
def test_a_host_that_runs_ahead_of_its_gradients_still_saves_after_another_ranks_error(shop):
    run = shop.run()
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        run.train("auto", 2, patch=_queue_the_reduction_and_fail)
    assert_identical(run.train("auto", 2), shop.run("clean").train("auto", 2))
    assert [(event["step"], event["lost_steps"]) for event in run.events("restore")] == [(3, 0)]


@pytest.mark.slow
def test_weights_that_the_next_step_has_changed_are_never_saved_as_the_last_ones(shop):
    run = shop.run()
    with pytest.raises((ZeroDivisionError, RuntimeError)):  # the other rank loses its connection
        run.train("ddp", 2, patch=_fail_after_sending_the_last_gradient)
    assert_identical(run.train("ddp", 2), shop.run("clean").train("ddp", 2))


def test_an_evaluation_or_scores_that_are_stored_count_as_work(shop):
    run_dir = RunDir.of(str(shop.folder / "run"))
    seen = [run_dir.stored_work(), run_dir.stored_work()]
    for file in (run_dir.reference_scores / "key/one", run_dir.reference_scores / "key/two"):
        file.write_bytes(b"")
        seen.append(run_dir.stored_work())
    for batches in (1, 2):
        run_dir.unfinished_evaluation.write_bytes(checksummed_json({"batches": batches}))
        seen.append(run_dir.stored_work())
    assert [earlier == later for earlier, later in itertools.pairwise(seen)] == [True, False, False, False, False]


def _outage_from_the_last_event_on(world):
    def fail(journal):
        if b'"event": "end"' in journal._unwritten:
            raise OSError(errno.EIO, "the disk is away")

    retries.PATIENCE_SECONDS = 0
    before(FileJournal, "_write", fail)


def test_a_run_has_finished_only_once_its_events_say_so(shop):
    run = shop.run()
    with pytest.raises(Outage, match="the disk is away"):
        run.train(ranks=2, patch=_outage_from_the_last_event_on)
    assert run.train(ranks=2).dir.status().state == "finished"
    assert run.events("restore")[-1]["lost_steps"] == 0
