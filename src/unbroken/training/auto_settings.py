"""Chooses the micro-batch size and the ways to save memory. It goes by the device's size, never by what is free."""

import math
from dataclasses import dataclass, replace

from unbroken.config import Config
from unbroken.config.schema import TrainConfig
from unbroken.data.corpus import Corpus
from unbroken.engines.memory_model import MemoryModel, Size
from unbroken.objectives import objective_class

GPUS_IN_A_NODE = 8
# Few enough tokens to stay near a CPU's cache, and the activations that may be kept there.
_CPU_TOKENS = 512
_MOST_CPU_TOKENS = 4096
_CPU_ACTIVATION_BYTES = 4 * 2**30
# The plain path holds all its logits, several times over in fp32.
_PLAIN_PATH_LOGITS = 1 << 29
_TILE_TOKENS = {"cpu": 2048, "cuda": 8192}


@dataclass(frozen=True)
class Settings:
    micro_batch_tokens: int
    recomputed_blocks: int
    tile_tokens: int | None = None
    offloads: bool = False


@dataclass(frozen=True)
class Workload:
    """The most tokens that a rank has of one example, and of a step."""

    longest: int
    per_rank: int

    @classmethod
    def of(cls, config: Config, corpus: Corpus | None, ranks: int, context_parallel: int) -> "Workload":
        """Bound the workload. Without prepared data, every example is taken to be as long as it may be."""
        longest = config.data.max_length
        if corpus is not None:
            longest = corpus.longest_sequence(longest)
        if objective_class(config.objective.name).kind == "pairs":  # a prompt and two answers
            longest *= 2
        longest = math.ceil(longest / context_parallel)
        return cls(longest, math.ceil(config.batch_size * context_parallel / ranks) * longest)

    def fullest(self, micro_batch_tokens: int) -> int:
        """The most tokens that a micro-batch holds under this limit. One example always fits."""
        return min(max(micro_batch_tokens, self.longest), self.per_rank)


def preferred_tokens(config: TrainConfig, size: Size, fast: bool, device_type: str) -> int:
    """The micro-batch size where memory is no concern. On a GPU, it hides launches and gathers well."""
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    if device_type == "cpu":
        return min(_CPU_TOKENS * size.sparsity, _MOST_CPU_TOKENS)  # so that each expert gets about as many
    tokens = 16384 if size.widths.hidden <= 2048 else 8192
    if fast:
        return tokens
    return min(tokens, _PLAIN_PATH_LOGITS // size.vocabulary)


def tile_tokens_for(config: TrainConfig, longest: int, device_type: str) -> int | None:
    """Return the size of the tiles where memory is a concern, if a rank has this many tokens of one example."""
    if config.tile_tokens != "auto":
        return config.tile_tokens
    tokens = _TILE_TOKENS[device_type]
    return tokens if longest >= 2 * tokens else None


@dataclass(frozen=True)
class Chooser:
    """Settles whichever of the keys are `auto`. `gpu_bytes` is None on a CPU."""

    config: TrainConfig
    memory: MemoryModel
    workload: Workload
    gpu_bytes: float | None

    @classmethod
    def of(cls, config: Config, memory: MemoryModel, corpus: Corpus | None, gpu_bytes: float | None) -> "Chooser":
        return cls(config.train, memory, Workload.of(config, corpus, memory.ranks, memory.context_parallel), gpu_bytes)

    def choose(self) -> Settings:
        """Shrink the micro-batch while that costs little, tile long examples, recompute, shrink it more, offload."""
        tile_tokens = None if self.config.tile_tokens == "auto" else self.config.tile_tokens
        offloads = self.config.offload_activations is True
        settings = Settings(self._preferred_tokens(), self._fewest_blocks(), tile_tokens, offloads)
        while not self.fits(settings) and (leaner := self._leaner(settings, more_blocks=1)):
            settings = leaner
        return settings

    def step_down(self, failed: Settings) -> Settings | None:
        """What to try after running out of memory, or None if nothing is left. Each try costs a restart."""
        return self._leaner(failed, more_blocks=math.ceil(self.memory.size.blocks / 3))

    def fits(self, settings: Settings) -> bool:
        tokens = self.workload.fullest(settings.micro_batch_tokens)
        memory = self.memory_under(settings)
        recomputed = settings.recomputed_blocks
        if self.gpu_bytes is None:
            return memory.kept(tokens, recomputed) <= _CPU_ACTIVATION_BYTES
        return memory.total(tokens, recomputed) <= self.gpu_bytes

    def memory_under(self, settings: Settings) -> MemoryModel:
        return replace(self.memory, tile_tokens=settings.tile_tokens, offloads=settings.offloads)

    def _leaner(self, settings: Settings, more_blocks: int) -> Settings | None:
        tokens = self.workload.fullest(settings.micro_batch_tokens)
        recomputed = settings.recomputed_blocks
        may_shrink = self.config.micro_batch_tokens == "auto" and tokens > self.workload.longest
        halved = replace(settings, micro_batch_tokens=max(tokens // 2, self.workload.longest))
        if may_shrink and tokens // 2 >= self._efficient_tokens():
            return halved
        # This comes before recomputing, which would run attention again, and at such lengths that costs the most.
        tile_tokens = tile_tokens_for(self.config, self.workload.longest, self._device_type)
        if self.memory.can_tile and tile_tokens != settings.tile_tokens:
            return replace(settings, tile_tokens=tile_tokens)
        if self.config.activation_checkpointing == "auto" and recomputed < self.memory.size.blocks:
            return replace(settings, recomputed_blocks=min(recomputed + more_blocks, self.memory.size.blocks))
        if may_shrink:
            return halved
        if self.config.offload_activations == "auto" and self.gpu_bytes and recomputed and not settings.offloads:
            return replace(settings, offloads=True)
        return None

    @property
    def _device_type(self) -> str:
        return "cpu" if self.gpu_bytes is None else "cuda"

    def _preferred_tokens(self) -> int:
        return preferred_tokens(self.config, self.memory.size, self.memory.fast, self._device_type)

    def _efficient_tokens(self) -> int:
        """Return the size below which a smaller micro-batch costs more than recomputing. A network raises it."""
        if self.memory.ranks > GPUS_IN_A_NODE:
            return 8192
        return 4096

    def _fewest_blocks(self) -> int:
        if self.config.activation_checkpointing in ("auto", False) and self.config.offload_activations is not True:
            return 0
        return self.memory.size.blocks
