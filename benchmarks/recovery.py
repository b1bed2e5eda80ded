"""From a rank's SIGKILL to the end of the next step, beside TRL from its launch to the end of its first step."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import small_jobs

from unbroken.launch.drill import drill

ROUNDS = 5
TRL_FIRST_STEP = """
import json, os, sys
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

class Leave(TrainerCallback):
    def on_step_end(self, *arguments, **options):
        os._exit(0)

rows = Dataset.from_list([json.loads(line) for line in open("causal.jsonl")])
arguments = SFTConfig("trl", per_device_train_batch_size=6, max_length=64, use_cpu=True, bf16=False, report_to="none")
SFTTrainer("llama", arguments, train_dataset=rows, callbacks=[Leave()]).train()
sys.exit(1)
"""


def trl_cold_start(folder: Path) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", TRL_FIRST_STEP], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small_jobs.build(folder)
        times = {"TRL's cold start, 1 process": [trl_cold_start(folder) for _ in range(ROUNDS)]}
        for engine in ("fsdp", "deepspeed"):
            config = small_jobs.config(folder, engine)
            report = drill(config, ["kill-in-a-step"] * ROUNDS, 2, 0, None, say=lambda line: None)
            times[f"unbroken after a SIGKILL, 2 {engine} ranks"] = [
                result.recovery_seconds for result in report.results
            ]
    print("| Side | Seconds | Share of TRL's |\n|---|---|---|")
    for side, seconds in times.items():
        share = median(seconds) / median(next(iter(times.values())))
        print(f"| {side} | {median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f}) | {share:.2f} |")
