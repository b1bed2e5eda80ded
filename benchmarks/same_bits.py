"""Measures `train.deterministic`: its hash on each number of ranks, the hash after many kills, and its cost.

The first two train a tiny Llama for 300 steps in bf16, with dropout. Each kill takes the launcher with all its ranks,
in a step, a snapshot or a save, and the run comes back on another number of ranks.
"""

import argparse
import hashlib
import os
import random
import tempfile
from pathlib import Path
from statistics import median

import jobs
import sides
from measure import in_turns, table

from tests.support import tiny
from tests.support.kills import Kill, KilledJob
from tests.support.runs import Run, Workshop

RANKS = (1, 2, 3, 5, 8)
STEPS = 300
SETTINGS = {
    "model.overrides": {"attention_dropout": 0.1},
    "train": {"deterministic": True, "precision": "bf16", "micro_batch_tokens": 40, "max_steps": STEPS},
    "train.batch_size": 8,
}
# Each job's numbers of ranks and layouts.
TIMED_JOBS = {
    "Pretraining": [(1, {}), (2, {}), (2, sides.SHARDED)],
    "SFT": [(2, {})],
    "SFT, LoRA": [(2, {})],
    "DPO": [(2, {})],
}


def hash_of(run: Run) -> str:
    """Of every step's digest, and of the last checkpoint's weights and optimizer state."""
    found = hashlib.sha256(repr(run.curve("digest")).encode())
    for _, values in sorted(run.state().items()):
        found.update(values.numpy().tobytes())
    return found.hexdigest()[:16]


def hashes(shop: Workshop) -> list[str]:
    rows = []
    for ranks in RANKS:
        layout = sides.SHARDED if ranks in (3, 8) else {}
        run = KilledJob(shop.run(f"{ranks}-ranks", SETTINGS | layout), ranks, seconds=3600).finish().run
        rows.append([str(ranks), "sharded" if layout else "whole", hash_of(run)])
    table(["Ranks", "The model is", "Hash"], rows)
    return [row[-1] for row in rows]


def soak(shop: Workshop, kills: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    twin = KilledJob(shop.run("twin", SETTINGS), 1, seconds=3600).finish().run
    protected = SETTINGS | {"checkpoint.every_steps": 1, "checkpoint.snapshot_every_steps": 1}
    job = KilledJob(shop.run("killed", protected), 1, seconds=3600)
    for number in range(kills):
        # Few ranks come more often, since eight take as long to start as eight runs of one.
        others = [ranks for ranks in RANKS if ranks != job.ranks]
        (job.ranks,) = rng.choices(others, [1 / ranks for ranks in others])
        job.run.settings = protected | rng.choice([{}, sides.SHARDED, {"engine.name": "ddp"}])
        phase = rng.choice(["step", "snapshot", "save"])
        step = 1 + number * (STEPS - 10) // kills
        job.plan([Kill(rng.choice(["agent", "node"]), phase, step, rng.randrange(job.ranks), rng.random())])
        assert not job.start(), "the run ended before its last kill"
        print(f"Kill {number + 1}: {job.ranks} ranks, in a {phase}", flush=True)
    job.finish()
    results = [hash_of(twin), hash_of(job.run)]
    table(["Run", "Hash"], [["One rank, never killed", results[0]], [f"After {kills} kills", results[1]]])
    return results


def cost(folder: Path, data: Path) -> None:
    """Each side has one thread for each rank, and they take their steps in turn."""
    rows = []
    os.environ["OMP_NUM_THREADS"] = "1"
    files = (data / name for name in ("wikitext2_valid.txt", "openai_dpo.jsonl", "kto_messages_label.json"))
    for job in jobs.build(folder, *files):
        for ranks, layout in TIMED_JOBS.get(job["name"], ()):
            modes = {"plain": layout, "same bits": layout | {"train.deterministic": True}}
            calls = {name: (sides.ours, job, keys, tempfile.mkdtemp(dir=folder)) for name, keys in modes.items()}
            plain, same = in_turns(calls, ranks).values()
            ratios = sorted(ours / theirs for ours, theirs in zip(same["turns"][1:], plain["turns"][1:], strict=True))
            time = f"{median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
            rows.append([job["name"], f"{ranks}{', sharded' * bool(layout)}", time])
            rows[-1].append(f"{same['peak_mib'] / plain['peak_mib']:.2f}")
            print(*rows[-1], flush=True)
    table(["Job", "Ranks", "Step time: median (range)", "Peak memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["hashes", "soak", "cost"])
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of `make public-files`, for cost")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.what == "cost":
            cost(folder, arguments.data)
            return
        shop = Workshop(folder, tiny.save_model("llama", folder / "model"))
        found = hashes(shop) if arguments.what == "hashes" else soak(shop, arguments.kills, arguments.seed)
    raise SystemExit(len(set(found)) > 1)


if __name__ == "__main__":
    main()
