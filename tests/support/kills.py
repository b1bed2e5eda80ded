"""Runs a job under its real launcher and agents, and sends SIGKILLs at chosen moments.

The processes are forked from the server that has done the imports. A rank that enters the phase of the next kill
starts a timer, and strikes when that runs out or the phase ends, so that every kill lands inside its phase.
"""

import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from functools import wraps
from multiprocessing import connection, get_context
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tests.support.faults import before
from tests.support.ranks import FORKS
from tests.support.waiting import until
from unbroken import Outcome, RunFailed
from unbroken.checkpoint import saver
from unbroken.checkpoint.snapshotter import Snapshotter
from unbroken.exporting import publish
from unbroken.launch import entry, remote_agent
from unbroken.launch.fixed_nodes import FixedNodes, NodeRange, TooFewNodes
from unbroken.launch.node import command
from unbroken.processes import die_with
from unbroken.resilience.notices import Notices
from unbroken.training.step import TrainStep
from unbroken.training.trainer import Trainer

# A rank, the agent of its node, or every process of its node at once. On one node, the agent is the launcher.
# A kill may also name the whole "job".
VICTIMS = ("rank", "agent", "node")
# The calls that make up each phase, and about the seconds that one takes for a tiny model.
PHASES = {
    "step": ([(TrainStep, "step")], 0.06),
    "snapshot": ([(Snapshotter, "_write")], 0.01),
    "save": ([(saver, "write_rank"), (saver, "commit")], 0.015),
    "evaluation": ([(TrainStep, "evaluate")], 0.02),
    "export": ([(publish, "export")], 0.1),
}
_TOO_FEW_NODES = 75


class Kill(NamedTuple):
    """A kill in the first such phase from `step` on. `moment` is how far into it, from 0 to 1."""

    victim: str
    phase: str
    step: int
    rank: int
    moment: float


class KilledJob:
    """A run that is started again, as a scheduler would, until it has finished.

    Args:
        launcher: "train" runs the ranks on one node. Under the others each rank is a node with its own agent: "batch"
            has a controller and a spare node, as a Slurm job does, and "node" replaces each `unbroken node` that dies.
    """

    def __init__(self, run, ranks, launcher="train", seconds=240):
        self.run = run
        self.ranks = ranks
        self._launcher = launcher
        self._seconds = seconds
        self.home = Path(f"{run.folder}-job")
        for name in ("kills", "temporary"):
            (self.home / name).mkdir(parents=True, exist_ok=True)

    def plan(self, kills):
        for number, kill in enumerate(kills):
            (self.home / f"kills/{number:04}").write_bytes(pickle.dumps(kill))
        return self

    def kills_left(self):
        return [pickle.loads(file.read_bytes()) for file in sorted(self.home.glob("kills/*"))]

    def finish(self):
        while not self.start():
            continue
        return self

    def start(self):
        """Run the launcher once, and return whether the run has finished. It must leave nothing behind."""
        planned = len(self.kills_left())
        launcher = FORKS.Process(target=_launch, args=(self.home, self.run.config(), self.ranks, self._launcher))
        launcher.start()
        launcher.join(self._seconds)
        code = launcher.exitcode
        launcher.kill()
        until(lambda: not self.processes(), 20, lambda: f"left behind: {self.processes()}")
        assert not list(self.home.glob("temporary/unbroken*"))
        was_struck = code in (-signal.SIGKILL, _TOO_FEW_NODES) and len(self.kills_left()) < planned
        assert code == 0 or was_struck, f"exit code {code}\n{(self.home / 'log').read_text()[-6000:]}"
        return code == 0

    def processes(self):
        """The job's, which all have its working directory."""
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.home)]


def _launch(home, config, ranks, launcher):
    os.chdir(home)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_kills")
    tempfile.tempdir = str(home / "temporary")
    torch.set_num_threads(1)
    log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for console in (1, 2):
        os.dup2(log, console)
    for module in (entry, remote_agent, command):
        module.start_method = lambda: "fork"  # torch is imported, but has done nothing
    _Trap(home / "kills").set()
    try:
        outcome = {"train": _on_one_node, "batch": _in_a_batch_job, "node": _on_any_machines}[launcher](config, ranks)
    except TooFewNodes:
        os._exit(_TOO_FEW_NODES)
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(outcome is not Outcome.FINISHED)


def _on_one_node(config, ranks):
    return entry.start(config, ranks, Notices().listen(), supervised=True)


def _in_a_batch_job(config, ranks, spares=1):
    """What a batch script does, with forks in the place of srun. The agents leave when the launcher has gone."""
    notices = Notices().listen()
    fork = get_context("fork")
    addresses = fork.SimpleQueue()
    for task in range(ranks + spares):  # before the controller has any thread or socket
        fork.Process(target=_serve, args=(config, addresses, task)).start()
    job = (f"job-{os.getpid()}", 0)
    controller = FixedNodes(config, notices, NodeRange(ranks, ranks), (ranks + spares, 1), job)
    for _ in range(ranks + spares):
        addresses.put(controller.agents.environment)
    assert controller.assemble(lambda: False)
    return controller.run()


def _serve(config, addresses, task):
    os.environ.update(addresses.get())
    remote_agent.serve(config, Notices().listen(), f"node{task}", {"task": task, "local_rank": 0})


def _on_any_machines(config, ranks):
    """What a Kubernetes Job does: start nodes, and replace each one that is killed or has lost its agent."""
    os.environ["UNBROKEN_SECRET"] = "the secret of the tests"
    options = command.NodeOptions(NodeRange(ranks, ranks), address="127.0.0.1")
    nodes = []
    while True:
        while len(nodes) < ranks:
            nodes.append(get_context("fork").Process(target=_be_a_node, args=(config, options)))
            nodes[-1].start()
        connection.wait([node.sentinel for node in nodes])
        codes = {node.exitcode for node in nodes}
        if 0 in codes:
            for node in nodes:
                node.join(60)
                assert node.exitcode in (0, -signal.SIGKILL), f"a node has not ended with the run: {node.exitcode}"
            return Outcome.FINISHED
        assert codes <= {None, -signal.SIGKILL}, f"a node has failed: {codes}"
        nodes = [node for node in nodes if node.exitcode is None]


def _be_a_node(config, options):
    die_with(os.getppid())
    try:
        os._exit(command.run_node(config, options, Notices().listen()))
    except RunFailed as error:
        if "agent has died" not in str(error):
            raise
        os.kill(os.getpid(), signal.SIGKILL)


class _Trap:
    """Lies in wait in every rank. An attempt gets only the kill that was next when it began."""

    def __init__(self, folder):
        self._folder = folder
        self._launcher = psutil.Process()
        self._file = None
        self._kill = None
        self._loop = None
        self._striking = threading.Lock()

    def set(self):
        before(Trainer, "__init__", self._take_next)
        for phase, (calls, seconds) in PHASES.items():
            for owner, name in calls:
                setattr(owner, name, self._trapped(phase, seconds)(getattr(owner, name), name))

    def _take_next(self, loop, *_):
        self._loop = loop
        self._file = min(self._folder.iterdir(), default=None)
        self._kill = self._file and pickle.loads(self._file.read_bytes())

    def _trapped(self, phase, seconds):
        def trap(function, name):
            @wraps(function)
            def trapped(*arguments, **options):
                if not self._is_due(phase, name):
                    return function(*arguments, **options)
                with self._striking_within(self._kill.moment * seconds):
                    return function(*arguments, **options)

            return trapped

        return trap

    def _is_due(self, phase, name):
        kill = self._kill
        if not kill or kill.phase != phase or kill.rank != self._loop.world.rank:
            return False
        if name == "write_rank" and kill.rank == 0:  # it is struck as it commits, and the others as they write
            return False
        return self._loop.progress.step >= kill.step

    @contextmanager
    def _striking_within(self, seconds):
        threading.Timer(seconds, self._strike).start()
        yield
        self._strike()

    def _strike(self):
        self._striking.acquire()  # for good: whichever thread comes second waits for the end
        self._file.unlink()
        for victim in self._victims():
            with suppress(psutil.NoSuchProcess):
                if victim.pid != os.getpid():
                    victim.kill()
        if self._kill.victim != "agent":  # which must take its ranks with it
            os.kill(os.getpid(), signal.SIGKILL)

    def _victims(self):
        if self._kill.victim == "rank":
            return []
        above = psutil.Process().parents()
        if self._kill.victim == "agent":
            return above[:1]
        first = self._launcher
        if self._kill.victim == "node" and above[0] != self._launcher:
            first = above[above.index(self._launcher) - 1]
        return [first, *first.children(recursive=True)]
