"""Sends SIGKILLs to ranks, agents and whole nodes, in every phase of a run, over the tests' combinations of features.

Each run has dropout on, and must end with the losses, the checkpoint and the exported weights of a twin that was never
killed, bit for bit. It must leave no process, no unfinished file and nothing in shared memory.

Under `unbroken node` each rank is a node.
Every second other run with several ranks is a batch job, with a node for each and a spare.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, product
from pathlib import Path
from threading import Lock

import psutil
from measure import table

from tests.support.combinations import Combination, covering
from tests.support.kills import PHASES, VICTIMS, Kill, KilledJob
from tests.support.runs import Run, Workshop, assert_identical

# A restart of a compiled run traces its graphs again, which takes as long as several other kills.
COMPILED_SHARE = 0.05
_STEPS_BETWEEN_KILLS = 2
# What only a run that has been restarted, or has had several controllers, keeps.
_OF_RESTARTS = ("failures.json", "nodes")
_BUILDING = Lock()  # a tiny model is drawn from torch's one generator


def draw_kills(combination: Combination, count: int, rng: random.Random) -> list[Kill]:
    phases = [phase for phase in PHASES if phase != "snapshot" or combination.recovery == "snapshots"]
    kinds = list(product(VICTIMS, phases))
    drawn = list(islice(cycle(rng.sample(kinds, len(kinds))), count))
    drawn.sort(key=lambda kind: kind[1] == "export")  # which comes only after the last step
    kills = []
    for number, (victim, phase) in enumerate(drawn):
        step = 0 if phase == "export" else _STEPS_BETWEEN_KILLS * number + 1
        kills.append(Kill(victim, phase, step, rng.randrange(combination.ranks), rng.random()))
    return kills


def soak(folder: Path, combination: Combination, kills: list[Kill], launcher: str) -> None:
    """Raise if the kills have changed the run, or left anything behind."""
    folder.mkdir()
    shop = Workshop(folder, folder / "model")
    with _BUILDING:
        settings = combination.settings(shop)
    is_bert = combination.is_an_encoder() and combination.family == "dense"
    dropout = "attention_probs_dropout_prob" if is_bert else "attention_dropout"
    settings |= {f"model.overrides.{dropout}": 0.1, "optimizer.warmup_steps": 0, "resilience.max_restarts": 100}
    settings |= {"train.max_steps": max(kill.step for kill in kills) + 7, "train.batch_size": 3}
    settings |= {"checkpoint.every_steps": 2, "eval.every_steps": 3}
    clean = KilledJob(shop.run("clean", settings), combination.ranks, seconds=3600).finish().run
    job = KilledJob(shop.run("killed", settings), combination.ranks, launcher, seconds=3600).plan(kills).finish()
    _compare(job.run, clean)
    while left := job.kills_left():  # a kill has come just after the export was published, so have it written again
        assert left[0].phase == "export", "the run ended before its last kill"
        shutil.rmtree(job.run.folder / "export")
        _compare(job.finish().run, clean)


def _compare(run: Run, clean: Run) -> None:
    assert_identical(run, clean)
    assert run.curve("eval_loss") == clean.curve("eval_loss")
    assert _files(run.folder) == _files(clean.folder)
    (weights,) = (clean.folder / "export").glob("*.safetensors")
    assert (run.folder / "export" / weights.name).read_bytes() == weights.read_bytes()


def _files(run: Path) -> list[str]:
    """The names in a run, and the number of files in each checkpoint, whose names have an attempt's id."""
    names = [path.name for path in [*run.iterdir(), *(run / "export").iterdir()] if path.name not in _OF_RESTARTS]
    return sorted(names + [f"{step.name}: {len(list(step.iterdir()))}" for step in (run / "checkpoints").iterdir()])


def shares(combinations: list[Combination], kills: int) -> list[int]:
    """Divide the kills among the combinations."""
    weights = [COMPILED_SHARE if each.execution == "compiled" else 1 for each in combinations]
    bounds = [round(kills * sum(weights[:end]) / sum(weights)) for end in range(len(weights) + 1)]
    return [bounds[number + 1] - bounds[number] for number in range(len(weights))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=3, help="how many runs go on side by side")
    parser.add_argument("--only", nargs="+", type=int, help="the numbers of the runs to make")
    parser.add_argument("--keep", type=Path, help="a folder in which the runs stay")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    combinations = covering(arguments.seed)
    counts = shares(combinations, arguments.kills)
    numbers = arguments.only or [number for number, count in enumerate(counts) if count]
    in_shared_memory = set(os.listdir("/dev/shm"))
    shared_bytes = psutil.virtual_memory().shared
    began = time.monotonic()

    def one(folder: Path, number: int) -> list[Kill] | None:
        combination = combinations[number]
        kills = draw_kills(combination, counts[number], random.Random(f"{arguments.seed} {number}"))
        launcher = combination.launcher
        if launcher == "train" and combination.ranks > 1 and number % 2:
            launcher = "batch"
        name = f"Run {number}, {combination._replace(launcher=launcher)}, {len(kills)} kills"
        try:
            soak(folder / str(number), combination, kills, launcher)
        except AssertionError:
            print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
            return None
        print(f"{name}: identical, after {time.monotonic() - began:.0f} s", flush=True)
        return kills

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(arguments.at_once) as pool:
        folder = (arguments.keep or Path(name)).resolve()
        folder.mkdir(exist_ok=True)
        results = list(pool.map(one, [folder] * len(numbers), numbers))
    landed = Counter((kill.victim, kill.phase) for kills in results for kill in kills or ())
    table(["Killed", *PHASES], ([victim, *(str(landed[victim, phase]) for phase in PHASES)] for victim in VICTIMS))
    left = set(os.listdir("/dev/shm")) - in_shared_memory
    growth = (psutil.virtual_memory().shared - shared_bytes) / 2**20
    print(f"{results.count(None)} of {len(results)} runs failed, and the others took {landed.total()} kills.")
    print(f"/dev/shm has {len(left)} new files, and the machine's shared memory has grown by {growth:.1f} MiB.")
    sys.exit(None in results or bool(left))


if __name__ == "__main__":
    main()
