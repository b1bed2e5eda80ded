"""Ray Train's `TorchTrainer` as the holder of the ranks' resources.

Ray Train restarts nothing here. Its budget never refills, and to grow it would not wait for a save.
"""

import math
import os
import re
import tempfile
import threading
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import ray
from ray.train import FailureConfig, PreemptionError, RunConfig, ScalingConfig, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer

from unbroken.errors import RankError, UserError
from unbroken.launch.agent_pool import NodeLost
from unbroken.launch.ray.cluster import last_line
from unbroken.launch.ray.mailbox import WorkerPlacement
from unbroken.launch.ray.worker import hold_a_worker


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
        """Return how many more workers the free resources would hold, were they all on one node."""
        free = ray.available_resources()
        return min(int(free.get(name, 0) / amount) for name, amount in self.resources.items())

    def capacity(self, left_out: set[str]) -> int:
        """Return how many workers fit on the live nodes other than these, if nothing else runs there."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in left_out]
        return sum(min(int(node.get(name, 0) / amount) for name, amount in self.resources.items()) for node in nodes)

    def most_without(self, left_out: set[str]) -> int:
        """Return the most workers to ask for. Ray Train would count the nodes left out, and wait for workers there."""
        if not left_out:
            return self.most
        return max(self.least, min(self.most, self.capacity(left_out)))


class _WithoutCuda(TorchConfig):  # type: ignore[misc]
    """Keeps a worker off its GPU. Ray Train would select that, and so take memory for a context beside the rank's."""

    @property
    def train_func_context(self) -> Any:
        return nullcontext


class Reservation:
    """One group of workers, on any nodes but those left out. It lasts until it is released or loses a worker."""

    def __init__(self, name: str, workers: WorkerRange, left_out: set[str], mailbox: Any, run_dir: str) -> None:
        self._mailbox = mailbox
        ray.get(mailbox.reset.remote())
        most = workers.most_without(left_out)
        scaling = ScalingConfig(
            num_workers=(workers.least, most) if workers.least < most else most,
            label_selector={"ray.io/node-id": f"!in({','.join(left_out)})"} if left_out else None,
            use_gpu=workers.gpu,
            resources_per_worker=workers.resources,
            elastic_resize_monitor_interval_s=math.inf,
        )
        self._ending: Future[None] = Future()
        threading.Thread(target=self._fit, args=(name, scaling, run_dir), name="fit", daemon=True).start()

    def placements(self) -> list[WorkerPlacement]:
        return ray.get(self._mailbox.placements.remote())

    def drains(self) -> list[str]:
        return ray.get(self._mailbox.drains.remote())

    def release(self) -> None:
        self._mailbox.release.remote()

    def ends_within(self, seconds: float) -> bool:
        return not wait([self._ending], seconds).not_done

    def error(self) -> BaseException | None:
        """Return why Ray Train has ended it, if it has."""
        return self._ending.exception() if self._ending.done() else None

    def _fit(self, name: str, scaling: ScalingConfig, run_dir: str) -> None:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # relative paths mean the same to the workers as to the driver
        arguments = (self._mailbox, run_dir, os.getcwd())
        # Ray leaves a node's GPUs in sight of workers that have not reserved any.
        runtime_env = None if scaling.use_gpu else {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
        no_restarts = FailureConfig(max_failures=0, max_preemption_failures=0)
        try:
            with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:  # Ray Train is given no checkpoints
                TorchTrainer(
                    lambda: hold_a_worker(*arguments),
                    torch_config=_WithoutCuda(backend="gloo"),
                    scaling_config=scaling,
                    run_config=RunConfig(name, scratch, failure_config=no_restarts, worker_runtime_env=runtime_env),
                ).fit()
        except PreemptionError:
            self._ending.set_exception(NodeLost("Ray has taken away a node that it was draining."))
        except WorkerGroupError as error:
            failures = sorted(error.worker_failures.items())[:2]
            causes = "; ".join(f"worker {rank}: {last_line(why)}" for rank, why in failures)
            self._ending.set_exception(RankError(f"Ray Train's workers failed ({causes})."))
        except Exception as error:
            self._ending.set_exception(error)
        else:
            self._ending.set_result(None)
