"""What `unbroken plan` works out, with no GPU and no weights."""

import math
from dataclasses import dataclass, replace

from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.data.corpus import Corpus
from unbroken.data.prepare import PrepareOptions
from unbroken.data.skips import Skips
from unbroken.engines import Mesh
from unbroken.engines.memory_model import ENGINES, Size, host_bytes
from unbroken.errors import Interrupted, UserError
from unbroken.gpus import Gpu
from unbroken.models.flops import Flops, active_parameters
from unbroken.runs.progress import Progress
from unbroken.training.auto_settings import Chooser, Settings
from unbroken.training.device import compiles, gpu_precision
from unbroken.training.reference import reference_mode
from unbroken.training.run import RunSpec, resolve
from unbroken.training.schedule import Plan

ASSUMED_MFU = 0.4
_HOST_COPY_BYTES_PER_SECOND = 10e9
_SHORTEST_STALL = 0.2


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpu: Gpu
    preemptions_per_day: float
    storage_bytes_per_second: float
    restart_seconds: float


@dataclass(frozen=True)
class Saving:
    """The seconds that a save stalls training, takes to write and should be apart, and the goodput from that."""

    stall: float
    write: float
    interval: float
    goodput: float
    goodput_as_configured: float | None


@dataclass(frozen=True)
class Forecast:
    """What a config would need on a cluster.

    Attributes:
        settings: For each engine, the fullest micro-batch and the recomputed blocks that a run would have.
        memory: Each engine's bytes on one GPU, by part.
        offloaded: For the engines that offload, one rank's bytes on the host.
        caveat: Why `tokens` is only a bound, or unknown.
    """

    size: Size
    active_parameters: int
    engine: str
    settings: dict[str, Settings]
    memory: dict[str, dict[str, float]]
    offloaded: dict[str, float]
    steps: int | None
    tokens: float | None
    caveat: str | None
    step_seconds: float
    checkpoint_bytes: int
    saving: Saving


def forecast(config: Config, cluster: Cluster) -> Forecast:
    Mesh.of(config.engine, cluster.gpus)
    spec, caveat = _resolve(config)
    start = spec.models()[0]
    corpus = None if caveat else spec.inputs.corpora(config)[TRAIN]
    steps, length = _extent(config, corpus)

    dtype = gpu_precision(config.train, cluster.gpu.has_bf16)
    mode = reference_mode(config, start, repeats=config.train.epochs)
    compiled = compiles(config.train, spec.fast, "cuda")
    configured = spec.memory_model(cluster.gpus, dtype, compiled, holds_reference=mode == "copy")
    size = configured.size
    settings = {}
    memory = {}
    for engine in ENGINES:
        chooser = Chooser.of(config, replace(configured, engine=engine), corpus, cluster.gpu.memory_gib * 2**30)
        chosen = chooser.choose()
        settings[engine] = Settings(chooser.workload.fullest(chosen.micro_batch_tokens), chosen.recomputed_blocks)
        memory[engine] = chooser.memory.parts(settings[engine].micro_batch_tokens, chosen.recomputed_blocks)

    step_flops = _step_flops(config, Flops(start.skeleton(), causal=not start.masked), length, mode is not None)
    step_seconds = step_flops / (ASSUMED_MFU * cluster.gpu.tflops * 1e12 * cluster.gpus)
    checkpoint_bytes = 4 * (1 + configured.state_kinds) * size.trained
    return Forecast(
        size=size,
        active_parameters=active_parameters(start.skeleton()),
        engine=configured.engine,
        settings=settings,
        memory=memory,
        offloaded=host_bytes(size, cluster.gpus, dtype.itemsize),
        steps=steps,
        tokens=steps and steps * config.batch_size * length,
        caveat=caveat,
        step_seconds=step_seconds,
        checkpoint_bytes=checkpoint_bytes,
        saving=_saving(checkpoint_bytes, step_seconds, config, cluster),
    )


def _step_flops(config: Config, flops: Flops, length: float, has_reference: bool) -> float:
    """Count a step's operations, for examples of this mean length whose tokens are all targets."""
    span = min(length, config.data.max_length)
    forwards = 3 if config.objective.name == "kto" else has_reference
    trained, scored = (flops.of_spans([(0, span)], span, backward) for backward in (True, False))
    return config.batch_size * length / span * (trained + forwards * scored)


def _resolve(config: Config) -> tuple[RunSpec, str | None]:
    """Resolve with the data if that is prepared or tiny. Otherwise leave it alone, and say why."""
    try:
        return resolve(config, PrepareOptions(interrupted=lambda: True), weights=False), None
    except (Interrupted, UserError) as error:
        return resolve(config, None, weights=False), str(error) or "`unbroken prepare` has not read the data yet."


def _extent(config: Config, corpus: Corpus | None) -> tuple[int | None, float]:
    """The steps and an example's mean length."""
    if corpus is None:
        return config.train.max_steps, config.data.max_length
    plan = Plan.of(config.train, config.batch_size, len(corpus), Progress(), Skips())
    weights = config.data.weights or list(map(float, corpus.sizes))
    lengths = [dataset.stats.counts["tokens"] / len(dataset) for dataset in corpus.datasets]
    return plan.steps, sum(w * n for w, n in zip(weights, lengths, strict=True)) / sum(weights)


def _saving(size: float, step_seconds: float, config: Config, cluster: Cluster) -> Saving:
    """Work out Young's interval, for kills that come at random and give no notice."""
    stall = max(_SHORTEST_STALL, size / cluster.gpus / _HOST_COPY_BYTES_PER_SECOND)
    write = size / cluster.storage_bytes_per_second
    between_kills = 86400 / cluster.preemptions_per_day
    shortest = max(write, step_seconds)

    def goodput(interval: float) -> float:
        # A kill loses half an interval and whatever came during the write; then comes the restart and the read.
        lost = interval / 2 + write + cluster.restart_seconds + write
        return interval / (interval + stall) * math.exp(-lost / between_kills)

    best = max(shortest, math.sqrt(2 * stall * between_kills))
    saves = config.checkpoint
    set_to = min(60 * (saves.every_minutes or math.inf), (saves.every_steps or math.inf) * step_seconds)
    return Saving(stall, write, best, goodput(best), goodput(max(shortest, set_to)) if set_to < math.inf else None)
