"""How long training waits for a save: ours, beside torch.distributed.checkpoint on the same sharded state.

The stall is the slower rank's. The first save comes ten seconds after the start, and is left out of the medians.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.tensor import DTensor

from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.saver import Saver
from unbroken.config.schema import CheckpointConfig, EngineConfig, OptimizerConfig
from unbroken.distributed import join, share_cores
from unbroken.engines import Setup, start_engine
from unbroken.launch.rendezvous import keep_to_loopback
from unbroken.models.build.files import locate, read_config
from unbroken.models.build.meta_model import Architecture
from unbroken.models.scorer import Scorer
from unbroken.models.transforms import Recipe
from unbroken.storage import Location

RANKS = 2


def as_dtensors(engine) -> dict[str, DTensor]:
    """The engine's own memory, in the form that torch's checkpointer takes."""
    state = {}
    for shard in engine.shards():
        like = engine.scorer.model.get_parameter(shard.name)
        local = shard.values.view(-1, *shard.shape[1:])
        state[f"{shard.kind}/{shard.name}"] = DTensor.from_local(
            local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
    return state


def measure(rank: int, folder: Path, model: Path, rounds: int) -> None:
    keep_to_loopback()
    share_cores(RANKS)
    with join(rank, RANKS, rank, dist.FileStore(str(folder / "store"), -1)) as world:
        scorer = Scorer(Architecture(read_config(model, "model", {}, False)).meta_model(), Recipe(fast=True))
        engine = start_engine(scorer, Setup(EngineConfig(), OptimizerConfig(), torch.float32, 1, world))
        for shard in engine.shards():
            shard.values.uniform_()
        state = as_dtensors(engine)
        owner = SimpleNamespace(may_commit=lambda: None, committed=lambda *_: None, failed=print)
        saver = Saver(
            Location.of(folder / "ours"), CheckpointConfig(every_steps=1, keep=1), engine, world, "node", "bench", owner
        )
        saver.get_ready()
        time.sleep(10)  # the steps before the first save

        def ours(step: int):
            saver.save(RunState(step=step, progress={}, config={}, identity={}), set(), background=True)
            return saver.wait

        def blocking(step: int):
            dcp.save(state, checkpoint_id=folder / "theirs")
            return lambda: None

        def background(step: int):
            return dcp.async_save(state, checkpoint_id=folder / "theirs").result

        sides = {"unbroken": ours, "`dcp.save`": blocking, "`dcp.async_save`": background}
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
        for step in range(rounds + 1):
            for name, begin in sides.items():
                world.on_rank_zero(lambda: shutil.rmtree(folder / "theirs", ignore_errors=True))
                started = time.perf_counter()
                finish = begin(step)
                stalled = time.perf_counter() - started
                finish()
                times[name].append((max(world.collect(stalled), default=0), time.perf_counter() - started))
        if world.is_rank_zero:
            print("| Side | Stall, seconds | Relative | First stall | Until complete |\n" + "|---" * 5 + "|")
            base = median(stall for stall, _ in times["unbroken"][1:])
            for name, (first, *later) in times.items():
                stall, whole = (median(column) for column in zip(*later, strict=True))
                spread = f"{min(later)[0]:.3f} to {max(later)[0]:.3f}"
                print(f"| {name} | {stall:.3f} ({spread}) | {stall / base:.1f} | {first[0]:.2f} | {whole:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="only its config is read")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        files = locate(arguments.model, "--model").folder
        torch.multiprocessing.spawn(measure, (Path(name), files, arguments.rounds), RANKS)
