"""The actor through which the driver and Ray Train's workers tell each other what Ray Train has no word for."""

from dataclasses import dataclass, field
from typing import Any

import ray

from unbroken.launch.ray.cluster import on_node


@dataclass(frozen=True)
class Seat:
    """Where Ray Train has put one worker, and the `environment` of the rank that takes its place."""

    node: str
    environment: dict[str, str]


@dataclass
class News:
    """What the workers have said: their `seats` by rank, once all have one, and a warning for each drain."""

    seats: list[Seat] = field(default_factory=list)
    drains: list[str] = field(default_factory=list)


class Mailbox:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seats: dict[int, Seat] = {}
        self._news = News()
        self._is_released = False

    def seated(self, rank: int, ranks: int, seat: Seat) -> None:
        self._seats[rank] = seat
        if len(self._seats) == ranks:
            self._news.seats = [self._seats[each] for each in range(ranks)]

    def draining(self, warning: str) -> None:
        if warning not in self._news.drains:
            self._news.drains.append(warning)

    def news(self) -> News:
        return self._news

    def release(self) -> None:
        self._is_released = True

    def is_released(self) -> bool:
        return self._is_released


def open_mailbox() -> Any:
    """Start the mailbox on the driver's node, which the job cannot outlive anyway."""
    return on_node(ray.get_runtime_context().get_node_id(), Mailbox).remote()
