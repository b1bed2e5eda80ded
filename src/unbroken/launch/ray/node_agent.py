"""The actor on each node that holds its snapshots, since Ray Train ends all workers when one fails."""

from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from unbroken.checkpoint.memory import Held, NodeMemory, Slots, nameless_file, path_of
from unbroken.errors import RunFailed
from unbroken.resilience.step_sign import StepSign

_SECONDS_TO_ANSWER = 15


class NodeAgent(NodeMemory):
    def __init__(self, launch: str, node: str) -> None:
        super().__init__(launch, node)
        self._signs: dict[int, str] = {}
        self._workers: dict[int, tuple[psutil.Process, StepSign]] = {}

    def lodge(self, local_rank: int, ranks: int, pid: int) -> tuple[Slots, str]:
        """Return a worker's slots, and the path of its sign."""
        if local_rank not in self._signs:
            self._signs[local_rank] = path_of(nameless_file())
        sign = StepSign(self._signs[local_rank])
        sign.leave()
        self._workers[local_rank] = (psutil.Process(pid), sign)
        return self.slots(ranks)[local_rank], self._signs[local_rank]

    def end_stuck_workers(self) -> None:
        for process, sign in self._workers.values():
            if sign.is_stuck():
                with suppress(psutil.NoSuchProcess):  # it is of an earlier start, or has been ended already
                    process.kill()


class NodeAgents:
    """The driver's way to the agents, for saving a snapshot."""

    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors

    def held(self) -> list[list[Held]]:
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
