"""What an agent does for its ranks when they die, hang or are warned, through the real command."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.launch.test_command_line import ENDLESS, assert_gone, training
from tests.support.ranks import FORKS, TIMEOUT
from tests.support.runs import assert_identical
from tests.support.waiting import free_port, until
from unbroken.launch.rendezvous import world_here

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

EVERY_STEP = "checkpoint.snapshot_every_steps=1"
SPAWNING = """
import sys, torch, unbroken, unbroken.launch.agent
if __name__ == "__main__":
    unbroken.launch.agent.SECONDS_BEFORE_SPARES = 0
    sys.exit(unbroken.train(unbroken.load_config(sys.argv[1], sys.argv[2:]), nproc=2).exit_code)
"""
# The agent's clock jumps past the limit once a rank hangs.
HANGING = """
import pathlib, sys, time, unbroken
from unbroken.resilience.notices import Notices
from unbroken.training.step import TrainStep
hung = pathlib.Path(__file__).with_name("hung")
TrainStep.evaluate = lambda *_: (hung.touch(), time.sleep(600))
if __name__ == "__main__":
    pending = Notices.pending
    def later(self):
        self.job_started -= 600 * hung.exists()
        return pending(self)
    Notices.pending = later
    unbroken.train(unbroken.load_config(sys.argv[1], sys.argv[2:]), nproc=2)
"""


def ranks_after_some_steps(run, attempt=1):
    until(lambda: len(run.events("ready")) == attempt)
    step = run.dir.status().step
    until(lambda: run.dir.status().step >= step + 4)
    return [psutil.Process(pid) for _, pid in run.events("start")[-1]["processes"]]


def assert_as_if_unharmed(shop):
    settings = {"optimizer.schedule": "constant", "train.max_steps": shop.run().curve("step")[-1] + 2}
    assert_identical(shop.run(settings=settings).train("auto", 2), shop.run("clean", settings).train("auto", 2))


def test_a_killed_rank_costs_a_step_or_two_and_the_last_crash_is_saved_by_the_agent(shop):
    run = shop.run()
    with training(shop, "--nproc=2", EVERY_STEP, "resilience.max_restarts=1") as (launcher, _):
        ranks_after_some_steps(run)[0].kill()
        ranks = ranks_after_some_steps(run, 2)
        (restore,) = run.events("restore")
        assert restore["source"] == "memory"
        assert restore["lost_steps"] <= 2
        assert run.dir.status().snapshots

        ranks[1].suspend()
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(60) == 1
        assert "The ranks are stuck. A notice has come too" in launcher.stderr.read()
    assert run.events("save")[-1]["source"] == "memory"
    assert run.checkpoints()[-1] >= run.curve("step")[-1] - 2
    assert run.dir.status().state == "preempted"
    assert "SIGTERM. The ranks are stuck." in run.dir.status().reason
    assert_as_if_unharmed(shop)


def test_the_agent_saves_at_the_time_limit_when_a_rank_hangs_in_an_evaluation(shop):
    run, script = shop.run(), shop.folder / "script.py"
    script.write_text(HANGING)
    settings = [
        f"data.eval={shop.data('eval', shop.held_out)}",
        "eval.baseline=false",
        "resilience.time_limit_minutes=10",
    ]
    command = [sys.executable, script, shop.file, *ENDLESS, EVERY_STEP, *settings]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert "The ranks are stuck. A notice has come too" in ended.stderr
    assert run.checkpoints() == [3]  # the first epoch ends, and is evaluated, at step 4
    assert run.events("notice")[-1]["reasons"] == ["the time limit"]


def test_spawned_ranks_are_replaced_by_spares_and_a_killed_agent_leaves_no_memory(shop):
    run, script = shop.run(), shop.folder / "script.py"
    script.write_text(SPAWNING)
    with training(shop, command=[sys.executable, script, shop.file, *ENDLESS, EVERY_STEP]) as (launcher, _):
        ranks = ranks_after_some_steps(run)
        waiting = {child.pid for child in launcher.children()} - {rank.pid for rank in ranks}
        ranks[1].kill()
        assert {rank.pid for rank in ranks_after_some_steps(run, 2)} <= waiting
        slots = _snapshot_files(launcher.pid)
        assert len(slots) >= 4
        processes = launcher.children(recursive=True)
        launcher.kill()
        assert_gone(processes, 120)  # a spare learns of it once it has done its imports
    assert not slots & {inode for pid in psutil.pids() for inode in _snapshot_files(pid)}


def _snapshot_files(pid):
    """The nameless files that a process holds. One that none holds has been freed."""
    try:
        links = list(Path(f"/proc/{pid}/fd").iterdir())
        return {link.stat().st_ino for link in links if os.readlink(link).startswith("/memfd:unbroken")}
    except OSError:  # it has ended, or closed a file meanwhile
        return set()


def _listening_addresses():
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    port = free_port()
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with world_here(launched=True):
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    return {address.ip for address in listening}, port in {address.port for address in listening}


def test_ranks_that_meet_on_loopback_listen_only_there():
    with FORKS.Pool(1) as pool:
        assert pool.apply_async(_listening_addresses).get(TIMEOUT) == ({"127.0.0.1"}, True)
