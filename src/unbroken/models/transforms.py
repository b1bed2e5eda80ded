"""Every change to how a model runs, as one ordered list. `Scorer` applies it once, before an engine shards the model.

A transform changes the model in place, as the recipe says. Training, evaluation and the self-check all get their
models that way. What the model is, with its adapter and its frozen parts, is settled before:
see `StartingModel.meta_model`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from unbroken.models import attention
from unbroken.models.build.head import has_a_head
from unbroken.models.fast import experts, head, mixers
from unbroken.models.fast.compiler import BlockCompiler
from unbroken.models.fast.last_block import TargetsOnly, narrowing_changes_dropout
from unbroken.models.fast.tiles import tile_feed_forwards
from unbroken.models.nf4 import quantized
from unbroken.models.parallel import UNDIVIDED, Parallel, expert_parallel
from unbroken.models.recompute import Recomputation


@dataclass(frozen=True)
class Kernels:
    """What runs in place of plain operations. `self_check` switches each on once it has proved itself.

    Attributes:
        attention: The variable-length attention kernels, the fastest first.
        recurrent: Whether the kernels of recurrent layers take a whole pack, with the examples' boundaries.
        fused_head: Whether the head's softmax and its gradient are one compiled kernel.
        compiled_blocks: Whether each block is a compiled graph.
        fused_nf4: Whether a 4-bit weight is dequantized by one compiled kernel.
        recurrent_packages: The packages whose kernels recurrent layers call. With `recurrent`, they call them all.
        looped_experts: Whether experts run one by one. A GPU starts so, until torch's grouped kernel has passed.
    """

    attention: tuple[str, ...] = ()
    fused_head: bool = False
    compiled_blocks: bool = False
    recurrent: bool = False
    fused_nf4: bool = False
    recurrent_packages: tuple[str, ...] = ()
    looped_experts: bool = False


NO_KERNELS = Kernels()


@dataclass(frozen=True)
class Recipe:
    """How a model is to run.

    Attributes:
        fast: Whether it takes examples laid end to end.
        recomputed_blocks: How many of its blocks run again in backward.
        selective: Whether those keep the results of their matrix products and attention.
        dtype: What its 4-bit layers compute in. The others follow their parameters, which an engine casts.
        parallel: The ranks that divide its tokens and its experts.
        tile_tokens: How many tokens a feed-forward layer takes at a time.
        offloads: Whether the inputs of recomputed blocks wait on the host.
    """

    fast: bool
    kernels: Kernels = NO_KERNELS
    recomputed_blocks: int = 0
    selective: bool = False
    dtype: torch.dtype = torch.float32
    parallel: Parallel = UNDIVIDED
    tile_tokens: int | None = None
    offloads: bool = False


def pack_quantized(model: PreTrainedModel, recipe: Recipe) -> None:
    quantized.pack(model, recipe.dtype, recipe.kernels.fused_nf4)


def pack_attention(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.fast:
        attention.install(model)


def limit_recurrent_kernels(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.kernels.recurrent:  # only the packages can take the examples' boundaries
        mixers.limit_kernels(model, mixers.kernel_packages(model))
    else:
        mixers.limit_kernels(model, recipe.kernels.recurrent_packages)


def pack_mixers(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.fast:
        mixers.keep_examples_apart(model, recipe.kernels.recurrent)


def group_experts(model: PreTrainedModel, recipe: Recipe) -> None:
    # A model's own loop over experts would keep every dequantized stack for backward.
    if recipe.fast or recipe.parallel.experts or quantized.quantized_weights(model):
        experts.group_experts(model, recipe.kernels.looped_experts)
    elif recipe.kernels.looped_experts:
        experts.use_own_loop(model)


def divide_experts(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.parallel.experts:
        expert_parallel.divide_experts(model, recipe.parallel.experts)


def chunk_head(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.fast and not has_a_head(model):
        head.install(model.get_output_embeddings())


def compile_blocks(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.kernels.compiled_blocks:
        model.block_compiler = BlockCompiler(packed=recipe.fast)
        model.block_compiler.install(model, tiled=recipe.tile_tokens is not None)


def tile_layers(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.fast and recipe.tile_tokens:
        tile_feed_forwards(model, recipe.tile_tokens)


def narrow_last_block(model: PreTrainedModel, recipe: Recipe) -> None:
    # Where blocks are compiled, a last one that differs from the others would double the time that it takes.
    if recipe.fast and (not recipe.kernels.compiled_blocks or narrowing_changes_dropout(model)):
        TargetsOnly().install(model)


def checkpoint_activations(model: PreTrainedModel, recipe: Recipe) -> None:
    model.recomputation = Recomputation(recipe.recomputed_blocks, recipe.selective, recipe.offloads)
    model.recomputation.install(model)


# A transform that wraps a `forward` wraps what those before it have left, so the last is the outermost.
TRANSFORMS: list[Callable[[PreTrainedModel, Recipe], None]] = [
    pack_quantized,
    pack_attention,
    limit_recurrent_kernels,
    pack_mixers,
    group_experts,
    divide_experts,
    chunk_head,
    compile_blocks,  # what comes before is inside the graphs, and what comes after stays eager
    tile_layers,
    narrow_last_block,
    checkpoint_activations,  # last, so that a block runs again exactly as it ran
]


def transform(model: PreTrainedModel, recipe: Recipe) -> PreTrainedModel:
    for each in TRANSFORMS:
        each(model, recipe)
    return model
