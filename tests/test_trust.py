"""Data is not code: neither the ranks' store nor a run's directory can make a process run anything."""

import json
import math
import os
import pickle
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from peft import TaskType
from transformers import AutoModelForMaskedLM

import unbroken
from tests.support import tiny
from tests.support.ranks import on_ranks
from unbroken import Outcome, UserError, wire
from unbroken.checkpoint.format import DamagedCheckpoint
from unbroken.distributed import World
from unbroken.errors import LeaseLost
from unbroken.runs.lease import Lease
from unbroken.runs.progress import Progress
from unbroken.storage import Location
from unbroken.training.run import RunSpec, from_rank_zero


def test_what_ranks_send_each_other_arrives_as_it_was(shop):
    config = shop.run().config({"model.trainable": ["a.*b"], "model.lora.use_rslora": True, "train.batch_size": None})
    values = [
        [None, True, 2**70, -0.1, math.inf, "\ud800 é", ("list",), ["dict"], {1, 2}, frozenset("a"), b"\xff"],
        {(1, "a"): [Path("/a b"), re.compile("a+")], 3: {}},
        Outcome.PAUSED,
        Progress(step=3, best=(2, 0.5, "loss"), lasting_steps=(1,)),
        config.with_rows_in_a_batch(5),
        Location.of("memory://bucket/run") / "checkpoints",
    ]
    assert wire.decode(wire.encode(values)) == values
    assert wire.decode(wire.encode({"task_type": TaskType.CAUSAL_LM})) == {"task_type": "CAUSAL_LM"}
    scores = np.arange(6, dtype=np.float32).reshape(3, 2).T
    np.testing.assert_array_equal(wire.decode(wire.encode(scores)), scores, strict=True)
    error = wire.decode(wire.encode(DamagedCheckpoint("It is cut short.")))
    assert (type(error), str(error)) == (DamagedCheckpoint, "It is cut short.")


def test_a_location_keeps_its_fence_on_another_rank(tmp_path):
    root = Location.of(tmp_path)
    (root / "claims/00000002-b.json").write_json({})
    sent = wire.decode(wire.encode(root.fenced(Lease(root, root / "claims/00000001-a.json", None))))
    with pytest.raises(LeaseLost):
        (sent / "file").write_bytes(b"")


class _LeavesAMark:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def _forgeries(mark):
    arguments = ["list", mark]
    return [
        pickle.dumps(_LeavesAMark(mark)),
        pickle.dumps(_LeavesAMark(mark)).hex().encode(),
        *(
            json.dumps(each).encode()
            for each in (
                ["own", "os", "mkdir", arguments],
                ["own", "unbroken.__main__", "main", arguments],
                ["own", "unbroken.storage.location", "os", arguments],
                ["own", "unbroken.storage.location", "Path", arguments],
                ["own", "unbroken.storage", "writable_folder", ["list", mark, "key"]],
                ["own", "unbroken.checkpoint.memory", "NodeMemory", ["dict", ["launch", mark], ["node", mark]]],
                ["array", "O", [1], "AAAAAAAAAAA="],
            )
        ),
    ]


@pytest.mark.parametrize("number", range(len(_forgeries(""))))
def test_nothing_in_the_store_is_run(tmp_path, number):
    world = World.alone()
    world.store.set("meeting/0/error", _forgeries(str(tmp_path / "mark"))[number])
    with pytest.raises(ValueError):  # noqa: PT011  (json, numpy and we each have our own words)
        world.run_and_sync(lambda: None)
    assert not (tmp_path / "mark").exists()


def _exchange_without_pickle(world):
    own = {"rank": (world.rank,) * 1000 * world.rank}
    loads = []
    sys.addaudithook(lambda event, _: event.startswith("pickle") and loads.append(event))
    results = world.all_gather(own), world.collect(Outcome.PAUSED), world.on_rank_zero(lambda: Progress(step=2))
    return results, list(loads)


def test_no_collective_of_values_unpickles():
    everyones = [{"rank": (rank,) * 1000 * rank} for rank in range(3)]
    for rank, (results, loads) in enumerate(on_ranks(3, _exchange_without_pickle)):
        assert results == (everyones, [] if rank else [Outcome.PAUSED] * 3, Progress(step=2))
        assert loads == []


@pytest.mark.parametrize("changes", [{"objective.name": "their:Objective"}, {"model.trust_remote_code": True}], ids=str)
def test_a_rank_runs_no_code_that_only_the_config_in_the_store_names(shop, changes):
    forged = partial(RunSpec, shop.run().config(changes), None, None)
    with pytest.raises(UserError, match="Give all ranks one config"):
        from_rank_zero(World.alone(), shop.run().config(), forged)


THEIRS = """
import pathlib
from unbroken.objectives.causal import Causal
from unbroken.objectives.mlm import Mlm

pathlib.Path(__file__).with_name("imported").touch()

class Decoding(Causal):
    pass

class Encoding(Mlm):
    pass
"""


@pytest.fixture
def their_run(shop, monkeypatch):
    """Trains a colleague's run in its own folder, whose objective leaves a mark there when it is imported."""

    def train(settings):
        (shop.folder / "theirs.py").write_text(THEIRS)
        run = shop.run(settings=settings).train(patch=partial(_enter, shop.folder))
        (shop.folder / "imported").unlink()
        return run

    monkeypatch.setattr(sys, "path", ["", *sys.path])  # as in a notebook
    yield train
    sys.modules.pop("theirs", None)


def _enter(folder, world):
    os.chdir(folder)


def test_looking_at_a_run_imports_its_objective_only_when_the_caller_says_so(shop, their_run):
    data = shop.data("eval", shop.rows[:3])
    run = their_run({"objective.name": "theirs:Decoding", "model.trust_remote_code": True, "data.eval": data})
    for refused in (
        lambda: unbroken.batch(run.folder, 1),
        lambda: unbroken.evaluate(run.folder),
        lambda: unbroken.fork(run.folder, shop.folder / "fork"),
    ):
        with pytest.raises(UserError, match=r"objective\.name is theirs:Decoding.*If you trust it"):
            refused()
    unbroken.report(run.folder, shop.folder / "report.html")
    unbroken.export(run.folder)
    exported = unbroken.evaluate(run.folder / "export", data, {"data.max_length": 64})
    assert exported["eval_loss"] == pytest.approx(run.curve("eval_loss")[-1], rel=1e-5)
    fork = unbroken.fork(run.folder, shop.folder / "fork", overrides={"objective.name": "theirs:Decoding"})
    assert not fork.model.trust_remote_code
    with run.dir.where_it_started(), pytest.raises(ImportError):
        import theirs  # noqa: F401
    assert not (shop.folder / "imported").exists()

    assert len(unbroken.batch(run.folder, 1, trust_remote_code=True)) == 7
    assert (shop.folder / "imported").exists()
    assert unbroken.evaluate(run.folder, overrides=["model.trust_remote_code=true"]) == pytest.approx(exported)
    assert unbroken.fork(run.folder, shop.folder / "trusting", trust_remote_code=True).model.trust_remote_code


def test_an_encoder_is_exported_as_one_without_its_objective(shop, their_run):
    objective = {"name": "theirs:Encoding", "whole_word": False, "mask_probability": 0.15}
    objective |= {"mask_token_share": 0.8, "random_token_share": 0.1}
    settings = {"objective": objective, "model.path": tiny.save_model("bert", shop.folder / "bert")}
    run = their_run(settings | {"data.train": shop.data("text", tiny.text_rows(23))})
    folder = unbroken.export(run.folder)
    assert not (shop.folder / "imported").exists()
    assert Path(folder, "model.safetensors").read_bytes() == (run.folder / "export/model.safetensors").read_bytes()
    AutoModelForMaskedLM.from_pretrained(folder)
