"""The short form of `make gpu-sim`, and that the simulator notices what it is there to notice."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
pytestmark = [
    pytest.mark.skipif(torch.version.cuda is not None, reason="the simulator needs a CPU build of torch"),
    pytest.mark.slow,
    pytest.mark.timeout(900),
]


def simulate(*arguments, folder=BENCHMARKS):
    environment = os.environ | {"PYTHONPATH": f"{BENCHMARKS}:{BENCHMARKS.parent}:{folder}"}
    command = [sys.executable, "-m", "gpu_sim", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_the_short_form_passes_and_gives_the_recorded_figures(tmp_path):
    result = simulate("--short", "--json", tmp_path / "figures.json")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    metrics, recorded = (json.loads(f.read_text()) for f in (tmp_path / "figures.json", BENCHMARKS / "modelled.json"))
    assert len(metrics) == 2
    for job in metrics:
        assert metrics[job] == pytest.approx(recorded[job], rel=0.02), "see gpu_sim --help on modelled.json"


def result_of(job, folder, *arguments):
    process = simulate(f"--job={job}", "--results", folder, *arguments)
    assert "crashed" not in process.stdout, process.stderr[-3000:]
    return json.loads((folder / f"{job}.json").read_text())


@pytest.mark.thorough
def test_a_few_blocks_repeated_give_what_tracing_them_all_does(tmp_path):
    # On this card some blocks are recomputed and others are not, and gathers go over PCIe.
    job = ("1B pretraining, RTX 4090", "engine.shard_size=2", "engine.keep_gathered=false")
    job += ("train.micro_batch_tokens=16384",)
    few = result_of(job[0], tmp_path / "few", *job[1:])
    whole = result_of(job[0], tmp_path / "whole", *job[1:], "--whole")
    assert 1 < whole["recomputed_blocks"] < whole["blocks"] - 1
    for figure in ("step_seconds", "peak", "collective_seconds"):
        assert few[figure] == pytest.approx(whole[figure], rel=0.01)


@pytest.mark.parametrize(("gpu", "is_looped"), [("h100", False), ("a100", True)])
def test_experts_cost_a_wait_and_a_launch_each_where_torch_has_no_grouped_kernel(tmp_path, gpu, is_looped):
    result = result_of("qwen3_moe", tmp_path, "--gpu", gpu, "train.compile=false")
    layers, experts = 4, 128
    # A layer has two matrices, each with one product in forward and two in backward.
    assert (result["launches"] > layers * experts * 2 * 3) == is_looped
    assert sum(" at experts.py:" in sync for sync in result["syncs_in_micro_batches"]) == layers * is_looped


WASTEFUL = """
import torch
from unbroken.objectives.causal import Causal

class Wasteful(Causal):
    def terms(self, batch, context):
        self.hoard = batch.packs["main"].tokens.new_empty(5 * 2**30)
        self.hoard[0].item()
        return super().terms(batch, context)
"""


def test_it_fails_a_job_that_syncs_does_not_fit_and_is_far_from_its_plan(tmp_path):
    (tmp_path / "wasteful.py").write_text(WASTEFUL)
    result = simulate("--job=1B pretraining, eager", "objective.name=wasteful:Wasteful", folder=tmp_path)
    assert result.returncode == 1, result.stderr[-3000:]
    for problem in ("waits for the GPU: _local_scalar_dense at wasteful.py:8", "does not fit on its GPU", "plan is -"):
        assert problem in result.stdout
