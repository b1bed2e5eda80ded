"""One Ray Train worker. It holds a rank's resources, reports the metrics and watches for drains.

The rank itself is a child of the node's agent, so that it can be replaced without Ray Train starting again.
"""

import os
import time
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from unbroken.launch.ray.cluster import follow_driver
from unbroken.launch.ray.mailbox import WorkerPlacement
from unbroken.storage import Location
from unbroken.tracking.metrics import Metrics

_SECONDS_BETWEEN_REPORTS = 1.0
# What Ray and Ray Train set in a worker for a rank to read.
_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NODE_RANK",
    "MASTER_ADDR",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
)


def hold_a_worker(mailbox: Any, run_dir: str, folder: str) -> None:
    """Stay until the driver releases the workers. `folder` is its working directory."""
    context = ray.train.get_context()
    rank = context.get_world_rank()
    environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    placement = WorkerPlacement(ray.get_runtime_context().get_node_id(), environment)
    ray.get(mailbox.placed.remote(rank, context.get_world_size(), placement))
    follow_driver(folder)
    recorded = Metrics(Location.of(run_dir))
    reported = None
    while True:
        is_last = False
        metrics = reported
        if rank == 0:
            is_last = ray.get(mailbox.is_released.remote())
            with suppress(OSError):  # saves report an outage
                metrics = next(iter(recorded.recent(1)), None)
        is_last, metrics = broadcast_from_rank_zero((is_last, metrics))
        if metrics and metrics != reported:
            ray.train.report(metrics)
            reported = metrics
        if is_last:
            return
        drain = ray.train.get_preemption_info()  # a barrier, as the two calls above are
        if rank == 0:
            if drain:
                ranks = ", ".join(map(str, drain.preempted_ranks))
                mailbox.draining.remote(f"Ray is draining the nodes of ranks {ranks}")
            time.sleep(_SECONDS_BETWEEN_REPORTS)
