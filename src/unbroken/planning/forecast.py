"""What `unbroken plan` works out, with no GPU and no weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from unbroken.checkpoint.snapshots import DEVICE_COPY_BYTES_PER_SECOND, SECONDS_AT_RISK, SHARE, TCP_GBPS, Links
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.schema import CheckpointConfig
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.order import Skips
from unbroken.data.prepare.write import PrepareOptions
from unbroken.engines import Mesh
from unbroken.errors import Interrupted, UserError
from unbroken.gpus import GIB, Gpu, usual_network_gbps
from unbroken.memory.model import ENGINES, Size
from unbroken.models.build.meta_model import largest
from unbroken.models.flops import active_parameters
from unbroken.models.parallel.mesh import divisors
from unbroken.runs.progress import Progress
from unbroken.runs.sources import why_no_context_parallel
from unbroken.training.autotune import Autotuner, Settings
from unbroken.training.hardware import Hardware, compiles, gpu_precision
from unbroken.training.reference import reference_mode
from unbroken.training.run import RunSpec, resolve
from unbroken.training.schedule import Plan
from unbroken.training.time_model import Seconds, Workload

# The model of what snapshots cost a planned run, and of the goodput that they give it.


_SHORTEST_STALL = 0.2


@dataclass(frozen=True)
class Kills:
    """Kills that take a node, or a rank if there is only one node, and that the job outlives."""

    per_day: float
    restart_seconds: float


@dataclass(frozen=True)
class Snapshotting:
    """What snapshots would do to a run.

    Attributes:
        interval: The seconds between them.
        host_bytes: What they take of the host's memory, for each rank.
        cost: What they take of the steps' time, as a share.
        goodput: If the job outlives each kill.
    """

    interval: float
    host_bytes: float
    cost: float
    goodput: float


def save_stall(rank_bytes: float) -> float:
    """Return the seconds for which a save holds training up."""
    return max(_SHORTEST_STALL, rank_bytes / DEVICE_COPY_BYTES_PER_SECOND)


def snapshotting(
    size: float,
    step_seconds: float,
    saves: CheckpointConfig,
    gpus: int,
    network_gbps: float,
    kills: Kills,
    shard_size: int | None = None,
    gpu: Gpu | None = None,
    gpus_in_a_node: int = 8,
) -> Snapshotting | None:
    """Work out what snapshots of `size` bytes cost, by the budget that a run keeps to.

    Args:
        network_gbps: A node's bandwidth to the others.
        shard_size: The ranks that one replica is divided among; by default all.
        gpu: Its kind, by default one with NVLink.
    """
    if saves.snapshot_every_steps is None:
        return None
    share = size / gpus
    has_peers = gpus > gpus_in_a_node
    # Where each node holds whole replicas, a rank makes the other node's copy from its own shards.
    is_sent = has_peers and gpus_in_a_node % (shard_size or gpus) != 0
    copy = (2 if has_peers and not is_sent else 1) * share / DEVICE_COPY_BYTES_PER_SECOND
    node_bytes = share * gpus_in_a_node
    between_nodes = 8 * node_bytes / (min(network_gbps, TCP_GBPS) * 1e9) if has_peers else 0.0
    transfer = between_nodes if is_sent else 0.0
    stall = max(0.0, copy - step_seconds)  # the copy runs beside the next step
    cost = stall + Links.of(gpu, gpus, network_gbps).seconds_taken(copy - stall, transfer, node_bytes)
    duration = copy + transfer
    if isinstance(saves.snapshot_every_steps, int):
        interval = max(saves.snapshot_every_steps * step_seconds, duration)
    else:
        seconds = max(SECONDS_AT_RISK - step_seconds - duration, duration, cost / SHARE)
        interval = math.ceil(seconds / step_seconds) * step_seconds
    # A kill loses half an interval and the time to complete a snapshot; then come the restart and the transfer back.
    lost = interval / 2 + duration + kills.restart_seconds + between_nodes + copy
    between_saves = min(60 * (saves.every_minutes or math.inf), (saves.every_steps or math.inf) * step_seconds)
    overhead = cost / interval + save_stall(share) / between_saves
    goodput = math.exp(-lost * kills.per_day / 86400) / (1 + overhead)
    return Snapshotting(interval, (4 if has_peers else 2) * share, cost / interval, goodput)


# What `plan` says of a layout: why `auto` takes its settings, and the context parallelism that it proposes.


# More context parallelism is proposed only where it is modelled to be this much faster.
_WORTH_IT = 1.05
_SWITCHES = ("engine.keep_gathered", "engine.replicate_frozen")


class Alternative(NamedTuple):
    """The best that a run could do with one key set otherwise, and its step time over that of `auto`'s choice."""

    setting: str
    settings: Settings
    bytes: float
    fits: bool
    relative_time: float


def alternatives(autotuner: Autotuner, chosen: Settings) -> list[Alternative]:
    """Return, for each key that `auto` has settled, the values next to the one that it took."""
    keys: dict[str, Callable[[Settings], int | str | None]] = {
        "engine.shard_size": lambda each: each.shard_size,
        "engine.keep_gathered": lambda each: each.keep_gathered,
        "engine.replicate_frozen": lambda each: each.replicate_frozen,
        "engine.expert_parallel": lambda each: each.expert_parallel,
        "train.micro_batch_tokens": autotuner.fullest,
    }
    found = []
    for key, value_of in keys.items():
        by_value: dict[int | str | None, list[Settings]] = {}
        for candidate in autotuner.candidates:
            # Where nothing is sharded the switches mean nothing, so they are compared among sharded layouts alone.
            if key not in _SWITCHES or 1 not in (candidate.shard_size, chosen.shard_size):
                by_value.setdefault(value_of(candidate), []).append(candidate)
        for value in _next_to(value_of(chosen), list(by_value)):
            best = autotuner.best_of(by_value[value])
            relative_time = autotuner.seconds(best).step / autotuner.seconds(chosen).step
            setting = f"{key}={str(value).lower()}"
            found.append(Alternative(setting, best, autotuner.bytes(best), autotuner.fits(best), relative_time))
    return found


def _next_to(own: int | str | None, values: list[int | str | None]) -> list[int | str | None]:
    """Return the sizes just below and above this one, or all the other values of a switch."""
    if type(own) is not int:
        return [value for value in values if value != own]
    sizes = sorted(value for value in values if isinstance(value, int))
    place = sizes.index(own)
    return [*sizes[:place][-1:], *sizes[place + 1 :][:1]]


@dataclass(frozen=True)
class Proposal:
    context_parallel: int
    reason: str


@dataclass(frozen=True)
class Candidate:
    """An autotuner, with what it chooses."""

    autotuner: Autotuner
    settings: Settings

    @classmethod
    def of(cls, autotuner: Autotuner) -> "Candidate":
        return cls(autotuner, autotuner.choose())

    @property
    def gib(self) -> float:
        return self.autotuner.bytes(self.settings) / GIB

    @property
    def fits(self) -> bool:
        return self.autotuner.fits(self.settings)

    @property
    def seconds(self) -> float:
        return self.autotuner.seconds(self.settings).step


def propose(best: dict[int, Candidate], batch_size: int, unsplittable: str | None) -> Proposal:
    """Of the context parallelisms that fit without offload, take the least that is about as fast as any.

    Args:
        best: What `auto` chooses under each that the model and the cluster allow.
        unsplittable: Why the model's tokens cannot be divided, or None.
    """

    def drawbacks(context: int) -> tuple[bool, bool]:
        return not best[context].fits, best[context].settings.offloads

    least = min(map(drawbacks, best))
    seconds = {each: best[each].seconds for each in best if drawbacks(each) == least}
    context = min(each for each in seconds if seconds[each] <= _WORTH_IT * min(seconds.values()))
    if not best[context].fits:
        context = min(best, key=lambda each: round(best[each].gib))
    return Proposal(context, _why(best, context, batch_size, unsplittable))


def _why(best: dict[int, Candidate], context: int, batch_size: int, unsplittable: str | None) -> str:
    chosen = best[context]
    if not chosen.fits:
        least = f"No layout fits these GPUs: the least is {chosen.gib:,.1f} GiB on each."
        if unsplittable:
            return f"{least} Its tokens cannot be divided, because {unsplittable}."
        return least
    if context == 1:
        return f"The longest example, of {chosen.autotuner.workload.longest:,} tokens, fits one GPU."
    fewer = max(each for each in best if each < context)
    other = best[fewer]
    if not other.fits:
        return f"With context_parallel={fewer}, each GPU would need {other.gib:,.1f} GiB."
    if other.settings.offloads and not chosen.settings.offloads:
        return f"With context_parallel={fewer}, activations would have to go to host memory."
    if chosen.autotuner.memory.ranks > fewer * batch_size:
        return f"With context_parallel={fewer}, a batch of {batch_size} would leave GPUs idle."
    recomputed = [each.settings.recomputed_blocks for each in (other, chosen)]
    if recomputed[0] > recomputed[1]:
        return f"With context_parallel={fewer}, {recomputed[0]} blocks would be recomputed rather than {recomputed[1]}."
    slowdown = other.seconds / chosen.seconds
    return f"With context_parallel={fewer}, a step is modelled to take {slowdown:.2f} times as long."


# The forecast.


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpu: Gpu
    preemptions_per_day: float
    storage_bytes_per_second: float
    restart_seconds: float
    restart_in_place_seconds: float = 60.0
    gpus_per_node: int = 8

    def hardware(self, network_gbps: float | None) -> Hardware:
        gbps = network_gbps or usual_network_gbps(self.gpu, self.gpus_per_node)
        return Hardware(self.gpu, self.gpu.memory_gib * 2**30, min(self.gpus, self.gpus_per_node), gbps)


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
        autotuner: What settles the `auto` keys under the config's engine.
        settings: For each engine, those that a run would have, with its fullest micro-batch.
        memory: Each engine's bytes on one GPU, by part.
        alternatives: What other settings would cost under the config's engine.
        activations_on_host: One rank's bytes of them there, under the config's engine.
        departures: Where the layout cannot be the config's.
        caveat: Why `tokens` is only a bound, or unknown.
        seconds: A step's.
    """

    autotuner: Autotuner
    active_parameters: int
    settings: dict[str, Settings]
    memory: dict[str, dict[str, float]]
    alternatives: list[Alternative]
    activations_on_host: float
    departures: list[str]
    proposal: Proposal
    steps: int | None
    tokens: float | None
    caveat: str | None
    seconds: Seconds
    checkpoint_bytes: int
    saving: Saving
    snapshots: Snapshotting | None = None

    @property
    def size(self) -> Size:
        return self.autotuner.memory.size

    @property
    def engine(self) -> str:
        return self.autotuner.memory.engine

    @property
    def offloaded(self) -> dict[str, float]:
        """For the engines that offload, one rank's bytes on the host."""
        return self.autotuner.memory.host_bytes()


def forecast(config: Config, cluster: Cluster) -> Forecast:
    spec, caveat = _resolve(config)
    config = spec.config
    start = spec.models()[0]
    start.check_trainable()
    corpus = None if caveat else spec.inputs.corpora(config)[TRAIN]
    spec = spec.with_a_micro_batch_size(corpus, "cuda")
    config = spec.config
    steps, length, repeats = _extent(config, corpus)
    examples = repeats * len(corpus) if corpus else steps and steps * config.batch_size

    dtype = gpu_precision(config.train, cluster.gpu.has_bf16)
    mode = reference_mode(config, start, repeats)
    compiled = compiles(config.train, spec.fast, "cuda")
    hardware = cluster.hardware(config.engine.network_gbps)
    autotuner = spec.autotuner(cluster.gpus, hardware, dtype, compiled, mode, corpus)
    configured = autotuner.memory
    own = Candidate.of(autotuner)
    settings = {}
    memory = {}
    for engine in ENGINES:
        each = own if engine == configured.engine else Candidate.of(_under_engine(autotuner, engine))
        settings[engine] = replace(each.settings, micro_batch_tokens=each.autotuner.fullest(each.settings))
        memory[engine] = each.autotuner.parts(each.settings)

    seconds = autotuner.seconds(own.settings)
    chosen = settings[configured.engine]
    checkpoint_bytes = round(4 * (1 + configured.state_kinds) * configured.size.trained)
    kills = Kills(cluster.preemptions_per_day, cluster.restart_in_place_seconds)
    snapshots = snapshotting(
        checkpoint_bytes,
        seconds.step,
        config.checkpoint,
        cluster.gpus,
        hardware.network_gbps,
        kills,
        shard_size=1 if configured.engine == "ddp" else chosen.shard_size,
        gpu=cluster.gpu,
        gpus_in_a_node=hardware.ranks_in_a_node,
    )
    return Forecast(
        autotuner=autotuner,
        active_parameters=active_parameters(start.meta_model()),
        settings=settings,
        memory=memory,
        alternatives=alternatives(autotuner, own.settings),
        activations_on_host=autotuner.memory_under(chosen).offloaded(
            chosen.micro_batch_tokens, chosen.recomputed_blocks
        ),
        departures=Mesh.of(config.engine, cluster.gpus).departures(config.engine),
        proposal=_proposal(spec, own, corpus),
        steps=steps,
        tokens=examples and examples * length,
        caveat=caveat,
        seconds=seconds,
        checkpoint_bytes=checkpoint_bytes,
        saving=_saving(checkpoint_bytes, seconds.step, config, cluster),
        snapshots=snapshots,
    )


def _under_engine(autotuner: Autotuner, engine: str) -> Autotuner:
    """Return the autotuner that the config would have under another of the memory model's engines."""
    name = engine if engine in ("fsdp", "ddp") else "deepspeed"
    keys = autotuner.engine.model_copy(update={"name": name})
    return replace(autotuner, engine=keys, memory=replace(autotuner.memory, engine=engine))


def _proposal(spec: RunSpec, own: Candidate, corpus: Corpus | None) -> Proposal:
    """Weigh each context parallelism that the model allows. Ranks beyond its heads would have no attention to do."""
    models = spec.models()
    memory = own.autotuner.memory
    unsplittable = why_no_context_parallel(models, spec.plain_path_reason)
    text = models[0].architecture.config.get_text_config()
    keeps_its_bits = spec.config.same_bits and own.fits
    heads = 1 if unsplittable or keeps_its_bits else largest(text, "num_attention_heads") or 1

    def candidate(context: int) -> Candidate:
        if context == memory.context_parallel:
            return own
        workload = Workload.of(spec.config, corpus, memory.ranks, context)
        return Candidate.of(replace(own.autotuner, memory=replace(memory, context_parallel=context), workload=workload))

    # Ranks with unequal shares of the heads wait for each other, so those sizes are only for want of memory.
    contexts = [each for each in divisors(memory.ranks) if each <= heads]
    best = {each: candidate(each) for each in contexts if heads % each == 0}
    if not any(each.fits and not each.settings.offloads for each in best.values()):
        best |= {each: candidate(each) for each in contexts if heads % each}
    return propose(best, spec.config.batch_size, unsplittable)


def _resolve(config: Config) -> tuple[RunSpec, str | None]:
    """Resolve with the data if that is prepared or tiny. Otherwise leave it alone, and say why."""
    try:
        return resolve(config, PrepareOptions(interrupted=lambda: True), weights=False), None
    except (Interrupted, UserError) as error:
        return resolve(config, None, weights=False), str(error) or "`unbroken prepare` has not read the data yet."


def _extent(config: Config, corpus: Corpus | None) -> tuple[int | None, float, float]:
    """Return the steps, an example's mean length, and the passes over the data."""
    if corpus is None:
        return config.train.max_steps, config.data.length, config.train.epochs
    plan = Plan.of(config.train, config.batch_size, len(corpus), Progress(), Skips())
    return plan.steps, corpus.mean_length(config.data.weights), plan.stop / len(corpus)


def _saving(size: float, step_seconds: float, config: Config, cluster: Cluster) -> Saving:
    """Work out Young's interval, for kills that come at random and give no notice."""
    stall = save_stall(size / cluster.gpus)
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
