"""The parts of one snapshot and of a restore from it, timed on ranks that do nothing else."""

import math
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

ROUNDS = 5


def measure(model: str, nodes: int) -> dict:
    import torch

    from unbroken.checkpoint.format import RunState
    from unbroken.checkpoint.memory import NodeMemory
    from unbroken.checkpoint.snapshots import Links, complete_snapshots
    from unbroken.checkpoint.snapshotter import Snapshotter
    from unbroken.config.schema import EngineConfig, OptimizerConfig
    from unbroken.engines import Setup, start_engine
    from unbroken.launch.rendezvous import world_here
    from unbroken.models.build.files import read_config
    from unbroken.models.build.meta_model import Architecture
    from unbroken.models.scorer import Scorer
    from unbroken.models.transforms import Recipe
    from unbroken.training.placement import receive_snapshot

    with world_here(launched=True) as world:
        scorer = Scorer(Architecture(read_config(Path(model), "model", {}, False)).meta_model(), Recipe(fast=True))
        engine = start_engine(
            scorer, Setup(EngineConfig(shard_size=world.size), OptimizerConfig(), torch.float32, 1, world)
        )
        for shard in engine.shards():
            shard.values.uniform_()
        (slots,) = NodeMemory("bench", str(world.rank % nodes)).slots(1)
        taker = Snapshotter(slots, True, engine, world, Links(), "bench", lambda: None)
        rounds = []
        for step in range(1, ROUNDS + 1):
            if not taker.is_reserved:
                taker.reserve(math.inf)
                taker.wait()
                taker.settle(world.table(taker.readings()))
            world.any(ready=True)
            began = time.perf_counter()
            taker.take(RunState(step=step, progress={}, config={}, identity={}))
            taker.before_update()
            copied = time.perf_counter() - began
            taker.wait()
            rounds.append((copied, time.perf_counter() - began))
            taker.settle(world.table(taker.readings()))
        copy, complete = map(median, zip(*rounds, strict=True))

        held = world.all_gather(slots.held())
        snapshot = complete_snapshots(held[:1] if nodes > 1 else held)[0]  # as if the other node had been lost
        began = time.perf_counter()
        receive_snapshot(snapshot, world, nullcontext, engine.shards())
        return {
            "bytes": sum(shard.values.nbytes for shard in engine.shards()),
            "copy_seconds": copy,
            "complete_seconds": complete,
            "restore_seconds": max(world.all_gather(time.perf_counter() - began)),
        }
