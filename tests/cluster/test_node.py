"""`unbroken node` on machines in network namespaces, with the run on MinIO."""

import random
import shutil
import time

import pytest

from tests.cluster.conftest import ONLY_SNAPSHOTS
from tests.cluster.hosts import STORE, bridge, hosts_of
from tests.support.bucket import s3_server
from tests.support.runs import Workshop, assert_same_bits, assert_same_curve
from unbroken.launch.node.election import Election

pytestmark = pytest.mark.timeout(1500)

STEPS = 240
SAME_BITS = {"train.deterministic": True, "train.max_steps": STEPS}


@pytest.fixture(scope="module")
def minio(isolated, tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("MinIO is not on the PATH")
    with bridge(), s3_server(tmp_path_factory.mktemp("minio") / "objects", STORE) as server:
        yield server


class Job:
    """A run on two to four hosts, and what may befall it."""

    def __init__(self, hosts, run, store, rng):
        self.hosts, self.run, self.store, self.rng = hosts, run, store, rng

    def controller(self):
        return self.hosts.named(Election(self.run.dir.root / "nodes", "", {}).latest().node)

    def training(self):
        """The hosts of the last start, if they all live."""
        started = self.run.events("start")[-1:]
        hosts = [self.hosts.named(name) for start in started for name, _ in start["processes"]]
        return hosts if all(host.exit_code is None for host in hosts) else []

    def await_steps(self, starts=0):
        """Wait for a start after that many, and for two steps of a run on living hosts."""
        self.hosts.until(lambda: len(self.run.events("ready")) > starts and self.training())
        step = self.run.dir.status().step
        self.hosts.until(lambda: time.sleep(0.5) or self.run.dir.status().step >= step + 2)

    def survive(self, fault):
        starts = len(self.run.events("ready"))
        restarts = getattr(self, fault)() is not False
        while len(self.hosts.living()) < 2:
            self.hosts.start()
        self.await_steps(starts if restarts else 0)

    def kill_a_node(self):
        self.rng.choice([host for host in self.training() if host is not self.controller()]).kill()

    def kill_the_controller(self):
        controller = self.controller()
        controller.kill()
        self.hosts.until(lambda: self.controller() is not controller)

    def warn_a_node(self):
        host = self.rng.choice(self.training())
        host.warn()
        assert self.hosts.until(lambda: host.exit_code) == 75, self.hosts.logs()

    def kill_all(self):
        for host in self.hosts.living():
            host.kill()

    def add_nodes(self):
        newcomers = [self.hosts.start() for _ in range(4 - len(self.hosts.living()))]
        self.hosts.until(lambda: all("This is node" in host.log() for host in newcomers))
        return False  # they join only if that pays

    def cut_the_network(self):
        training = self.training()
        with self.hosts.partitioned(self.rng.sample(training, len(training) // 2)):
            time.sleep(self.rng.uniform(15, 35))

    def freeze_a_node(self):
        with self.rng.choice(self.training()).frozen():
            time.sleep(self.rng.uniform(15, 25))

    def stop_the_store(self):
        self.store.outage(self.rng.uniform(5, 15))
        return False

    def finish(self, shop):
        living = self.hosts.living()
        (shop.folder / "hurry").touch()
        self.hosts.until(lambda: not self.hosts.living(), 400)
        assert [host.exit_code for host in living] == [0] * len(living), self.hosts.logs()


FAULTS = ["kill_a_node", "kill_the_controller", "warn_a_node", "kill_all", "add_nodes", "cut_the_network"]
FAULTS += ["freeze_a_node", "stop_the_store"]


@pytest.fixture(scope="module")
def twin(isolated, tmp_path_factory, llama):
    shop = Workshop(tmp_path_factory.mktemp("twin"), llama)
    return shop.run(settings=SAME_BITS | {"optimizer.lr": 1e-3}).train("auto")


def overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def test_the_run_outlives_its_controller_and_a_partition_and_refuses_strangers(minio, shop, twin):
    run = shop.run(minio.url(), SAME_BITS)
    arguments = [shop.file, f"run_dir={run.folder}", *overrides(SAME_BITS), *ONLY_SNAPSHOTS, "--nodes=2-3"]
    with hosts_of(shop.folder, *arguments, "--port=7000") as hosts:
        job = Job(hosts, run, minio, random.Random(0))
        for _ in range(3):
            hosts.start()
        hosts.until(lambda: len(job.training()) == 3)
        job.await_steps()
        for host in hosts.all:
            assert {place.rpartition(":")[0] for place in host.listening()} <= {host.address, "127.0.0.1"}
        assert f"{job.controller().address}:7000" in job.controller().listening()

        strangers = {
            "UNBROKEN_SECRET": hosts.start(secret="the secret of another run"),
            "config's seed": hosts.start("seed=1"),
        }
        for difference, host in strangers.items():
            assert hosts.until(lambda host=host: host.exit_code) == 2
            assert difference in host.log()

        job.survive("kill_the_controller")
        restore = run.events("restore")[-1]
        assert restore["source"] != "storage"
        assert restore["lost_steps"] <= 2
        job.survive("cut_the_network")
        job.finish(shop)
    assert_same_bits(run, twin)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_the_run_ends_as_its_twin_whatever_befalls_its_nodes(minio, shop, twin, seed):
    rng = random.Random(seed)
    is_deterministic = seed % 2 == 0
    settings = SAME_BITS | {"train.deterministic": is_deterministic, "checkpoint.every_steps": 8}
    run = shop.run(minio.url(), settings)
    with hosts_of(shop.folder, shop.file, f"run_dir={run.folder}", *overrides(settings), "--nodes=2-4") as hosts:
        job = Job(hosts, run, minio, rng)
        job.survive("add_nodes")
        for fault in rng.sample(FAULTS, len(FAULTS)):
            print(fault, "at step", run.dir.status().step, flush=True)
            job.survive(fault)
        job.finish(shop)
    if is_deterministic:
        assert_same_bits(run, twin)
    else:
        assert_same_curve(run.lines(), twin.lines())
