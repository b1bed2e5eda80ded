"""Chooses the micro-batch size and the blocks to recompute. It goes by the device's size, never by its free memory."""

import math
from dataclasses import dataclass

from unbroken.config import Config
from unbroken.config.schema import TrainConfig
from unbroken.data.corpus import Corpus
from unbroken.engines.memory_model import MemoryModel, Size
from unbroken.objectives import objective_class

# Few enough tokens to stay near a CPU's cache, and the activations that may be kept there.
_CPU_TOKENS = 512
_MOST_CPU_TOKENS = 4096
_CPU_ACTIVATION_BYTES = 4 * 2**30
# The plain path holds all its logits, several times over in fp32.
_PLAIN_PATH_LOGITS = 1 << 29
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Settings:
    micro_batch_tokens: int
    recomputed_blocks: int


@dataclass(frozen=True)
class Workload:
    """The most tokens in one example, and in one rank's share of a step."""

    longest: int
    per_rank: int

    @classmethod
    def of(cls, config: Config, corpus: Corpus | None, ranks: int) -> "Workload":
        """Bound the workload. Without prepared data, every example is taken to be as long as it may be."""
        longest = config.data.max_length
        if corpus is not None:
            longest = corpus.longest_sequence(longest)
        if objective_class(config.objective.name).kind == "pairs":  # a prompt and two answers
            longest *= 2
        return cls(longest, math.ceil(config.batch_size / ranks) * longest)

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


@dataclass(frozen=True)
class Chooser:
    """Settles whichever of the two keys are `auto`. `gpu_bytes` is None on a CPU."""

    config: TrainConfig
    memory: MemoryModel
    workload: Workload
    gpu_bytes: float | None

    @classmethod
    def of(cls, config: Config, memory: MemoryModel, corpus: Corpus | None, gpu_bytes: float | None) -> "Chooser":
        return cls(config.train, memory, Workload.of(config, corpus, memory.ranks), gpu_bytes)

    def choose(self) -> Settings:
        """Shrink the micro-batch while that costs little, then recompute, and only then shrink it further."""
        settings = Settings(self._preferred_tokens(), self._fewest_blocks())
        while not self.fits(settings) and (leaner := self._leaner(settings, more_blocks=1)):
            settings = leaner
        return settings

    def step_down(self, failed: Settings) -> Settings | None:
        """What to try after running out of memory, or None if nothing is left. Each try costs a restart."""
        return self._leaner(failed, more_blocks=math.ceil(self.memory.size.blocks / 3))

    def fits(self, settings: Settings) -> bool:
        tokens = self.workload.fullest(settings.micro_batch_tokens)
        if self.gpu_bytes is None:
            return self.memory.kept(tokens, settings.recomputed_blocks) <= _CPU_ACTIVATION_BYTES
        return self.memory.total(tokens, settings.recomputed_blocks) <= self.gpu_bytes

    def _leaner(self, settings: Settings, more_blocks: int) -> Settings | None:
        tokens = self.workload.fullest(settings.micro_batch_tokens)
        recomputed = settings.recomputed_blocks
        may_shrink = self.config.micro_batch_tokens == "auto" and tokens > self.workload.longest
        halved = Settings(max(tokens // 2, self.workload.longest), recomputed)
        if may_shrink and tokens // 2 >= self._efficient_tokens():
            return halved
        if self.config.activation_checkpointing == "auto" and recomputed < self.memory.size.blocks:
            return Settings(settings.micro_batch_tokens, min(recomputed + more_blocks, self.memory.size.blocks))
        if may_shrink:
            return halved
        return None

    def _preferred_tokens(self) -> int:
        device_type = "cpu" if self.gpu_bytes is None else "cuda"
        return preferred_tokens(self.config, self.memory.size, self.memory.fast, device_type)

    def _efficient_tokens(self) -> int:
        """Return the size below which a smaller micro-batch costs more than recomputing. A network raises it."""
        if self.memory.ranks > _GPUS_IN_A_NODE:
            return 8192
        return 4096

    def _fewest_blocks(self) -> int:
        if self.config.activation_checkpointing in ("auto", False):
            return 0
        return self.memory.size.blocks
