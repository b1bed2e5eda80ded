"""The simulator beside a measured run and sums by hand, and that it notices what it is there to notice."""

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


def result_of(job, folder, *arguments):
    process = simulate(f"--job={job}", "--results", folder, *arguments)
    assert "crashed" not in process.stdout, process.stderr[-3000:]
    return json.loads((folder / f"{job}.json").read_text())


def test_llama_8b_on_eight_h100s_is_as_by_hand_and_as_fast_as_torchtitan_measured(tmp_path):
    result = result_of("torchtitan, Llama 3.1 8B, eager", tmp_path)
    parameters, embeddings, layers, width, length = 8_030_261_248, 128_256 * 4096, 32, 4096, 8192
    assert result["parts"]["optimizer"] == pytest.approx(2 * 4 * parameters / 8, rel=0.01)  # two moments in fp32
    flops_per_token = 6 * (parameters - embeddings) + 6 * layers * width * length  # causal attention at half
    assert result["mfu"] == pytest.approx(result["tokens_per_second"] * flops_per_token / 989e12, rel=0.01)
    assert result["tokens_per_second"] == pytest.approx(5762, rel=0.1)


@pytest.mark.sample(1)
@pytest.mark.parametrize("job", ["1B KTO", "Mixtral 8x7B"])
def test_a_default_job_compiles_whole_never_waits_and_fits_as_planned(job):
    result = simulate(f"--job={job}")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]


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
