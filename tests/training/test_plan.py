import gc
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from tests.support import tiny
from tests.support.faults import before
from tests.support.runs import ENGINES
from unbroken.checkpoint import saver
from unbroken.cli.app import app
from unbroken.config.schema import CheckpointConfig
from unbroken.engines.optimizer import ShardedOptimizer
from unbroken.engines.zero import ZeroEngine
from unbroken.gpus import GPUS
from unbroken.planning.forecast import Cluster, Kills, forecast, snapshotting


def _measure(file, world):
    def weigh(*_, **__):
        """Every live tensor's bytes, once a step's gradients are all there."""
        tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta]
        tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        if world.is_rank_zero:
            file.write_text(str(sum(sizes.values())))

    gc.unfreeze()
    saver.PIECE_ELEMENTS = 1  # the buffer that a save may stream through is the host's, and larger than this model
    before(ShardedOptimizer, "step", weigh)
    before(ZeroEngine, "step", weigh)


@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        *((engine, {}) for engine in ("fsdp", "ddp", "zero1", "zero2", "zero3")),
        ("fsdp", {"engine.shard_size": 1, "train.precision": "bf16"}),
        ("fsdp", {"engine.replicate_frozen": True, "model.lora.r": 8}),
        ("fsdp", {"model.lora.r": 8, "train.precision": "bf16"}),
        ("zero3", {"train.precision": "bf16"}),
    ],
    ids=str,
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_the_planned_state_is_within_a_tenth_of_a_real_runs(shop, engine, changes):
    model = tiny.save_model(
        "llama", shop.folder / "model", hidden_size=64, intermediate_size=1024, num_hidden_layers=12
    )
    settings = {"model.path": model, "train.max_steps": 2, "train.batch_size": 2, "train.precision": "fp32"} | changes
    if engine.startswith("zero"):  # the presets' buckets, which are planned apart, are larger than this model
        zero = f'{{"stage": {engine[-1]}, "reduce_bucket_size": 9999, "stage3_param_persistence_threshold": 0}}'
        (shop.folder / "ds.json").write_text(f'{{"zero_optimization": {zero}}}')
        settings["engine.config"] = shop.folder / "ds.json"
    run = shop.run().train(engine, 2, settings, patch=partial(_measure, shop.folder / "bytes"))
    planned = forecast(run.config(ENGINES[engine] | settings), Cluster(2, GPUS["h100"], 4, 1e9, 300))
    # The peak may come before the gradients do, so this is the state once they are all there.
    state = sum(planned.autotuner.memory_under(planned.settings[engine]).state().values())
    assert state == pytest.approx(int((shop.folder / "bytes").read_text()), rel=0.1)
    stored = sum(file.size() for file in run.dir.latest().folder.children())
    assert planned.checkpoint_bytes == pytest.approx(stored, rel=0.1)


@pytest.mark.slow
def test_the_command_needs_no_weights_and_says_what_fits(shop):
    tiny.config("llama", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32).save_pretrained(
        shop.folder / "big"
    )
    overrides = [
        f"model.path={shop.folder}/big",
        f"model.tokenizer={shop.model}",
        "train.max_steps=null",
        "train.epochs=2",
    ]
    command = [
        sys.executable,
        "-m",
        "unbroken",
        "plan",
        shop.file,
        *overrides,
        "--gpus=64",
        "--gpu=h100",
        "engine.name=ddp",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1, result.stderr
    assert re.search(r"^\* ddp .* does not fit$", result.stdout, re.M)
    assert re.search(r"^  fsdp .*\d  fits$", result.stdout, re.M)
    assert "\n7 steps over" in result.stdout
    assert "No settings fit" in result.stdout
    assert not (shop.folder / "run").exists()


def test_it_shows_what_auto_takes_and_what_the_settings_beside_that_would_cost(shop):
    wide = shop.folder / "wide"
    tiny.config("llama", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32).save_pretrained(wide)
    overrides = [f"model.path={wide}", f"model.tokenizer={shop.model}", "model.fast_path=false"]
    overrides += ["engine.network_gbps=10", "train.batch_size=4096"]
    result = CliRunner().invoke(app, ["plan", str(shop.file), *overrides, "--gpus=8", "--gpus-per-node=4"])
    assert re.search(r"The fastest settings that fit: .* engine.shard_size=4 ", result.stdout), result.output
    assert re.search(r"360 GB/s .* engine.network_gbps=10, \d+% of a step", result.stdout)
    assert re.search(r"^  engine.shard_size=8 .* \+\d+%$", result.stdout, re.M)


@pytest.mark.parametrize(("gpus", "verdict"), [(8, "so no GPU is idle"), (6, "so 6 GPUs are idle for 33% of it")])
def test_it_gives_a_deterministic_runs_idle_share(shop, gpus, verdict):
    overrides = ["train.deterministic=true", "train.micro_batch_tokens=1", "train.batch_size=8"]
    result = CliRunner().invoke(app, ["plan", str(shop.file), *overrides, f"--gpus={gpus}"])
    assert f"about 8 micro-batches, {verdict}" in " ".join(result.stdout.split()), result.output


def test_the_advised_interval_beats_others(shop):
    cluster = Cluster(8, GPUS["h100"], 12, 1e9, 300)
    best = forecast(shop.run().config(), cluster).saving
    for factor in (0.5, 2):
        other = forecast(shop.run().config({"checkpoint.every_minutes": factor * best.interval / 60}), cluster).saving
        assert other.goodput_as_configured < best.goodput < 1 - 300 / 7200 * 0.97


def test_snapshots_are_planned_as_a_simulation_of_random_kills_finds_them():
    kills = Kills(per_day=8, restart_seconds=60)
    planned = snapshotting(
        512 * 1e9, 2.0, CheckpointConfig(every_minutes=None, snapshot_every_steps=10), 512, 25, kills
    )
    assert (planned.interval, planned.host_bytes) == (20, 4e9)
    moving = 1e9 / 10e9 + 1e9 / (25e9 / 64)  # to the host, and on to another node
    lives = np.random.default_rng(0).exponential(3 * 3600, 100_000)
    sending = moving - 1e9 / 10e9  # which the steps' collectives wait for
    kept = np.floor((lives - 60 - 2 * moving).clip(0) / 20) * 20 * 20 / (20 + sending)
    assert planned.goodput == pytest.approx(kept.sum() / lives.sum(), abs=1e-4)
    assert snapshotting(1e9, 2.0, CheckpointConfig(snapshot_every_steps=None), 512, 25, kills) is None


@pytest.mark.parametrize(
    ("network_gbps", "shard_size", "interval"), [(25, 32, 308), (100, 32, 78), (3200, 32, 4), (25, 8, 4), (25, 1, 4)]
)
def test_snapshots_that_cross_the_network_are_planned_within_the_budget(network_gbps, shard_size, interval):
    planned = snapshotting(96e9, 2.0, CheckpointConfig(), 32, network_gbps, Kills(8, 60), shard_size)
    assert planned.interval == interval
    assert planned.cost < 0.03


def test_offloaded_frozen_weights_are_counted_on_the_host(shop):
    planned = forecast(shop.run().config({"model.lora.r": 1}), Cluster(1, GPUS["h100"], 4, 1e9, 300))
    assert planned.memory["zero3_offload"]["weights"] == 0
    assert planned.offloaded["zero3_offload"] > 2 * planned.size.frozen > planned.offloaded["zero2_offload"]


def test_a_run_of_several_passes_by_max_steps_is_planned_without_a_second_model(shop):
    pairs = shop.data("pairs", [{"prompt": "a" * n, "chosen": " b", "rejected": " c"} for n in range(1, 8)])
    run = shop.run(settings={"objective.name": "dpo", "data.train": pairs})
    cluster = Cluster(1, GPUS["h100"], 4, 1e9, 300)
    auto, stored, copied = (
        forecast(run.config({"objective.reference_mode": mode}), cluster).memory
        for mode in ("auto", "precompute", "copy")
    )
    assert auto == stored != copied
