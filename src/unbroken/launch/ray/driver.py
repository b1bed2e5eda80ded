"""Runs a config on Ray Train's `TorchTrainer`.

Ray Train restarts the workers after a drain. Other restarts are made from here, because its budget never refills, and
so is growing, because it would kill the workers without letting them save.
"""

import math
import os
import re
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import Future, wait
from dataclasses import dataclass

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer

from unbroken.config import Config
from unbroken.errors import RankError, Unfit, UserError
from unbroken.launch.ray.cluster import node_name
from unbroken.launch.ray.mailbox import open_mailbox
from unbroken.launch.ray.node_agent import NodeAgents
from unbroken.launch.ray.worker import Assignment, work
from unbroken.launch.restarts import restarting
from unbroken.launch.suspects import Crash, FailedCheck, NodeLost, Suspects, name_left_out
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import warn

# Ray Train looks for new nodes every 20 seconds.
_SECONDS_UNTIL_TRAIN_KNOWS = 25
_SECONDS_BEFORE_ANOTHER_TRY = 1800


def worker_range(count: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", count)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise UserError(f"--workers: got {count!r}, but it should be a number, or MIN:MAX such as 8:32.")
    return int(match[1]), int(match[2] or match[1])


@dataclass(frozen=True)
class WorkerRange:
    """How many ranks to run and what each needs. They grow once there has been room for `grow_after` seconds."""

    least: int
    most: int
    gpu: bool
    cpus: float
    grow_after: float

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpu else {})

    def room(self) -> int:
        """How many more would fit, if what is free lay well."""
        free = ray.available_resources()
        return min(int(free.get(name, 0) / amount) for name, amount in self.resources.items())

    def capacity(self, left_out: set[str]) -> int:
        """How many fit on the live nodes other than these, if nothing else runs there."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in left_out]
        return sum(min(int(node.get(name, 0) / amount) for name, amount in self.resources.items()) for node in nodes)


class Driver:
    def __init__(self, config: Config, workers: WorkerRange, notices: Notices) -> None:
        self._config = config
        self._workers = workers
        self._notices = notices
        self._name = f"unbroken-{uuid.uuid4().hex[:8]}"
        self._mailbox = open_mailbox()
        self._suspects = Suspects()
        self._left_out: set[str] = set()
        self._growing = False
        self._room_since = math.inf
        self._last_try: tuple[int, int] | None = None

    def run(self) -> Outcome:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # relative paths mean the same to the workers as to the driver
        if ray.get_runtime_context().runtime_env and "RAY_JOB_STOP_WAIT_TIME_S" not in os.environ:
            warn("`ray job stop` will leave only 3 s to save. Raise RAY_JOB_STOP_WAIT_TIME_S in the runtime env.")
        return restarting(self._run_and_grow, self._config, self._notices, self._save_snapshot)

    def _save_snapshot(self) -> int | None:
        from unbroken.runs.agent_save import save_snapshot

        agents = NodeAgents(ray.get(self._mailbox.agents.remote()))
        return save_snapshot(self._config.run_dir, agents, (self._name, sys.maxsize))

    def _most(self) -> int:
        """Ray Train counts the room on a node that is left out, and would wait for workers there."""
        if not self._left_out:
            return self._workers.most
        return max(self._workers.least, min(self._workers.most, self._workers.capacity(self._left_out)))

    def _failure(self, failures: dict[int, Exception]) -> RankError:
        """Word the workers' failures, and leave out the node that is behind them if that is due."""
        causes = "; ".join(f"rank {rank}: {_cause(why)}" for rank, why in sorted(failures.items())[:2])
        message = f"The workers failed ({causes})."
        nodes: dict[int, str] = ray.get(self._mailbox.nodes.remote())
        if not set(nodes.values()) <= {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
            return NodeLost(message)
        unfit = [rank for rank, why in failures.items() if isinstance(why, Unfit)]
        # A worker that has died leaves Ray's own error, and its peers that of a broken connection.
        died = [rank for rank, why in failures.items() if type(why).__module__.startswith("ray.")]
        error = FailedCheck(message) if unfit else Crash(message)
        behind = {nodes[rank] for rank in unfit or died or failures if rank in nodes}
        if len(behind) == 1:
            node = behind.pop()
            can_be_spared = self._workers.capacity(self._left_out | {node}) >= self._workers.least
            if reason := self._suspects.reason_to_leave_out(node, error, time.monotonic(), can_be_spared):
                self._left_out.add(node)
                name_left_out(self._config.run_dir, node_name(node), reason)
        return error

    def _run_and_grow(self) -> Outcome:
        while (outcome := self._fit()) is Outcome.INTERRUPTED and self._growing and not self._notices.pending():
            self._notices.attempt_started = time.time()
        return outcome

    def _fit(self) -> Outcome:
        """Run the trainer on another thread, so that this one can take signals."""
        self._growing = False
        self._room_since = math.inf
        ray.get(self._mailbox.reset.remote())
        result: Future[Outcome] = Future()
        threading.Thread(target=self._train, args=(result,), name="fit", daemon=True).start()
        while wait([result], 0.2).not_done:
            running = ray.get(self._mailbox.workers.remote())
            if self._notices.pending():
                if not running:
                    return Outcome.INTERRUPTED
                self._mailbox.ask_to_leave.remote(self._notices.received[0])
                self._mailbox.end_stuck_workers.remote()
            elif not self._growing and self._may_grow(running):
                self._growing = True
                self._mailbox.ask_to_leave.remote("room for more workers")
        return result.result()

    def _may_grow(self, running: int) -> bool:
        room = self._workers.room() if 0 < running < self._most() else 0
        self._room_since = min(self._room_since, time.monotonic()) if room else math.inf
        # Free resources may be of no use: split between nodes, or on one that is draining. Only a try shows it.
        needed = _SECONDS_BEFORE_ANOTHER_TRY if (running, room) == self._last_try else _SECONDS_UNTIL_TRAIN_KNOWS
        if time.monotonic() - self._room_since < max(needed, self._workers.grow_after):
            return False
        self._last_try = (running, room)
        return True

    def _train(self, result: Future[Outcome]) -> None:
        workers = self._workers
        notices = self._notices
        try:
            most = self._most()
            selector = {"ray.io/node-id": f"!in({','.join(self._left_out)})"} if self._left_out else None
            times = notices.job_started, notices.attempt_started
            assignment = Assignment(self._config, self._name, self._mailbox, os.getcwd(), *times)
            with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:  # Ray Train is given no checkpoints
                trainer = TorchTrainer(
                    lambda: work(assignment),
                    torch_config=TorchConfig(backend="gloo"),
                    scaling_config=ScalingConfig(
                        num_workers=(workers.least, most) if workers.least < most else most,
                        label_selector=selector,
                        use_gpu=workers.gpu,
                        resources_per_worker=workers.resources,
                        elastic_resize_monitor_interval_s=math.inf,
                    ),
                    run_config=RunConfig(
                        self._name,
                        scratch,
                        failure_config=FailureConfig(max_failures=0),
                        # Ray leaves a node's GPUs in sight of workers that have not reserved any.
                        worker_runtime_env=None if workers.gpu else {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}},
                    ),
                )
                answer = trainer.fit().return_value
        except WorkerGroupError as error:
            answer = self._failure(error.worker_failures)
        except Exception as error:
            answer = error
        result.set_exception(answer) if isinstance(answer, Exception) else result.set_result(answer)


def _cause(error: Exception) -> str:
    """Return a failure's cause in a few words. Ray has printed the whole traceback."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:160]
