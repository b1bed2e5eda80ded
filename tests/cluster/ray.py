"""A private Ray of two nodes. Each has its own process ids, so ending its first process ends all of it."""

import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.cluster.conftest import ROOT
from tests.support.waiting import until

HEAD, DASHBOARD = "10.77.0.1:6379", "http://127.0.0.1:8265"
# `ray start` finds its own address by looking up the route to a public one, and here there is none.
_START = """
import sys, ray._private.services as services, ray.scripts.scripts as scripts
services.node_ip_address_from_perspective = lambda *_, **__: {address!r}
services.get_node_ip_address = lambda *_, **__: {address!r}
sys.argv[0] = "ray"
scripts.main()
"""


class Ray:
    def __init__(self, folder):
        self.folder, self.nodes = folder, {}
        # What each node writes here, the others do not see.
        self.private = folder / "private"
        self.private.mkdir()
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_worker_niceness": "0",
        }

    def start_node(self, number):
        address = f"10.77.0.{number}"
        role = ["--head", "--dashboard-host=127.0.0.1"] if number == 1 else [f"--address={HEAD}"]
        ports = [f"--min-worker-port={number}1000", f"--max-worker-port={number}1999"]
        options = [f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000", "--block"]
        mounts = [self.private] if number == 1 else [self.private, self.folder / "ray/session_latest/runtime_resources"]
        own_disk = ["sh", "-c", "".join(f"mount -t tmpfs own {path} && " for path in mounts) + '"$@"; exit', "sh"]
        command = [sys.executable, "-c", _START.format(address=address), "start", *role, *ports, *options]
        log = self.folder / f"node-{number}.log"
        with log.open("w") as output:
            self.nodes[number] = psutil.Popen(
                ["unshare", "--pid", "--mount-proc", "--fork", "--kill-child", *own_disk, *command],
                env=self.environment | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
            )
        until(lambda: "Ray runtime started" in log.read_text(), 90, log.read_text)

    def kill_node(self, number):
        node = self.nodes.pop(number)
        inside = node.children(recursive=True)
        node.kill()
        node.wait()
        until(lambda: not any(_lives(process) for process in inside))

    def workers(self, number):
        return [p for p in self.nodes[number].children(recursive=True) if _lives(p) and "RayTrainWorker" in _title(p)]

    def agent(self, number):
        (host,) = [p for p in self.nodes[number].children(recursive=True) if _title(p).startswith("ray::agent")]
        (agent,) = [child for child in host.children() if "spawn_main" in _title(child)]
        return agent

    def ranks(self, number):
        return [child for child in self.agent(number).children() if "spawn_main" in _title(child)]

    def call(self, *arguments):
        result = subprocess.run(
            ["ray", *map(str, arguments)], env=self.environment, cwd=ROOT, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def drain(self, number, seconds):
        """As a cloud does: a notice, and the node is gone at the deadline."""
        filters = ["--filter", f"node_ip=10.77.0.{number}", "--filter", "state=ALIVE"]
        node = re.search(
            r"[0-9a-f]{56}", self.call("list", "nodes", f"--address={DASHBOARD}", "--format=json", *filters)
        )[0]
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
        self.call(
            "drain-node", f"--address={HEAD}", f"--node-id={node}", *reason, f"--deadline-remaining-seconds={seconds}"
        )
        time.sleep(seconds)
        self.kill_node(number)

    def submit(self, *arguments, entry=("unbroken", "ray")):
        name = uuid.uuid4().hex[:8]
        options = [f"--address={DASHBOARD}", f"--submission-id={name}", "--no-wait"]
        where = ["--working-dir", ".", "--runtime-env", "launchers/runtime_env.yaml"]
        self.call("job", "submit", *options, *where, "--", *entry, *arguments)
        return Job(self, name)


class Job:
    def __init__(self, ray, name):
        self._ray, self._name = ray, name

    def log(self):
        file = self._ray.folder / f"ray/session_latest/logs/job-driver-{self._name}.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def until(self, condition):
        return until(condition, 240, lambda: self.log()[-8000:])

    def stop(self):
        self._ray.call("job", "stop", f"--address={DASHBOARD}", self._name)

    def end(self):
        """Ray's last word on it."""
        answer = subprocess.run(
            ["ray", "job", "logs", "--follow", f"--address={DASHBOARD}", self._name],
            env=self._ray.environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        return re.findall(rf"Job '{self._name}' (succeeded|failed|was stopped)", answer.stdout + answer.stderr)[-1]


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def _title(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


@contextmanager
def ray_cluster():
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:  # short, since it holds sockets
        ray = Ray(Path(folder))
        try:
            ray.start_node(1)
            ray.start_node(2)
            yield ray
        finally:
            for number in sorted(ray.nodes, reverse=True):
                ray.kill_node(number)
