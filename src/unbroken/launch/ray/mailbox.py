"""The actor through which the driver and rank 0 tell each other what Ray Train has no word for."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Mailbox:
    def __init__(self) -> None:
        self._starts = 0
        self._workers = 0
        self._reason_to_leave: str | None = None

    def reset(self) -> None:
        self._workers = 0
        self._reason_to_leave = None

    def started(self, workers: int) -> tuple[int, bool]:
        """Note a start. Return how many there have been, and whether this one is Ray Train's own restart."""
        restarted = self._workers > 0
        self._starts = self._starts + 1
        self._workers = workers
        return self._starts, restarted

    def workers(self) -> int:
        return self._workers

    def ask_to_leave(self, reason: str) -> None:
        self._reason_to_leave = reason

    def reason_to_leave(self) -> str | None:
        return self._reason_to_leave


def open_mailbox() -> Any:
    """Start the mailbox on the driver's node, which the job cannot outlive anyway."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
