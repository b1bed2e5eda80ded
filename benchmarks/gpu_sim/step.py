"""Builds a job as training does, as rank 0 of any number, and traces its second step."""

import gc
import math
import sys
import tempfile
from collections import Counter
from itertools import groupby

import sides
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.testing._internal.distributed.fake_pg import FakeStore

from gpu_sim import costs, fake_cuda, inductor, recurrent, torchtitan
from gpu_sim.trace import Trace
from unbroken.config import Config
from unbroken.data.prepare import PrepareOptions
from unbroken.distributed import World
from unbroken.engines.optimizers.sharded import ShardedOptimizer
from unbroken.gpus import GPUS
from unbroken.models import expert_parallel, head
from unbroken.models.attention.kernels import FLASH_2
from unbroken.models.flops import Flops
from unbroken.models.scorer import Kernels
from unbroken.planning.forecast import Cluster, forecast
from unbroken.resilience.notices import Notices
from unbroken.resilience.watchdog import Watchdog
from unbroken.runs.progress import Progress
from unbroken.runs.recovery import StartingPoint
from unbroken.shards import WEIGHT
from unbroken.training import device
from unbroken.training import run as training_run
from unbroken.training.placement import Placement
from unbroken.training.run import Supervision, build, resolve
from unbroken.training.step import Stepper

IN_TRANSIT = "in transit"


def simulate(job: dict, changes: dict, ranks: int, gpu: str, as_torchtitan: bool = False) -> dict:
    """One step's figures. The job's batch is one data-parallel rank's. This changes torch, so give it a process."""
    groups = ranks // changes.get("engine.context_parallel", 1)
    with tempfile.TemporaryDirectory() as scratch:
        config = sides.our_config(job | {"batch_size": job["batch_size"] * groups}, scratch, changes)
        return _simulate(config, ranks, gpu, as_torchtitan)


class _OnlyRank(World):
    """Rank 0, which does not wait for ranks that do not exist."""

    def each(self, work):
        return work()

    def all_gather(self, ranges):
        """Only Muon asks, for every rank's ranges. They follow this rank's at equal steps."""
        return [{name: (r * stop, (r + 1) * stop) for name, (_, stop) in ranges.items()} for r in range(self.size)]


def _simulate(config: Config, ranks: int, gpu: str, as_torchtitan: bool) -> dict:
    spec = resolve(config, PrepareOptions(), weights=False)
    planned = forecast(config, Cluster(ranks, GPUS[gpu], 4, 2e9, 300))
    start = spec.models()[0]
    flops = Flops(start.skeleton(), causal=not start.masked)

    fake_cuda.install()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    world = _OnlyRank(0, ranks, 0, fake_cuda.DEVICE, dist.HashStore())
    trace = Trace(torchtitan.install() if as_torchtitan else costs.H100)
    inductor.install(trace)
    recurrent.install(start.skeleton(), trace)
    _leave_out_values(trace, gpu)
    in_micro_batches: list[str] = []
    _label_work(trace, in_micro_batches)
    needed = Counter()

    def count(pack, backward: bool) -> None:
        needed["flops"] += flops.of_pack(pack, backward)

    beginning = StartingPoint(None, Progress(), [])
    with trace, build(spec, world, beginning, Supervision(Watchdog.off(), Notices(), print)) as run:
        engine = run.engine
        trace.memory.name((shard.values for shard in engine.shards() if shard.kind != WEIGHT), "optimizer")
        micro_batches = run.train_batches.at(0, config.batch_size)
        stepper = Stepper(engine, run.objective, run.reference, world, lambda: None, count)
        gc.disable()  # the loop collects only between steps
        for step in (1, 2):  # the first compiles
            gc.collect()
            trace.start_over()
            needed.clear()
            taken = stepper.step(micro_batches, step, 1e-4, 1.0, math.inf)
            taken.tally.local()

    settings = planned.settings[planned.engine]
    ledger = trace.ledger
    context = run.setup.mesh.context
    plan = planned.memory[planned.engine]
    return {
        "micro_batches": len(micro_batches),
        "micro_batch_tokens": settings.micro_batch_tokens,
        "recomputed": f"{settings.recomputed_blocks} of {planned.size.blocks}"
        + ", tiled" * bool(settings.tile_tokens)
        + ", offloaded" * settings.offloads,
        "tokens_per_second": taken.counts["tokens"] / context / ledger.step_seconds,
        "mfu": needed["flops"] / context / ledger.step_seconds / ledger.hardware.peak_flops,
        "step_seconds": ledger.step_seconds,
        "peak": trace.memory.peak,
        "parts": trace.memory.parts_at_peak(),
        "plan": plan,
        "syncs": len(list(groupby(trace.syncs))),  # a fake `tolist` reads each value by itself
        "syncs_in_micro_batches": in_micro_batches,
        "graphs": counters["stats"]["unique_graphs"],
        "compile_failures": [*counters["graph_break"], *engine.scorer.compile_failures()],
    } | {name: value for name, value in vars(ledger).items() if name != "hardware"}


def _leave_out_values(trace: Trace, gpu: str) -> None:
    """Fake tensors have no values to load or to check, so every kernel passes and nothing is read."""
    training_run.choose_kernels = lambda config, models, setup, fast, compiled, *_: Kernels(
        (FLASH_2,), compiled, compiled, recurrent=True, fused_nf4=True
    )
    device.smallest_gpu_bytes = lambda _: GPUS[gpu].memory_gib * 2**30
    expert_parallel.message_sizes = _even_messages(expert_parallel.message_sizes)
    Placement.restore = lambda self, engine, *_: engine.loaded(0)
    Placement._fill_frozen = lambda *_: None
    Placement.policy = trace.labelled("start-up", "weights")(Placement.policy)
    Placement.frozen = trace.labelled("start-up", "reference")(Placement.frozen)


def _even_messages(message_sizes):
    """Every rank is taken to get as many tokens as it sends. The host still waits to learn that."""

    def even(counts, division):
        message_sizes(counts, division)
        caller = sys._getframe(2).f_locals["self"]
        return ([len(caller._order) // len(counts)] * len(counts),) * 2

    return even


def _label_work(trace: Trace, in_micro_batches: list[str]) -> None:
    """Tell the trace which part of a step is running, and collect the syncs that come before the update."""
    for name in ("unshard", "wait_for_unshard", "post_backward"):
        setattr(FSDPParamGroup, name, trace.labelled("FSDP's copies", IN_TRANSIT)(getattr(FSDPParamGroup, name)))
    for name in ("forward", "backward"):
        labelled = trace.labelled("head, besides products")(getattr(head._ChunkedHead, name))
        setattr(head._ChunkedHead, name, staticmethod(labelled))
    resize = torch.UntypedStorage.resize_
    update = ShardedOptimizer.step
    apply = ShardedOptimizer.update

    def resize_and_count(storage, size):
        resize(storage, size)
        trace.memory.resized(storage)

    def labelled_update(optimizer, weights, gradients, *arguments, **options):
        # KTO reads its prepass's tally once a step, between two passes over the micro-batches.
        # Divided experts must learn the sizes of their messages.
        needed = (" at tally.py:", " at expert_parallel.py:", " at tiles.py:")
        in_micro_batches[:] = [sync for sync in trace.syncs if not any(place in sync for place in needed)]
        trace.memory.name(filter(torch.is_tensor, gradients), "gradients")
        with trace.labelled("optimizer"):
            return update(optimizer, weights, gradients, *arguments, **options)

    def apply_without_skipping(optimizer, weights, gradients, lr, grad_scale=None, skip=None):
        apply(optimizer, weights, gradients, lr, grad_scale)  # a fake `skip` reads as 1

    torch.UntypedStorage.resize_ = resize_and_count
    ShardedOptimizer.update = apply_without_skipping
    ShardedOptimizer.step = labelled_update
