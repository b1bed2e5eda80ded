"""How `unbroken node` ends, and whom it admits. Nodes on loopback share a run on a disk."""

import os
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.waiting import until
from unbroken import UserError
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.launch.node.command import NodeOptions, run_node
from unbroken.launch.node.election import Election
from unbroken.resilience.notices import Notices

SECRET = "the secret of the tests"
# The command, with a shorter wait for stragglers and strangers.
HASTY = """
from unbroken.launch.node import command, open_nodes
open_nodes.MINUTES_FOR_ANOTHER_TRY, command._SECONDS_FOR_A_STRANGER = 0.05, 4
from unbroken.cli import main
main()
"""


@pytest.fixture
def node(shop):
    started = []

    def start(*arguments, secret=SECRET):
        log = shop.folder / f"node-{len(started)}.log"
        command = [sys.executable, "-c", HASTY, "node", shop.file, "--nodes=2", "--address=127.0.0.1", *arguments]
        with log.open("w") as output:
            environment = os.environ | {"UNBROKEN_SECRET": secret, "OMP_NUM_THREADS": "1"}
            started.append(psutil.Popen(command, env=environment, stdout=output, stderr=output))
        started[-1].log = log.read_text
        return started[-1]

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def says(process, text):
    until(lambda: text in process.log(), 120, process.log)
    return process


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_too_few_nodes_never_wait_on_a_run_that_has_ended(shop, node):
    run = shop.run().train(stop_at=2)
    lone = says(node(), "1 of the 2 needed")
    (run.folder / "stop").touch()
    assert lone.wait(120) == 0
    assert says(node(), "The run is paused. It goes on if").wait(120) == 0
    (run.folder / "abort").touch()
    election = Election.of(run.config(), NodeRange(2, 2), SECRET)
    election.folder.remove()
    assert node().wait(120) == 0
    assert run.json("train_results.json")["aborted_at"] == 2
    assert says(node(), "The run is aborted").wait(120) == 0

    election.renew(election.latest().model_copy(update={"state": "running", "message": ""}))  # its last write is lost
    assert says(node(), "is now the controller").wait(120) == 0
    (run.folder / "abort").unlink()
    says(node(), "The run is aborted. It goes on if enough nodes come")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_lone_stranger_that_came_first_gives_way(shop, node):
    stranger = says(node(secret="the secret of another run"), "is now the controller")
    own = [node("train.max_steps=100000") for _ in range(2)]
    assert stranger.wait(200) == 2
    assert "is refused, because it differs in UNBROKEN_SECRET" in stranger.log()
    until(lambda: shop.run().events("ready"))
    (shop.run().folder / "stop").touch()
    assert [process.wait(120) for process in own] == [0, 0]


@pytest.mark.parametrize(("secret", "message"), [("", "is not set"), ("abc", "fewer than 16")])
def test_a_node_needs_a_secret(shop, monkeypatch, secret, message):
    monkeypatch.setenv("UNBROKEN_SECRET", secret)
    with pytest.raises(UserError, match=message):
        run_node(shop.run().config(), NodeOptions(NodeRange(1, 1)), Notices())
    assert not shop.run().folder.exists()


def test_a_controller_that_has_been_succeeded_cannot_renew_its_record(shop):
    election = Election.of(shop.run().config(), NodeRange(1, 2), SECRET)
    first = election.stand(None, "a", "127.0.0.1:1")
    assert election.stand(None, "late", "127.0.0.1:2") is None
    assert election.renew(first.model_copy(update={"has_run": True}))
    second = election.stand(election.latest(), "b", "127.0.0.1:3")
    assert not election.renew(first)
    assert (election.latest().node, second.has_run) == ("b", True)
