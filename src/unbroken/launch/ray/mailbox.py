"""The actor through which the driver and Ray Train's workers tell each other what Ray Train has no word for."""

from dataclasses import dataclass
from typing import Any

import ray

from unbroken.launch.ray.cluster import on_node


@dataclass(frozen=True)
class WorkerSeat:
    """Where Ray Train has put one worker, and the `environment` of the rank that takes its place."""

    node: str
    environment: dict[str, str]


class Mailbox:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seats: dict[int, WorkerSeat] = {}
        self._ranks = 0
        self._drains: list[str] = []
        self._is_released = False

    def seated(self, rank: int, ranks: int, seat: WorkerSeat) -> None:
        self._seats[rank] = seat
        self._ranks = ranks

    def seats(self) -> list[WorkerSeat]:
        """Return the seats by rank, or none until all workers have one."""
        if len(self._seats) < self._ranks:
            return []
        return [self._seats[rank] for rank in range(self._ranks)]

    def draining(self, warning: str) -> None:
        if warning not in self._drains:
            self._drains.append(warning)

    def drains(self) -> list[str]:
        return self._drains

    def release(self) -> None:
        self._is_released = True

    def is_released(self) -> bool:
        return self._is_released


def open_mailbox() -> Any:
    """Start the mailbox on the driver's node, which the job cannot outlive anyway."""
    return on_node(ray.get_runtime_context().get_node_id(), Mailbox).remote()
