"""Builds a job as training does, as rank 0 of any number, and traces its second step."""

import math
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import groupby

import sides
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.testing._internal.distributed.fake_pg import FakeStore

from gpu_sim import costs, fake_cuda, inductor, torchtitan
from gpu_sim.trace import Trace
from unbroken.config import Config
from unbroken.data.skips import Skips
from unbroken.distributed import World
from unbroken.engines import Engine, Setup, start_frozen
from unbroken.engines.adamw import AdamW
from unbroken.models import head
from unbroken.models.attention.kernels import FLASH_2
from unbroken.models.flops import Flops
from unbroken.models.scorer import Kernels, Scorer
from unbroken.models.start import StartingModel
from unbroken.shards import WEIGHT
from unbroken.training.device import compiles, gpu_precision
from unbroken.training.feeds import Feeds
from unbroken.training.placement import Placement
from unbroken.training.planning.forecast import Cluster, forecast
from unbroken.training.planning.gpus import GPUS
from unbroken.training.reference import Reference, adapter_off_reference, no_reference, reference_mode, score_sequences
from unbroken.training.startup.inputs import build_objective, gather_inputs
from unbroken.training.step import Stepper

IN_TRANSIT = "in transit"


def simulate(job: dict, changes: dict, ranks: int, gpu: str, as_torchtitan: bool = False) -> dict:
    """One step's figures. The job's batch is one rank's. This changes torch for good, so give it a process."""
    with tempfile.TemporaryDirectory() as scratch:
        config = sides.our_config(job | {"batch_size": job["batch_size"] * ranks}, scratch, changes)
        return _simulate(config, ranks, gpu, as_torchtitan)


def _simulate(config: Config, ranks: int, gpu: str, as_torchtitan: bool) -> dict:
    inputs = gather_inputs(config, weights=False)
    start = inputs.sources.starting_model(config)
    planned = forecast(config, Cluster(ranks, GPUS[gpu], 4, 2e9, 300))
    settings = planned.settings[planned.engine]
    flops = Flops(start.skeleton(), causal=not start.masked)
    objective = build_objective(config, start)
    model = start.architecture.config.get_text_config()
    feeds = Feeds(config, inputs.corpora(config), objective, model, True, settings.micro_batch_tokens, World.alone())
    micro_batches = feeds.training(None, Skips()).at(0, config.batch_size // ranks)

    fake_cuda.install()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    world = replace(World.alone(), size=ranks, device=fake_cuda.DEVICE)
    setup = Setup(config.engine, config.optimizer, gpu_precision(config.train, True), config.batch_size, world)
    compiled = compiles(config.train, True, "cuda")
    placement = Placement(setup, True, Kernels((FLASH_2,), compiled, compiled))
    trace = Trace(torchtitan.install() if as_torchtitan else costs.H100)
    inductor.install(trace)
    in_micro_batches: list[str] = []
    _label_work(trace, in_micro_batches)
    needed = Counter()

    def count(pack, backward: bool) -> None:
        needed["flops"] += flops.of_pack(pack, backward)

    with trace:
        engine = _policy(trace, placement, start, config, settings.recomputed_blocks)
        reference = _reference(trace, placement, start, config, engine)
        stepper = Stepper(engine, objective, reference, world, lambda: None, count)
        for step in (1, 2):  # the first compiles
            trace.start_over()
            needed.clear()
            taken = stepper.step(micro_batches, step, 1e-4, 1.0, math.inf)
            taken.tally.local()

    ledger = trace.ledger
    plan = planned.memory[planned.engine]
    return {
        "micro_batches": len(micro_batches),
        "micro_batch_tokens": settings.micro_batch_tokens,
        "recomputed": f"{settings.recomputed_blocks} of {planned.size.blocks}",
        "tokens_per_second": taken.counts["tokens"] / ledger.step_seconds,
        "mfu": needed["flops"] / ledger.step_seconds / ledger.hardware.peak_flops,
        "step_seconds": ledger.step_seconds,
        "peak": trace.memory.peak,
        "parts": trace.memory.parts_at_peak(),
        "plan": plan,
        "syncs": len(list(groupby(trace.syncs))),  # a fake `tolist` reads each value by itself
        "syncs_in_micro_batches": in_micro_batches,
        "graphs": counters["stats"]["unique_graphs"],
        "compile_failures": [*counters["graph_break"], *engine.scorer.compile_failures()],
    } | {name: value for name, value in vars(ledger).items() if name != "hardware"}


def _policy(trace: Trace, placement: Placement, start: StartingModel, config: Config, recomputed: int) -> Engine:
    with trace.labelled("start-up", "weights"):
        engine = placement.policy(start, recomputed, config.train.activation_checkpointing == "selective")
        engine.loaded(0)
    trace.memory.name((shard.values for shard in engine.shards() if shard.kind != WEIGHT), "optimizer")
    return engine


def _reference(trace: Trace, placement: Placement, start: StartingModel, config: Config, engine: Engine) -> Reference:
    mode = reference_mode(config, start, repeats=1)
    if mode is None:
        return no_reference
    if mode == "adapter_off":
        return adapter_off_reference(engine)
    with trace.labelled("start-up", "reference"):
        frozen = start_frozen(Scorer(start.skeleton(), True, placement.kernels), placement.setup)
    return partial(score_sequences, frozen)


def _label_work(trace: Trace, in_micro_batches: list[str]) -> None:
    """Tell the trace which part of a step is running, and collect the syncs that come before the update."""
    for name in ("unshard", "wait_for_unshard", "post_backward"):
        setattr(FSDPParamGroup, name, trace.labelled("FSDP's copies", IN_TRANSIT)(getattr(FSDPParamGroup, name)))
    for name in ("forward", "backward"):
        labelled = trace.labelled("head, besides products")(getattr(head._ChunkedHead, name))
        setattr(head._ChunkedHead, name, staticmethod(labelled))
    resize = torch.UntypedStorage.resize_
    update = AdamW.step

    def resize_and_count(storage, size):
        resize(storage, size)
        trace.memory.resized(storage)

    def labelled_update(optimizer, weights, gradients, *arguments, **options):
        # KTO reads its survey's tally once a step, between two passes over the micro-batches.
        in_micro_batches[:] = [sync for sync in trace.syncs if " at tally.py:" not in sync]
        trace.memory.name(filter(torch.is_tensor, gradients), "gradients")
        with trace.labelled("optimizer"):
            return update(optimizer, weights, gradients, *arguments, **options)

    torch.UntypedStorage.resize_ = resize_and_count
    AdamW.step = labelled_update
