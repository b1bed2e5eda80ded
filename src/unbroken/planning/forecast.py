"""What `unbroken plan` works out, with no GPU and no weights."""

import math
from dataclasses import dataclass, replace

from unbroken.checkpoint.snapshot_policy import SECONDS_AT_RISK, STALL_SHARE
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.schema import CheckpointConfig
from unbroken.data.corpus import Corpus
from unbroken.data.prepare import PrepareOptions
from unbroken.data.skips import Skips
from unbroken.engines import Mesh
from unbroken.engines.memory_model import ENGINES, MemoryModel, Size
from unbroken.engines.mesh import divisors
from unbroken.errors import Interrupted, UserError
from unbroken.gpus import Gpu
from unbroken.models.flops import Flops, active_parameters
from unbroken.models.settings import experts, largest
from unbroken.planning.proposal import Candidate, Options, Proposal, propose
from unbroken.runs.layout import why_no_context_parallel, why_no_expert_parallel
from unbroken.runs.progress import Progress
from unbroken.training.auto_settings import GPUS_IN_A_NODE, Chooser, Settings
from unbroken.training.device import compiles, gpu_precision
from unbroken.training.reference import reference_mode
from unbroken.training.run import RunSpec, resolve
from unbroken.training.schedule import Plan

ASSUMED_MFU = 0.4
_HOST_COPY_BYTES_PER_SECOND = 10e9
_SHORTEST_STALL = 0.2
# A rank's share of 25 Gbit/s between the hosts.
_PEER_BYTES_PER_SECOND = 25e9 / 8 / GPUS_IN_A_NODE


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpu: Gpu
    preemptions_per_day: float
    storage_bytes_per_second: float
    restart_seconds: float
    restart_in_place_seconds: float = 60.0


@dataclass(frozen=True)
class Saving:
    """The seconds that a save stalls training, takes to write and should be apart, and the goodput from that."""

    stall: float
    write: float
    interval: float
    goodput: float
    goodput_as_configured: float | None


@dataclass(frozen=True)
class Snapshotting:
    """The seconds between snapshots, their bytes on each rank's host, and the goodput if the job outlives each kill."""

    interval: float
    host_bytes: float
    goodput: float


@dataclass(frozen=True)
class Forecast:
    """What a config would need on a cluster.

    Attributes:
        settings: For each engine, the fullest micro-batch and the recomputed blocks that a run would have.
        memory: Each engine's bytes on one GPU, by part.
        offloaded: For the engines that offload, one rank's bytes on the host.
        activations_on_host: One rank's bytes of them there, under the config's engine.
        departures: Where the layout cannot be the config's.
        longest_backward: The seconds that the fullest micro-batch's backward takes.
        caveat: Why `tokens` is only a bound, or unknown.
    """

    size: Size
    active_parameters: int
    engine: str
    settings: dict[str, Settings]
    memory: dict[str, dict[str, float]]
    offloaded: dict[str, float]
    activations_on_host: float
    departures: list[str]
    proposal: Proposal
    longest_backward: float
    steps: int | None
    tokens: float | None
    caveat: str | None
    step_seconds: float
    checkpoint_bytes: int
    saving: Saving
    snapshots: Snapshotting | None = None


def forecast(config: Config, cluster: Cluster) -> Forecast:
    spec, caveat = _resolve(config)
    config = spec.config
    start = spec.models()[0]
    start.check_trainable()
    corpus = None if caveat else spec.inputs.corpora(config)[TRAIN]
    steps, length, repeats = _extent(config, corpus)
    examples = repeats * len(corpus) if corpus else steps and steps * config.batch_size

    dtype = gpu_precision(config.train, cluster.gpu.has_bf16)
    mode = reference_mode(config, start, repeats)
    compiled = compiles(config.train, spec.fast, "cuda")
    configured = spec.memory_model(cluster.gpus, dtype, compiled, holds_reference=mode == "copy")
    size = configured.size
    gpu_bytes = cluster.gpu.memory_gib * 2**30
    candidates = {}
    for engine in ENGINES:
        chooser = Chooser.of(config, replace(configured, engine=engine), corpus, gpu_bytes)
        candidates[engine] = Candidate(chooser, chooser.choose())
    settings = {engine: replace(each.settings, micro_batch_tokens=each.tokens) for engine, each in candidates.items()}
    memory = {
        name: each.memory.parts(each.tokens, each.settings.recomputed_blocks) for name, each in candidates.items()
    }
    own = candidates[configured.engine]

    step_flops = _step_flops(config, Flops(start.skeleton(), causal=not start.masked), length, mode is not None)
    step_seconds = step_flops / (ASSUMED_MFU * cluster.gpu.tflops * 1e12 * cluster.gpus)
    for_a_token = step_seconds * cluster.gpus / (config.batch_size * length)
    checkpoint_bytes = round(4 * (1 + configured.state_kinds) * size.trained)
    return Forecast(
        size=size,
        active_parameters=active_parameters(start.skeleton()),
        engine=configured.engine,
        settings=settings,
        memory=memory,
        offloaded=configured.host_bytes(),
        activations_on_host=own.memory.offloaded(own.tokens, own.settings.recomputed_blocks),
        departures=Mesh.of(config.engine, cluster.gpus).departures(config.engine),
        proposal=propose(_options(spec, configured, corpus, gpu_bytes, for_a_token)),
        longest_backward=own.tokens * for_a_token * (2 + own.settings.recomputed_blocks / max(1, size.blocks)) / 3,
        steps=steps,
        tokens=examples and examples * length,
        caveat=caveat,
        step_seconds=step_seconds,
        checkpoint_bytes=checkpoint_bytes,
        saving=_saving(checkpoint_bytes, step_seconds, config, cluster),
        snapshots=snapshotting(checkpoint_bytes, step_seconds, config.checkpoint, cluster),
    )


def _options(spec: RunSpec, memory: MemoryModel, corpus: Corpus | None, gpu_bytes: float, computing: float) -> Options:
    """List the layouts that the model allows. Ranks beyond its heads would have no attention to compute."""
    models = spec.models()
    unsplittable = why_no_context_parallel(models, spec.plain_path_reason)
    text = models[0].architecture.config.get_text_config()
    most_context = 1 if unsplittable else largest(text, "num_attention_heads") or 1
    most_experts = experts(text) if memory.engine == "fsdp" and not why_no_expert_parallel(models, 1) else 1

    def chooser(context: int, expert: int) -> Chooser:
        divided = replace(memory, context_parallel=context, expert_parallel=expert)
        return Chooser.of(spec.config, divided, corpus, gpu_bytes)

    return Options(
        gpus=memory.ranks,
        batch_size=spec.config.batch_size,
        contexts=[each for each in divisors(memory.ranks) if each <= most_context],
        experts=[each for each in divisors(memory.shards) if each <= max(1, most_experts)],
        chooser=chooser,
        computing=computing,
        unsplittable=unsplittable,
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


def _extent(config: Config, corpus: Corpus | None) -> tuple[int | None, float, float]:
    """Return the steps, an example's mean length, and the passes over the data."""
    if corpus is None:
        return config.train.max_steps, config.data.max_length, config.train.epochs
    plan = Plan.of(config.train, config.batch_size, len(corpus), Progress(), Skips())
    return plan.steps, corpus.mean_length(config.data.weights), plan.stop / len(corpus)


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


def snapshotting(size: float, step_seconds: float, saves: CheckpointConfig, cluster: Cluster) -> Snapshotting | None:
    """Work out what snapshots cost, for kills that take a node, or a rank if there is only one node."""
    if saves.snapshot_every_steps is None:
        return None
    share = size / cluster.gpus
    has_peers = cluster.gpus > GPUS_IN_A_NODE
    copy = share / _HOST_COPY_BYTES_PER_SECOND
    transfer = share / _PEER_BYTES_PER_SECOND if has_peers else 0.0
    stall = max(0.0, copy - step_seconds)  # the copy runs beside the next step
    if isinstance(saves.snapshot_every_steps, int):
        interval = max(saves.snapshot_every_steps * step_seconds, copy + transfer)
    else:
        seconds = max(SECONDS_AT_RISK - step_seconds - copy - transfer, copy + transfer, stall / STALL_SHARE)
        interval = math.ceil(seconds / step_seconds) * step_seconds
    # A kill loses half an interval and the time to complete a snapshot; then come the restart and the transfer back.
    lost = interval / 2 + copy + transfer + cluster.restart_in_place_seconds + transfer + copy
    between_saves = min(60 * (saves.every_minutes or math.inf), (saves.every_steps or math.inf) * step_seconds)
    stalled = stall / interval + max(_SHORTEST_STALL, copy) / between_saves
    goodput = math.exp(-lost * cluster.preemptions_per_day / 86400) / (1 + stalled)
    return Snapshotting(interval, (4 if has_peers else 2) * share, goodput)
