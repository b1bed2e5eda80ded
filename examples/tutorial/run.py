"""Runs docs/tutorial.md: five stages, each killed under FSDP2 and finished under ZeRO-3."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from public_files import PAIRS, TEXT, fetch

HELD_OUT = 16


def unbroken(*arguments: str) -> subprocess.Popen[bytes]:
    print(f"\n$ unbroken {shlex.join(arguments)}", flush=True)
    return subprocess.Popen([sys.executable, "-m", "unbroken", *arguments])


def finish(*arguments: str) -> None:
    if unbroken(*arguments).wait():
        sys.exit("That command has failed.")


def held_out_loss(run: str) -> float:
    return json.loads(Path(run, "eval_results.json").read_text())["eval_loss"]


def stage(config: str) -> tuple[str, float, float]:
    run = config.removesuffix(".yaml").partition("-")[2]
    finish("train", config, f"run_dir=before/{run}", "train.max_steps=1", "optimizer.lr=0")

    first = unbroken("train", config, "--nproc", "2")
    while first.poll() is None and not any(Path(run).glob("checkpoints/*/manifest.json")):
        time.sleep(0.05)
    first.kill()  # its ranks die with it
    print(f"[kill -9: exit {first.wait()}]")

    finish("train", config, "engine.name=deepspeed")
    return run, held_out_loss(f"before/{run}"), held_out_loss(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="plain text of your own, instead of WikiText-2")
    parser.add_argument("pairs", type=Path, nargs="?", help="JSONL of your own, in OpenAI's preference format")
    parser.add_argument("--data", type=Path, default=Path("data"), help="has the public files, or gets them")
    parser.add_argument("--folder", type=Path, default=Path("runs/tutorial"))
    arguments = parser.parse_args()
    if arguments.folder.exists():
        sys.exit(f"{arguments.folder} exists already. Remove it, or name another --folder.")
    text = (arguments.text or fetch(TEXT, arguments.data)).read_bytes()
    pairs = (arguments.pairs or fetch(PAIRS, arguments.data)).read_bytes().splitlines(keepends=True)
    shutil.copytree(Path(__file__).parent, arguments.folder, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    (arguments.folder / "text.txt").write_bytes(text)
    os.chdir(arguments.folder)
    Path("pairs.jsonl").write_bytes(b"".join(pairs[:-HELD_OUT]))
    Path("held_out_pairs.jsonl").write_bytes(b"".join(pairs[-HELD_OUT:]))

    results = [stage(config.name) for config in sorted(Path().glob("*.yaml"))]
    finish("report", "pretrain", "sft")
    finish("generate", "kto", "Why is the sky blue?", "--max-new-tokens", "20")
    print("\nHeld-out loss", *(f"{run:<10}{before:8.3f} -> {after:.3f}" for run, before, after in results), sep="\n")
    sys.exit(any(after >= before for _, before, after in results))


if __name__ == "__main__":
    main()
