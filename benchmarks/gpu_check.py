"""Checks the CUDA paths on models with random weights, then times each job. It needs no network.

It ends within eight minutes, so what matters most comes first: the checks, our own speed, and then the peers.
`--tiny` runs the same steps on small models, which a CPU can do.
"""

import argparse
import gc
import io
import json
import math
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import sides
import synthetic
import torch
from measure import table

import unbroken
from unbroken.engines import DTYPES
from unbroken.models.attention import kernels
from unbroken.models.scratch import ScratchWeights
from unbroken.models.self_check import attention_reason
from unbroken.runs.recorder import LeadRecorder
from unbroken.runs.run_dir import RunDir
from unbroken.shards import WEIGHT
from unbroken.tracking.metrics import Metrics
from unbroken.training.device import compiles
from unbroken.training.step import Stepper

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
MODELLED = json.loads(Path(__file__).with_name("modelled.json").read_text())
PEER_MICRO_BATCH = {"1B pretraining": 4, "8B LoRA": 1, "1B DPO": 4, "1B KTO": 8, "1B SFT": 8, "BERT MLM": 64}
SECONDS_ALLOWED = 470
TUNED = {"train.compile": True}
PLAIN = {"model.fast_path": False, "train.precision": "fp32", "train.compile": False}


class Workshop:
    def __init__(self, folder: Path, tiny: bool) -> None:
        self.folder, self.tiny, self._jobs = folder, tiny, synthetic.Jobs(folder)

    def job(self, name: str, kind: str, model: str, batch_size: int, length: int, settings: dict) -> dict:
        if self.tiny:
            model, batch_size, length = "tiny" + " mixture" * model.endswith("mixture"), 4, 32
        return self._jobs.write(name, kind, model, batch_size, length, settings)

    def train(self, job: dict, changes: dict, run: str | None = None, nproc: int = 1) -> RunDir:
        """Raises if the run went without a kernel that it should have had."""
        scratch = str(self.folder / run) if run else tempfile.mkdtemp(dir=self.folder)
        Path(scratch).mkdir(exist_ok=True)
        config = sides.our_config(job, scratch, changes)
        run_dir = RunDir.of(config.run_dir)
        with suppress(Timed):
            unbroken.train(config, nproc)
        ready = run_dir.events.summary().latest["ready"]
        fast = config.model.fast_path
        compiled = compiles(config.train, fast, DEVICE.type)
        attention = kernels.installed(DEVICE, DTYPES[config.train.precision]) if fast else []
        expected = {"attention": attention[::-1], "fused_head": compiled and fast, "compiled_blocks": compiled}
        expected["recurrent"] = False  # none of these models has such layers
        expected["fused_nf4"] = bool(config.model.quantize) and (compiled or GPU)
        assert ready["kernels"] == expected, f"a start-up check failed, and the run had only {ready['kernels']}"
        return run_dir


def gap(ours: RunDir, theirs: RunDir, figure: str = "loss") -> float:
    lines = zip(Metrics(ours.root).read(), Metrics(theirs.root).read(), strict=True)
    return max(abs((a[figure] or math.inf) / b[figure] - 1) for a, b in lines)


def gradient_gap(ours: RunDir, theirs: RunDir) -> float:
    """Adam's first moment is a mean of the steps' gradients."""
    saved = [run.latest() for run in (ours, theirs)]
    sizes = {name: math.prod(tensor.shape) for name, tensor in saved[0].manifest.tensors.items()}
    a, b = (torch.cat([each.read(name, 0, size, "exp_avg") for name, size in sizes.items()]) for each in saved)
    return ((a - b).norm() / b.norm()).item()


def checks(shop: Workshop) -> Iterator[tuple[str, Callable[[], float], float]]:
    """Each check's name, how to measure its relative error, and the most that is allowed."""
    for kernel in kernels.installed(DEVICE, torch.bfloat16):
        yield f"{kernel} with windows, prefixes, dropout or a soft cap", partial(attention_error, kernel), 0

    # With a rate of 0 the weights stay, so rounding does not compound over the steps.
    still = {"optimizer.lr": 0, "optimizer.max_grad_norm": None}

    def against_plain(job: dict) -> float:
        tuned, plain = shop.train(job, still | TUNED), shop.train(job, still | PLAIN)
        return max(gap(tuned, plain), gradient_gap(tuned, plain))

    for kind in ("sft", "mlm", "dpo", "kto"):
        measure = partial(against_plain, shop.job(kind, kind, "small", 8, 256, {}))
        yield f"{kind}: compiled in bf16 against the plain path in fp32, in loss and gradients", measure, 0.05

    four_bits = shop.job("qlora", "sft", "small", 8, 256, {"lora": {"r": 8}, "quantize": "nf4"})
    yield "QLoRA, likewise", partial(against_plain, four_bits), 0.05

    job = shop.job("sft", "sft", "small", 8, 256, {})
    exact = cache(lambda: shop.train(job, PLAIN))
    variants = {
        "fp16": {"train.precision": "fp16", "train.compile": False},
        "selectively recomputed": {"train.activation_checkpointing": "selective"},
        "compiled and recomputed": TUNED | {"train.activation_checkpointing": True},
        "compiled under DDP": TUNED | {"engine.name": "ddp"},
    }
    if find_spec("deepspeed"):
        variants["compiled under ZeRO-3"] = TUNED | {"engine.name": "deepspeed"}
    for name, changes in variants.items():
        yield f"{name} against fp32", lambda changes=changes: gap(shop.train(job, changes), exact()), 0.01

    def muon(nproc: int) -> float:
        changes = {"optimizer.name": "muon", "train.compile": False}
        return gap(shop.train(job, changes, nproc=nproc), shop.train(job, changes | PLAIN))

    yield "Muon in bf16 against fp32", partial(muon, min(2, max(1, torch.cuda.device_count()))), 0.01
    if torch.cuda.device_count() > 1:
        yield "compiled on two ranks over NCCL against fp32", lambda: gap(shop.train(job, {}, nproc=2), exact()), 0.01

    def divided(job: dict, changes: dict) -> float:
        ours, plain = shop.train(job, still | changes, nproc=2), shop.train(job, still | PLAIN)
        return max(gap(ours, plain), gap(ours, plain, "grad_norm"))

    if torch.cuda.device_count() > 1 or not GPU:
        lean = {
            "engine.context_parallel": 2,
            "train.tile_tokens": 16 if shop.tiny else 128,
            "train.offload_activations": True,
        }
        yield "context parallelism with tiles and offload against fp32", partial(divided, job, lean), 0.05
        mixture = shop.job("mixture", "sft", "small mixture", 8, 256, {})
        yield "expert parallelism against fp32", partial(divided, mixture, {"engine.expert_parallel": 2}), 0.05

    def resumed() -> float:
        changes = TUNED | {"train.deterministic": True, "checkpoint.every_steps": 2}
        (shop.train(job, changes, "resumed").checkpoints / "step-00000004").remove()
        run, unbroken_run = shop.train(job, changes, "resumed"), shop.train(job, changes)
        assert [event["step"] for event in run.events.read() if event["event"] == "restore"] == [2]
        return max(gap(run, unbroken_run), gradient_gap(run, unbroken_run))

    def stepped_down() -> float:
        take_step, sizes = Stepper.step, iter([2**50])

        def greedy(*arguments: object) -> object:
            torch.empty(next(sizes, 0), device=DEVICE)
            return take_step(*arguments)

        with patch.object(Stepper, "step", greedy):
            run = shop.train(job, {"train.compile": False})
        assert "step_down" in run.events.summary().latest
        return gap(run, exact())

    yield "a deterministic resume from a background save against an unbroken run", resumed, 0
    yield "stepping down after running out of memory against fp32", stepped_down, 0.01


def attention_error(kernel: str) -> float:
    if reason := attention_reason(kernel, DEVICE, torch.bfloat16):
        raise AssertionError(reason)
    return 0.0


class Timed(Exception):
    """Ends a run after its last step, before it would spend minutes on saving random weights."""


def our_turn(shop: Workshop, job: dict) -> dict:
    lines = []

    def record(self: LeadRecorder, figures: dict, evaluation: None) -> None:
        lines.append(figures)
        if len(lines) == job["steps"]:
            raise Timed

    def draw(self: ScratchWeights, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        """On the device: a CPU would take minutes over 8B values."""
        values = torch.randn(stop - start, device="cuda" if GPU else "cpu")
        return values.fill_(1) if "norm" in name.lower() and name.endswith("weight") else values.mul_(0.02)

    with patch.object(LeadRecorder, "step", record), patch.object(ScratchWeights, "read", draw):
        shop.train(job, {})
    return sides.summary(lines) | {"mfu": lines[-1].get("mfu"), "peak": lines[-1]["peak_memory_gib"]}


def speed(shop: Workshop, job: dict, measured: dict[str, dict]) -> list[str]:
    ours = measured[job["name"]] = quietly(lambda: our_turn(shop, job))
    modelled = MODELLED[job["name"]]
    return [
        job["name"],
        f"{ours['tokens'] / ours['seconds']:,.0f}",
        f"{modelled['tokens_per_second']:,.0f}",
        f"{ours['mfu']:.0%}" if ours["mfu"] else "",
        f"{modelled['mfu']:.0%}",
        f"{ours['peak']:.1f}",
        f"{modelled['peak'] / 2**30:.1f}",
    ]


def beside_peer(shop: Workshop, job: dict, ours: dict) -> list[str]:
    peer = "TRL" if find_spec("trl") and job["objective"] != "mlm" else "Trainer"
    if peer == "Trainer" and job["objective"] in ("dpo", "kto"):
        return [job["name"], "needs TRL"]
    micro_batch = 2 if shop.tiny else PEER_MICRO_BATCH[job["name"]]
    try:
        theirs = quietly(partial(sides.peer, job, micro_batch, {"plain_trainer": peer == "Trainer"}))
    except torch.OutOfMemoryError:
        return [job["name"], f"{peer} ran out of memory"]
    return [job["name"], f"{peer} {theirs['seconds'] / ours['seconds']:.2f}"]


def quietly(work: Callable[[], object]):
    with ExitStack() as stack:
        stack.callback(torch.cuda.empty_cache)
        stack.callback(gc.collect)
        stack.enter_context(patch.dict(os.environ))  # the peer sets RANK, which would pass for a launcher's
        stack.enter_context(redirect_stdout(io.StringIO()))
        return work()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny, began, failures = parser.parse_args().tiny, time.monotonic(), []
    if not (GPU or tiny):
        sys.exit("There is no GPU here. --tiny runs the same steps on a CPU.")
    if not GPU:  # traced all the same, but a minute of compiling C++ would say nothing about Triton's kernels
        torch.compiler.set_stance(force_backend="aot_eager")
    print(torch.cuda.get_device_name() if GPU else "CPU", "with torch", torch.__version__)

    def checked(name: str, measure: Callable[[], float], bound: float) -> list[str]:
        try:
            error = quietly(measure)
        except Exception:
            error = math.nan
            traceback.print_exc()
        failures.extend([] if error <= bound else [name])
        return [name, f"{error:.1e}", f"{bound:g}", "passed" if error <= bound else "FAILED"]

    def row(job: dict, make: Callable[[], list[str]]) -> list[str]:
        try:
            return make()
        except Exception:
            traceback.print_exc()
            failures.append(job["name"])
            return [job["name"], "FAILED"]

    def out_of_time() -> None:
        print(f"\nOut of time after {SECONDS_ALLOWED} s; {len(failures)} failed so far", flush=True)
        shutil.rmtree(name, ignore_errors=True)
        os._exit(bool(failures) or not all_checked.is_set())

    with tempfile.TemporaryDirectory() as name:
        all_checked = threading.Event()
        timer = threading.Timer(SECONDS_ALLOWED, out_of_time)
        timer.daemon = True
        timer.start()
        shop = Workshop(Path(name), tiny)
        table(["Check", "Error", "Allowed", "Result"], (checked(*check) for check in checks(shop)))
        all_checked.set()
        timed = [shop.job(title, *job) for title, job in synthetic.ON_ONE_GPU.items()]
        measured: dict[str, dict] = {}
        print("\nModelled figures are for an H100 and the full-size model, from `make gpu-sim`.")
        table(
            ["Job", "Tokens/s", "modelled", "MFU", "modelled", "Peak GiB", "modelled"],
            (row(job, partial(speed, shop, job, measured)) for job in timed),
        )
        table(
            ["Job", "The peer's time over ours"],
            (row(j, partial(beside_peer, shop, j, measured[j["name"]])) for j in timed if j["name"] in measured),
        )
    print(f"\n{time.monotonic() - began:.0f} s; {len(failures)} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
