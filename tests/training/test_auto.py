"""What `auto` chooses, that a run keeps it, and how it steps down."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import BertConfig, LlamaConfig

from tests.support.faults import before
from tests.support.runs import assert_same_curve
from unbroken import UserError
from unbroken.config.schema import TrainConfig
from unbroken.engines.memory_model import MemoryModel, Size
from unbroken.models.skeleton import Architecture
from unbroken.training import auto_settings, out_of_memory
from unbroken.training.auto_settings import Chooser, Settings, Workload
from unbroken.training.device import compiles, gpu_precision
from unbroken.training.step import Stepper

SHAPES = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32)}


def chooser(model, gib, ranks, per_rank=2**20, **train):
    width, inner, layers, heads = SHAPES[model]
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": 8, "tie_word_embeddings": model == "1B"}
    size = Size.of(Architecture(LlamaConfig(vocab_size=128256, **shape)).skeleton())
    model = MemoryModel(size, "fsdp", ranks, None, 2, 0, fast=True, compiled=True, selective=False)
    return Chooser(TrainConfig(**train), model, Workload(2048, per_rank), gib * 2**30)


@pytest.mark.parametrize(
    ("job", "tokens", "recomputes"),
    [
        ({"model": "1B", "gib": 79, "ranks": 1}, 16384, False),
        ({"model": "1B", "gib": 39, "ranks": 1}, 8192, False),
        ({"model": "8B", "gib": 79, "ranks": 8}, 8192, False),
        ({"model": "8B", "gib": 39, "ranks": 8}, 4096, True),
        ({"model": "8B", "gib": 39, "ranks": 8, "per_rank": 2048}, 8192, False),  # the real batch is small
        ({"model": "8B", "gib": 39, "ranks": 64}, 8192, True),  # gathers cross a network
        ({"model": "8B", "gib": 79, "ranks": 8, "micro_batch_tokens": 32768}, 32768, True),
        ({"model": "8B", "gib": 39, "ranks": 8, "activation_checkpointing": False}, 2048, False),
    ],
    ids=str,
)
def test_it_fits_and_recomputes_no_more_blocks_than_it_must(job, tokens, recomputes):
    choosing = chooser(**job)
    chosen = choosing.choose()
    assert (chosen.micro_batch_tokens, chosen.recomputed_blocks > 0) == (tokens, recomputes)
    assert choosing.fits(chosen)
    assert not recomputes or not choosing.fits(Settings(tokens, chosen.recomputed_blocks - 1))


@pytest.mark.parametrize(
    ("longest", "tile_tokens", "recomputes", "offloads"),
    [(12000, None, False, False), (20000, 8192, False, False), (2**17, 8192, True, False), (2**18, 8192, True, True)],
)
def test_a_longer_example_gets_tiles_then_recomputation_then_offload(longest, tile_tokens, recomputes, offloads):
    choosing = replace(chooser("8B", 79, 64), workload=Workload(longest, longest))
    chosen = choosing.choose()
    assert (chosen.tile_tokens, chosen.recomputed_blocks > 0, chosen.offloads) == (tile_tokens, recomputes, offloads)
    assert choosing.fits(chosen)


def test_stepping_down_always_needs_less_and_comes_to_an_end():
    choosing = chooser("8B", 79, 8)
    ladder = [choosing.choose()]
    while leaner := choosing.step_down(ladder[-1]):
        ladder.append(leaner)
    needs = [choosing.memory_under(each).total(each.micro_batch_tokens, each.recomputed_blocks) for each in ladder]
    assert needs == sorted(set(needs), reverse=True)
    assert (len(ladder), ladder[-1]) == (7, Settings(2048, 32, offloads=True))


@pytest.mark.parametrize(
    ("train", "fast", "device", "expected"),
    [
        ({}, True, "cuda", True),
        ({}, True, "cpu", False),
        ({}, False, "cuda", False),
        ({"activation_checkpointing": "selective"}, True, "cuda", False),
        ({"compile": True}, False, "cpu", True),
        ({"compile": False}, True, "cuda", False),
    ],
)
def test_where_auto_compiles(train, fast, device, expected):
    assert compiles(TrainConfig(**train), fast, device) is expected


def test_a_gpu_without_bf16_gets_fp16():
    assert [gpu_precision(TrainConfig(), has_bf16) for has_bf16 in (True, False)] == [torch.bfloat16, torch.float16]


def _prefer(tokens, world):
    auto_settings._CPU_TOKENS = tokens


@pytest.mark.slow
def test_the_choice_is_kept_while_the_layout_stays_the_same(shop):
    run = shop.run().train(ranks=2, stop_at=1, patch=partial(_prefer, 70))
    run.train(ranks=2, stop_at=2).train(ranks=1, stop_at=3).train(ranks=2)
    assert [event["micro_batch_tokens"] for event in run.events("auto")] == [70, 70, 512, 70]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        torch.distributed.DistBackendError("ncclUnhandledCudaError. Last error: Cuda failure 2 'out of memory'"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
    ids=["torch", "cuBLAS", "NCCL", "Triton"],
)
def test_each_librarys_way_of_running_out_is_known(error):
    assert out_of_memory.is_out_of_memory(error)
    assert not out_of_memory.is_out_of_memory(type(error)("something else")) or type(error) is torch.OutOfMemoryError


def _exhaust_above(tokens, world):
    def fail(self, micro_batches, step, *_):
        if step >= 3 and max(sum(batch.packs["main"].lengths) for batch in micro_batches) > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    before(Stepper, "step", fail)


def test_one_rank_steps_down_in_its_own_process_and_keeps_its_curve(shop):
    run = shop.run(settings={"checkpoint.every_steps": 2}).train(patch=partial(_exhaust_above, 120))
    assert_same_curve(run.lines(), shop.run("clean").train().lines())
    assert [(e["micro_batch_tokens"], e["recomputed_blocks"]) for e in run.events("step_down")] == [
        (512, 1),
        (512, 2),
        (224, 2),
        (112, 2),
    ]


def test_with_nothing_left_to_try_it_says_what_to_change(shop):
    fixed = {"train.micro_batch_tokens": 512, "train.activation_checkpointing": False}
    with pytest.raises(UserError, match=r"ran out of memory.*train\.micro_batch_tokens"):
        shop.run(settings=fixed).train(patch=partial(_exhaust_above, 0))
    assert shop.run().events("step_down") == []


GREEDY = """
import torch
from unbroken.objectives.causal import Causal

class Greedy(Causal):
    def terms(self, batch, context):
        if torch.distributed.get_rank() and sum(batch.packs["main"].lengths) > self.job.config.most:
            torch.empty(2**50)
        return super().terms(batch, context)
"""


@pytest.mark.parametrize(("most", "code", "state"), [(70, 0, "finished"), (0, 2, "failed")])
@pytest.mark.slow
def test_several_ranks_restart_on_each_step_down_without_spending_the_failure_budget(shop, most, code, state):
    (shop.folder / "greedy.py").write_text(GREEDY.replace("self.job.config.most", str(most)))
    options = ["objective.name=greedy:Greedy", "resilience.max_restarts=0", "--nproc=2"]
    command = [sys.executable, "-m", "unbroken", "train", shop.file, *options]
    result = subprocess.run(command, cwd=shop.folder, capture_output=True, text=True, timeout=200)
    run = shop.run()
    assert (result.returncode, run.dir.status().state) == (code, state), result.stderr
    assert len(run.events("start")) == len(run.events("step_down")) + 1 == 5
    assert "Stepping down to micro-batches of up to 64 tokens, with 2 of 2 blocks recomputed" in result.stderr
    assert ("error: Rank 1 ran out of memory" in result.stderr) == bool(code)


def test_the_host_of_a_gpu_running_out_is_no_reason_to_step_down():
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    assert [out_of_memory.is_on_device(error, device) for device in ("cpu", "cuda")] == [True, False]
    assert out_of_memory.is_on_device(torch.OutOfMemoryError("CUDA out of memory."), "cuda")


def test_a_model_without_tiles_is_not_counted_on_to_save_by_them():
    config = BertConfig(hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
    size = Size.of(Architecture(config, masked=True).skeleton())
    model = MemoryModel(size, "fsdp", 1, None, 2, 0, fast=True, compiled=True, selective=False)
    assert replace(model, tile_tokens=1024).total(32768, 0) == model.total(32768, 0)
    assert Chooser(TrainConfig(), model, Workload(32768, 32768), 8 * 2**30).choose().tile_tokens is None
