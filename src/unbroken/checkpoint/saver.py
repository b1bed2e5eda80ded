"""When to save, and the order in which the ranks do it."""

import time

from unbroken.checkpoint.format import RunState, folder_of
from unbroken.checkpoint.retention import prune
from unbroken.checkpoint.write import commit, own_share, write_rank
from unbroken.config.schema import CheckpointConfig
from unbroken.distributed import World
from unbroken.shards import Shard
from unbroken.storage import Location


class Saver:
    def __init__(self, root: Location, config: CheckpointConfig, world: World, attempt: str) -> None:
        self.root, self._config, self._world, self._attempt = root, config, world, attempt
        self._last_save = time.monotonic()

    def due(self, step: int) -> bool:
        """By this rank's clock, so the ranks must still agree on the answer."""
        steps, minutes = self._config.every_steps, self._config.every_minutes
        return bool((steps and step % steps == 0) or (minutes and time.monotonic() - self._last_save >= 60 * minutes))

    def save(self, shards: list[Shard], replica: int, replicas: int, state: RunState) -> None:
        folder, world = folder_of(self.root, state.step), self._world

        def finish() -> None:
            commit(folder, self._attempt, world.size, {shard.name: shard.shape for shard in shards}, state)
            prune(self.root, self._config.keep)

        world.each(lambda: write_rank(folder, self._attempt, world.rank, own_share(shards, replica, replicas)))
        world.lead(finish)
        self._last_save = time.monotonic()
