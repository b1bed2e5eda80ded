"""Times unbroken's defaults beside TRL's settings: same model, same rows, fp32, one CPU process, taking turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import jobs
from sides import TRL_SETTINGS


def turn(folder: Path, job: str, side: str) -> dict:
    command = [sys.executable, str(Path(__file__).with_name("sides.py")), str(folder), job, side]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        sys.exit(f"{job}, {side}:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def report(job: str, turns: dict[str, list[dict]]) -> None:
    ours = turns["unbroken"]
    for side, results in turns.items():
        seconds, peak = (median(result[figure] for result in results) for figure in ("seconds", "peak_mib"))
        spread = " to ".join(f"{pick(result['seconds'] for result in results):.2f}" for pick in (min, max))
        gap = max(abs(a / b - 1) for a, b in zip(results[0]["losses"], ours[0]["losses"], strict=True))
        name = side if side == "unbroken" else f"TRL, {side}"
        ratio = seconds / median(result["seconds"] for result in ours)
        print(f"| {job} | {name} | {seconds:.2f} ({spread}) | {ratio:.2f} | {peak:,.0f} | {gap:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file, such as WikiText-2's validation set")
    parser.add_argument("chats", type=Path, help="JSONL in OpenAI's preference format, such as Intel's orca_dpo_pairs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=list(jobs.MAX_LENGTH), default=list(jobs.MAX_LENGTH))
    parser.add_argument("--settings", nargs="*", choices=list(TRL_SETTINGS), default=list(TRL_SETTINGS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        jobs.build(Path(name), arguments.text, arguments.chats)
        print(
            f"| Job | Side | Seconds for {jobs.STEPS - 1} steps | Relative | Peak MiB | Loss gap |\n" + "|---" * 6 + "|"
        )
        for job in arguments.jobs:
            turns: dict[str, list[dict]] = {side: [] for side in ("unbroken", *arguments.settings)}
            for _ in range(arguments.rounds):
                for side, results in turns.items():
                    results.append(turn(Path(name), job, side))
            report(job, turns)


if __name__ == "__main__":
    main()
