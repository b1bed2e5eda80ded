"""The actor through which the driver and Ray Train's workers tell each other what Ray Train has no word for."""

from dataclasses import dataclass
from typing import Any

import ray

from unbroken.launch.ray.cluster import on_node


@dataclass(frozen=True)
class WorkerPlacement:
    """Where Ray Train has put one worker, and the `environment` of the rank that takes its place."""

    node: str
    environment: dict[str, str]


class Mailbox:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._placements: dict[int, WorkerPlacement] = {}
        self._ranks = 0
        self._drains: list[str] = []
        self._is_released = False

    def placed(self, rank: int, ranks: int, placement: WorkerPlacement) -> None:
        self._placements[rank] = placement
        self._ranks = ranks

    def placements(self) -> list[WorkerPlacement]:
        """Return the placements by rank, or none until all workers have one."""
        if len(self._placements) < self._ranks:
            return []
        return [self._placements[rank] for rank in range(self._ranks)]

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
