"""With the real clients, offline or local."""

import os
import signal
import sqlite3
import struct
import time
from functools import partial

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.support import tiny
from tests.support.faults import before
from tests.support.ranks import KILLED
from tests.support.runs import assert_identical
from tests.support.waiting import until
from unbroken.tracking import trackers
from unbroken.training.step import TrainStep

EVERYWHERE = {
    "tracking.wandb": {"project": "birds", "group": "small", "tags": ["a"], "mode": "offline"},
    "tracking.trackio": {"project": "birds", "name": "first"},
    "tracking.tensorboard": True,
}


def _privately(folder, kill_at, world):
    home = {
        name: str(folder / name) for name in ("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR")
    }
    quiet = {"WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    os.environ.update(home | quiet | {"WANDB_BASE_URL": "http://127.0.0.1:9"})

    def die(self, batches, step, *rest):
        if step == kill_at:
            time.sleep(0.5)  # for the lines so far to leave this process
            (folder / "helpers").write_text(" ".join(str(child.pid) for child in _trackers()))
            os._exit(KILLED)

    before(TrainStep, "step", die)


def wandb_records(file):
    """Its log is LevelDB's: blocks of 32 KiB, with records that may span them."""
    data, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 in range(1, 7):
            place += -place % 32768
        _, length, kind = struct.unpack_from("<IHB", data, place)
        record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): item.value_json for item in items}


@pytest.mark.slow
def test_each_tracker_has_one_run_through_a_kill_with_the_replayed_steps(shop):
    settings = EVERYWHERE | {"checkpoint.every_steps": 2, "eval.prompts": ["the bird"], "eval.every_epoch": False}
    run = shop.run(settings=settings)
    with pytest.raises(ChildProcessError):
        run.train(patch=partial(_privately, shop.folder, 4))
    helpers = [psutil.Process(int(pid)) for pid in (shop.folder / "helpers").read_text().split()]
    assert len(helpers) == 3
    run.train(patch=partial(_privately, shop.folder, None))
    assert not any(helper.is_running() and helper.status() != psutil.STATUS_ZOMBIE for helper in helpers)

    killed, finished = ([*wandb_records(file)] for file in sorted(run.folder.glob("wandb/offline-run-*/*.wandb")))
    (first,), (second,) = ([r.run for r in records if r.HasField("run")][:1] for records in (killed, finished))
    assert first.run_id == second.run_id
    assert (second.project, second.run_group, second.display_name, list(second.tags)) == (
        "birds",
        "small",
        "run",
        ["a"],
    )
    assert as_dict(second.config.update)["total_parameters"] == "24000"
    assert '"lr": 0.003' in as_dict(second.config.update)["optimizer"].replace('":0', '": 0')
    history = [as_dict(record.history.item) for record in killed + finished if record.HasField("history")]
    assert [int(line["step"]) for line in history if "loss" in line] == [1, 2, 3, 3, 4, 5, 6]
    assert [float(line["loss"]) for line in history if "loss" in line][3:] == run.curve("loss")[2:]
    assert any(key.startswith("samples") for line in history for key in line)
    assert "step" in [record.metric.step_metric for record in finished]
    for records, state, code in ((killed, '"failed"', 1), (finished, '"finished"', 0)):
        states = [as_dict(record.summary.update).get("state") for record in records]
        assert [*filter(None, states)][-1] == state
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [code]

    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [point.value for point in board.Scalars("loss")] == pytest.approx(run.curve("loss"))

    with sqlite3.connect(shop.folder / "TRACKIO_DIR/birds.db") as database:
        rows = database.execute(
            "select run_id, step from metrics where cast(metrics as text) like '%\"loss\"%'"
        ).fetchall()
    assert (len({name for name, _ in rows}), [step for _, step in rows]) == (1, [1, 2, 3, 3, 4, 5, 6])


def _lose_wandbs_helper(folder, world):
    """As a scheduler does, which signals every process of a job."""
    _privately(folder, None, world)
    os.environ["WANDB_TAGS"] = "from,outside"

    def strike(self, batches, step, *rest):
        if step == 2:
            until(lambda: list(folder.glob("run/wandb/offline-run-*/*.wandb")))
            for process in [child for tracker in _trackers() for child in [*tracker.children(True), tracker]]:
                process.kill()

    before(TrainStep, "step", strike)


@pytest.mark.slow
def test_wandb_is_sent_what_a_preemption_has_lost_and_keeps_the_environments_tags(shop):
    run = shop.run(settings={"tracking.wandb.mode": "offline"})
    run.train(stop_at=3, patch=partial(_lose_wandbs_helper, shop.folder))
    run.train(stop_at=5, patch=partial(_lose_wandbs_helper, shop.folder))
    run.train(patch=partial(_lose_wandbs_helper, shop.folder))
    second, third = ([*wandb_records(file)] for file in sorted(run.folder.glob("wandb/offline-run-*/*.wandb"))[-2:])
    history = [as_dict(record.history.item) for record in second + third if record.HasField("history")]
    assert [float(line["loss"]) for line in history if "loss" in line] == run.curve("loss")
    assert next(list(record.run.tags) for record in third if record.HasField("run")) == ["from", "outside"]


def _break_the_tracker(number, world):
    trackers.SECONDS_TO_FINISH = 1

    def strike(self, batches, step, *rest):
        if step == 1:
            (helper,) = _trackers()
            helper.send_signal(number)
            until(lambda: helper.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))

    before(TrainStep, "step", strike)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.slow
def test_a_tracker_that_hangs_or_dies_does_not_hold_training_up(shop, number):
    # More lines than a pipe holds.
    settings = {"tracking.tensorboard": True, "train.max_steps": 250, "train.batch_size": 1}
    assert len(shop.run(settings=settings).train(patch=partial(_break_the_tracker, number)).lines()) == 250


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.slow
def test_samples_are_the_models_own_under_sharding_and_change_no_figure(shop, engine, tokenizer):
    from transformers import AutoModelForCausalLM

    settings = {"model.overrides.attention_dropout": 0.1, "train.max_steps": 8, "optimizer.warmup_steps": 0}
    looks = {"tracking.inspect_every_steps": 4, "eval.prompts": ["the bird", "a"], "eval.max_new_tokens": 7}
    run = shop.run(settings=settings | looks).train(engine, 2)
    assert_identical(run, shop.run("clean", settings).train(engine, 2))

    model, expected = AutoModelForCausalLM.from_pretrained(run.folder / "export"), []
    for prompt in looks["eval.prompts"]:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        new = model.generate(ids, max_new_tokens=7, do_sample=False)[0, ids.shape[1] :]
        expected.append([prompt, tokenizer.decode(new, skip_special_tokens=True)])
    assert run.json("samples/samples-00000008.json")["rows"] == expected

    rows = run.json("samples/predictions-00000008.json")["rows"]
    (row,) = (row for row in shop.rows if row["completion"] + "</s>" == "".join(cells[2] for cells in rows))
    ids = tokenizer(row["prompt"] + row["completion"], return_tensors="pt")["input_ids"]
    likeliest = model(ids).logits[0].argmax(-1)
    assert [cells[3] for cells in rows] == [tokenizer.decode(likeliest[cells[0]]) for cells in rows]


def test_masks_are_filled_at_evaluation(shop):
    from transformers import pipeline

    settings = {"model.path": tiny.save_model("bert", shop.folder / "bert"), "objective.name": "mlm"}
    settings |= {"data.train": shop.data("text", tiny.text_rows(30)), "eval.prompts": ["the[MASK] flies"]}
    run = shop.run(settings=settings).train(ranks=2)
    best = pipeline("fill-mask", str(run.folder / "export"))("the<mask> flies")[0]["sequence"]
    assert run.json("samples/samples-00000006.json")["rows"] == [["the[MASK] flies", best]]


def _trackers():
    return [child for child in psutil.Process().children() if "unbroken.tracking.clients" in child.cmdline()]
