"""When a job that has lost nodes is requeued to get others, since Slurm adds none to a running job."""

import math
import time

from unbroken.config import Config
from unbroken.errors import RunFailed, summarise
from unbroken.launch.slurm.control import idle_nodes
from unbroken.launch.slurm.job import BatchJob
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.console import warn

# Slurm holds a requeued job back for two minutes by default, and then comes a cold start.
_SECONDS_FOR_A_REQUEUE = 300
_LOOKS = 10


def pays(seconds_left: float, nodes: int, most: int) -> bool:
    """Return whether the rest of the run would gain more than twice what a requeue is expected to cost."""
    return seconds_left * (1 - nodes / most) > 2 * _SECONDS_FOR_A_REQUEUE


class Growth:
    """Watches the job's partition. Nodes that stay idle show that no other job waits to take those that it gives up."""

    def __init__(self, job: BatchJob, config: Config, most: int, patience: float) -> None:
        self._job = job
        self._run_dir = config.run_dir
        self._most = most
        self._patience = patience
        self._room_since = math.inf
        self._next_look = 0.0

    def is_due(self, nodes: int) -> bool:
        now = time.monotonic()
        if not 0 < nodes < self._most or self._job.request["Requeue"] == "0" or now < self._next_look:
            return False
        self._next_look = now + max(1.0, self._patience / _LOOKS)
        try:
            has_room = idle_nodes(self._job.request["Partition"]) >= self._most - nodes
            self._room_since = min(self._room_since, now) if has_room else math.inf
            if now - self._room_since < self._patience:
                return False
            return pays(RunDir.of(self._run_dir).status().seconds_left or 0.0, nodes, self._most)
        except (RunFailed, OSError) as error:
            warn(f"Cannot tell whether the job could grow again: {summarise(error)}")
            return False
