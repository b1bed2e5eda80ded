"""Rules of the clouds' metadata services that their plain notices do not show, against a mock on loopback."""

import json
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from unbroken.resilience import clouds
from unbroken.resilience.clouds import CloudWatcher


class Service(BaseHTTPRequestHandler):
    """It answers each GET with what the test has put under its path, and a PUT only if it has a code for that."""

    def do_PUT(self):
        if code := self.server.answers.get("PUT"):
            self.send_error(code)
        else:
            self.server.closing.wait(30)

    def do_GET(self):
        code, text = self.server.answers.get(self.path.partition("?")[0], (404, ""))
        self.send_response(code)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.answers = {}
        server.closing = threading.Event()
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_container_that_no_aws_token_reaches_asks_without_one_and_says_when_that_is_refused(service, caplog):
    warnings = []
    watcher = CloudWatcher("aws", service.address, warnings.append)
    for answer in ((404, ""), (200, json.dumps({"action": "stop", "time": "noon"})), (401, "")):
        service.answers["/latest/meta-data/spot/instance-action"] = answer
        watcher.poll()
    assert warnings == ["aws: stop at noon"]
    assert "HttpPutResponseHopLimit" in caplog.text


@pytest.mark.parametrize("code", [403, 404, 405])
def test_an_aws_machine_without_tokens_hears_of_a_raised_risk(service, code):
    warnings = []
    service.answers["PUT"] = code
    service.answers["/latest/meta-data/events/recommendations/rebalance"] = (200, json.dumps({"noticeTime": "noon"}))
    CloudWatcher("aws", service.address, warnings.append).poll()
    assert warnings == ["aws: a raised risk of interruption since noon"]


def test_gcps_host_maintenance_is_passed_on_when_announced_and_again_when_near(service, monkeypatch):
    warnings = []
    watcher = CloudWatcher("gcp", service.address, warnings.append)
    service.answers["/computeMetadata/v1/instance/preempted"] = (200, "FALSE")
    counts = []
    for now, event in ((1, "NONE"), (2, "MIGRATE_ON_HOST_MAINTENANCE"), (3, None), (3000, None), (3500, None)):
        service.answers["/computeMetadata/v1/instance/maintenance-event"] = (
            200,
            event or "TERMINATE_ON_HOST_MAINTENANCE",
        )
        monkeypatch.setattr(clouds, "time", SimpleNamespace(monotonic=lambda now=now: now))
        watcher.poll()
        counts.append(len(warnings))
    assert counts == [0, 0, 1, 1, 2]


@pytest.mark.slow
def test_an_agent_hears_the_notice_for_its_ranks(service, shop):
    service.answers["/computeMetadata/v1/instance/preempted"] = (200, "TRUE")
    cloud = ["resilience.cloud=gcp", f"resilience.cloud_address={service.address}", "train.max_steps=40"]
    subprocess.run([sys.executable, "-m", "unbroken", "train", shop.file, *cloud], check=True, timeout=200)
    assert [event["reasons"] for event in shop.run().events("notice")] == [["gcp: preempted"]]


@pytest.mark.parametrize(
    ("seconds_ahead", "warnings_so_far"),
    [([30, 10, None], [1, 1, 1]), ([7 * 86400, 900, 100, None], [1, 1, 2, 2]), ([900, None], [1, 2])],
)
def test_an_azure_event_that_is_announced_early_is_passed_on_again_when_it_is_near(
    service, monkeypatch, seconds_ahead, warnings_so_far
):
    start = 2_000_000_000
    warnings = []
    watcher = CloudWatcher("azure", service.address, warnings.append)
    service.answers["/metadata/instance/compute/name"] = (200, "vm")
    counts = []
    for ahead in seconds_ahead:
        event = {"EventId": "E", "EventType": "Redeploy", "Resources": ["vm"], "NotBefore": ""}
        if ahead:
            event["NotBefore"] = formatdate(start, usegmt=True)
            monkeypatch.setattr(time, "time", lambda ahead=ahead: start - ahead)
        service.answers["/metadata/scheduledevents"] = (200, json.dumps({"Events": [event]}))
        watcher.poll()
        counts.append(len(warnings))
    assert counts == warnings_so_far
