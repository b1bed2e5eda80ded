"""Kills ranks with SIGKILL, in steps and in saves, under every objective and both sharded engines."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import small_jobs

from unbroken.launch.drill import drill

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=13, help="for each of the eight jobs")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faults = (["kill-in-a-step", "kill-in-a-save"] * arguments.kills)[: arguments.kills]
    jobs = [(objective, engine) for objective in small_jobs.OBJECTIVES for engine in ("fsdp", "deepspeed")]
    passed = True
    with tempfile.TemporaryDirectory() as name:
        small_jobs.build(Path(name))
        print("| Objective | Engine | Kills | Inside a save | Most steps lost | Median recovery | Bit-identical |")
        print("|---" * 7 + "|")
        for number, (objective, engine) in enumerate(jobs):
            config = small_jobs.config(Path(name), objective, engine)
            report = drill(config, faults, 2, arguments.seed + number, None, say=lambda line: None)
            landed = [result for result in report.results if result.lost_steps is not None]
            in_saves = sum(result.fault == "kill-in-a-save" and not result.remark for result in landed)
            lost, recovery = max(b.lost_steps for b in landed), median(b.recovery_seconds for b in landed)
            verdict = "yes" if report.passed else "; ".join(report.findings)
            print(
                f"| {objective} | {engine} | {len(landed)} | {in_saves} | {lost} | {recovery:.1f} s | {verdict} |",
                flush=True,
            )
            passed &= report.passed
    sys.exit(not passed)
