"""Ranks on several nodes that torchrun or Kubeflow starts. torch's store listens on every address, so they run here."""

import os
import re
import signal
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from tests.support.runs import assert_identical
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.timeout(400)


@contextmanager
def running(*commands):
    """Start the commands. Neither they nor their ranks outlive the block."""
    processes = [psutil.Popen([*map(str, command)]) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    member.kill()


def has_sigterm_pending(pid):
    mask = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (signal.SIGTERM - 1) & 1


def test_torchrun_resumes_when_only_one_of_two_agents_counts_a_restart(shop, clean):
    counts = shop.folder / "counts"
    rank = f"echo $TORCHELASTIC_RESTART_COUNT >>{counts}; exec unbroken train {shop.file}"
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    agent += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--no-python", "sh", "-c", rank]
    run = shop.run()
    with running(agent, agent) as agents:
        until(run.dir.newest_step)
        (_, survivor), (_, victim) = run.events("start")[0]["processes"]
        # Under NCCL the survivor waits in a collective, so its agent sees a change of members and not a failure.
        os.kill(survivor, signal.SIGSTOP)
        os.kill(victim, signal.SIGKILL)
        until(lambda: has_sigterm_pending(survivor))
        os.kill(survivor, signal.SIGKILL)  # as its agent would after 30 seconds
        (shop.folder / "hurry").touch()
        assert [process.wait(150) for process in agents] == [0, 0]
    assert sorted(counts.read_text().split()) == ["0", "0", "0", "1"]
    assert_identical(run, clean)


class SpotService(BaseHTTPRequestHandler):
    """AWS's metadata service with no notice. Each watcher asks it for one token."""

    def do_PUT(self):
        self.server.watchers.append(self.client_address)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"token")

    def do_GET(self):
        self.send_error(404)


@pytest.fixture
def spot_service():
    with ThreadingHTTPServer(("127.0.0.1", 0), SpotService) as server:
        server.watchers = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_without_local_rank_each_host_has_one_rank_that_watches_for_notices(shop, spot_service):
    group = ["WORLD_SIZE=3", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    address = f"http://127.0.0.1:{spot_service.server_port}"
    arguments = ["train", shop.file, "train.max_steps=3", "resilience.cloud=aws", f"resilience.cloud_address={address}"]

    def pod(rank, host):
        program = f"import socket; socket.gethostname = lambda: {host!r}; from unbroken.cli import main; main()"
        return ["env", "--unset=LOCAL_RANK", f"RANK={rank}", *group, sys.executable, "-c", program, *arguments]

    with running(pod(0, "master"), pod(1, "worker"), pod(2, "worker")) as ranks:
        assert [process.wait(150) for process in ranks] == [0, 0, 0]
    assert len(spot_service.watchers) == 2
