"""The memory model: what one rank holds at its peak, worked out from a meta model.

`plan` prints it and the `auto` settings are chosen by it. `make gpu-sim` holds it within 10% of a simulated step.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.config import Config
from unbroken.engines import engine_kind
from unbroken.memory.widths import Widths
from unbroken.models import nf4
from unbroken.models.build.head import output_layer
from unbroken.models.build.meta_model import blocks, expert_layers, experts, experts_for_a_token
from unbroken.models.fast.divergence import BLOCK_LOGITS
from unbroken.models.fast.head import chunk_rows, padded_vocabulary
from unbroken.models.fast.last_block import narrowing_changes_dropout
from unbroken.models.fast.tiles import dense_feed_forwards
from unbroken.models.nf4.quantized import quantized_weights
from unbroken.models.parallel.mesh import Mesh, nearest_divisor
from unbroken.optim import update_rule
from unbroken.optim.groups import block_matrices

ENGINES = ("fsdp", "zero3", "zero3_offload", "zero2", "zero2_offload", "zero1", "ddp")
# The CUDA context, NCCL's buffers, and what the allocator cannot use.
_RESERVE_BYTES = 3 * 2**30
_FRAGMENTATION = 0.05
_ZERO_BUCKET = 5 * 10**8


@dataclass(frozen=True)
class Size:
    """A model's size. Counts are of parameters.

    Attributes:
        block: Those of the largest block, of which `block_trained` train.
        neighbour: Those of the largest pair of adjacent blocks, less `block`.
        transposed: The largest stack of experts that trains and is stored inputs first, whose gradient is copied.
        root: All outside the blocks, of which `root_trained` train.
        blocks: How many blocks there are.
        idle_blocks: The first blocks that backward never reaches, because nothing in or before them trains.
        narrows_when_compiled: Whether the last feed-forward layer runs at the targets alone even then.
        matrices: Those that train and are matrices of the blocks.
        quantized: The frozen ones that are held in NF4, of which `largest_quantized` are dequantized at once.
        experts: Those in stacks of experts, of which `experts_trained` train, and `block_experts` are one block's.
        sparsity: A layer's experts over those that a token goes to, or 1.
        has_tiles: Whether its feed-forward layers can run in tiles. BERT's are not modules of their own.
    """

    trained: int
    frozen: int
    block: int
    block_trained: int
    neighbour: int
    transposed: int
    root: int
    root_trained: int
    vocabulary: int
    head: int
    head_trains: bool
    blocks: int
    idle_blocks: int
    narrows_when_compiled: bool
    matrices: int
    quantized: int
    largest_quantized: int
    experts: int
    experts_trained: int
    block_experts: int
    sparsity: int
    has_tiles: bool
    widths: Widths

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config = model.config.get_text_config()
        layers = list(blocks(model))
        each = [_count(block) for block in layers]
        each_trained = [_count(block, trained=True) for block in layers]
        head = output_layer(model).weight
        stacks = (layer for layer in expert_layers(model) if getattr(layer, "is_transposed", True))
        inputs_first = (parameter for layer in stacks for parameter in layer.parameters())
        idle = next((place for place, count in enumerate(each_trained) if count), len(layers))
        if _count(model.get_input_embeddings(), trained=True):
            idle = 0
        shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
        quantized = [each.size for each in quantized_weights(model).values()]
        return cls(
            trained=_count(model, trained=True),
            frozen=_count(model) - _count(model, trained=True),
            block=max(each, default=0),
            block_trained=max(each_trained, default=0),
            neighbour=_beside_the_largest(each),
            transposed=max((p.numel() for p in inputs_first if p.requires_grad and p.ndim == 3), default=0),
            root=_count(model) - sum(each),
            root_trained=_count(model, trained=True) - sum(each_trained),
            vocabulary=len(head),
            head=head.numel(),
            head_trains=head.requires_grad,
            blocks=len(layers),
            idle_blocks=idle,
            narrows_when_compiled=narrowing_changes_dropout(model),
            matrices=sum(math.prod(shapes[name]) for name in block_matrices(model, shapes)),
            quantized=sum(quantized),
            largest_quantized=max(quantized, default=0),
            experts=sum(map(_count, expert_layers(model))),
            experts_trained=sum(_count(layer, trained=True) for layer in expert_layers(model)),
            block_experts=max((sum(map(_count, expert_layers(block))) for block in layers), default=0),
            sparsity=max(1, experts(config) // experts_for_a_token(config)),
            has_tiles=bool(expert_layers(model)) or any(list(dense_feed_forwards(block)) for block in layers),
            widths=Widths.mean([Widths.of(config, block) for block in layers or [model]]),
        )

    @property
    def total(self) -> int:
        return self.trained + self.frozen

    def as_gathered(self, expert_parallel: int) -> Self:
        """Return the size as a rank gathers it, which is without the other ranks' experts."""
        absent = self.block_experts - self.block_experts // expert_parallel
        if not absent:
            return self
        elsewhere = 1 - 1 / expert_parallel
        frozen_experts = self.experts - self.experts_trained
        return replace(
            self,
            trained=self.trained - round(elsewhere * self.experts_trained),
            frozen=self.frozen - round(elsewhere * frozen_experts),
            quantized=self.quantized - round(elsewhere * min(self.quantized, frozen_experts)),
            block=self.block - absent,
            block_trained=self.block_trained - absent * self.experts_trained // self.experts,
            neighbour=min(self.neighbour, self.block - absent),
            transposed=self.transposed // expert_parallel,
            largest_quantized=self.largest_quantized // expert_parallel,
        )

    def without_frozen(self) -> Self:
        """Return the size of what trains alone."""
        neighbour = min(self.neighbour, self.block_trained)
        return replace(
            self, frozen=0, quantized=0, block=self.block_trained, neighbour=neighbour, root=self.root_trained
        )

    def weight_bytes(self, width: int) -> float:
        return width * self.total - self.saved_bytes(width)

    def saved_bytes(self, width: int) -> float:
        """Return what NF4 saves against values of this width."""
        return self.quantized * (width - nf4.BYTES_PER_VALUE)


def _beside_the_largest(counts: list[int]) -> int:
    return max(map(sum, pairwise([0, *counts])), default=0) - max(counts, default=0)


def _count(module: nn.Module, trained: bool = False) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad or not trained)


@dataclass(frozen=True)
class MemoryModel:
    """One rank's memory for a model under an engine. Results are in bytes.

    Attributes:
        engine: One of `ENGINES`.
        width: The bytes of a value in the precision that the model computes in.
        reference: The parameters of a frozen copy that is held beside the model, with 4-bit ones pro rata.
        selective: Whether a recomputed block keeps the results of its matrix products and attention.
        target_share: The most of a micro-batch's tokens that the head runs on.
        state_kinds: How many tensors the optimizer keeps for a parameter, on average.
        tile_tokens: How many tokens a feed-forward layer takes at a time.
        offloads: Whether the recomputed blocks' inputs wait on the host.
        keep_gathered: As the config's key. It and `replicate_frozen` count under fsdp alone.
        batch_size: A step's examples, of which none has more than `longest` tokens. Zero if that is not known.
        teacher_head: The values in the head of a teacher, if the model is compared with one.
    """

    size: Size
    engine: str
    ranks: int
    shard_size: int | None
    width: int
    reference: int
    fast: bool
    compiled: bool
    selective: bool
    target_share: float = 1.0
    state_kinds: float = 2
    context_parallel: int = 1
    expert_parallel: int = 1
    tile_tokens: int | None = None
    offloads: bool = False
    keep_gathered: bool | Literal["weights"] = False
    replicate_frozen: bool = False
    batch_size: int = 0
    longest: int = 0
    teacher_head: int = 0

    @classmethod
    def of(
        cls, config: Config, size: Size, ranks: int, dtype: torch.dtype, reference: int, fast: bool, compiled: bool
    ) -> Self:
        """Return the model for a config's layout, where `auto` counts as what needs the least memory."""
        engine = engine_kind(config.engine, config.optimizer, dtype, config.batch_size)
        selective = config.train.activation_checkpointing == "selective"
        mesh = Mesh.of(config.engine, ranks)
        rule = update_rule(config.optimizer)
        state = size.matrices * len(rule.state_kinds)
        state += (size.trained - size.matrices) * len(rule.for_the_rest().state_kinds)
        is_one_sequence = config.objective.name in ("causal", "mlm", "distill", "classify")  # others may be pairs
        return cls(
            size=size,
            engine=engine,
            ranks=ranks,
            shard_size=mesh.shard if config.engine.name == "fsdp" else None,
            width=dtype.itemsize,
            reference=reference,
            fast=fast,
            compiled=compiled,
            selective=selective,
            target_share=getattr(config.objective, "mask_probability", 1.0),
            state_kinds=state / size.trained,
            context_parallel=mesh.context,
            expert_parallel=mesh.expert,
            batch_size=config.batch_size,
            longest=config.data.length * (1 if is_one_sequence else 2),
        )

    def parts(self, tokens: int, recomputed: int) -> dict[str, float]:
        """The peak by part, for micro-batches of `tokens` and with the first `recomputed` blocks recomputed."""
        if self._has_one_backward(tokens):
            moments = self._moments_of_one_backward(tokens, recomputed)
        else:
            passing = [self.at_head(tokens, recomputed), self.in_blocks(tokens, recomputed), self.at_end()]
            moments = [(self.state(), *each) for each in passing]
        state, activations, in_transit = max(moments, key=lambda moment: sum(moment[0].values()) + sum(moment[1:]))
        parts = state | {"activations": activations, "in transit": in_transit}
        return parts | {"reserve": _RESERVE_BYTES + _FRAGMENTATION * sum(parts.values())}

    def total(self, tokens: int, recomputed: int) -> float:
        return sum(self.parts(tokens, recomputed).values())

    def tensors(self, tokens: int, recomputed: int) -> float:
        """The peak without the reserve."""
        parts = self.parts(tokens, recomputed)
        return sum(parts.values()) - parts["reserve"]

    def state(self) -> dict[str, float]:
        """What stays on the device between steps, and the gradients."""
        copy = self.width * self.reference / self.shards
        if self.engine == "ddp":
            copy = 4 * self.reference
        elif self.replicates_frozen:
            copy = self.width * self.reference * self.held.total / self.size.total
        return self._policy_state() | {"reference": copy}

    def host_bytes(self) -> dict[str, float]:
        """What the engines that offload hold on the host: weights, state, gradients and the buffers they pass."""
        trained = self.size.trained * (8 + 4 * self.state_kinds)
        working = self.size.weight_bytes(self.width)
        return {
            "zero2_offload": (trained + self.width * self.size.trained) / self.ranks,
            "zero3_offload": (trained + 4 * self.size.trained + working) / self.ranks,
        }

    def kept(self, tokens: int, recomputed: int) -> float:
        """What the blocks have kept for backward by the end of a forward."""
        size = self.size
        widths = size.widths
        per_recomputed_token = self.width * widths.hidden * widths.streams
        if self.selective:
            per_recomputed_token = widths.selectively_kept_bytes(self.width)
        kept = -self.offloaded(tokens, recomputed)
        reached = size.blocks - size.idle_blocks
        recomputed = max(0, recomputed - size.idle_blocks)
        kept += tokens * recomputed * per_recomputed_token + (reached - recomputed) * self._one_block(tokens)
        narrows = self.fast and (size.narrows_when_compiled or not self.compiled)
        if narrows and recomputed < reached and not self._tiles(tokens):
            # The last feed-forward layer keeps nothing for the tokens that are not targets.
            kept -= tokens * (1 - self.target_share) * self.width * widths.inner * (3 if widths.gated else 2)
        return kept

    def offloaded(self, tokens: int, recomputed: int) -> float:
        """What the recomputed blocks have kept on the host."""
        widths = self.size.widths
        inputs = max(0, recomputed - self.size.idle_blocks) * self.offloads
        return inputs * tokens * self.width * widths.hidden * widths.streams

    @cached_property
    def held(self) -> Size:
        """The model that a rank computes with."""
        return self.size.as_gathered(self.expert_parallel if self.engine == "fsdp" else 1)

    @cached_property
    def gathered(self) -> Size:
        """The part of that which it must gather first, if it `gathers` at all."""
        return self.held.without_frozen() if self.replicates_frozen else self.held

    @property
    def can_tile(self) -> bool:
        return self.fast and self.size.has_tiles

    def _tiles(self, tokens: int) -> bool:
        return self.can_tile and tokens > (self.tile_tokens or tokens)

    @cached_property
    def shards(self) -> int:
        if self.engine == "fsdp":
            return nearest_divisor(self.ranks, self.shard_size or self.ranks)
        return self.ranks

    @property
    def gathers(self) -> bool:
        return self.engine.startswith("zero3") or (self.engine == "fsdp" and self.shards > 1)

    @property
    def keeps_weights(self) -> bool:
        """Whether whole weights stay on a rank from one micro-batch to the next."""
        return not self.gathers or (self.engine == "fsdp" and bool(self.keep_gathered))

    @property
    def keeps_gradients(self) -> bool:
        """Whether whole gradients do, and so are reduced once a step."""
        if self.engine == "fsdp":
            return self.shards == 1 or self.keep_gathered is True
        return self.engine in ("ddp", "zero1")

    @property
    def replicates_frozen(self) -> bool:
        return self.engine == "fsdp" and self.replicate_frozen

    def _policy_state(self) -> dict[str, float]:
        size = self.size
        width = self.width
        shards = self.shards
        trained = size.trained
        state = 4 * self.state_kinds
        frozen = width * size.frozen - size.saved_bytes(width)
        if self.engine == "ddp":
            weights = 4 * size.total - size.saved_bytes(4)
            return {"weights": weights, "gradients": 4 * trained, "optimizer": state * trained}
        if self.engine == "fsdp":
            weights = (4 * trained + frozen) / shards
            if self.replicates_frozen:
                weights = 4 * trained / shards + self.held.weight_bytes(width) - width * self.held.trained
            if shards == 1 and width < 4:  # the working copies stay
                weights += width * trained
            return {"weights": weights, "gradients": 4 * trained / shards, "optimizer": state * trained / shards}
        # Stages 1 and 2 keep a working copy beside the master weights, even in fp32.
        by_stage = {"zero3": (frozen + width * trained * (width < 4)) / shards, "zero3_offload": 0}
        working = by_stage.get(self.engine, frozen + width * trained)
        resident = 0 if self.engine.endswith("offload") else trained / shards
        gradients: float = resident
        if self.engine == "zero1":
            gradients = trained
        elif self.engine == "zero2_offload" and width < 4:  # it adds up its share on the device even under offload
            gradients = trained / shards
        return {"weights": working + 4 * resident, "gradients": 4 * gradients, "optimizer": state * resident}

    def _one_block(self, tokens: int) -> float:
        widths = self.size.widths
        if self._tiles(tokens):
            widths = replace(widths, inner=0, routed=0)
        if self.context_parallel > 1:  # attention's output is kept both before it is traded back and after
            widths = replace(widths, attention=widths.attention + widths.hidden)
        kept = tokens * widths.kept_bytes(self.width, self.compiled)
        if self.engine == "fsdp" and self.expert_parallel > 1 and self.compiled:  # divided experts run eagerly
            kept += 2 * tokens * self.width * widths.inner
        if self.size.experts and not self.size.experts_trained:  # their adapters are copied for grouped products
            kept += self.width * self.size.block_trained
        return kept

    def in_one_backward(self, tokens: int, recomputed: int) -> float:
        """What the first backward of a block needs beside what has been kept."""
        widths = self.size.widths
        passing: float = 2 * self.width * tokens * (widths.inner + widths.routed)
        if self.engine == "fsdp" and self.expert_parallel > 1:  # the messages, before and after they are sorted
            passing += 2 * self.width * tokens * widths.routed
        if self.tile_tokens and self._tiles(tokens):
            one_tile = self.tile_tokens * (widths.kept_bytes(self.width, self.compiled) + passing / tokens)
            attention = tokens * (self.width * widths.attention + 4 * widths.hidden)  # the queries' gradient is in fp32
            passing = max(one_tile, attention) + self.width * tokens * widths.inputs
        if recomputed >= self.size.blocks:
            return passing + self._one_block(tokens)
        return passing

    def _has_one_backward(self, tokens: int) -> bool:
        """Whether every step is one micro-batch, under an engine that holds no gradients between steps."""
        if self.engine != "fsdp" or not self.batch_size or self.shards == 1 < self.ranks:
            return False
        examples = math.ceil(self.batch_size * self.context_parallel / self.ranks)
        return tokens >= examples * math.ceil(self.longest / self.context_parallel)

    def _moments_of_one_backward(self, tokens: int, recomputed: int) -> list[tuple[dict[str, float], float, float]]:
        """Return the state, the activations and what is in transit at each moment that may be the peak.

        Gradients come only as activations and kept weights go, so the peak is at one end of backward or the other.
        """
        state = self.state()
        early = replace(self, keep_gathered="weights") if self.keep_gathered else self
        late = replace(self, keep_gathered=False)
        _, in_transit = late.in_blocks(tokens, recomputed)
        return [
            (state | {"gradients": 0.0}, *early.at_head(tokens, recomputed)),
            (state | {"gradients": 0.0}, *early.in_blocks(tokens, recomputed)),
            (state, self.in_one_backward(tokens, self.size.blocks), in_transit),
            (state, *late.at_end()),
        ]

    def at_head(self, tokens: int, recomputed: int) -> tuple[float, float]:
        """Return the activations and what is in transit while the head runs."""
        size = self.size
        width = self.width
        # The last norm, the targets' rows and their gradient.
        ends = tokens * size.widths.hidden * size.widths.streams * (8 + 4 * width)
        if not self.fast:
            head = (12 + width + 20 * bool(self.teacher_head)) * tokens * size.vocabulary
        else:
            logits = min(math.ceil(self.target_share * tokens), chunk_rows(size.vocabulary, "cuda")) * size.vocabulary
            head = logits * (2 * width if self.compiled else 8 + 2 * width)
            if self.teacher_head:  # both models' chunks, and up to seven blocks in fp32
                head = 2 * width * logits + 28 * min(logits, BLOCK_LOGITS["cuda"])
                head += width * self.teacher_head * (self.shards > 1)  # a copy, since the gathered one is freed
            head += width * size.head * (padded_vocabulary(size.vocabulary, "cuda") != size.vocabulary)
            if size.head_trains:
                head = 4 * size.head + max(head, width * size.head)
        return self.kept(tokens, recomputed) + ends + head, self._resident_copies()

    def in_blocks(self, tokens: int, recomputed: int) -> tuple[float, float]:
        """Return the activations and what is in transit in the first backward of a block, which frees the least."""
        size = self.held
        width = self.width
        activations = self.kept(tokens, recomputed) + self.in_one_backward(tokens, recomputed)
        in_transit = self._resident_copies() + width * size.block_trained
        in_transit += width * size.largest_quantized
        if self.gathers:
            in_transit += width * size.head * size.head_trains  # which waits for the root's turn
            # The block's gathered weights give way to its gradient in fp32, which is then reduced.
            freed = 0 if self.keeps_weights else self.gathered.block
            in_transit += max(0, 4 * size.block_trained + width * (size.transposed - freed))
        return activations, in_transit

    def at_end(self) -> tuple[float, float]:
        """Return the activations and what is in transit while the gradients outside the blocks are reduced."""
        in_transit: float = (self.width + 4) * self.size.root_trained
        if self.gathers and self.keeps_weights:
            in_transit += self._resident_copies()
        return 0.0, in_transit

    def _resident_copies(self) -> float:
        """The weights that are gathered or cast for a pass, or the buckets that gradients pass through."""
        size = self.gathered
        if self.gathers and self.keeps_weights:
            # The state counts a rank's shard of the gradients, which is made only as the whole ones go.
            gradients = 4 * (size.trained - self.size.trained / self.shards)
            weights = size.weight_bytes(self.width)
            last_message = weights * size.block / max(1, size.total)
            return weights + last_message + gradients * self.keeps_gradients
        if self.gathers:
            share = (size.block + size.neighbour) / max(1, size.total - size.root)
            return self.width * (size.root + size.block + size.neighbour) - share * size.saved_bytes(self.width)
        if self.engine == "ddp":  # autocast's copies
            return self.width * (size.total - size.quantized) * (self.width < 4)
        if self.engine == "fsdp":
            return 0.0
        return 4 * min(size.trained, _ZERO_BUCKET)
