"""Part 1: each job trains under `unbroken train`, is killed twice, must end as a clean twin does, and is audited.

Where there are several GPUs, the job resumes on more ranks than it began with. One GPU can still hold several ranks,
if they talk over gloo, and they must get the bits of one.

A GPU's steps can be shorter than the time between two looks at a run, so a run of a set length might end before its
kill. The run is therefore endless at first, under a constant rate, and gets its length when it resumes for the last
time.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist

import unbroken
from gpu_check import processes
from gpu_check.inputs import Inputs
from gpu_check.runs import PLAIN, Run, differences, loss_error
from gpu_check.scheduler import Scheduler
from gpu_check.task import Context, Task
from unbroken.distributed import World
from unbroken.resilience.notices import Notices
from unbroken.training.attempt import run_attempt

# Each job's objective and model.
JOBS = {
    "pretraining": ("causal", "qwen3_moe"),
    "SFT": ("sft", "llama"),
    "MLM": ("mlm", "bert"),
    "DPO": ("dpo", "llama"),
    "KTO": ("kto", "llama"),
}
MOST_RANKS = 3
SHARED_STEPS = 4
ENDLESS = 1_000_000
STEPS_BETWEEN_SNAPSHOTS = 4
# A snapshot is certainly whole once the next has begun.
STEPS_BEFORE_THE_FIRST_KILL = 2 * STEPS_BETWEEN_SNAPSHOTS + 2
STEPS_AFTER_A_START = 3
# Rounding compounds over the steps, so the eager curve is a short one.
EAGER_STEPS = 16
CURVE_TOLERANCE = 0.02


def run(scheduler: Scheduler) -> None:
    inputs = Inputs(scheduler.folder, scheduler.options.tiny)
    tasks = []
    for name, (kind, family) in JOBS.items():
        job = inputs.of_family(kind, family, steps=64)
        tasks.append(Task(name, kill_and_resume, (job,)))
    tasks.append(Task("three ranks on one device", share_a_device, (inputs.of_family("sft", "llama", SHARED_STEPS),)))
    scheduler.run(tasks, at_once=processes.CORES // 3)


def kill_and_resume(context: Context, job: dict) -> None:
    shared = _shared_overrides(job, context.options.tiny)
    tuned = [*shared, "train.deterministic=true", *context.options.overrides]
    # Restarts would hide a crash, so the only one allowed is for the rank that is killed.
    protected = [f"checkpoint.snapshot_every_steps={STEPS_BETWEEN_SNAPSHOTS}", "resilience.max_restarts=1"]
    unprotected = ["checkpoint.snapshot_every_steps=null", "resilience.max_restarts=0"]
    killed = Run(context, job, [*tuned, *protected])

    command = Command(killed, ENDLESS)
    command.wait_for_step(STEPS_BEFORE_THE_FIRST_KILL)
    _check_start(context, killed)

    command.kill_rank()
    _check_restore(context, command, "resumes from a snapshot after its rank is killed", "memory", 0)

    command.save()
    command.wait_for_step(killed.step() + STEPS_AFTER_A_START)
    command.kill()
    steps = max(EAGER_STEPS, killed.step() + 2 * STEPS_AFTER_A_START)
    restores = len(killed.events("restore"))
    ranks = 2 if context.options.tiny else min(MOST_RANKS, processes.count_gpus())
    resumed = Command(killed, steps, ranks)
    twin = Command(Run(context, job, [*tuned, *unprotected]), steps)
    _check_restore(context, resumed, "resumes from a checkpoint after its agent is killed", "storage", restores)

    with context.trying("follows the eager curve"):
        eager = Run(context, job, [*shared, *PLAIN, f"train.max_steps={EAGER_STEPS}"]).train()
        resumed.finish()
        _check_curve(context, killed, eager)

    resumed.finish()
    twin.finish()
    if len(failures := killed.events("failure")) > 1:
        context.check("fails only when it is killed", False, " ".join(event["message"] for event in failures))
    _check_twin(context, killed, twin.run, ranks)
    with context.trying("passes an audit"):
        audit = unbroken.audit(killed.folder)
        context.check("passes an audit", audit.matches, str(audit))


def share_a_device(context: Context, job: dict) -> None:
    same_bits = [*_shared_overrides(job, context.options.tiny), "train.deterministic=true", *context.options.overrides]
    layouts = {"unsharded": ["engine.shard_size=1"], "FSDP2": ["engine.shard_size=null", "resilience.recheck=1"]}
    runs = {name: Run(context, job, [*same_bits, *layout]) for name, layout in layouts.items()}
    configs = [unbroken.load_config(run.config_file, run.overrides) for run in runs.values()]
    arguments = (configs, str(context.folder / "store"))
    ranks = torch.multiprocessing.start_processes(_rank_over_gloo, arguments, MOST_RANKS, join=False)
    alone = Run(context, job, same_bits).train()
    while not ranks.join():
        pass
    for name, run in runs.items():
        differing = differences(run, alone)
        found = f"{len(differing)} differ, first {differing[0]}" if differing else run.kernels()
        context.check(f"{name} equals one rank in every bit", not differing, found)


def _rank_over_gloo(rank: int, configs: list[unbroken.Config], store_file: str) -> None:
    """NCCL refuses to have two ranks on one GPU."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(store_file, -1)
    dist.init_process_group("gloo", store=dist.PrefixStore("group", store), rank=rank, world_size=MOST_RANKS)
    world = World(rank, MOST_RANKS, rank, device, store)
    for config in configs:
        run_attempt(config, world, Notices())
    world.any(leaving=True)


def _shared_overrides(job: dict, tiny: bool) -> list[str]:
    # So a step has several micro-batches, and all the runs fit on one GPU together.
    overrides = [f"train.micro_batch_tokens={64 if tiny else 2048}"]
    if job["objective"] in ("dpo", "kto"):  # the eager run would choose to precompute
        overrides.append("objective.reference_mode=copy")
    if job["objective"] == "mlm":  # a resumed run must draw the same masks, in the attention kernel too
        overrides.append("model.overrides={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}")
    return overrides


def _check_start(context: Context, run: Run) -> None:
    ready = run.events("ready")[-1]
    is_tuned = context.options.tiny or ready["kernels"]["compiled_blocks"]
    found = " ".join([f"{run.kernels()}; ready in {ready['seconds']:.0f} s.", *run.fallbacks()])
    context.check("trains on the tuned path", is_tuned and run.has_its_kernels(), found)


def _check_restore(context: Context, command: "Command", check: str, source: str, earlier: int) -> None:
    """Wait for the restore that follows so many `earlier` ones, and for some steps after it."""
    run = command.run
    command.wait_until(lambda: len(run.events("restore")) > earlier)
    restore = run.events("restore")[earlier]
    command.wait_for_step(restore["step"] + 1)
    seconds = time.monotonic() - command.restarted_at
    found = f"step {restore['step']} from {restore['source']}; the next step ended after {seconds:.0f} s"
    context.check(check, restore["source"] == source and restore["step"] > 0, found)
    command.wait_for_step(restore["step"] + STEPS_AFTER_A_START)


def _check_curve(context: Context, ours: Run, eager: Run) -> None:
    curve = eager.metrics()
    error = loss_error(ours.metrics()[:EAGER_STEPS], curve)
    found = f"{error:.1e} of {CURVE_TOLERANCE} allowed; loss {curve[0]['loss']:.3f} to {curve[-1]['loss']:.3f}"
    context.check("follows the eager curve", error <= CURVE_TOLERANCE, found)


def _check_twin(context: Context, killed: Run, twin: Run, ranks: int) -> None:
    check = "equals its clean twin in every bit"
    if differing := differences(killed, twin):
        error = loss_error(killed.metrics(), twin.metrics())
        found = f"{len(differing)} differ, first {differing[0]}; the losses by up to {error:.1e}"
        context.check(check, False, " ".join([f"{found}.", *killed.fallbacks(), *twin.fallbacks()]))
    else:
        context.check(check, True, f"{twin.step()} steps, the checkpoint and the export; ranks: 1, then {ranks}")


class Command:
    """`unbroken train`, under its agent."""

    def __init__(self, run: Run, steps: int, ranks: int = 1) -> None:
        self.run = run
        self.restarted_at = time.monotonic()
        arguments = ["train", str(run.config_file), *run.overrides, f"train.max_steps={steps}", f"--nproc={ranks}"]
        print("unbroken", *arguments)
        command = [sys.executable, "-m", "unbroken", *arguments]
        self._process = subprocess.Popen(command, preexec_fn=processes.die_with_parent)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            code = self._process.poll()  # before the condition, which the command may meet just as it ends
            if condition():
                return
            if code is not None:
                raise self._failure()
            time.sleep(0.05)

    def wait_for_step(self, step: int) -> None:
        self.wait_until(lambda: self.run.step() >= step)

    def save(self) -> None:
        """Ask for a checkpoint. The run removes the request once it has committed one."""
        request = self.run.folder / "save_now"
        request.touch()
        self.wait_until(lambda: not request.exists())

    def kill_rank(self) -> None:
        ((_, pid),) = self.run.events("start")[-1]["processes"]
        os.kill(pid, signal.SIGKILL)
        self.restarted_at = time.monotonic()

    def kill(self) -> None:
        """Kill the agent with all that it has started, as the loss of a node would."""
        agent = psutil.Process(self._process.pid)
        processes.kill([agent, *agent.children(recursive=True)])
        self._process.wait()

    def finish(self) -> None:
        if self._process.wait():
            raise self._failure()

    def _failure(self) -> RuntimeError:
        causes = [event["message"] for event in self.run.events("end") if "message" in event]
        return RuntimeError(" ".join([f"unbroken train exited with {self._process.returncode}.", *causes[-1:]]))
