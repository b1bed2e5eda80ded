"""TRL on two DDP ranks that are killed, started again at once, and relieved of any half-written checkpoint."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

RANKS = 2


class Job:
    def __init__(self, folder: Path, name: str, save_steps: int) -> None:
        self._arguments = [folder, folder / name, str(save_steps)]
        self._output = folder / name
        self._output.mkdir()
        (self._output / "log").touch()
        self.start()

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
        group |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
        with (self._output / "console").open("ab") as console:
            self._ranks = [
                subprocess.Popen(
                    [sys.executable, __file__, *self._arguments],
                    env=os.environ | group | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdout=console,
                    stderr=console,
                )
                for rank in range(RANKS)
            ]

    def kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
            rank.wait()
        whole = {f"checkpoint-{line['step']}" for line in self.log("save")}
        for checkpoint in self._output.glob("checkpoint-*"):
            if checkpoint.name not in whole:
                shutil.rmtree(checkpoint)

    def log(self, kind: str) -> list[dict]:
        lines = map(json.loads, (self._output / "log").read_text().splitlines())
        return [line for line in lines if line["kind"] == kind]

    def wait_for(self, kind: str, count: int) -> None:
        while len(self.log(kind)) < count:
            assert all(rank.poll() is None for rank in self._ranks), (self._output / "console").read_text()
            time.sleep(0.05)


def run(folder: Path, moments: list[float], seconds: float) -> dict:
    trial = Job(folder, "trl-trial", save_steps=2)
    trial.wait_for("save", 4)
    trial.kill()
    step, save = (median(line["seconds"] for line in trial.log(kind)[1:]) for kind in ("step", "save"))
    save_steps = max(1, round(math.sqrt(2 * save * 60) / step))  # Young's best interval

    job = Job(folder, "trl", save_steps)
    job.wait_for("step", 1)
    began = time.time()
    struck = []
    for moment in moments:
        time.sleep(max(0.0, began + moment - time.time()))
        struck.append(time.time())
        job.kill()
        job.start()
    time.sleep(max(0.0, began + seconds - time.time()))
    job.kill()

    steps = job.log("step")
    restarts = job.log("ready")[1:]
    kept = {line["step"]: line["seconds"] for line in steps if line["step"] > 1}
    lost = []
    for earlier, restart in zip(job.log("ready"), restarts, strict=False):
        attempt = [line for line in steps if earlier["time"] < line["time"] < restart["time"]]
        lost.append(sum(line["seconds"] for line in attempt if line["step"] > restart["step"]))
    return {
        "interval": save_steps * step,
        "steps": len(kept),
        "goodput": sum(kept.values()) / seconds,
        "lost": lost,
        "restart": [line["time"] - at for line, at in zip(restarts, struck, strict=True)],
    }


def be_a_rank(folder: Path, output: Path, save_steps: int) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Clock(TrainerCallback):
        last = time.time()

        def note(self, kind: str, state) -> None:
            now = time.time()
            if state.is_world_process_zero:
                line = {"kind": kind, "step": state.global_step, "time": now, "seconds": now - self.last}
                with (output / "log").open("a") as log:
                    log.write(json.dumps(line) + "\n")
            self.last = now

        def on_train_begin(self, arguments, state, control, **others):
            self.note("ready", state)

        def on_step_end(self, arguments, state, control, **others):
            self.note("step", state)

        def on_save(self, arguments, state, control, **others):
            self.note("save", state)

    settings = SFTConfig(
        output,
        max_steps=100_000,
        per_device_train_batch_size=1,
        learning_rate=1e-4,
        save_steps=save_steps,
        save_total_limit=2,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()])
    trainer = SFTTrainer(str(folder / "25M"), settings, train_dataset=rows, callbacks=[Clock()])
    trainer.train(resume_from_checkpoint=any(output.glob("checkpoint-*")) or None)


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
