"""Settles the keys that are `auto`: of the settings that fit, those with the shortest modelled step.

It goes by the device's size, never by what is free, so that the same job gets the same settings.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal

from unbroken.config.schema import EngineConfig, TrainConfig
from unbroken.memory.model import MemoryModel, Size
from unbroken.models.parallel.mesh import Mesh, divisors
from unbroken.training.hardware import Hardware
from unbroken.training.time_model import Seconds, TimeModel, Work, Workload

# Few enough tokens to stay near a CPU's cache, and the activations that may be kept there.
_CPU_TOKENS = 512
_MOST_CPU_TOKENS = 4096
_CPU_ACTIVATION_BYTES = 4 * 2**30
# A CPU rank shards less only while its state stays within this share of its memory. Saves and snapshots need the rest.
_CPU_STATE_SHARE = 0.25
_MOST_GPU_TOKENS = 32768
# Beyond this, one feed-forward layer's values outgrow 32-bit indices, and are more than the memory model can foresee.
_LONGEST_WITHOUT_TILES = 65536
# The plain path holds all its logits, several times over in fp32.
_PLAIN_PATH_LOGITS = 1 << 29
_TILE_TOKENS = {"cpu": 2048, "cuda": 8192}
# The memory model's activations are up to about this much under those of simulated steps.
_ACTIVATIONS_MARGIN = 0.07
# What a whole GPU's memory must gain to be worth filling. Settings that are about as fast then differ by their margin.
_PRICE_OF_MEMORY = 0.02
# What sharding must gain where the whole model fits. Less is within the time model's error.
_PRICE_OF_SHARDING = 0.01

KeepGathered = bool | Literal["weights"]


@dataclass(frozen=True)
class Settings:
    """A value for each key that may be `auto`. From `shard_size` on, four are the engine's and count under fsdp alone.

    An example of more than `long_tokens` has all blocks recomputed, so that a few such need not slow the others.
    """

    micro_batch_tokens: int
    recomputed_blocks: int
    tile_tokens: int | None = None
    offloads: bool = False
    shard_size: int | None = None
    expert_parallel: int = 1
    keep_gathered: KeepGathered = False
    replicate_frozen: bool = False
    long_tokens: int | None = None

    def engine_config(self, config: EngineConfig) -> EngineConfig:
        """Return the config with these values in it."""
        keys = ("shard_size", "expert_parallel", "keep_gathered", "replicate_frozen")
        return config.model_copy(update={key: getattr(self, key) for key in keys})


def preferred_tokens(config: TrainConfig, size: Size, fast: bool, device_type: str) -> int:
    """A micro-batch size that is efficient and that few devices lack the memory for, as evaluation takes it."""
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
class Autotuner:
    """Weighs the settings that the config leaves open.

    Attributes:
        memory: The model under the config's own layout. `memory_under` gives it for other settings.
        most_expert_parallel: The most ranks that the model's experts can be divided among.
    """

    train: TrainConfig
    engine: EngineConfig
    memory: MemoryModel
    hardware: Hardware
    work: Work
    workload: Workload
    most_expert_parallel: int = 1

    def choose(self) -> Settings:
        """Return the fastest settings that fit, or if none do, those that need the least memory."""
        return self.best_of(self.candidates)

    def step_down(self, failed: Settings) -> Settings | None:
        """What to try after running out of memory, or None if nothing is left.

        Each try costs a restart, so it goes a third of the way to the least memory, and a tenth at least.
        """
        needed = self._tensors(failed)
        leanest = self._leanest()
        if self._size(leanest) >= self._size(failed):
            return None
        least = self._tensors(leanest)
        limit = needed - max((needed - least) / 3, needed / 10)

        def is_leaner(settings: Settings) -> bool:
            return self._tensors(settings) <= limit

        return min(filter(is_leaner, self._candidates(is_leaner)), key=self._cost, default=leanest)

    @cached_property
    def candidates(self) -> list[Settings]:
        """Each layout and micro-batch size, with the least recomputation that fits it, or else with the most."""
        return list(self._candidates(self.has_room))

    def best_of(self, candidates: list[Settings]) -> Settings:
        if fitting := [each for each in candidates if self.has_room(each)]:
            return min(fitting, key=self._cost)
        return min(candidates, key=self._size)

    def fits(self, settings: Settings) -> bool:
        """Whether the modelled peak is within a GPU's memory."""
        return self.bytes(settings) <= self.hardware.capacity

    def has_room(self, settings: Settings) -> bool:
        """Whether `auto` may take them. It fills a GPU as far as that pays, and so must allow for its own error."""
        if not self.hardware.is_gpu:
            kept = self.memory_under(settings).kept(self.fullest(settings), settings.recomputed_blocks)
            return kept <= _CPU_ACTIVATION_BYTES
        parts = self.parts(settings)
        return sum(parts.values()) + _ACTIVATIONS_MARGIN * parts["activations"] <= self.hardware.capacity

    def parts(self, settings: Settings) -> dict[str, float]:
        """A rank's bytes at their peak, by part."""
        each = (memory.parts(tokens, blocks) for memory, tokens, blocks in self._micro_batches(settings))
        return max(each, key=lambda parts: sum(parts.values()))

    def bytes(self, settings: Settings) -> float:
        """The peak of a rank's memory, with the reserve."""
        return max(memory.total(tokens, blocks) for memory, tokens, blocks in self._micro_batches(settings))

    def least_bytes(self) -> float:
        """The peak under the leanest settings. A CPU has no reserve."""
        return self.bytes(self._leanest()) if self.hardware.is_gpu else self._tensors(self._leanest())

    def _leanest(self) -> Settings:
        return min(self._candidates(lambda _: False), key=self._size)

    def seconds(self, settings: Settings) -> Seconds:
        workload = self.workload
        count = workload.micro_batches(settings.micro_batch_tokens)
        tokens = workload.examples * workload.mean / count
        memory = self.memory_under(settings)
        return TimeModel(memory, self.hardware, self.work, count, tokens, settings.recomputed_blocks).seconds()

    def fullest(self, settings: Settings) -> int:
        return self.workload.fullest(settings.micro_batch_tokens)

    def memory_under(self, settings: Settings) -> MemoryModel:
        return replace(
            self.memory,
            tile_tokens=settings.tile_tokens,
            offloads=settings.offloads and settings.recomputed_blocks == self.memory.size.blocks,
            shard_size=settings.shard_size,
            expert_parallel=settings.expert_parallel,
            keep_gathered=settings.keep_gathered,
            replicate_frozen=settings.replicate_frozen,
        )

    def _micro_batches(self, settings: Settings) -> list[tuple[MemoryModel, int, int]]:
        """Return the memory model, the tokens and the recomputed blocks of the fullest usual one, and of an outlier."""
        kinds = [(self.memory_under(settings), self.fullest(settings), settings.recomputed_blocks)]
        if settings.long_tokens:
            blocks = self.memory.size.blocks
            kinds.append(
                (self.memory_under(replace(settings, recomputed_blocks=blocks)), self.workload.longest, blocks)
            )
        return kinds

    def _tensors(self, settings: Settings) -> float:
        return max(memory.tensors(tokens, blocks) for memory, tokens, blocks in self._micro_batches(settings))

    def _size(self, settings: Settings) -> tuple[float, int]:
        """Where the modelled peak does not depend on the micro-batch, a smaller one may still need less."""
        return self._tensors(settings), self.fullest(settings)

    def _cost(self, settings: Settings) -> tuple[bool, float]:
        """Offloading comes last whatever its speed, because nothing here knows that the host has room for it."""
        seconds = self.seconds(settings).step
        if settings.shard_size != 1:
            seconds *= 1 + _PRICE_OF_SHARDING
        if self.hardware.is_gpu:
            seconds *= 1 + _PRICE_OF_MEMORY * self._tensors(settings) / self.hardware.capacity
        return settings.offloads, seconds

    def _candidates(self, fits: Callable[[Settings], bool]) -> Iterator[Settings]:
        offloads = self.train.offload_activations is True
        for layout, tokens, tile_tokens in product(self._layouts(), self._micro_batch_sizes(), self._tile_sizes()):
            settings = replace(layout, micro_batch_tokens=tokens, tile_tokens=tile_tokens, offloads=offloads)
            if self.fullest(settings) < self.workload.longest:
                settings = replace(settings, long_tokens=self.fullest(settings))
            yield self._with_least_recomputation(settings, fits)

    def _with_least_recomputation(self, settings: Settings, fits: Callable[[Settings], bool]) -> Settings:
        train = self.train
        blocks = self.memory.size.blocks
        if train.activation_checkpointing is False:
            return settings
        most = replace(settings, recomputed_blocks=blocks)
        if train.offload_activations == "auto" and self.hardware.is_gpu and settings.long_tokens and not fits(most):
            settings = replace(settings, offloads=True)  # which may be for the outliers alone
        if train.activation_checkpointing == "auto" and train.offload_activations is not True:
            # A block that is recomputed is held whole in its backward, so all of them may need more than all but one.
            nearly_all = replace(settings, recomputed_blocks=max(0, blocks - 1))
            if fits(nearly_all):
                fewest = bisect_left(range(blocks), True, key=lambda n: fits(replace(settings, recomputed_blocks=n)))
                return replace(settings, recomputed_blocks=fewest)
        if train.offload_activations == "auto" and self.hardware.is_gpu and not fits(most):
            return replace(most, offloads=True)
        return most

    def _layouts(self) -> list[Settings]:
        """Return the ways to place the model that the config allows, as settings whose other fields are blank."""
        if self.memory.engine != "fsdp":
            return [Settings(0, 0)]
        layouts = []
        for shard_size, expert_parallel in self._meshes():
            mesh = Settings(0, 0, shard_size=shard_size, expert_parallel=expert_parallel)
            for keep_gathered, replicate_frozen in product(self._keeping(shard_size), self._replicating(shard_size)):
                layouts.append(replace(mesh, keep_gathered=keep_gathered, replicate_frozen=replicate_frozen))
        if self.hardware.is_gpu:
            return layouts
        room = max(_CPU_STATE_SHARE * self.hardware.capacity, min(map(self._tensors, layouts)))
        return [layout for layout in layouts if self._tensors(layout) <= room]

    def _meshes(self) -> list[tuple[int, int]]:
        """Return the pairs of a shard size and an expert parallelism. What the user has set is in every one."""
        ranks = self.memory.ranks
        asked = Mesh.of(self.engine, ranks)
        shard_sizes = divisors(ranks) if self.engine.shard_size == "auto" else [asked.shard]
        if self.engine.replicate_frozen is False and self._has_frozen_weights and len(shard_sizes) > 1:
            shard_sizes.remove(1)
        expert_sizes = [asked.expert]
        if self.engine.expert_parallel == "auto":
            expert_sizes = [size for size in divisors(ranks) if size <= self.most_expert_parallel]
        return [(shard, expert) for shard, expert in product(shard_sizes, expert_sizes) if shard % expert == 0]

    def _keeping(self, shard_size: int) -> list[KeepGathered]:
        if self.engine.keep_gathered != "auto":
            return [self.engine.keep_gathered]
        if shard_size == 1:
            return [False]
        # Keeping weights changes no bit, so a config that has its shard size goes on giving the run that it gave.
        if self.engine.shard_size != "auto" or self.work.same_bits:
            return [False, "weights"]
        return [False, "weights", True]

    def _replicating(self, shard_size: int) -> list[bool]:
        if self.engine.replicate_frozen != "auto":
            return [self.engine.replicate_frozen]
        # Whoever sets a shard size expects the base to be sharded, which under LoRA is nearly all that there is.
        if shard_size > 1 and self.engine.shard_size == "auto" and self._has_frozen_weights:
            return [False, True]
        return [False]

    @property
    def _has_frozen_weights(self) -> bool:
        return bool(self.memory.size.frozen or self.memory.reference)

    def _micro_batch_sizes(self) -> list[int]:
        """Return sizes that fall by a quarter and a third in turn, down to one example. No two give the same step."""
        memory = self.memory
        workload = self.workload
        largest = preferred_tokens(self.train, memory.size, memory.fast, self.hardware.device_type)
        if self.train.micro_batch_tokens != "auto":
            return [largest]
        if self.hardware.is_gpu and memory.fast:
            largest = _MOST_GPU_TOKENS
        sizes = [largest]
        for halvings in range(math.ceil(math.log2(largest))):
            for size in (3 * largest // 4 >> halvings, largest // 2 >> halvings):
                if workload.fullest(size) < workload.fullest(sizes[-1]):
                    sizes.append(workload.fullest(size))
        return sizes

    def _tile_sizes(self) -> list[int | None]:
        tile_tokens = tile_tokens_for(self.train, self.workload.longest, self.hardware.device_type)
        if self.train.tile_tokens != "auto":
            return [tile_tokens]
        if not tile_tokens or not self.memory.can_tile:
            return [None]
        if self.workload.longest > _LONGEST_WITHOUT_TILES or self.work.same_bits:  # tiles change the order of sums
            return [tile_tokens]
        return [None, tile_tokens]
