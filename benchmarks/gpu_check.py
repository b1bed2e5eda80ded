"""Checks the CUDA paths on models with random weights, then times each job beside its peer. It needs no network.

`--tiny` runs the same steps on small models, which a CPU can do.
"""

import argparse
import gc
import io
import math
import os
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import jobs
import sides
import torch
from measure import table
from transformers import BertConfig, LlamaConfig

import unbroken
from unbroken.models.scratch import ScratchWeights
from unbroken.shards import WEIGHT
from unbroken.tracking.metrics import Metrics
from unbroken.training.recorder import LeadRecorder
from unbroken.training.run_dir import RunDir

WORDS = [f"{first}{second}" for first in "bdfgklmnprst" for second in ("a", "e", "ion", "ust", "ong")]
GPU = torch.cuda.is_available()
# Width, inner width, layers, heads, heads of keys.
SHAPES = {"small": (256, 512, 2, 4, 2), "1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8)}
AIMS = {"Pretraining": "50% MFU", "LoRA": "14,000 tokens/s", "DPO": "2.00", "KTO": "2.00"}
SECONDS_ALLOWED = 480


class Workshop:
    def __init__(self, folder: Path, tiny: bool) -> None:
        self.folder, self.tiny, self._rng = folder, tiny, random.Random(0)
        self._tokenizer = jobs.train_tokenizer([self._text(500) for _ in range(20)], 512)

    def job(self, name: str, objective: str, size: str, batch_size: int, length: int, **settings: object) -> dict:
        """Pretraining and LoRA get full windows; the others get rows of uneven lengths."""
        if self.tiny:
            size, batch_size, length = "small", 4, 32
        self._tokenizer.save_pretrained(model := self.folder / f"{size}-{objective == 'mlm'}")
        self._architecture(size, masked=objective == "mlm").save_pretrained(model)
        rows = [self._row(name, objective, length) for _ in range(batch_size * jobs.STEPS)]
        options = {"batch_size": batch_size, "max_length": length, "precision": "bf16"} | settings
        return jobs.write_job(self.folder, name, objective, model, rows, **options)

    def train(self, job: dict, changes: dict, run: str | None = None, nproc: int = 1) -> RunDir:
        scratch = str(self.folder / run) if run else tempfile.mkdtemp(dir=self.folder)
        Path(scratch).mkdir(exist_ok=True)
        unbroken.train(sides.our_config(job, scratch, changes), nproc)
        return RunDir.of(f"{scratch}/run")

    def _architecture(self, size: str, masked: bool) -> BertConfig | LlamaConfig:
        """Any masked model but the small one is BERT-base."""
        width, inner, layers, heads, key_heads = (32, 64, 2, 4, 2) if self.tiny else SHAPES[size]
        shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
        shape |= {"num_attention_heads": heads, "vocab_size": 512 if size == "small" else 128256}
        if masked:
            calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            return BertConfig(**shape if size == "small" else {}, **calm)
        shape |= {"num_key_value_heads": key_heads, "max_position_embeddings": 8192}
        return LlamaConfig(tie_word_embeddings=size != "8B", **shape)

    def _row(self, name: str, objective: str, length: int) -> dict:
        def part() -> str:
            return self._text(self._rng.randint(length // 16, length // 3))

        if name in ("Pretraining", "LoRA", "MLM"):
            tokens = self._rng.randint(length // 4, length) if name == "MLM" else length
            return {"input_ids": self._rng.choices(range(4, 400), k=tokens)}
        if objective == "dpo":
            return {"prompt": part(), "chosen": part(), "rejected": part()}
        vote = {"label": self._rng.random() < 0.5} if objective == "kto" else {}
        return {"prompt": part(), "completion": part()} | vote

    def _text(self, words: int) -> str:
        return "".join(f" {word}" for word in self._rng.choices(WORDS, k=words))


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
    # With a rate of 0 the weights stay, so rounding does not compound over the steps.
    still = {"optimizer.lr": 0, "optimizer.max_grad_norm": None}
    for name, objective in (("SFT", "causal"), ("MLM", "mlm"), ("DPO", "dpo"), ("KTO", "kto")):
        job = shop.job(name, objective, "small", 8, 256)

        def against_plain(job: dict = job) -> float:
            fast, plain = (
                shop.train(job, still),
                shop.train(job, still | {"model.fast_path": False, "train.precision": "fp32"}),
            )
            assert fast.events.read()[0]["fast_path"], "the model did not take the fast path"
            return max(gap(fast, plain), gradient_gap(fast, plain))

        yield (
            f"{objective}: the fast path in bf16 against the plain one in fp32, in loss and gradients",
            against_plain,
            0.05,
        )

    job = shop.job("SFT", "causal", "small", 8, 256)
    exact = cache(lambda: shop.train(job, {"train.precision": "fp32"}))
    yield "fp16 against fp32", lambda: gap(shop.train(job, {"train.precision": "fp16"}), exact()), 0.01
    yield "ddp against fp32", lambda: gap(shop.train(job, {"engine.name": "ddp"}), exact()), 0.01
    if find_spec("deepspeed"):
        yield "ZeRO-3 against fp32", lambda: gap(shop.train(job, {"engine.name": "deepspeed"}), exact()), 0.01
    if torch.cuda.device_count() > 1:  # every run above has used NCCL too, in a group of one
        yield "two ranks over NCCL against fp32", lambda: gap(shop.train(job, {}, nproc=2), exact()), 0.01

    def resumed() -> float:
        changes = {"train.precision": "fp32", "checkpoint.every_steps": 2}
        (shop.train(job, changes, "resumed").checkpoints / "step-00000004").remove()
        run = shop.train(job, changes, "resumed")
        assert [event["step"] for event in run.events.read() if event["event"] == "restore"] == [2]
        return max(gap(run, exact()), gradient_gap(run, exact()))

    yield "resuming from a background save against an unbroken run", resumed, 1e-3
    selective = {"train.activation_checkpointing": "selective"}
    yield "selectively recomputed against fp32", lambda: gap(shop.train(job, selective), exact()), 0.01
    with_compile = {"train.compile": True, "train.activation_checkpointing": True}
    yield "compiled and recomputed against fp32", lambda: gap(shop.train(job, with_compile), exact()), 0.01


class Timed(Exception):
    """Ends a run after its last step, before it would spend minutes on saving random weights."""


def our_turn(shop: Workshop, job: dict, changes: dict) -> dict:
    lines = []

    def record(self: LeadRecorder, figures: dict, evaluation: None) -> None:
        lines.append(figures)
        if len(lines) == job["steps"]:
            raise Timed

    def draw(self: ScratchWeights, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        """On the device: a CPU would take minutes over 8B values."""
        values = torch.randn(stop - start, device="cuda" if GPU else "cpu")
        return values.fill_(1) if "norm" in name.lower() and name.endswith("weight") else values.mul_(0.02)

    with patch.object(LeadRecorder, "step", record), patch.object(ScratchWeights, "read", draw), suppress(Timed):
        shop.train(job, changes)
    return sides.summary(lines) | {"mfu": lines[-1].get("mfu"), "peak": lines[-1]["peak_memory_gib"]}


def timings(shop: Workshop) -> Iterator[tuple[dict, dict, int]]:
    """Each job, our changes to the defaults, and the peer's micro-batch."""
    yield shop.job("Pretraining", "causal", "1B", 16, 2048), {"train.activation_checkpointing": False}, 4
    yield shop.job("DPO", "dpo", "1B", 32, 1024), {}, 4
    yield shop.job("KTO", "kto", "1B", 32, 1024), {}, 8
    yield (
        shop.job("LoRA", "causal", "8B", 4, 4096, lora={"r": 8}),
        {"train.micro_batch_tokens": 4096, "train.activation_checkpointing": False},
        1,
    )
    yield shop.job("SFT", "causal", "1B", 32, 1024), {}, 8
    yield shop.job("MLM", "mlm", "1B", 256, 512), {}, 64


def timed(shop: Workshop, job: dict, changes: dict, micro_batch: int) -> list[str]:
    ours = quietly(lambda: our_turn(shop, job, changes))
    peers = {"Trainer": {"plain_trainer": True}} if job["objective"] in ("causal", "mlm") else {}
    peers |= {"TRL": {}} if find_spec("trl") and job["objective"] != "mlm" else {}
    size = 2 if shop.tiny else micro_batch
    ratios = []
    for name, options in peers.items():
        try:
            ratios.append(f"{name} {quietly(partial(sides.peer, job, size, options))['seconds'] / ours['seconds']:.2f}")
        except torch.OutOfMemoryError:
            ratios.append(f"{name} ran out of memory")
    mfu = f"{ours['mfu']:.0%}" if ours["mfu"] else ""
    speed = f"{ours['tokens'] / ours['seconds']:,.0f}"
    return [job["name"], speed, mfu, f"{ours['peak']:.1f}", ", ".join(ratios) or "needs TRL", AIMS.get(job["name"], "")]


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

    def measured(job: dict, changes: dict, micro_batch: int) -> list[str]:
        if not tiny and time.monotonic() - began > SECONDS_ALLOWED - 60:
            return [job["name"], "out of time", "", "", "", ""]
        try:
            return timed(shop, job, changes, micro_batch)
        except Exception:
            traceback.print_exc()
            failures.append(job["name"])
            return [job["name"], "FAILED", "", "", "", ""]

    with tempfile.TemporaryDirectory() as name:
        shop = Workshop(Path(name), tiny)
        table(["Check", "Error", "Allowed", "Result"], (checked(*check) for check in checks(shop)))
        table(
            ["Job", "Tokens/s", "MFU", "Peak GiB", "The peer's time over ours", "Aim on an H100"],
            (measured(*t) for t in timings(shop)),
        )
    print(f"\n{time.monotonic() - began:.0f} s; {len(failures)} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
