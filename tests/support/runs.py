"""Whole training runs on real ranks, and what they leave behind."""

import json
import math
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.support import tiny
from tests.support.ranks import on_ranks
from unbroken import Outcome, load_config
from unbroken.resilience.notices import Notices
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.metrics import Metrics
from unbroken.training.attempt import run_attempt
from unbroken.training.step import TrainStep

# Tiny models fit any rank, so with the defaults nothing is sharded. The other layouts of fsdp have to be asked for.
_SHARDED = {"engine.name": "fsdp", "engine.shard_size": None, "engine.keep_gathered": False}
ENGINES = {
    "auto": {},
    "fsdp": _SHARDED,
    "hsdp": _SHARDED | {"engine.shard_size": 2},
    "kept_weights": _SHARDED | {"engine.keep_gathered": "weights"},
    "kept": _SHARDED | {"engine.keep_gathered": True},
    "hsdp_kept": _SHARDED | {"engine.shard_size": 2, "engine.keep_gathered": True},
    "frozen_whole": _SHARDED | {"engine.replicate_frozen": True},
    "ddp": {"engine.name": "ddp"},
    **{
        preset: {"engine.name": "deepspeed", "engine.config": preset}
        for preset in ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
    },
}


def as_saved(rows):
    """Give prompts their BOS. They then stay out of the chat template, as they do in the plain loops and in TRL."""
    return [row | {"prompt": f"<s>{row['prompt']}"} if isinstance(row.get("prompt"), str) else row for row in rows]


class Workshop:
    """A folder with a config that trains a tiny Llama for six steps on rows of uneven lengths."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.rows = tiny.completion_rows(23)
        self.held_out = tiny.completion_rows(5, seed=5)
        self.file = folder / "job.json"
        settings = {
            "run_dir": str(folder / "run"),
            "model": {"path": str(model)},
            "data": {"train": self.data("train", self.rows), "cache": str(folder / "cache"), "max_length": 64},
            "train": {"batch_size": 7, "max_steps": 6},
            "optimizer": {"lr": 3e-3, "weight_decay": 0.1, "warmup_steps": 2},
        }
        self.file.write_text(json.dumps(settings))

    def data(self, name, rows):
        return tiny.write_rows(self.folder / f"{name}.jsonl", as_saved(rows))

    def run(self, name="run", settings=None):
        return Run(self.file, name if "://" in name else self.folder / name, settings or {})


@dataclass
class Run:
    file: Path
    folder: Path | str
    settings: dict

    def config(self, changes=None):
        return load_config(self.file, {"run_dir": self.folder} | self.settings | (changes or {}))

    def train(self, engine="fsdp", ranks=1, changes=None, stop_at=None, patch=None, handles=None):
        """One attempt. With `stop_at`, the last rank gets a SIGTERM during that step. `patch` runs on each rank."""
        outcomes = on_ranks(ranks, _attempt, self.config(ENGINES[engine] | (changes or {})), stop_at, patch, handles)
        self.outcome = outcomes[0]
        assert outcomes == [self.outcome] * ranks
        assert patch or self.outcome is (Outcome.INTERRUPTED if stop_at else Outcome.FINISHED)
        return self

    @property
    def dir(self):
        return RunDir.of(str(self.folder))

    def lines(self, name="metrics.jsonl"):
        if not self.dir.root.is_local:
            return list(Metrics(self.dir.root).read())
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def events(self, name):
        """Safe to call while the run is live."""
        return [event for event in self.dir.events.read() if event["event"] == name]

    def json(self, name):
        return (self.dir.root / name).read_json()

    def curve(self, metric):
        return [line[metric] for line in self.lines() if metric in line]

    def checkpoints(self):
        return sorted(int(folder.name[5:]) for folder in self.dir.checkpoints.children())

    def state(self):
        """The latest checkpoint's tensors, whole."""
        checkpoint = self.dir.latest()
        kinds = checkpoint.kinds()
        return {
            (kind, name): checkpoint.read(name, 0, math.prod(tensor.shape), kind).view(tensor.shape)
            for name, tensor in checkpoint.manifest.tensors.items()
            for kind in kinds[name]
        }


def _attempt(world, config, stop_at, patch, handles=None):
    take_step = TrainStep.step

    def step_and_signal(self, micro_batches, step, *arguments):
        if step == stop_at and world.rank == world.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return take_step(self, micro_batches, step, *arguments)

    TrainStep.step = step_and_signal
    notices = Notices().listen()
    if patch:
        patch(world)
    return run_attempt(config, world, notices, agent=handles and handles[world.rank])


def assert_same_curve(lines, expected, metrics=()):
    """The bounds of the promise: loss within 1e-4 and gradient norm within 1e-3, relative."""
    assert len(lines) == len(expected) > 0
    for metric, tolerance in {"loss": 1e-4, "grad_norm": 1e-3, **dict.fromkeys(metrics, 1e-4)}.items():
        ours, theirs = (
            [math.nan if line.get(metric) is None else line[metric] for line in s] for s in (lines, expected)
        )
        assert ours == pytest.approx(theirs, rel=tolerance, abs=1e-5 if metric in metrics else 0, nan_ok=True), metric
        assert not all(map(math.isnan, ours)), metric


def assert_identical(run, expected):
    assert run.curve("step") == expected.curve("step")
    assert run.curve("loss") == expected.curve("loss")
    torch.testing.assert_close(run.state(), expected.state(), rtol=0, atol=0)


def assert_same_bits(run, expected):
    """The third row of the promise: every metric that is no measurement, and every bit of the state."""
    measured = ("step_seconds", "data_wait_seconds", "tokens_per_second", "tflops", "peak_memory_gib", "system/")
    ours, theirs = (
        [{name: value for name, value in line.items() if not name.startswith(measured)} for line in each.lines()]
        for each in (run, expected)
    )
    assert ours == theirs
    assert len(run.curve("digest")) == len(ours) > 0
    bits = [{key: values.view(torch.int32) for key, values in each.state().items()} for each in (run, expected)]
    torch.testing.assert_close(*bits, rtol=0, atol=0)
