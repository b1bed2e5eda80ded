"""Builds a job as training does, as rank 0 of any number, and simulates its step under any setting."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain

import sides
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.testing._internal.distributed.fake_pg import FakeStore

from gpu_sim import costs, depth, fake_cuda, inductor, memory, patches, recurrent, streams
from gpu_sim.cases import Case
from gpu_sim.timeline import LINK, NETWORK, Launch, Sync, Timeline
from gpu_sim.trace import Trace
from unbroken.config import Config
from unbroken.data.load.batches import MicroBatch
from unbroken.data.prepare.write import PrepareOptions
from unbroken.distributed import World
from unbroken.memory import model as memory_model
from unbroken.models.build.meta_model import blocks, experts
from unbroken.models.flops import Flops
from unbroken.planning.forecast import forecast
from unbroken.runs.progress import Progress
from unbroken.runs.recovery import StartingPoint
from unbroken.shards import WEIGHT
from unbroken.training.monitor import Monitor
from unbroken.training.run import Run, build, resolve
from unbroken.training.step import TrainStep

_DEPTH = "model.overrides.num_hidden_layers"


@dataclass(frozen=True)
class Build:
    """The settings that take a model of their own."""

    shard_size: int
    expert_parallel: int
    keep_gathered: bool | str
    replicate_frozen: bool
    tile_tokens: int | None
    offloads: bool

    def keys(self) -> dict:
        return {
            "engine.shard_size": self.shard_size,
            "engine.expert_parallel": self.expert_parallel,
            "engine.keep_gathered": self.keep_gathered,
            "engine.replicate_frozen": self.replicate_frozen,
            "train.tile_tokens": self.tile_tokens,
            "train.offload_activations": self.offloads,
        }


@dataclass(frozen=True)
class Setting:
    build: Build
    micro_batch_tokens: int
    recomputed_blocks: int


@dataclass(frozen=True)
class _Traced:
    """One step of the few blocks that are built.

    Attributes:
        held: The memory that it starts with.
        fullest: The most tokens that one backward has.
    """

    segments: list[depth.Segment]
    held: Counter[str]
    micro_batches: int
    fullest: int
    tokens: float
    flops: float
    syncs: list[str]


class _OnlyRank(World):
    """Rank 0, which does not wait for ranks that do not exist."""

    def run_and_sync(self, work):
        return work()

    def all_gather(self, ranges):
        """Only Muon asks, for every rank's ranges. They follow this rank's at equal steps."""
        return [{name: (r * stop, (r + 1) * stop) for name, (_, stop) in ranges.items()} for r in range(self.size)]


class Simulator:
    """A case's job, with what `auto` has chosen for it. This changes torch, so give each one a process.

    Args:
        job: As `synthetic.Jobs` has written it.
        whole: Whether to trace every block.
    """

    def __init__(self, case: Case, job: dict, scratch: str, whole: bool) -> None:
        self.case = case
        self.context = case.changes.get("engine.context_parallel", 1)
        self._job = job | {"batch_size": job["batch_size"] * case.ranks // self.context}
        self._scratch = scratch
        self.trace = Trace(case.machine)
        self.switches = patches.install(self.trace, case)

        self.config = self._config({})
        start = resolve(self.config, PrepareOptions(), weights=False).models()[0]
        meta_model = start.meta_model()
        self.flops = Flops(meta_model, causal=not start.masked)
        self.experts = experts(meta_model.config.get_text_config())
        kinds = _kinds_of_blocks(meta_model)
        self.cut = depth.Cut.of(kinds, len(kinds) if whole else case.least_traced)
        self.planned = forecast(self.config, case.cluster)
        self.auto = self._auto()

        fake_cuda.install()
        streams.install(self.trace.streams)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=case.ranks)
        self.world = _OnlyRank(0, case.ranks, 0, fake_cuda.DEVICE, dist.HashStore())
        inductor.install(self.trace)
        recurrent.install(meta_model, self.trace)

    @contextmanager
    def built(self, settings: Build) -> Iterator["Model"]:
        """What the blocks that are left out would hold is found by building one period fewer."""
        cut = self.cut
        fewer: Counter[str] = Counter()
        if cut.added_periods:
            with self._build(settings, cut.traced - cut.period):
                fewer = self.trace.memory.held()
        with self._build(settings, cut.traced) as run:
            one_period = self.trace.memory.held() - fewer
            left_out = Counter({part: cut.added_periods * size for part, size in one_period.items()})
            yield Model(self, run, settings, left_out)

    def fits(self, peak: float) -> bool:
        """What is not a tensor gets the allowance that `plan` gives it."""
        reserve = memory_model._RESERVE_BYTES + memory_model._FRAGMENTATION * peak
        return peak + reserve <= self.case.machine.gpu.memory_gib * 2**30

    def _auto(self) -> Setting:
        chosen = self.planned.settings[self.planned.engine]
        settings = Build(**{field.name: getattr(chosen, field.name) for field in fields(Build)})
        settings = replace(settings, shard_size=chosen.shard_size or 1)  # DDP has none
        return Setting(settings, chosen.micro_batch_tokens, chosen.recomputed_blocks)

    def _config(self, keys: dict) -> Config:
        network = {"engine.network_gbps": self.case.machine.network_gbps}
        return sides.our_config(self._job, self._scratch, network | self.case.changes | keys)

    @contextmanager
    def _build(self, settings: Build, layers: int) -> Iterator[Run]:
        keys = settings.keys()
        if self.config.same_bits:
            keys["train.micro_batch_tokens"] = self.auto.micro_batch_tokens
        if self.config.engine.name != "fsdp":
            keys = {key: value for key, value in keys.items() if not key.startswith("engine.")}
        if self.config.train.activation_checkpointing != "selective":
            keys["train.activation_checkpointing"] = True
        if layers != self.cut.blocks:
            keys[_DEPTH] = layers
        spec = resolve(self._config(keys), PrepareOptions(), weights=False)
        self.trace.memory = memory.Memory()  # the compiler may still hold an earlier model's tensors
        beginning = StartingPoint(None, Progress(), [])
        with self.trace, build(spec, self.world, beginning, Monitor(self.world)) as run:
            state = (shard.values for shard in run.engine.shards() if shard.kind != WEIGHT)
            self.trace.memory.name(state, "optimizer")
            if buckets := getattr(run.engine, "_buckets", None):  # whole replicas keep theirs between steps
                self.trace.memory.name(buckets._buckets, "gradients")
            yield run


class Model:
    """A few blocks under one `Build`, from which come the steps at any micro-batch size and recomputation."""

    def __init__(self, simulator: Simulator, run: Run, settings: Build, left_out: Counter[str]) -> None:
        self.settings = settings
        self._simulator = simulator
        self._run = run
        self._left_out = left_out
        self._traces: dict[tuple[int, bool], _Traced] = {}
        self._trained = memory_model.Size.of(run.start.meta_model()).trained

    @property
    def state_bytes(self) -> int:
        """What is held between steps."""
        return self._simulator.trace.memory.held().total() + self._left_out.total()

    def planned_memory(self) -> dict[str, float]:
        """What `plan` gives for `auto`'s step. Uneven examples may leave every micro-batch well under the limit."""
        simulator = self._simulator
        chosen = simulator.planned.settings[simulator.planned.engine]
        traced, _ = self._step(chosen.micro_batch_tokens, chosen.recomputed_blocks)
        tokens = math.ceil(traced.fullest / simulator.context)
        return simulator.planned.autotuner.memory_under(chosen).parts(tokens, chosen.recomputed_blocks)

    def micro_batches(self, tokens: int) -> list[MicroBatch]:
        batches = self._run.train_batches
        budget = replace(batches.budget, tokens=tokens * self._simulator.context)
        return replace(batches, budget=budget).at(0, self._run.spec.config.batch_size)

    def peak(self, micro_batch_tokens: int, recomputed: int) -> Counter[str]:
        traced, segments = self._step(micro_batch_tokens, recomputed)
        return memory.peak(traced.held + self._left_out, (segment.memory for segment in segments))

    def result(self, micro_batch_tokens: int, recomputed: int) -> dict:
        simulator = self._simulator
        traced, segments = self._step(micro_batch_tokens, recomputed)
        program = list(chain.from_iterable(segment.program for segment in segments))
        timeline = Timeline.of(program)
        spent = timeline.spent + Counter({"between steps": costs.BETWEEN_STEPS})
        seconds = spent.total()
        launches = [each for each in program if isinstance(each, Launch)]
        parts = self.peak(micro_batch_tokens, recomputed)
        return asdict(self.settings) | {
            "micro_batches": traced.micro_batches,
            "micro_batch_tokens": micro_batch_tokens,
            "recomputed_blocks": recomputed,
            "blocks": simulator.cut.blocks,
            "tokens_per_second": traced.tokens / simulator.context / seconds,
            "mfu": traced.flops / simulator.context / seconds / simulator.case.machine.peak_flops,
            "step_seconds": seconds,
            "seconds": spent,
            "peak": parts.total(),
            "parts": parts,
            "fits": simulator.fits(parts.total()),
            "launches": len(launches),
            "collective_seconds": sum(each.seconds for each in launches if each.occupies in (LINK, NETWORK)),
            "syncs": sum(isinstance(each, Sync) for each in program),
            "syncs_in_micro_batches": traced.syncs,
            "loops_over_experts": bool(simulator.experts) and self._run.engine.scorer.kernels.looped_experts,
            "graphs": counters["stats"]["unique_graphs"],
            "compile_failures": [*counters["graph_break"], *self._run.engine.scorer.compile_failures()],
        }

    def _step(self, micro_batch_tokens: int, recomputed: int) -> tuple[_Traced, list[depth.Segment]]:
        cut = self._simulator.cut
        kept = self._traced(micro_batch_tokens, recomputes=recomputed == cut.blocks)
        redone = self._traced(micro_batch_tokens, recomputes=recomputed > 0)
        *segments, update = cut.extend(kept.segments, redone.segments, recomputed)
        by_parameters = self._simulator.planned.size.trained / self._trained
        return kept, [*segments, depth.grown_update(update, cut.blocks / cut.traced, by_parameters)]

    def _traced(self, micro_batch_tokens: int, recomputes: bool) -> _Traced:
        key = (micro_batch_tokens, recomputes)
        if key not in self._traces:
            micro_batches = self.micro_batches(micro_batch_tokens)
            self._simulator.switches.recomputes = recomputes
            if not self._traces:  # a model's first step also sets up its engine and fills caches
                self._take_step(micro_batches[:1])
            self._traces[key] = self._take_step(micro_batches)
        return self._traces[key]

    def _take_step(self, micro_batches: list[MicroBatch]) -> _Traced:
        simulator, run = self._simulator, self._run
        trace = simulator.trace
        flops = []
        trained = []

        def count(pack, backward: bool) -> None:
            flops.append(simulator.flops.of_pack(pack, backward))
            if backward:
                trained.append(pack.tokens.numel())

        train_step = TrainStep(run.engine, run.objective, run.reference, simulator.world, lambda: None, count)
        gc.collect()
        gc.freeze()  # so that the next collection is quick
        gc.disable()  # the loop collects only between steps
        held = trace.memory.held()
        trace.start_over()
        taken = train_step.step(micro_batches, 1, 1e-4, 1.0, math.inf)
        taken.readings()
        syncs = trace.syncs_before_update
        tokens = taken.counts["tokens"]
        return _Traced(trace.finish(), held, len(micro_batches), max(trained), tokens, sum(flops), syncs)


def _kinds_of_blocks(model) -> list:
    """Blocks are alike if their parameters are, and they attend alike."""
    layers = list(blocks(model))
    attention = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
    parameters = [[(name, p.shape, p.requires_grad) for name, p in layer.named_parameters()] for layer in layers]
    return list(zip(attention, parameters, strict=False))
