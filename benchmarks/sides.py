"""Runs one job once, as one side would, and prints what it measured. `versus_trl.py` starts this for each turn."""

import json
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from jobs import BATCH_SIZE, MAX_LENGTH, STEPS

LEARNING_RATE = 1e-4
TRL_SETTINGS = {
    "one padded batch": {"per_device_train_batch_size": BATCH_SIZE},
    "micro-batches of 2": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": BATCH_SIZE // 2},
    "micro-batches of 1": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH_SIZE},
    "micro-batches of 1, recomputed": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": BATCH_SIZE,
        "gradient_checkpointing": True,
    },
}


def ours(folder: Path, job: str, scratch: Path) -> tuple[list[float], list[float]]:
    import unbroken

    config = unbroken.Config(
        run_dir=str(scratch / "run"),
        model={"path": str(folder / "model")},
        data={
            "train": str(folder / f"{job}.jsonl"),
            "cache": str(scratch),
            "max_length": MAX_LENGTH[job],
            "shuffle": False,
        },
        train={"batch_size": BATCH_SIZE, "max_steps": STEPS},
        optimizer={"lr": LEARNING_RATE},
    )
    unbroken.train(config)
    lines = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    return [line["step_seconds"] for line in lines], [line["loss"] for line in lines]


def trl(folder: Path, job: str, scratch: Path, setting: str) -> tuple[list[float], list[float]]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments, **options):
            ends.append(time.perf_counter())

    arguments = SFTConfig(
        output_dir=str(scratch),
        max_steps=STEPS,
        max_length=MAX_LENGTH[job],
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
        **{"gradient_checkpointing": False} | TRL_SETTINGS[setting],
    )
    rows = Dataset.from_list([json.loads(line) for line in (folder / f"{job}.jsonl").read_text().splitlines()])
    trainer = SFTTrainer(str(folder / "model"), arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return [end - start for start, end in pairwise(ends)], losses


if __name__ == "__main__":
    folder, job, side = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    with tempfile.TemporaryDirectory() as name:
        seconds, losses = ours(folder, job, Path(name)) if side == "unbroken" else trl(folder, job, Path(name), side)
    # Unlike getrusage, this does not start from the parent's size.
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print("\n" + json.dumps({"seconds": sum(seconds[1:]), "losses": losses, "peak_mib": peak_kib / 1024}))
