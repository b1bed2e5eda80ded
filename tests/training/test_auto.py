"""What `auto` chooses, that a run keeps it, and how it steps down."""

import random
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache, partial

import pytest
import torch
from transformers import BertConfig, LlamaConfig, Qwen3MoeConfig

from tests.support.faults import before
from tests.support.runs import assert_same_curve
from unbroken import UserError, load_config, torch_internals
from unbroken.checkpoint.memory import NodeMemory
from unbroken.config.schema import TrainConfig
from unbroken.distributed import World
from unbroken.gpus import GPUS
from unbroken.memory.model import MemoryModel, Size
from unbroken.models.build.meta_model import Architecture
from unbroken.models.parallel.mesh import divisors
from unbroken.training import autotune, out_of_memory
from unbroken.training import run as training_run
from unbroken.training.autotune import Autotuner, Settings
from unbroken.training.checkpoints import AgentHandle
from unbroken.training.hardware import Hardware, adapters_gbps, compiles, gpu_precision, torch_settings
from unbroken.training.placement import Placement
from unbroken.training.step import TrainStep
from unbroken.training.time_model import Work, Workload

SHAPES = {"135M": (576, 1536, 30, 9, 3), "1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8)}


@cache
def meta_model(model, frozen=False):
    if model == "MoE":
        return Architecture(Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)).meta_model()
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shape = dict(zip(names, SHAPES[model], strict=True))
    built = Architecture(LlamaConfig(vocab_size=128256, tie_word_embeddings=model != "8B", **shape)).meta_model()
    for name, parameter in built.named_parameters():
        parameter.requires_grad_(not frozen or "k_proj" in name)
    return built


def autotuner(model, gpu, ranks, examples=64, length=2048, gbps=3200, frozen=False, **keys):
    """`examples` are one rank's in a step, and `keys` are those of `train` and `engine`."""
    sections = {"run_dir": "run", "model": {"path": "model"}, "data": {"train": "rows"}}
    for key, value in keys.items():
        sections.setdefault("train" if key in TrainConfig.model_fields else "engine", {})[key] = value
    config = load_config(sections)
    built = meta_model(model, frozen)
    memory = MemoryModel.of(config, Size.of(built), ranks, torch.bfloat16, 0, fast=True, compiled=True)
    hardware = Hardware(GPUS[gpu], GPUS[gpu].memory_gib * 2**30, min(8, ranks), gbps)
    work = Work.of(config, built, True, length, None)
    workload = Workload(examples, length, length)
    return Autotuner(config.train, config.engine, memory, hardware, work, workload, work.experts or 1)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"model": "135M", "gpu": "h100", "ranks": 8}, {"shard_size": 1, "recomputed_blocks": 0}),
        ({"model": "8B", "gpu": "h100", "ranks": 8}, {"shard_size": 8, "recomputed_blocks": 0}),
        # A frozen base that fits does not cross PCIe again and again.
        ({"model": "8B", "gpu": "a100-pcie", "ranks": 8, "frozen": True}, {"shard_size": 1}),
        # The optimizer's state has to be sharded, but there is room to send the rest once a step.
        ({"model": "1B", "gpu": "rtx-4090", "ranks": 4}, {"shard_size": 4, "keep_gathered": True}),
        # Each further micro-batch would be routed beforehand, and gather every expert again.
        ({"model": "MoE", "gpu": "h100", "ranks": 16, "examples": 8}, {"fullest": 16384}),
    ],
    ids=str,
)
def test_it_takes_the_layout_that_the_links_and_the_memory_call_for(job, expected):
    choosing = autotuner(**job)
    chosen = choosing.choose()
    assert expected.items() <= (asdict(chosen) | {"fullest": choosing.fullest(chosen)}).items()
    assert choosing.fits(chosen)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(("gib", "is_whole"), [(16, True), (4, False)])
def test_cpu_ranks_shard_only_for_want_of_memory_however_short_the_step(ranks, gib, is_whole):
    on_gpus = autotuner("135M", "h100", ranks, examples=1, length=16)
    hardware = replace(Hardware.of(World.alone(), None), capacity=gib * 2**30, ranks_in_a_node=ranks)
    choosing = replace(on_gpus, hardware=hardware, memory=replace(on_gpus.memory, width=4, compiled=False))
    assert (choosing.choose().shard_size == 1) == is_whole


def test_over_ethernet_nothing_crosses_the_network_more_than_once_a_step():
    chosen = autotuner("8B", "h100", 32, gbps=100).choose()
    assert chosen.shard_size <= 8 or chosen.keep_gathered is True


@pytest.mark.parametrize("seed", range(6))
def test_no_drawn_setting_that_fits_is_much_faster_and_no_block_is_recomputed_in_vain(seed):
    rng = random.Random(seed)
    gpu = rng.choice(["h100", "a100-40gb", "l40s"])
    ranks = rng.choice([8, 12, 64])
    choosing = autotuner(rng.choice(["1B", "8B"]), gpu, ranks, 16, gbps=rng.choice([50, 3200]), frozen=seed % 2 == 1)
    chosen = choosing.choose()
    assert choosing.fits(chosen)
    if recomputed := chosen.recomputed_blocks:
        assert not choosing.has_room(replace(chosen, recomputed_blocks=recomputed - 1))
    drawn = [
        Settings(
            micro_batch_tokens=2048 * rng.randint(1, 16),
            recomputed_blocks=rng.choice([0, rng.randint(0, choosing.memory.size.blocks)]),
            shard_size=rng.choice(divisors(ranks)),
            keep_gathered=rng.choice([False, "weights", True]),
            replicate_frozen=rng.random() < 0.5,
        )
        for _ in range(600)
    ]
    fastest = min(choosing.seconds(each).step for each in drawn if choosing.has_room(each))
    assert choosing.seconds(chosen).step < 1.05 * fastest


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"shard_size": None}, {"shard_size": 8, "replicate_frozen": False}),
        ({"shard_size": 4, "keep_gathered": False}, {"shard_size": 4, "keep_gathered": False}),
        ({"shard_size": 2, "replicate_frozen": True}, {"shard_size": 2, "replicate_frozen": True}),
        ({"keep_gathered": True}, {"keep_gathered": True}),
        ({"micro_batch_tokens": 3000}, {"micro_batch_tokens": 3000}),
        ({"activation_checkpointing": True}, {"recomputed_blocks": 32}),
        ({"activation_checkpointing": False, "micro_batch_tokens": 2**16}, {"recomputed_blocks": 0}),
        ({"offload_activations": True}, {"offloads": True, "recomputed_blocks": 32}),
        ({"tile_tokens": 512}, {"tile_tokens": 512}),
    ],
    ids=str,
)
def test_a_key_that_is_set_is_obeyed_down_to_the_last_step_down(keys, expected):
    choosing = autotuner("8B", "l40s", 8, frozen=True, **keys)
    settings = choosing.choose()
    while settings:
        assert expected.items() <= asdict(settings).items()
        settings = choosing.step_down(settings)


def test_frozen_weights_that_are_not_to_be_replicated_are_sharded():
    job = {"model": "8B", "gpu": "a100-pcie", "ranks": 8, "frozen": True}
    assert autotuner(**job).choose().shard_size == 1 < autotuner(**job, replicate_frozen=False).choose().shard_size


def test_experts_are_divided_as_asked_or_where_gathering_them_would_take_longer():
    small_steps = {"model": "MoE", "gpu": "h200", "ranks": 8, "examples": 1}
    assert autotuner(**small_steps).choose().expert_parallel > 1
    assert autotuner(**small_steps, expert_parallel=1).choose().expert_parallel == 1
    assert autotuner(**small_steps | {"examples": 16}, expert_parallel=4).choose().expert_parallel == 4


@pytest.mark.parametrize(
    ("longest", "tile_tokens", "recomputes", "offloads"),
    [
        (10000, None, False, False),
        (20000, None, True, False),
        (2**17, 8192, True, False),
        (2**18, 8192, True, True),
    ],
)
def test_a_longer_example_gets_recomputation_then_tiles_then_offload(longest, tile_tokens, recomputes, offloads):
    choosing = autotuner("8B", "h100", 64, 1, longest)
    chosen = choosing.choose()
    assert (chosen.tile_tokens, chosen.recomputed_blocks > 0, chosen.offloads) == (tile_tokens, recomputes, offloads)
    assert choosing.fits(chosen)


def test_stepping_down_always_needs_less_and_soon_comes_to_the_least():
    choosing = autotuner("1B", "h100", 8)
    ladder = [choosing.choose()]
    while leaner := choosing.step_down(ladder[-1]):
        ladder.append(leaner)
    needs = list(map(choosing.bytes, ladder))
    assert needs == sorted(set(needs), reverse=True)
    assert len(ladder) <= 12  # each costs a restart
    assert ladder[-1] == Settings(2048, 16, offloads=True, shard_size=8)


def test_a_ring_is_as_fast_as_its_slowest_link():
    hardware = Hardware(GPUS["h100"], 0, ranks_in_a_node=8, network_gbps=100)
    node = 0.75 * 100e9 / 8
    assert hardware.ring_rate(8) == hardware.ring_rate(2, stride=4) == 360e9
    assert hardware.ring_rate(16) == node
    assert hardware.ring_rate(2, stride=8) == node / 8  # eight such rings share the adapter
    assert hardware.ring_rate(6) == node / 4  # the second such group has two ranks on one node and four on the next
    assert hardware.all_to_all_seconds(1e9, 16) == 0.5e9 / (node / 8)


def test_the_networks_rate_is_read_from_the_adapters_that_are_up(tmp_path):
    def write(path, text):
        (file := tmp_path / "sys/class" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    for name, speed in {"virtio": "-1", "docker0": "100000"}.items():
        write(f"net/{name}/speed", f"{speed}\n")
    write("net/virtio/device", "")
    write("net/down/device", "")
    assert adapters_gbps(tmp_path) == 25
    write("net/eth1/speed", "10000\n")
    write("net/eth1/device", "")
    for number, state in enumerate(["4: ACTIVE", "4: ACTIVE", "1: DOWN"]):
        write(f"infiniband/mlx5_{number}/ports/1/state", f"{state}\n")
        write(f"infiniband/mlx5_{number}/ports/1/rate", "400 Gb/sec (4X NDR)\n")
    write("infiniband/without_a_rate/ports/1/state", "4: ACTIVE\n")
    assert adapters_gbps(tmp_path) == 10  # as in a container that has not been given the ports
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    assert adapters_gbps(tmp_path) == 800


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
    autotune._CPU_TOKENS = tokens


@pytest.mark.slow
def test_the_choice_is_kept_while_the_layout_stays_the_same(shop):
    run = shop.run().train(ranks=2, stop_at=1, patch=partial(_prefer, 70))
    run.train(ranks=2, stop_at=2).train(ranks=1, stop_at=3).train(ranks=2)
    assert [event["micro_batch_tokens"] for event in run.events("auto")] == [70, 70, 512, 70]


def _note_checks(file, world):
    before(training_run, "choose_kernels", lambda *_: world.is_rank_zero and file.touch())


@pytest.mark.slow
def test_a_restart_trusts_the_kernels_only_under_the_conditions_that_they_were_checked_under(shop):
    run = shop.run()
    checked = []
    with closing(NodeMemory("launch", "node")) as memory:
        for step, changes in enumerate([{}, {}, {"train.tile_tokens": 7}, {"engine.context_parallel": 2}], 1):
            noting = partial(_note_checks, shop.folder / str(step))
            run.train("auto", 2, changes, stop_at=step, patch=noting, handles=list(map(AgentHandle, memory.slots(2))))
            checked.append((shop.folder / str(step)).exists())
    assert checked == [True, False, True, True]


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

    before(TrainStep, "step", fail)


@pytest.mark.slow
def test_one_rank_steps_down_in_its_own_process_and_keeps_its_curve(shop):
    run = shop.run(settings={"checkpoint.every_steps": 2}).train(patch=partial(_exhaust_above, 120))
    assert_same_curve(run.lines(), shop.run("clean").train().lines())
    assert [(e["micro_batch_tokens"], e["recomputed_blocks"]) for e in run.events("step_down")] == [
        (256, 0),
        (256, 2),
        (128, 1),
        (96, 1),
    ]


def _exhaust_while_placing(world):
    def fail(self, start, recomputed_blocks, *_):
        if not recomputed_blocks:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    before(Placement, "policy", fail)


def test_it_steps_down_too_if_memory_runs_out_before_the_first_step(shop):
    run = shop.run().train(patch=_exhaust_while_placing)
    assert run.curve("step")[-1] == 6
    assert run.events("auto")[0]["recomputed_blocks"] == run.events("step_down")[-1]["recomputed_blocks"] > 0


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
    assert len(run.events("start")) == len(run.events("step_down")) + 1 > 2
    last = run.events("step_down")[-1]
    assert last["micro_batch_tokens"] <= 64  # the longest example
    assert f"Stepping down to micro-batches of up to {last['micro_batch_tokens']} tokens" in result.stderr
    if code:  # it has tried the least that there is
        assert (run.events("auto")[0]["shard_size"], last["shard_size"], last["recomputed_blocks"]) == (1, 2, 2)
    assert ("error: Rank 1 ran out of memory" in result.stderr) == bool(code)


def test_the_host_of_a_gpu_running_out_is_no_reason_to_step_down():
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    assert [out_of_memory.is_on_device(error, device) for device in ("cpu", "cuda")] == [True, False]
    assert out_of_memory.is_on_device(torch.OutOfMemoryError("CUDA out of memory."), "cuda")


def test_a_model_without_tiles_is_not_counted_on_to_save_by_them():
    config = BertConfig(hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
    size = Size.of(Architecture(config, masked=True).meta_model())
    model = MemoryModel(size, "fsdp", 1, None, 2, 0, fast=True, compiled=True, selective=False)
    assert replace(model, tile_tokens=1024).total(32768, 0) == model.total(32768, 0)
    assert replace(autotuner("1B", "t4", 1, 1, 32768), memory=model).choose().tile_tokens is None


@pytest.mark.parametrize(
    ("variables", "during"),
    [
        ({}, ["expandable_segments:True"]),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, ["max_split_size_mb:64,expandable_segments:True"]),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, []),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, []),
    ],
)
def test_the_allocators_segments_grow_unless_the_user_has_chosen(monkeypatch, variables, during):
    calls = []
    setter = torch_internals.set_allocator_settings
    monkeypatch.setattr(torch_internals, "set_allocator_settings", lambda text: calls.append(setter(text) or text))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with torch_settings():
        assert calls == during
    assert calls[1:] == [text.replace("True", "False") for text in during]
