"""The actor through which the driver and rank 0 tell each other what Ray Train has no word for."""

from typing import Any

import ray

from unbroken.launch.ray.cluster import actor_on
from unbroken.launch.ray.node_agent import NodeAgent


class Mailbox:
    def __init__(self) -> None:
        self._starts = 0
        self._workers = 0
        self._reason_to_leave: str | None = None
        self._nodes: dict[int, str] = {}
        self._agents: dict[str, Any] = {}

    def reset(self) -> None:
        self._workers = 0
        self._reason_to_leave = None

    def started(self, workers: int) -> tuple[int, bool]:
        """Note a start. Return how many there have been, and whether this one is Ray Train's own restart."""
        restarted = self._workers > 0
        self._starts = self._starts + 1
        self._workers = workers
        self._nodes = {}
        return self._starts, restarted

    def agent_for(self, rank: int, node: str, launch: str, name: str) -> Any:
        """Note a rank's node, and return that node's agent."""
        self._nodes[rank] = node
        if node not in self._agents:
            self._agents[node] = actor_on(node, NodeAgent).remote(launch, name)
        if len(self._nodes) == self._workers:  # an actor would keep an idle node from being given back
            self._agents = {each: self._agents[each] for each in self._nodes.values()}
        return self._agents[node]

    def agents(self) -> list[Any]:
        return list(self._agents.values())

    def nodes(self) -> dict[int, str]:
        return self._nodes

    def workers(self) -> int:
        return self._workers

    def ask_to_leave(self, reason: str) -> None:
        self._reason_to_leave = reason

    def end_stuck_workers(self) -> None:
        for agent in self._agents.values():
            agent.end_stuck_workers.remote()

    def reason_to_leave(self) -> str | None:
        return self._reason_to_leave


def open_mailbox() -> Any:
    """Start the mailbox on the driver's node, which the job cannot outlive anyway."""
    return actor_on(ray.get_runtime_context().get_node_id(), Mailbox).remote()
