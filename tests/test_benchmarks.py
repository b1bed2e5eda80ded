"""Some benchmarks write the stored formats themselves, so a change of format must reach them too.

The GPU check runs here in its CPU mode, since time on a GPU is too short to mend it in.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.support.waiting import until
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.dataset import Dataset
from unbroken.storage import Location

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
# Packages that a GPU machine with no network is likely to lack.
ABSENT = ("bitsandbytes", "datasets", "deepspeed", "kernels", "plotly", "ray", "trl", "wandb")
# The check with a part of small tasks in the place of its first, and nothing slow to import.
TOY_PART = """
import os, subprocess, sys, time
from gpu_check import command, processes, task
from gpu_check.task import Task

def passes(context):
    context.check("adds", True, "2")

def raises(context):
    raise ValueError("no such kernel")

def crashes(context):
    os.abort()

def hangs(context):
    context.check("begins", True, "")
    (context.folder / "weights").write_text("large")
    subprocess.run(["sh", "-c", "setsid sleep 300 &"])
    time.sleep(300)

def run(scheduler):
    tasks = [Task(each.__name__, each) for each in (raises, crashes, passes, hangs)]
    scheduler.run([Task("stalls", hangs, seconds=1), *tasks], at_once=1)

def main(free_gib=0):
    sys.modules["gpu_check.toy"] = sys.modules[__name__]
    command.PARTS[1] = "toy"
    command.FREE_GIB = command.FREE_GIB_WHEN_TINY = free_gib
    command.describe_machine = lambda options: "A toy."
    processes.count_gpus = lambda: 1
    task._SLOW_IMPORTS = ()
    sys.exit(command.main())
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module


@pytest.mark.parametrize(("windows", "examples"), [(True, 3 * 2**17 // 4096), (False, 3 * 2**17 // 512)])
def test_the_synthetic_dataset_reads_as_a_prepared_one(script, monkeypatch, tmp_path, windows, examples):
    data_path = script("data_path")
    monkeypatch.setattr(data_path, "SHARD_TOKENS", 2**17)
    monkeypatch.setattr(data_path, "TRILLION", 3 * 2**17)
    data_path.synthesise(tmp_path / "data", windows)
    corpus = Corpus([Dataset(Location.of(str(tmp_path / "data")))])
    assert len(corpus) == examples
    assert corpus.read([0])[0].tokens[:4].tolist() == [0, 1, 2, 3]
    data_path.first_batch(str(tmp_path / "data"), 0.5)


def test_a_simulated_checkpoint_read_on_the_ranks_that_wrote_it_fetches_nothing_twice(script):
    assert script("growth").simulate(8, 8)["excess"] == 1


class GpuCheck:
    """The command, with a TMPDIR of its own. Its processes are known by $OUT, which they all inherit."""

    def __init__(self, folder):
        self.out = folder / "out"
        self.scratch = folder / "scratch"
        self.site = folder / "site"
        self.scratch.mkdir()
        self.site.mkdir()
        self.process = None

    def in_every_process(self, code):
        (self.site / "sitecustomize.py").write_text(code)

    def start(self, *arguments, program=(BENCHMARKS / "gpu_check", "--tiny"), paths=()):
        environment = os.environ | {"OUT": str(self.out), "TMPDIR": str(self.scratch)}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, [self.site, *paths]))
        self.process = subprocess.Popen([sys.executable, *program, *arguments], env=environment)
        return self

    def start_toy(self, *arguments, free_gib=0):
        (self.site / "toy.py").write_text(TOY_PART)
        program = ("-c", f"import toy; toy.main({free_gib})", "--part=1")
        return self.start(*arguments, program=program, paths=[BENCHMARKS, BENCHMARKS.parent / "src"])

    def finish(self):
        """Return the exit code, once it is certain that nothing is left behind."""
        code = self.process.wait()
        assert self.processes() == []
        assert list(self.scratch.iterdir()) == []
        return code

    def results(self, part):
        file = self.out / f"part-{part}.md"
        return file.read_text() if file.exists() else ""

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("OUT") == str(self.out):
                    found.append(process)
        return found


@pytest.fixture
def check(tmp_path):
    command = GpuCheck(tmp_path)
    yield command
    for process in command.processes():
        process.kill()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_the_gpu_check_runs_its_three_parts_in_turn(check):
    code = check.start("--only=DPO", "--only=8B", "--only=collectives", "--set=tracking.peak_tflops=1").finish()
    assert code == 0, [check.results(part) for part in (1, 2, 3)]
    assert check.results(1).count("| passed |") == 6
    assert "| DPO | compiled under FSDP2 on one rank | passed |" in check.results(2)
    assert "compiled_blocks" in check.results(2)
    assert "| gloo on one rank | passed |" in check.results(2)
    for row in ("| 8B LoRA | unbroken |", "| 8B LoRA | Trainer |", "| 1B DPO | TRL |", "| 8B LoRA | aten::"):
        assert row in check.results(3)
    assert "| MFU " in check.results(3)
    assert "| 12,473 |" in check.results(3)
    assert "Saved step" not in (check.out / "part-3.log").read_text()


@pytest.mark.thorough
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("part", "row", "count"), [(1, "| passed |", 32), (2, "| passed |", 38), (3, "| unbroken |", 6)]
)
def test_each_part_of_the_gpu_check_runs_whole_without_the_larger_packages(check, part, row, count):
    check.in_every_process(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    assert check.start(f"--part={part}", "--seconds=1400").finish() == 0, check.results(part)
    assert check.results(part).count(row) == count


@pytest.mark.thorough
def test_the_gpu_check_tries_deepspeed_and_trl_where_they_are_installed(check):
    assert check.start("--part=2", "--part=3", "--only=DeepSpeed", "--only=TRL").finish() == 0
    assert "| compiled under ZeRO-3 | passed |" in check.results(2)
    assert check.results(3).count("| TRL |") == 3


@pytest.mark.thorough
def test_the_gpu_check_fails_a_gradient_that_is_a_tenth_too_large(check):
    assert check.start("--part=2", "--only=KTO", "--set=objective.beta=0.11", "--set=train.compile=false").finish() == 1
    assert check.results(2).count("| FAILED |") == 2


@pytest.mark.slow
@pytest.mark.thorough
def test_a_signal_ends_the_gpu_check_with_its_results_kept_and_nothing_left_behind(check):
    # With torch imported, the agent spawns its rank as on a GPU, which puts semaphores in /dev/shm.
    check.in_every_process("import sys\nif 'train' in sys.orig_argv:\n    import torch")
    check.start("--only=SFT")
    until(lambda: "| trains on the tuned path | passed |" in check.results(1), 240)
    assert "Not finished." in check.results(1)
    mapped = set()
    for process in check.processes():
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            mapped |= {int(line.split()[4]) for line in lines if "/dev/shm/" in line}
    assert mapped & {entry.inode() for entry in os.scandir("/dev/shm")}

    check.process.send_signal(signal.SIGTERM)
    assert check.finish() == 1
    assert "| trains on the tuned path | passed |" in check.results(1)
    assert "SIGTERM came before the end of SFT" in check.results(1)
    assert check.results(2) == ""
    assert not mapped & {entry.inode() for entry in os.scandir("/dev/shm")}


@pytest.mark.slow
def test_a_part_that_runs_out_of_time_fails_and_says_where_it_was(check):
    assert check.start_toy("--tiny", "--only=passes", "--only=hangs", "--seconds=4").finish() == 1
    assert "| passes | adds | passed | 2 |" in check.results(1)
    assert "| hangs | begins | passed |" in check.results(1)
    assert "time ran out before the end of hangs. 0 failed." in check.results(1)
    assert "in hangs" in (check.out / "part-1.log").read_text()


@pytest.mark.slow
def test_a_task_that_stalls_raises_or_crashes_fails_its_part_and_the_next_still_runs(check):
    assert check.start_toy("--tiny", "--only=stalls", "--only=raises", "--only=crashes", "--only=passes").finish() == 1
    for found in ("it was ended after 1 s", "ValueError: no such kernel", "its process ended with code -6"):
        assert f"| FAILED | {found}" in check.results(1)
    assert "| passes | adds | passed | 2 |" in check.results(1)


@pytest.mark.thorough
def test_a_task_runs_in_a_fresh_interpreter_as_on_a_gpu(check):
    assert check.start_toy("--only=passes").finish() == 0
    assert "| passes | adds | passed | 2 |" in check.results(1)


@pytest.mark.parametrize(("free_gib", "only", "cause"), [(10**9, "passes", "GiB of disk"), (0, "x", "matches no task")])
def test_a_part_that_cannot_begin_fails(check, free_gib, only, cause):
    assert check.start_toy("--tiny", f"--only={only}", free_gib=free_gib).finish() == 1
    assert cause in check.results(1)
    assert "| passed |" not in check.results(1)


def test_the_gpu_check_finds_one_bit_of_difference_between_two_runs(script, tmp_path):
    runs = script("gpu_check.runs")
    context = script("gpu_check.task").Context("twins", tmp_path, None)
    job = dict.fromkeys(["lora", "objective", "rows", "max_length", "batch_size", "steps", "precision"])

    def written(last):
        run = runs.Run(context, job | {"model": "none"}, [])
        for folder in ("checkpoints/step-00000001", "export"):
            (run.folder / folder).mkdir(parents=True)
            pieces = {"weight/w@0": torch.ones(2), "weight/w@2": torch.tensor([last])}
            save_file(pieces, run.folder / folder / "model.safetensors")
        (run.folder / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 2.0, "grad_norm": last, "tokens": 9}))
        return run

    assert runs.differences(written(1.0), written(1.0)) == []
    assert runs.differences(written(1.0), written(1 + 2**-23)) == ["step 1", "weight/w", "export/model.safetensors"]


def test_kernels_that_overlap_keep_the_gpu_busy_only_once(script):
    kernels = [("product", 6, 2), ("product", 0, 3), ("copy", 1, 1), ("copy", 2, 2)]
    timeline = script("gpu_check.timeline").Timeline(kernels, seconds=10)
    assert timeline.busy_seconds() == 6
    assert timeline.longest(1) == [("product", 5, 2)]
