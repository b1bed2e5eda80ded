import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import pytest

from tests.support.faults import before
from tests.support.runs import assert_identical
from tests.support.waiting import until
from unbroken import UserError
from unbroken.models.weights import write
from unbroken.runs import inputs
from unbroken.runs import lease as leases
from unbroken.runs.lease import owning, recent_owner
from unbroken.storage import Location
from unbroken.training.checkpoints import CheckpointManager
from unbroken.training.step import TrainStep


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(leases, "SECONDS_BETWEEN_BEATS", 0.02)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.0)


def test_a_live_lease_holds_and_a_released_one_does_not(tmp_path):
    run = Location.of(tmp_path)
    with owning(run, "first") as first:
        with pytest.raises(UserError, match=f"live job .process {os.getpid()}"), owning(run, "second"):
            pass
        first.check()
    with owning(run, "second"), pytest.raises(UserError, match="taken over"):
        first.check()


@pytest.mark.slow
def test_a_lease_from_a_lost_machine_expires(tmp_path):
    (tmp_path / "claims").mkdir()
    lost = {"host": "gone", "pid": 1, "machine": "another", "time": time.time() + 1e3, "released": False}
    (tmp_path / "claims/00000007-lost.json").write_text(json.dumps(lost))
    with owning(Location.of(tmp_path), "next") as lease:
        assert lease.file.name == "00000008-next.json"


def test_a_killed_owner_is_dead_before_its_parent_has_collected_it(tmp_path):
    run = Location.of(tmp_path)
    with subprocess.Popen(["sleep", "60"]) as owner:
        with owning(run, "first") as lease:
            record = lease.file.read_json()
        lease.file.write_json(record | {"pid": owner.pid})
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
                with owning(run, name) as lease:
                    owners.append(lease.holds())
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
    """Stop this process, as losing its node would: in a step, in the export, or after its last check before either
    a manifest or the export appears.
    """

    def stop():
        while not (pid_file.parent / "run/checkpoints/step-00000002/manifest.json").exists():
            time.sleep(0.01)
        pid_file.write_text(str(os.getpid()))
        signal.raise_signal(signal.SIGSTOP)  # on this thread, which would otherwise run on for a moment

    def checked_then_frozen(owner, method, is_the_moment):
        check = getattr(owner, method)

        @wraps(check)
        def frozen(self):
            check(self)
            if is_the_moment() and not pid_file.exists():
                stop()

        setattr(owner, method, frozen)

    run = pid_file.parent / "run"
    if moment == "step":
        before(TrainStep, "step", lambda self, batches, step, *rest: step == 3 and stop())
    elif moment == "commit":
        checked_then_frozen(
            CheckpointManager, "may_commit", lambda: list(run.glob("checkpoints/step-00000004/.manifest*"))
        )
    elif moment == "export":
        before(write, "write_tensors", lambda *_: stop())
    else:
        checked_then_frozen(leases.Lease, "check", lambda: list(run.glob(".export*/new/README.md")))


@pytest.mark.parametrize("moment", ["export", "publication"])
@pytest.mark.slow
def test_a_job_that_was_frozen_in_its_export_leaves_its_successors_alone(shop, moment):
    settings, pid_file = {"checkpoint.every_steps": 2, "optimizer.schedule": "constant"}, shop.folder / "pid"
    with ThreadPoolExecutor() as pool:
        stale = pool.submit(shop.run(settings=settings).train, patch=partial(_freeze, moment, pid_file))
        until(lambda: pid_file.exists() and pid_file.read_text())
        run = shop.run(settings=settings).train(changes={"train.max_steps": 8}, patch=_with_a_short_lease)
        contents = contents_of(run.folder)
        os.kill(int(pid_file.read_text()), signal.SIGCONT)
        with pytest.raises(UserError, match="Another job has taken over"):
            stale.result()
    assert contents_of(run.folder) == contents
    assert run.folder / "export/model.safetensors" in contents


def contents_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and "claims" not in file.parts}


def _with_a_short_lease(world):
    leases.LEASE_SECONDS = 1.5


def _wait_in(owner, method, folder, world):
    def wait(*_):
        (folder / "waiting").touch()
        until((folder / "go").exists)

    before(sys.modules[owner] if isinstance(owner, str) else owner, method, wait)


def test_a_second_job_is_refused_before_it_has_written_anything(shop):
    first_stage = shop.run("first stage").train(stop_at=2)
    run = shop.run(settings={"model.path": first_stage.folder})
    with ThreadPoolExecutor() as pool:
        live = pool.submit(run.train, patch=partial(_wait_in, TrainStep, "step", shop.folder))
        until((shop.folder / "waiting").exists)
        first_stage.train()
        contents = contents_of(run.folder)
        try:
            with pytest.raises(UserError, match="in use by a live job"):
                run.train()
            assert contents_of(run.folder) == contents
        finally:
            (shop.folder / "go").touch()
        live.result()


def test_no_other_job_can_save_while_a_slow_one_prepares(shop):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(shop.run().train, patch=partial(_wait_in, inputs.__name__, "prepare", shop.folder))
        until((shop.folder / "waiting").exists)
        try:
            with pytest.raises(UserError, match="in use by a live job"):
                shop.run().train(changes={"seed": 1}, stop_at=2)
        finally:
            (shop.folder / "go").touch()
        assert_identical(slow.result(), shop.run("clean").train())


def test_a_live_job_on_slow_storage_is_not_evicted(tmp_path, monkeypatch):
    """Every write takes longer than a lease."""
    run, write_json = Location.of(tmp_path), Location.write_json
    with owning(run, "first") as first:
        monkeypatch.setattr(Location, "write_json", lambda *arguments: time.sleep(1.5) or write_json(*arguments))
        time.sleep(0.1)
        with pytest.raises(UserError, match="live job"), owning(run, "second"):
            pass
        first.check()
        monkeypatch.undo()


@pytest.mark.parametrize(
    ("age", "is_stopped", "look", "lease"), [(1, False, 0, 6), (1, True, 0, 1), (500, False, 0, 1), (1, False, 14, 56)]
)
def test_a_lease_is_long_where_a_stall_could_pass_for_a_death(age, is_stopped, look, lease):
    assert leases.lease_seconds(age, is_stopped, look) == lease


def test_an_event_from_another_machine_goes_to_a_file_of_its_own(shop, monkeypatch):
    run = shop.run().train(stop_at=1)
    log = (run.folder / "events.jsonl").read_bytes()
    monkeypatch.setattr("socket.gethostname", lambda: "another node")
    assert run.dir.events.record(None, "hang", message="from afar")
    assert (run.folder / "events.jsonl").read_bytes() == log
    assert [event["message"] for event in run.events("hang")] == ["from afar"]


@pytest.mark.parametrize("moment", ["step", "commit"])
@pytest.mark.slow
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
    run = shop.run(settings=settings).train(changes={"optimizer.lr": 1e-2}, patch=_with_a_short_lease)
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
