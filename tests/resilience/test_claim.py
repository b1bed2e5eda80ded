import json
import os
import signal
import subprocess
import threading
import time
from functools import partial

import pytest

from tests.support.faults import before
from tests.support.runs import assert_identical
from unbroken import UserError
from unbroken.runs import claim as claims
from unbroken.runs.claim import owning, recent_owner
from unbroken.storage import Location
from unbroken.training.attempt import Attempt
from unbroken.training.step import Stepper


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(claims, "SECONDS_BETWEEN_BEATS", 0.02)
    monkeypatch.setattr(claims, "LEASE_SECONDS", 1.0)


def test_a_live_claim_holds_and_a_released_one_does_not(tmp_path):
    run = Location.of(tmp_path)
    with owning(run, "first") as first:
        with pytest.raises(UserError, match=f"live job .process {os.getpid()}"), owning(run, "second"):
            pass
        first.check()
    with owning(run, "second"), pytest.raises(UserError, match="taken over"):
        first.check()


def test_a_claim_from_a_lost_machine_expires(tmp_path):
    (tmp_path / "claims").mkdir()
    lost = {"host": "gone", "pid": 1, "machine": "another", "time": time.time() + 1e6, "released": False}
    (tmp_path / "claims/00000007-lost.json").write_text(json.dumps(lost))
    with owning(Location.of(tmp_path), "next") as claim:
        assert claim.file.name == "00000008-next.json"


def test_a_killed_owner_is_dead_before_its_parent_has_collected_it(tmp_path):
    run = Location.of(tmp_path)
    with subprocess.Popen(["sleep", "60"]) as owner:
        with owning(run, "first") as claim:
            record = claim.file.read_json()
        claim.file.write_json(record | {"pid": owner.pid})
        assert recent_owner(run)
        owner.kill()
        os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
        assert not recent_owner(run)


def test_of_jobs_that_start_together_at_most_one_may_commit(tmp_path):
    for round_number in range(10):
        run, gate, owners = Location.of(tmp_path / str(round_number)), threading.Barrier(4), []

        def contend(name, run=run, gate=gate, owners=owners):
            gate.wait()
            try:
                with owning(run, name) as claim:
                    owners.append(claim.holds())
                    gate.wait()
            except UserError:
                gate.wait()

        threads = [threading.Thread(target=contend, args=(name,)) for name in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sum(owners) <= 1


def _freeze(moment, pid_file, world):
    """Stop this process, as losing its node would: before step 3, or between step 4's last check and its manifest."""

    def stop():
        while not (pid_file.parent / "run/checkpoints/step-00000002/manifest.json").exists():
            time.sleep(0.01)
        pid_file.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    if moment == "step":
        before(Stepper, "step", lambda self, batches, step, *rest: step == 3 and stop())
        return
    may_commit = Attempt._may_commit

    def checked_then_frozen(self):
        may_commit(self)
        if list(pid_file.parent.glob("run/checkpoints/step-00000004/.manifest*")):
            stop()

    Attempt._may_commit = checked_then_frozen


@pytest.mark.parametrize("moment", ["step", "commit"])
def test_a_stale_job_that_wakes_after_a_takeover_damages_nothing(shop, moment):
    settings, pid_file = {"checkpoint.every_steps": 2, "checkpoint.retry_seconds": 0.01}, shop.folder / "pid"
    errors = []

    def stale_job():
        with pytest.raises(UserError) as caught:
            shop.run(settings=settings).train(patch=partial(_freeze, moment, pid_file))
        errors.append(str(caught.value))

    stale = threading.Thread(target=stale_job)
    stale.start()
    while not (pid_file.exists() and pid_file.read_text()):
        assert stale.is_alive()
        time.sleep(0.05)
    run = shop.run(settings=settings).train(changes={"optimizer.lr": 1e-2})
    files = [*run.folder.glob("checkpoints/*/*"), *run.folder.glob("export/*"), run.folder / "metrics.jsonl"]
    contents = [file.read_bytes() for file in files]
    os.kill(int(pid_file.read_text()), signal.SIGCONT)
    stale.join()
    assert "Another job has taken over" in errors[0]
    assert [file.read_bytes() for file in files] == contents
    assert_identical(run.train(), shop.run("clean").train(stop_at=2).train(changes={"optimizer.lr": 1e-2}))


def test_a_requeued_job_takes_over_from_its_earlier_self_but_from_no_other_job(tmp_path):
    run = Location.of(tmp_path)
    with owning(run, "stale", job=("cluster:7", 1)) as stale:
        for job in (("cluster:7", 1), ("cluster:8", 2)):
            with pytest.raises(UserError, match="live job"), owning(run, "other", job=job):
                pass
        with owning(run, "next", job=("cluster:7", 2)):
            assert not stale.holds()
