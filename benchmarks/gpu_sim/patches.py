"""Changes to training that let it run on tensors without values, and that tell the trace where a step has got to."""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from gpu_sim import costs
from gpu_sim.cases import Case
from gpu_sim.depth import UPDATE
from gpu_sim.timeline import Host
from gpu_sim.trace import Trace
from unbroken.engines.optimizer import ShardedOptimizer
from unbroken.engines.ordered import OrderedGradients
from unbroken.models import recompute, transforms
from unbroken.models.attention.kernels import FLASH_2
from unbroken.models.build.meta_model import blocks
from unbroken.models.fast import head
from unbroken.models.parallel import expert_parallel
from unbroken.models.transforms import Kernels
from unbroken.training import run as training_run
from unbroken.training import same_bits
from unbroken.training.hardware import Hardware
from unbroken.training.placement import Placement
from unbroken.training.step import TrainStep

IN_TRANSIT = "in transit"


@dataclass
class Switches:
    """Every block is built to be recomputed, and `recomputes` says whether they are in this step."""

    recomputes: bool = False


def install(trace: Trace, case: Case) -> Switches:
    _leave_out_values(trace, case)
    _mark_blocks(trace)
    _label_fsdp(trace)
    _label_head_and_update(trace)
    _label_same_bits(trace)
    if case.recomputes_as_torchtitan:
        _recompute_as_torchtitan()
    switches = Switches()
    recomputing = recompute.Recomputation._forward

    def if_recomputing(recomputation, forward, number, blocks, /, *args, **kwargs):
        if switches.recomputes:
            return recomputing(recomputation, forward, number, blocks, *args, **kwargs)
        return forward(*args, **kwargs)

    recompute.Recomputation._forward = if_recomputing
    return switches


def _leave_out_values(trace: Trace, case: Case) -> None:
    """Fake tensors have no values to load or to check, so every kernel passes and nothing is read."""

    def every_kernel(config, models, setup, fast, compiled, *_, **__) -> Kernels:
        looped = not (case.machine.gpu.groups_products and setup.dtype == torch.bfloat16)
        fused_head = compiled and case.fused_head
        return Kernels((FLASH_2,), fused_head, compiled, recurrent=True, fused_nf4=True, looped_experts=looped)

    training_run.choose_kernels = every_kernel
    # This probe runs a model on the CPU. Its verdict is the same at every depth and under every setting.
    why_no_fast_path = training_run.why_no_fast_path
    verdicts = []

    def first_verdict(*arguments) -> str | None:
        if not verdicts:
            verdicts.append(why_no_fast_path(*arguments))
        return verdicts[0]

    training_run.why_no_fast_path = first_verdict
    Hardware.of = lambda _, network_gbps: case.cluster.hardware(network_gbps)
    expert_parallel.message_sizes = _even_messages(expert_parallel.message_sizes)
    Placement.restore = lambda self, engine, *_: engine.loaded(0)
    Placement._fill_frozen = lambda *_: None
    training_run.probe_pack = lambda *_: None
    same_bits.conditions_here = lambda *_: {}
    Placement.policy = trace.labelled("start-up", "weights")(Placement.policy)
    Placement.frozen = trace.labelled("start-up", "reference")(Placement.frozen)


def _even_messages(message_sizes):
    """Every rank is taken to get as many tokens as it sends. The host still waits to learn that."""

    def even(counts, division):
        message_sizes(counts, division)
        caller = sys._getframe(2).f_locals["self"]
        return ([len(caller._order) // len(counts)] * len(counts),) * 2

    return even


def _mark_blocks(trace: Trace) -> None:
    """Begin a segment where each block starts its forward or its backward, ahead of the engine's own hooks."""

    def before_forward(place: int, *_) -> None:
        trace.begin("forward", place)

    def before_backward(place: int, _) -> None:
        trace.begin("backward", place)

    def after_forward(place: int, _block, _inputs, outputs) -> None:
        hidden = tree_leaves(outputs)[0]
        if hidden.requires_grad:
            hidden.register_hook(partial(before_backward, place))

    def marking(place_model):
        def placed_and_marked(*args, **kwargs):
            placed = place_model(*args, **kwargs)
            block: nn.Module
            for place, block in enumerate(blocks(placed.scorer.model)):
                block.register_forward_pre_hook(partial(before_forward, place), prepend=True)
                block.register_forward_hook(partial(after_forward, place), prepend=True)
            return placed

        return placed_and_marked

    Placement.policy = marking(Placement.policy)
    Placement.frozen = marking(Placement.frozen)


def _label_fsdp(trace: Trace) -> None:
    for name in ("unshard", "wait_for_unshard", "post_backward"):
        setattr(FSDPParamGroup, name, trace.labelled("FSDP's copies", IN_TRANSIT)(getattr(FSDPParamGroup, name)))

    def costed(hook):
        def run(group: FSDPParamGroup, *args, **kwargs):
            trace.issue(Host(costs.FSDP_HOOK_FOR_A_PARAMETER * len(group.fsdp_params)))
            return hook(group, *args, **kwargs)

        return run

    FSDPParamGroup._to_unsharded = costed(FSDPParamGroup._to_unsharded)
    FSDPParamGroup.post_backward = costed(FSDPParamGroup.post_backward)
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage, size):
        resize(storage, size)
        trace.memory.resized(storage)

    torch.UntypedStorage.resize_ = resize_and_count


def _label_head_and_update(trace: Trace) -> None:
    for name in ("forward", "backward"):
        labelled = trace.labelled("head, besides products")(getattr(head._ChunkedHead, name))
        setattr(head._ChunkedHead, name, staticmethod(labelled))
    update = ShardedOptimizer.step
    apply = ShardedOptimizer.update

    def labelled_update(optimizer, weights, gradients, *arguments, **options):
        trace.begin(UPDATE)
        trace.memory.name(filter(torch.is_tensor, gradients), "gradients")
        with trace.labelled("optimizer"):
            return update(optimizer, weights, gradients, *arguments, **options)

    def apply_without_skipping(optimizer, weights, gradients, lr, grad_scale=None, skip=None):
        apply(optimizer, weights, gradients, lr, grad_scale)  # a fake `skip` reads as 1

    ShardedOptimizer.update = apply_without_skipping
    ShardedOptimizer.step = labelled_update


def _label_same_bits(trace: Trace) -> None:
    for name in ("_take", "_send", "_add_what_has_come"):
        setattr(OrderedGradients, name, trace.labelled("ordered sums", IN_TRANSIT)(getattr(OrderedGradients, name)))
    OrderedGradients._bucket = trace.labelled("start-up", "gradients")(OrderedGradients._bucket)
    TrainStep._checksum_of_weights = trace.labelled("optimizer")(TrainStep._checksum_of_weights)
    step_in_order = trace.labelled("optimizer")(ShardedOptimizer.step_in_order)

    def in_its_own_segment(*arguments):
        trace.begin(UPDATE)
        return step_in_order(*arguments)

    ShardedOptimizer.step_in_order = in_its_own_segment


def _recompute_as_torchtitan() -> None:
    """Keep attention and every second product. Unlike ours, this recomputation is inside what is compiled."""
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # transformers sets a variable there
    keeps_costly = recompute._keeps_costly
    products: Counter[bool] = Counter()

    def policy(context, operation, *args, **kwargs) -> CheckpointPolicy:
        if "attention" not in str(operation) and keeps_costly(context, operation) == CheckpointPolicy.MUST_SAVE:
            place = products[context.is_recompute] % 7  # a Llama block has seven
            products[context.is_recompute] += 1
            return CheckpointPolicy.PREFER_RECOMPUTE if place % 2 else CheckpointPolicy.MUST_SAVE
        return keeps_costly(context, operation)

    contexts = partial(create_selective_checkpoint_contexts, policy)

    def checkpointed(forward, *args, **kwargs):
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return recompute.checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    def recompute_every_block(model, _recipe) -> None:
        for block in blocks(model):
            block.forward = partial(checkpointed, block.forward)

    transforms.TRANSFORMS.insert(transforms.TRANSFORMS.index(transforms.compile_blocks), recompute_every_block)
