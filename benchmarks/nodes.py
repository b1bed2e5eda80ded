"""What `unbroken node` loses with a machine, and how it scales. Run it with `make nodes ARGS=losses`, or `scale`.

`losses`: three hosts in network namespaces train a tiny sharded model on MinIO, with the default snapshots. Each step
waits for a second, as for a GPU. Every two minutes a host loses its power and a new one boots; every other time it is
the controller. `scale`: 64 real nodes on loopback, whose agents only pretend to run ranks.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

NODES = 64
SECONDS_BETWEEN_LOSSES = 120
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /")


def losses(folder: Path, store, count: int) -> None:
    from measure import table

    from tests.cluster.hosts import hosts_of
    from tests.cluster.test_node import Job
    from tests.support import tiny
    from tests.support.runs import Workshop

    shop = Workshop(folder, tiny.save_model("llama", folder / "llama"))
    run = shop.run(store.url())
    settings = [f"run_dir={run.folder}", "train.max_steps=100000", "engine.shard_size=null"]
    settings += ["objective.name=tests.cluster.paced:Paced", f"objective.signs={folder}"]
    rows = []
    with hosts_of(folder, shop.file, *settings, "--nodes=2-3") as hosts:
        job = Job(hosts, run, store, None)
        for _ in range(3):
            hosts.start()
        hosts.until(lambda: len(job.training()) == 3)
        job.await_steps()
        began, first_step = time.time(), run.dir.status().step
        for number in range(count):
            time.sleep(max(0, began + (number + 0.5) * SECONDS_BETWEEN_LOSSES - time.time()))
            controller = job.controller()
            victim = controller if number % 2 == 0 else next(host for host in job.training() if host is not controller)
            killed = time.time()
            victim.kill()
            hosts.until(lambda killed=killed: time.sleep(0.5) or run.events("ready")[-1]["time"] > killed)
            ready, restore = run.events("ready")[-1], run.events("restore")[-1]
            # A replacement takes a while to boot, and here it would take the cores that the others need.
            hosts.start()
            job.await_steps()
            first = next(line["step_seconds"] for line in run.lines() if line["step"] == restore["step"] + 1)
            name = "The controller" if victim is controller else "Another node"
            rows.append([name, restore["source"], f"{restore['seconds']:.1f}", f"{ready['time'] + first - killed:.1f}"])
            print(*rows[-1], flush=True)
        time.sleep(max(0, began + count * SECONDS_BETWEEN_LOSSES - time.time()))
        lines = [line for line in run.lines() if line["step"] > first_step]
        goodput = sum(line["step_seconds"] for line in lines) / (time.time() - began)
        ranks = [event["ranks"] for event in run.events("start")]
    table(["Lost", "Restored from", "Seconds of steps lost", "Seconds to the next step"], rows)
    print(f"\nGoodput: {goodput:.1%}. Ranks of each start: {ranks}")


class PretendingAgent:
    def __init__(self, *_) -> None:
        self.memory = SimpleNamespace(held=list)

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        pass

    def run(self, notices, environments, each_tick, meanwhile=None):
        print(f"pretending {environments[0]['WORLD_SIZE']}", flush=True)  # in one write, among all the nodes'
        with meanwhile or nullcontext():
            while True:
                each_tick()
                time.sleep(0.1)


def pretending_nodes(run_dir: str) -> None:
    """Fork the nodes from one process, which has imported what they need."""
    import s3fs  # noqa: F401

    from unbroken import load_config
    from unbroken.launch.fixed_nodes import NodeRange
    from unbroken.launch.node.command import NodeOptions, run_node
    from unbroken.resilience.notices import Notices

    sys.modules["unbroken.launch.agent"] = SimpleNamespace(Agent=PretendingAgent)
    config = load_config({"run_dir": run_dir, "model": {"path": "none"}, "data": {"train": "none.jsonl"}})
    for number in range(NODES):
        if not os.fork():
            print("node " + json.dumps([f"127.0.0.{number + 2}", os.getpid()]), flush=True)
            options = NodeOptions(NodeRange(NODES - 1, NODES), f"127.0.0.{number + 2}", 1)
            os._exit(run_node(config, options, Notices().listen()))
        time.sleep(0.7)  # each machine would have cores of its own to start on
    time.sleep(3600)


def scale(folder: Path, store) -> None:
    import psutil
    from measure import table

    from tests.support.waiting import until
    from unbroken.launch.node.election import Election
    from unbroken.storage import Location

    requests = []
    store.on_request = lambda data: _REQUEST.match(data) and requests.append(time.time())
    url, log = store.url(), folder / "nodes.log"
    with log.open("w") as output:
        environment = os.environ | {"UNBROKEN_SECRET": "the secret of a benchmark"}
        subprocess.Popen([sys.executable, __file__, "pretend", url], stdout=output, stderr=output, env=environment)

    def await_start(ranks: int, earlier: int = 0) -> None:
        until(lambda: log.read_text().count(f"pretending {ranks}") >= earlier + ranks, 300, log.read_text)

    def rate(since: float) -> str:
        return f"{sum(moment > since for moment in requests) / (time.time() - since):.1f}"

    until(lambda: log.read_text().count("This is node") == NODES, 300, log.read_text)
    until(lambda: "pretending" in log.read_text(), 300, log.read_text)
    time.sleep(10)
    pids = dict(map(json.loads, re.findall(r"node (\[.*?\])", log.read_text())))
    record = Election(Location.of(url) / "nodes", "", {}).latest()
    controller = psutil.Process(pids[record.address.partition(":")[0]])
    controller.cpu_percent()
    began = time.time()
    time.sleep(30)
    rows = [["Training", "", rate(began), f"{controller.cpu_percent():.0f}%"]]
    earlier = log.read_text().count(f"pretending {NODES - 1}")
    began = time.time()
    controller.kill()
    await_start(NODES - 1, earlier)
    rows.append(["The controller is replaced", f"{time.time() - began:.1f}", rate(began), ""])
    table([f"{NODES} nodes", "Seconds", "The store's requests a second", "The controller's share of a core"], rows)
    print(f"\nControllers: {log.read_text().count('is now the controller')}")


def main() -> None:
    from tests.cluster.conftest import isolate
    from tests.cluster.hosts import STORE, bridge
    from tests.support.bucket import s3_server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["losses", "scale"])
    parser.add_argument("--losses", type=int, default=4)
    arguments = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as name, bridge(), s3_server(Path(name) / "objects", STORE) as store:
        if arguments.what == "losses":
            losses(Path(name), store, arguments.losses)
        else:
            scale(Path(name), store)


if __name__ == "__main__":
    if sys.argv[1:2] == ["pretend"]:
        pretending_nodes(sys.argv[2])
    else:
        main()
