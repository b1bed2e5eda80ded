"""The time model: how long a step takes under some settings, worked out from a meta model and the hardware.

It is for ranking settings, so it counts what differs between them. `make gpu-sim` holds its choices against traces.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from transformers import PreTrainedModel

from unbroken.config import Config
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.dealing import rounded_count
from unbroken.memory.model import MemoryModel
from unbroken.models.build.meta_model import experts, router_weight
from unbroken.models.flops import Flops
from unbroken.models.routing import has_balancing_loss
from unbroken.objectives import objective_class
from unbroken.training.hardware import Hardware

# The shares of a data sheet's peaks that large products, attention and memory traffic sustain.
_PRODUCT_EFFICIENCY = 0.65
_ATTENTION_EFFICIENCY = 0.3
_MEMORY_EFFICIENCY = 0.8
# A collective takes some of a GPU's processors and memory bandwidth from the kernels beside it.
_OVERLAP_COST = 0.15
# A collective's wait at each rank of its ring.
_HOP_SECONDS = 3e-6
_HOST_COPY_BYTES = 20e9
# The host's seconds to queue a block's forward. Backward takes twice as long.
_EAGER_BLOCK_SECONDS = 6e-4
_COMPILED_BLOCK_SECONDS = 2e-4
_GATHER_HOOK_SECONDS = 3e-4
# Without a grouped kernel, the host launches each of an expert's two products.
_EXPERT_LAUNCH_SECONDS = 2 * 1e-5
# How long a GPU idles after the host has waited for it, until the queue has filled again.
_SYNC_SECONDS = 3e-4
# The update reads and writes a weight, its gradient and two moments, and the norm reads the gradient once more.
_UPDATE_BYTES = 36
# Divided experts run eagerly. These are the passes over memory that this adds in the simulator's traces: over the
# tokens, which are sorted again where they arrive, and over the inner values, which are activated, weighted and cast.
_DISPATCH_PASSES = 4
_EAGER_EXPERT_PASSES = 10


@dataclass(frozen=True)
class Workload:
    """A rank's part of a step: so many examples, and its tokens of the longest and of an average one.

    If only a few are anywhere near the longest, `usual` bounds the rest. If the micro-batches are the same on any
    ranks, the rank runs `rounds` of them, and the ranks are `idle` for a share of those.
    """

    examples: int
    longest: int
    mean: float
    usual: int | None = None
    rounds: int | None = None
    idle: float = 0.0

    @classmethod
    def of(cls, config: Config, corpus: Corpus | None, ranks: int, context_parallel: int) -> Self:
        """Without prepared data, every example is taken to be as long as it may be."""
        longest = config.data.length
        usual = longest
        if corpus is not None:
            usual = corpus.usual_sequence(longest, config.data.weights)
            longest = corpus.longest_sequence(longest)
        if objective_class(config.objective.name).kind == "pairs":  # a prompt and two answers
            longest *= 2
            usual *= 2
        mean = longest if corpus is None else min(longest, corpus.mean_length(config.data.weights))
        examples = math.ceil(config.batch_size * context_parallel / ranks)
        has_outliers = usual < longest and config.train.activation_checkpointing == "auto"
        own = math.ceil(usual / context_parallel) if has_outliers else None
        workload = cls(examples, math.ceil(longest / context_parallel), mean / context_parallel, own)
        tokens = config.train.micro_batch_tokens
        if not config.same_bits or tokens == "auto" or context_parallel > 1:
            return workload
        count = rounded_count(math.ceil(config.batch_size / max(1, tokens // mean)), config.batch_size)
        rounds = math.ceil(count / ranks)
        examples = rounds * math.ceil(config.batch_size / count)
        return replace(workload, examples=examples, rounds=rounds, idle=1 - count / (rounds * ranks))

    @property
    def per_rank(self) -> int:
        """The most tokens that a rank has in a step."""
        return self.examples * self.longest

    def fullest(self, micro_batch_tokens: int) -> int:
        """The most tokens that a micro-batch holds under this limit, but for outliers. One example always fits."""
        return min(max(micro_batch_tokens, self.usual or self.longest), self.per_rank)

    def micro_batches(self, micro_batch_tokens: int) -> int:
        """How many an average step has."""
        return self.rounds or math.ceil(self.examples / max(1, micro_batch_tokens // self.mean))


class Operations(NamedTuple):
    """The floating-point operations of one token in one pass."""

    products: float
    attention: float
    head: float


@dataclass(frozen=True)
class Work:
    """What a step asks of the model, whatever the settings.

    Attributes:
        prepasses: The forwards without gradients that the objective takes of the policy for each micro-batch.
        references: Those of the reference.
        looks_ahead: Whether an MoE routes all micro-batches but the first beforehand, for its balancing loss.
        experts: How many a layer has.
        orthogonalises: Whether the optimizer works on whole matrices, and sends the results to the other replicas.
        same_bits: Whether every micro-batch's gradient goes to the ranks that add it up.
    """

    forward: Operations
    backward: Operations
    prepasses: int = 0
    references: int = 0
    looks_ahead: bool = False
    experts: int = 0
    orthogonalises: bool = False
    same_bits: bool = False

    @classmethod
    def of(cls, config: Config, model: PreTrainedModel, causal: bool, length: float, reference: str | None) -> Self:
        """`length` is an average example's, and `reference` the reference's mode."""
        flops = Flops(model, causal)
        forward = _operations(flops, length, backward=False)
        both = _operations(flops, length, backward=True)
        text = model.config.get_text_config()
        balances = bool(router_weight(text)) and has_balancing_loss(model)
        return cls(
            forward=forward,
            backward=Operations._make(whole - part for whole, part in zip(both, forward, strict=True)),
            prepasses=int(getattr(config.objective, "loss", None) == "kto"),
            references=int(reference in ("copy", "adapter_off")),
            looks_ahead=balances and config.train.router_loss_over == "batch",
            experts=experts(text),
            orthogonalises=config.optimizer.name == "muon",
            same_bits=config.same_bits,
        )


def _operations(flops: Flops, length: float, backward: bool) -> Operations:
    products = flops.of_spans([(0, 1)], 0, backward)
    attention = flops.of_spans([(0, length)], 0, backward) / length - products
    return Operations(products, attention, flops.of_spans([], 1, backward))


class Seconds(NamedTuple):
    """A step's time. `communication` is what the computing does not hide."""

    computing: float
    communication: float
    longest_backward: float

    @property
    def step(self) -> float:
        return self.computing + self.communication


@dataclass(frozen=True)
class TimeModel:
    """One rank's step under the layout of `memory`, with `count` micro-batches of `tokens` each."""

    memory: MemoryModel
    hardware: Hardware
    work: Work
    count: int
    tokens: float
    recomputed: int

    def seconds(self) -> Seconds:
        memory = self.memory
        work = self.work
        count = self.count
        forward = self._pass(self._forward_kernels(), 1)
        backward = self._pass(self._backward_kernels(), 2 + self._recomputed_share)
        gather = self._gather(memory.gathered.weight_bytes(memory.width)) if memory.gathers else 0.0
        regather = 0.0 if memory.keeps_weights else gather
        within, between = self._reductions()
        each_reduction = 0.0 if memory.keeps_gradients and not work.same_bits else within

        # A reference without a copy of its own is the policy, with its adapter off.
        references = count * work.references * bool(memory.reference)
        routed_ahead = (count if work.same_bits else count - 1) * work.looks_ahead
        forwards = count * (1 + work.prepasses + work.references) + routed_ahead - references
        reference_gather = 0.0
        if memory.shards > 1 and memory.engine != "ddp" and not memory.replicates_frozen:
            reference_gather = self._gather(memory.width * memory.reference * memory.held.total / memory.size.total)

        waits = self._exposed(forward, gather) + (forwards - 1) * self._exposed(forward, regather)
        waits += references * self._exposed(forward, reference_gather)
        waits += (count - 1) * self._exposed(backward, regather + each_reduction)
        waits += self._exposed(backward, regather + within + between)
        passes = forwards + references + count * (1 + self._recomputed_share)
        waits += passes * self._all_to_alls() + self._update_waits()
        computing = (forwards + references) * forward + count * backward + self._update()
        computing += self._copies_of_a_gather() * (1 if memory.keeps_weights else forwards + count)
        return Seconds(computing, waits, backward)

    @property
    def _recomputed_share(self) -> float:
        return self.recomputed / max(1, self.memory.size.blocks)

    def _pass(self, kernels: float, launches: float) -> float:
        """Return the time of a pass with these seconds of kernels, which has `launches` times a forward's."""
        memory = self.memory
        hardware = self.hardware
        divides_experts = memory.engine == "fsdp" and memory.expert_parallel > 1
        for_a_block = _COMPILED_BLOCK_SECONDS if memory.compiled and not divides_experts else _EAGER_BLOCK_SECONDS
        for_a_block += _GATHER_HOOK_SECONDS * memory.gathers
        syncs = int(divides_experts)
        if memory.size.experts and hardware.is_gpu and not hardware.device.groups_products:
            for_a_block += _EXPERT_LAUNCH_SECONDS * self.work.experts / memory.expert_parallel
            syncs += 2
        host = launches * memory.size.blocks * for_a_block
        if not hardware.is_gpu:
            return kernels + host
        return max(kernels, host) + launches * memory.size.blocks * syncs * _SYNC_SECONDS

    def _forward_kernels(self) -> float:
        head = self._products(self.memory.target_share * self.work.forward.head)
        return self._blocks(self.work.forward, 1) + head

    def _backward_kernels(self) -> float:
        memory = self.memory
        size = memory.size
        work = self.work
        seconds = self._blocks(work.backward, 2) + self._products(memory.target_share * work.backward.head)
        again = work.forward._replace(products=0, attention=0) if memory.selective else work.forward
        seconds += self._recomputed_share * self._blocks(again, 1)
        if memory.can_tile and self.tokens > (memory.tile_tokens or math.inf):
            matrices = 3 if size.widths.gated else 2
            seconds += self._products(2 * matrices * size.blocks * size.widths.hidden * size.widths.inner)
        seconds += 2 * memory.offloaded(round(self.tokens), self.recomputed) / _HOST_COPY_BYTES
        # A gradient is added to its sum in fp32. One that is reduced at once is copied for that first.
        for_a_gradient = memory.width + (8 if memory.keeps_gradients else 4 + 12 / memory.shards)
        return seconds + self._traffic(memory.held.trained * for_a_gradient)

    def _blocks(self, operations: Operations, passes: int) -> float:
        """Return the time of the blocks' kernels, which go over the weights and activations `passes` times."""
        memory = self.memory
        held = memory.held
        attention = self.tokens * operations.attention / (_ATTENTION_EFFICIENCY * self._peak)
        # With few rows, as each expert has, a product waits for its weights. 4-bit ones are written out first.
        weights = memory.width * (held.total - held.root + held.quantized)
        # The kernels between the products read and write what a block keeps, and eager ones as much again.
        activations = self.tokens * held.blocks * held.widths.kept_bytes(memory.width, memory.compiled)
        activations *= 1.5 if memory.compiled else 3
        if memory.engine == "fsdp" and memory.expert_parallel > 1:
            values = _DISPATCH_PASSES * held.widths.routed + _EAGER_EXPERT_PASSES * held.widths.inner
            activations += self.tokens * held.blocks * memory.width * values
        return self._products(operations.products) + attention + self._traffic(passes * (weights + activations))

    def _copies_of_a_gather(self) -> float:
        memory = self.memory
        return self._traffic(2 * memory.gathered.weight_bytes(memory.width)) * memory.gathers

    def _update(self) -> float:
        memory = self.memory
        owners = 1 if memory.engine == "ddp" else memory.shards
        return self._traffic(_UPDATE_BYTES * memory.size.trained / owners)

    def _gather(self, size: float) -> float:
        """Return the time in which the ranks that shard a model gather or reduce `size` bytes of it."""
        memory = self.memory
        held = memory.held
        ranks = memory.expert_parallel if memory.engine == "fsdp" else 1
        # Divided experts are sharded only among the ranks that have the same ones.
        share = 0.0
        if ranks > 1:
            experts = memory.size.experts_trained if memory.replicates_frozen else memory.size.experts
            share = experts / ranks / max(1, memory.gathered.total)
        of_experts = self._ring(size * share, memory.shards // ranks, ranks) * (ranks > 1)
        hops = _HOP_SECONDS * held.blocks * (memory.shards - 1)
        return self._ring(size * (1 - share), memory.shards) + of_experts + hops

    def _reductions(self) -> tuple[float, float]:
        """Return the time to reduce gradients among the ranks that shard them, and then between the replicas."""
        memory = self.memory
        if memory.engine == "ddp":
            return 0.0, 2 * self._ring(4 * memory.size.trained, memory.ranks)
        replicas = memory.ranks // memory.shards
        if self.work.same_bits:  # the first is among all ranks, and the second only hands out the sum
            exchange = self.hardware.all_to_all_seconds(memory.width * memory.size.trained, memory.ranks)
            return exchange, self._ring(4 * memory.size.trained / memory.shards, replicas, memory.shards)
        within = self._gather(4 * memory.held.trained) if memory.shards > 1 else 0.0
        if not self.hardware.is_gpu:  # gloo has no reduce-scatter of its own, and sums the whole
            within *= 2
        return within, 2 * self._ring(4 * memory.size.trained / memory.shards, replicas, memory.shards)

    def _update_waits(self) -> float:
        memory = self.memory
        if memory.engine != "fsdp" or not self.work.orthogonalises:
            return 0.0
        own = memory.size.matrices / memory.shards
        replicas = memory.ranks // memory.shards
        to_their_owners = 2 * self.hardware.all_to_all_seconds(memory.width * own / replicas, memory.shards)
        return to_their_owners + self._ring(4 * own, replicas, memory.shards)

    def _all_to_alls(self) -> float:
        """Return a pass's wait for the heads that attention trades, and for the tokens that go to experts and back."""
        memory = self.memory
        widths = memory.size.widths
        for_a_value = self.tokens * memory.size.blocks * memory.width
        seconds = self.hardware.all_to_all_seconds(for_a_value * widths.attention, memory.context_parallel)
        if memory.engine == "fsdp":
            seconds += self.hardware.all_to_all_seconds(2 * for_a_value * widths.routed, memory.expert_parallel)
        return seconds

    def _exposed(self, computing: float, communication: float) -> float:
        """Return what communication adds to the pass that it runs beside."""
        if not self.hardware.is_gpu:  # gloo runs on the cores that compute
            return communication
        # Nothing hides the first gather of a pass, or the last reduction.
        size = self.memory.gathered
        at_the_ends = communication * min(1.0, (size.root + size.block) / max(1, size.total))
        beside = communication - at_the_ends
        return at_the_ends + max(0.0, beside - computing) + _OVERLAP_COST * min(beside, computing)

    def _ring(self, size: float, ranks: int, stride: int = 1) -> float:
        return size * (1 - 1 / ranks) / self.hardware.ring_rate(ranks, stride)

    def _products(self, operations: float) -> float:
        return self.tokens * operations / (_PRODUCT_EFFICIENCY * self._peak)

    def _traffic(self, size: float) -> float:
        return size / (_MEMORY_EFFICIENCY * self.hardware.device.memory_bytes)

    @property
    def _peak(self) -> float:
        """A GPU's fp32 products run at about a tenth of its half-precision rate."""
        slowdown = 10 if self.hardware.is_gpu and self.memory.width == 4 else 1
        return self.hardware.device.tflops * 1e12 / slowdown
