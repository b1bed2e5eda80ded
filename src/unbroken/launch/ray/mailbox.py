"""The actor through which the driver and rank 0 tell each other what Ray Train has no word for, and the
actors that it keeps for the nodes' snapshots.
"""

from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unbroken.checkpoint.memory import Held, NodeMemory
from unbroken.errors import RunFailed

_SECONDS_TO_ANSWER = 15


class Mailbox:
    def __init__(self) -> None:
        self._starts = 0
        self._workers = 0
        self._reason_to_leave: str | None = None
        self._nodes: dict[int, str] = {}
        self._memories: dict[str, Any] = {}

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

    def memory_for(self, rank: int, node: str, launch: str, name: str) -> Any:
        """Note a rank's node, and return the actor that holds that node's snapshots, since Ray ends all workers."""
        self._nodes[rank] = node
        if node not in self._memories:
            self._memories[node] = _actor_on(node, NodeMemory).remote(launch, name)
        if len(self._nodes) == self._workers:  # an actor would keep an idle node from being given back
            self._memories = {each: self._memories[each] for each in self._nodes.values()}
        return self._memories[node]

    def memories(self) -> list[Any]:
        return list(self._memories.values())

    def nodes(self) -> dict[int, str]:
        return self._nodes

    def workers(self) -> int:
        return self._workers

    def ask_to_leave(self, reason: str) -> None:
        self._reason_to_leave = reason

    def reason_to_leave(self) -> str | None:
        return self._reason_to_leave


def open_mailbox() -> Any:
    """Start the mailbox on the driver's node, which the job cannot outlive anyway."""
    return _actor_on(ray.get_runtime_context().get_node_id(), Mailbox).remote()


def _actor_on(node: str, kind: type) -> Any:
    return ray.remote(kind).options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))


class Memories:
    """The nodes' memory actors, for the driver to save a snapshot from."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox
        self._actors: list[Any] = []

    def held(self) -> list[list[Held]]:
        self._actors = ray.get(self._mailbox.memories.remote())
        return [_or_nothing(answer) for answer in [actor.held.remote() for actor in self._actors]]

    def store(self, folder: str, slots: list[list[str]]) -> None:
        try:
            ray.get([actor.store.remote(folder, own) for actor, own in zip(self._actors, slots, strict=True) if own])
        except RayError as error:
            raise RunFailed(f"A node cannot write its part: {str(error).strip().splitlines()[-1]}") from error


def _or_nothing(answer: Any) -> list[Held]:
    try:
        return ray.get(answer, timeout=_SECONDS_TO_ANSWER)
    except RayError:  # its node has gone
        return []
