"""What `checkpoint.snapshot_every_steps: auto` costs: the time of steps with snapshots over that of steps without.

Each case is one real run on two ranks, in which turns with and without snapshots alternate. A turn with them lasts
until their work has ended, and is compared with the turns on both sides of it, so that drift cancels. The spread is
two standard errors. The first steps are not timed, and the fresh pages of the first snapshots are.

Most steps have no snapshot beside them, and would only add noise and hours. So the steps for which `auto` waits are
not run: the budget is credited with them, and they count on both sides at the time of the steps without. With
`--every-step` all are run.

Two nodes are two ranks with memory of their own, in a network namespace whose loopback `tc` throttles.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

import torch
import torch.distributed as dist
from jobs import train_tokenizer
from measure import table
from transformers import AutoModelForCausalLM, LlamaConfig

from unbroken import Config
from unbroken.checkpoint.memory import NodeMemory
from unbroken.distributed import join
from unbroken.launch.entry import run_rank
from unbroken.launch.rendezvous import keep_to_loopback
from unbroken.resilience.notices import Notices
from unbroken.training import checkpoints
from unbroken.training.checkpoints import AgentHandle, Snapshots

RANKS = 2
LENGTH = 64  # a snapshot costs the same beside short steps, whose noise is less
VOCABULARY = 8192
SHAPES = {
    "13M": {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "tie_word_embeddings": True},
    "55M": {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12},
}
# Each layout's nodes, and its engine's settings.
LAYOUTS = {
    "one-node": (1, {}),
    "two-nodes-replicated": (2, {"shard_size": 1}),
    "two-nodes-sharded": (2, {"shard_size": RANKS}),
}
STEPS_IN_A_TURN = 2
WARM_UP_STEPS = 3
FEWEST_SNAPSHOTS = 3


@dataclass
class Turn:
    """Some steps in a row, after so many that were `skipped`, and what the run `reported` that snapshots cost them."""

    seconds: list[float] = field(default_factory=list)
    skipped: int = 0
    snapshots: int = 0
    reported: float = 0.0


class TakingTurns(Snapshots):
    """Snapshots that stand still in every other turn. The ranks go by the same readings, and so turn together."""

    arguments: argparse.Namespace
    results: multiprocessing.SimpleQueue

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.turns = [Turn()]
        self.steps = 0
        self.last_step_ended = 0.0
        self.elapsed = 0.0

    @property
    def is_on(self) -> bool:
        return len(self.turns) % 2 == 0

    def get_ready(self) -> None:
        if self.is_on:
            super().get_ready()

    def is_due(self, step: int) -> bool:
        return self.is_on and super().is_due(step)

    def after_step(self, readings) -> None:
        now = time.perf_counter()
        turn = self.turns[-1]
        step = min(readings["snapshot/step_seconds"])
        self.steps += 1
        if self.steps > WARM_UP_STEPS:
            turn.seconds.append(now - self.last_step_ended)
            self.elapsed += step
        self.last_step_ended = now
        if self.is_on:
            super().after_step(readings)
        if len(turn.seconds) < STEPS_IN_A_TURN or self._taker.is_busy:
            return
        turn.snapshots = self._spending.snapshots
        turn.reported = self._spending.seconds + self._spending.slowdown_seconds
        self._spending = type(self._spending)()
        has_enough = sum(turn.snapshots for turn in self.turns) >= FEWEST_SNAPSHOTS
        if not self.is_on and self.elapsed >= self.arguments.seconds and has_enough:
            self.leave()
        self.turns.append(Turn())
        if self.is_on and not self.arguments.every_step:
            self.skip_the_wait(step)

    def skip_the_wait(self, step: float) -> None:
        while not (self._account.is_due() if self._taker.is_reserved else self._account.allowance()):
            self._account = self._account.after_step(step)
            self.turns[-1].skipped += 1

    def leave(self) -> None:
        """End the rank here, since a save and an export would only take time."""
        if self._world.is_rank_zero:
            self.results.put(self.turns)
        self._world.any(leaving=True)
        os._exit(0)


def build(folder: Path, sizes: list[str]) -> None:
    tokenizer = train_tokenizer(["a few words"], 300)
    for size in sizes:
        config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=6, **SHAPES[size])
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / size)
        tokenizer.save_pretrained(folder / size)
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(4, VOCABULARY), k=LENGTH)} for _ in range(1000)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(config: Config, rank: int, local_rank: int, agent: AgentHandle) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the table alone goes to stdout
    checkpoints.Snapshots = TakingTurns
    store = dist.FileStore(f"{config.run_dir}.store", -1)
    run_rank(config, Notices(), join(rank, RANKS, local_rank, store), agent=agent)


def run(folder: Path, size: str, layout: str, gbps: float) -> list[Turn]:
    nodes, engine = LAYOUTS[layout]
    config = Config(
        run_dir=str(folder / f"{size}-{layout}"),
        model={"path": str(folder / size)},
        data={"train": str(folder / "rows.jsonl"), "cache": str(folder / "cache"), "max_length": LENGTH},
        train={"batch_size": RANKS, "max_steps": 100_000},
        optimizer={"schedule": "constant", "lr": 1e-4},
        engine=engine | {"network_gbps": gbps},
        checkpoint={"every_minutes": None},
    )
    # Both directions pass through the one queue of the loopback.
    throttle = ["tbf", "rate", f"{2 * gbps}gbit", "burst", "512kb", "latency", "20ms"] if nodes > 1 else ["pfifo"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *throttle], check=True)
    memories = [NodeMemory("bench", f"node{node}") for node in range(nodes)]
    places = [place for memory in memories for place in enumerate(memory.slots(RANKS // nodes))]
    fork = multiprocessing.get_context("fork")
    TakingTurns.results = fork.SimpleQueue()
    ranks = [
        fork.Process(target=train, args=(config, rank, local_rank, AgentHandle(slots)))
        for rank, (local_rank, slots) in enumerate(places)
    ]
    for process in ranks:
        process.start()
    try:
        while TakingTurns.results.empty():
            assert not any(process.exitcode for process in ranks), "a rank has failed"
            time.sleep(0.5)
        return TakingTurns.results.get()
    finally:
        for process in ranks:
            process.kill()
            process.join()
        for memory in memories:
            memory.close()


def row(turns: list[Turn]) -> list[str]:
    """Compare each turn that had snapshots on with its two neighbours."""
    on = turns[1::2]
    quiet = [fmean(before.seconds + after.seconds) for before, after in zip(turns[::2], turns[2::2], strict=False)]
    extra = [sum(turn.seconds) - step * len(turn.seconds) for turn, step in zip(on, quiet, strict=True)]
    without = [step * (len(turn.seconds) + turn.skipped) for turn, step in zip(on, quiet, strict=True)]
    share = sum(extra) / sum(without)
    # Turns differ in what they hold, so the noise is what their reported costs do not explain.
    reported = sum(turn.reported for turn in on)
    noise = [seconds - turn.reported * sum(extra) / reported for turn, seconds in zip(on, extra, strict=True)]
    spread = 2 * stdev(noise) * math.sqrt(len(on)) / sum(without)
    moments = [sum(without[: number + 1]) for number, turn in enumerate(on) if turn.snapshots]
    later = moments[1:]  # the second waits for fresh pages too
    return [
        f"{fmean(quiet):.2f}",
        str(len(moments)),
        f"{1 + share:.3f} ± {spread:.3f}",
        f"{reported / sum(without):.1%}",
        f"{moments[0]:.0f}",
        f"{(later[-1] - later[0]) / (len(later) - 1):.0f}",
    ]


def enter_a_network_namespace() -> None:
    """Start this script again with a loopback of its own, so that nobody else's is throttled."""
    if os.environ.get("SNAPSHOTS_BENCHMARK_PID") != str(os.getpid()):
        os.environ["SNAPSHOTS_BENCHMARK_PID"] = str(os.getpid())
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])


def main(arguments: argparse.Namespace) -> None:
    enter_a_network_namespace()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    keep_to_loopback()
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    TakingTurns.arguments = arguments
    heads = ["Model", "Layout", "Step, seconds", "Snapshots", "With over without", "Reported"]
    heads += ["First after, seconds", "Then every, seconds"]
    cases = [(size, layout) for size in arguments.models for layout in arguments.layouts]
    with tempfile.TemporaryDirectory() as name:
        build(Path(name), arguments.models)
        table(heads, ([*case, *row(run(Path(name), *case, arguments.gbps))] for case in cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--seconds", type=float, default=60, help="of steps in each case, at least")
    parser.add_argument("--gbps", type=float, default=1, help="between two nodes, in each direction")
    parser.add_argument("--every-step", action="store_true", help="also run the steps for which `auto` waits")
    main(parser.parse_args())
