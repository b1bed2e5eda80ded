"""When a job that has lost nodes is requeued to get others, since Slurm adds none to a running job."""

import math
import time

from unbroken.config import Config
from unbroken.errors import RunFailed, summarise
from unbroken.launch.controller import growing_pays
from unbroken.launch.slurm.control import nodes_in
from unbroken.launch.slurm.job import BatchJob
from unbroken.launch.slurm.resources import Gpus, has_gpus
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.console import warn

# Slurm holds a requeued job back for two minutes by default, and then comes a cold start.
_SECONDS_FOR_A_REQUEUE = 300
_LOOKS = 10


class Growth:
    """Watches the job's partition. Nodes that stay idle show that no other job waits to take those that it gives up."""

    def __init__(self, job: BatchJob, config: Config, most: int, patience: float) -> None:
        self._job = job
        self._run_dir = config.run_dir
        self._most = most
        self._patience = patience
        self._room_since = math.inf
        self._next_look = 0.0

    def is_due(self, nodes: int, faulty: set[str]) -> bool:
        now = time.monotonic()
        if not 0 < nodes < self._most or self._job.request["Requeue"] == "0" or now < self._next_look:
            return False
        self._next_look = now + max(1.0, self._patience / _LOOKS)
        try:
            has_room = self._idle_nodes(faulty) >= self._most - nodes
            self._room_since = min(self._room_since, now) if has_room else math.inf
            if now - self._room_since < self._patience:
                return False
            seconds_left = RunDir.of(self._run_dir).status().seconds_left or 0.0
            return growing_pays(seconds_left, nodes, self._most, _SECONDS_FOR_A_REQUEUE)
        except (RunFailed, OSError) as error:
            warn(f"Cannot tell whether the job could grow again: {summarise(error)}")
            return False

    def _idle_nodes(self, faulty: set[str]) -> int:
        """Count only those that the job could get."""
        request = self._job.request
        gpus = Gpus.listed(request.get("TresPerNode", ""))
        barred = faulty | set(self._job.barred_nodes())
        idle = [node for node in nodes_in(request["Partition"]) if node.state == "idle" and node.name not in barred]
        return sum(has_gpus(node, gpus) for node in idle)
