import json
import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support.faults import before, signal_in
from tests.support.ranks import KILLED
from unbroken import UserError
from unbroken.cli.app import app
from unbroken.runs.lease import owning
from unbroken.tracking.curves import MOST_POINTS, curves
from unbroken.tracking.report import timeline
from unbroken.training.placement import Placement
from unbroken.training.step import TrainStep


def _die_at(last, world):
    before(TrainStep, "step", lambda self, batches, step, *rest: step == last and os._exit(KILLED))


def status(run):
    return json.loads(CliRunner().invoke(app, ["status", str(run.folder), "--json"], catch_exceptions=False).output)


def test_status_claims_no_save_of_a_run_that_left_before_its_first_step(shop):
    run = shop.run().train(patch=partial(signal_in, Placement, "restore"))
    assert (status(run)["reason"], run.checkpoints()) == ("it left on SIGUSR1, before its first step", [])


@pytest.mark.slow
def test_status_follows_a_run_through_every_state(shop):
    run = shop.run(settings={"train.max_steps": 9}).train(stop_at=2)
    assert status(run).items() >= {"state": "preempted", "reason": "it saved and left on SIGTERM", "step": 2}.items()
    with pytest.raises(ChildProcessError):
        run.train(patch=partial(_die_at, 6))
    expected = {"state": "dead", "step": 5, "steps": 9, "checkpoint_step": 2, "steps_at_risk": 3, "attempts": 2}
    assert status(run).items() >= expected.items()
    assert status(run)["seconds_left"] == pytest.approx(4 * np.mean(run.curve("step_seconds")))
    assert status(run)["losses"] == run.curve("loss")
    with owning(run.dir.root, "live"):
        assert status(run)["state"] == "running"
    (run.folder / "stop").touch()
    assert status(run.train(patch=bool))["state"] == "paused"
    assert status(run.train())["state"] == "finished"
    with pytest.raises(UserError):
        run.train(changes={"train.max_steps": 50, "optimizer.lr": 1e30})
    assert status(run)["state"] == "failed"
    assert "diverged" in status(run)["reason"]

    command = [sys.executable, "-X", "importtime", "-m", "unbroken", "status", run.folder, "--watch"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert re.search(r"^Loss +[\d.]+ [▁-█]+ [\d.]+", result.stdout, re.M)
    assert not re.search(r"\b(torch|transformers|numpy|pyarrow)\b", result.stderr)


def test_a_million_steps_are_thinned_and_keep_their_spikes():
    lines = ({"step": step, "loss": {123_457: 9.0, 7: None}.get(step, 1 / step)} for step in range(1, 10**6 + 1))
    steps, values = curves(lines)["loss"]
    assert len(steps) <= MOST_POINTS + 2
    assert (steps[0], steps[-1], steps[values.argmax()], values.max()) == (1, 10**6, 123_457, 9)


def test_the_timeline_places_a_killed_attempts_last_steps():
    events = [
        {"time": 101, "event": "start", "began": 100},
        {"time": 110, "event": "ready", "seconds": 10, "useful_seconds": 0},
        {"time": 130, "event": "save", "useful_seconds": 20},
        {"time": 201, "event": "start", "began": 200},
        {"time": 205, "event": "restore", "seconds": 7, "useful_seconds": 20},
        {"time": 205, "event": "ready", "seconds": 5, "useful_seconds": 20},
        {"time": 240, "event": "end", "useful_seconds": 55},
    ]
    assert timeline(events) == {
        "waiting": [(0, 140)],
        "training": [(10, 27), (105, 35)],
        "replayed": [(30, 7)],
        "start-up": [(0, 10), (100, 5)],
    }


def test_the_timeline_is_blank_while_a_run_lies_finished():
    events = [
        {"time": 101, "event": "start", "began": 100},
        {"time": 150, "event": "end", "outcome": "finished"},
        {"time": 901, "event": "start", "began": 900},
        {"time": 920, "event": "end", "outcome": "interrupted"},
        {"time": 951, "event": "start", "began": 950},
    ]
    assert timeline(events) == {"waiting": [(0, 50), (800, 51)]}


def test_a_report_overlays_runs_needs_no_network_and_keeps_text_as_text(shop):
    odd = "<img src=x onerror=alert(1)><!--<script>"
    first = shop.run(odd, {"data.holdout": 0.2}).train(stop_at=2).train()
    second = shop.run("second", {"optimizer.lr": 1e-2}).train()
    arguments = ["report", str(first.folder), str(second.folder), "--output", str(shop.folder / "page.html")]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    before_library, _, rest = (shop.folder / "page.html").read_text().partition("<script>")
    ours = before_library + rest.rpartition("<script>")[2]
    assert "<img" not in ours
    assert not re.search(r"https?://|src=\"", ours)
    assert "lr: 0.01" in ours
    loss = json.loads(json.loads(re.search(r'draw\("chart-1", (.*)\);', ours)[1]))["data"]
    assert [trace["name"][:7] for trace in loss] == ["&lt;img", "save", "restart", "second", "save"]
    for title in ("Evaluation loss", "Learning rate", "Gradient norm", "Tokens per second", "Where the time went"):
        assert f"<h2>{title}" in ours
