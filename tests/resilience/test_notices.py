"""Time limits, control files, and the clouds' notices against a mock on the loopback address."""

import json
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.faults import before
from tests.support.runs import assert_identical
from unbroken import Outcome, clock
from unbroken.resilience import clouds
from unbroken.resilience.clouds import CloudWatcher
from unbroken.resilience.notices import Notices
from unbroken.runs.control import Control
from unbroken.storage import Location
from unbroken.training.step import TrainStep


class Metadata(BaseHTTPRequestHandler):
    """All three services, each refusing a request that lacks its header."""

    def do_PUT(self):
        valid = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
        self.answer(200 if valid else 400, self.server.token)

    def do_GET(self):
        doomed, (path, _, query) = self.server.doomed, self.path.partition("?")
        if path == "/latest/meta-data/spot/instance-action":
            code = 401 if self.headers["X-aws-ec2-metadata-token"] != self.server.token else 200 if doomed else 404
            self.answer(code, json.dumps({"action": "terminate", "time": "2030-01-01T08:22:00Z"}))
        elif path == "/computeMetadata/v1/instance/preempted" and self.headers["Metadata-Flavor"] == "Google":
            self.answer(200, "TRUE" if doomed else "FALSE")
        elif path.endswith("/rebalance"):
            self.answer(404, "")
        elif path.endswith("/maintenance-event"):
            self.answer(200, "NONE")
        elif self.headers["Metadata"] != "true" or "api-version=" not in query:
            self.answer(400, "")
        elif path == "/metadata/instance/compute/name":
            self.answer(200, "vm_1")
        elif path == "/metadata/scheduledevents":
            listed = [("Preempt", "vm_10"), ("Freeze", "vm_1"), *[("Preempt", "vm_1")] * doomed]
            events = [{"EventId": f"E{n}", "EventType": kind, "Resources": [vm]} for n, (kind, vm) in enumerate(listed)]
            self.answer(200, json.dumps({"DocumentIncarnation": 1, "Events": events}))

    def answer(self, code, text):
        self.send_response(500 if self.server.broken else code)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def metadata():
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.doomed, server.broken, server.token = False, False, "first"
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("cloud", "notice"), [("aws", "terminate at 2030-01-01T08:22:00Z"), ("gcp", "preempted"), ("azure", "Preempt E2")]
)
def test_a_clouds_notice_is_passed_on_once_through_outages_and_expired_tokens(metadata, cloud, notice):
    warnings = []
    watcher = CloudWatcher(cloud, metadata.address, warnings.append)
    for metadata.broken in (False, True, False):
        watcher.poll()
    assert warnings == []
    metadata.doomed, metadata.token = True, "second"
    for _ in range(3):
        watcher.poll()
    assert warnings == [f"{cloud}: {notice}"]


def _poll_during_step_3(world):
    def start_polling(poll, seconds, name):
        before(TrainStep, "step", lambda self, batches, step, *rest: step == 3 and poll())
        return threading.Lock()

    clouds.repeating = start_polling


def test_a_clouds_notice_commits_and_training_goes_on(shop, metadata):
    metadata.doomed = True
    run = shop.run(settings={"resilience": {"cloud": "gcp", "cloud_address": metadata.address}})
    assert run.train(ranks=2, patch=_poll_during_step_3).outcome is Outcome.FINISHED
    assert run.checkpoints() == [3, 6]
    assert [event["reasons"] for event in run.lines("events.jsonl") if event["event"] == "notice"] == [
        ["gcp: preempted"]
    ]


def test_the_time_limit_leaves_room_for_a_step_and_a_save():
    notices = Notices(job_started=clock.now() - 100)
    notices.time_limit, notices.reserve = 160, 50
    assert not notices.pending()
    notices.reserve = 70
    assert notices.pending()


def _steps_of_a_minute(world):
    real, lost = (clock.now, time.perf_counter), []
    clock.now, time.perf_counter = (lambda now=now: now() + 60 * len(lost) for now in real)
    before(TrainStep, "step", lambda *_: lost.append(1))


def test_a_run_saves_and_leaves_before_its_time_limit(shop):
    run = shop.run(settings={"resilience.time_limit_minutes": 5.5}).train(ranks=2, patch=_steps_of_a_minute)
    assert (run.outcome, run.checkpoints()) == (Outcome.INTERRUPTED, [4])


def _touch(folder, names, world):
    before(TrainStep, "step", lambda self, batches, step, *rest: step in names and (folder / names[step]).touch())


@pytest.mark.slow
def test_files_in_the_run_directory_save_pause_and_abort(shop):
    run = shop.run(settings={"data.eval": shop.data("eval", shop.held_out), "eval.every_epoch": False})
    touch = partial(_touch, run.folder, {1: "save_now", 2: "stop", 4: "abort"})
    assert (run.train(ranks=2, patch=touch).outcome, run.checkpoints()) == (Outcome.PAUSED, [1, 2])
    for _ in range(2):  # an aborted run stays finished
        assert (run.train(ranks=2, patch=touch).outcome, run.checkpoints()) == (Outcome.ABORTED, [1, 2, 4])
        assert run.json("train_results.json")["aborted_at"] == run.json("eval_results.json")["step"] == 4
        assert (run.folder / "export/config.json").exists()
    (run.folder / "abort").unlink()
    assert_identical(run.train(ranks=2), shop.run("clean").train(ranks=2))


def test_an_abort_is_not_reported_as_done_by_a_job_that_died(shop):
    control = Control(Location.of(shop.run().train(stop_at=2).folder))
    assert not control.ask("abort")
    assert not control.wait("abort")
