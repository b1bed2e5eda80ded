"""Stops Inductor after it has fused and ordered a graph's kernels, and replays their traffic and memory instead."""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config, memory, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from gpu_sim.trace import Trace

FUSED = "fused kernels"
_COSTED_BY_THE_TRACE = ("mm", "attention", "all_to_all")


@dataclass(frozen=True)
class Schedule:
    """A graph's cost at the sizes that it was compiled for.

    Attributes:
        traffic: The bytes that each kernel moves, leaving out products and attention.
        growth: How far memory rises above what it was on entry.
    """

    traffic: list[int]
    growth: int


def install(trace: Trace) -> None:
    scheduler.has_triton = lambda: True
    config.shape_padding = False  # it decides by timing kernels
    config.joint_graph_constant_folding = False  # it computes on the device
    config.fx_graph_cache = False
    functorch_config.enable_autograd_cache = False
    compile_fx.compile_fx = partial(compile_fx.compile_fx, inner_compile=partial(_compile, trace))


def _compile(trace: Trace, graph: torch.fx.GraphModule, examples: list, is_backward=False, is_inference=False, **_):
    runnable = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    schedule = _schedule(graph, examples, is_backward, is_inference)
    varying = next((place for place, example in enumerate(examples) if _varies(example)), None)
    compiled_for = 1 if varying is None else examples[varying].numel().node.hint

    def run(inputs: list):
        scale = 1 if varying is None else inputs[varying].numel() / compiled_for
        for traffic in schedule.traffic:
            trace.ledger.kernel(FUSED, scale * traffic)
        with trace.in_graph():
            outputs = runnable(*inputs)
        trace.memory.passing(int(scale * schedule.growth) + trace.largest_dequantized)
        inputs.clear()
        trace.memory.track(output for output in outputs if isinstance(output, torch.Tensor) and output.is_cuda)
        return outputs

    run._boxed_call = True
    return run


def _varies(example: object) -> bool:
    """Whether this input grows with the tokens."""
    return isinstance(example, torch.Tensor) and example.is_floating_point() and not isinstance(example.numel(), int)


def _schedule(graph: torch.fx.GraphModule, examples: list, is_backward: bool, is_inference: bool) -> Schedule:
    view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, examples)
    compile_fx._recursive_record_original_output_strides(graph)
    with DebugContext(), V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        shape_env = compile_fx.shape_env_from_inputs(examples)
        lowering = GraphLowering(graph, examples, shape_env, is_inference=is_inference, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*examples)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            nodes = lowering.scheduler.nodes
            traffic = [node.get_read_write_buffers_sizes() for node in nodes if _is_memory_bound(node)]
            return Schedule([size for size in traffic if size], _growth(lowering, is_backward))


def _is_memory_bound(node: scheduler.BaseSchedulerNode) -> bool:
    if not node.is_extern():
        return True
    name = getattr(node.node, "python_kernel_name", None) or ""
    return bool(name) and not any(word in name for word in _COSTED_BY_THE_TRACE)


def _growth(lowering: GraphLowering, is_backward: bool) -> int:
    """Backward frees the saved activations as it goes. Forward's inputs belong to its caller."""
    nodes, buffers = lowering.scheduler.nodes, lowering.scheduler.name_to_buf
    freeable = memory.get_freeable_input_buf(nodes, OrderedSet(lowering.graph_inputs if is_backward else ()))
    memory.assign_memory_planning_info_for_scheduler_buffers(nodes, buffers)
    memory.assign_memory_planning_info_for_scheduler_nodes(
        nodes, lowering.scheduler.name_to_fused_node, buffers, freeable
    )
    peak, _ = memory.estimate_peak_memory(nodes, freeable, OrderedSet(lowering.get_output_names()))
    return peak - sum(buffer.mpi_buffer.size_free for buffer in freeable.values())
