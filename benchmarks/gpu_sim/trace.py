"""The dispatch mode that runs the host's operators for real and the GPU's on fake tensors, and costs the latter."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpu_sim import costs, fake_cuda
from gpu_sim.memory import ACTIVATIONS, Memory
from unbroken.models import nf4
from unbroken.models.attention import exchange, kernels, operator

ELEMENTWISE = "unfused elementwise"
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # where the left matrix is
_COLLECTIVES = {"allgather": "all-gather", "reduce_scatter": "reduce-scatter", "allreduce": "all-reduce"}
_COLLECTIVES["alltoall"] = "all-to-all"
_READ_BACK = ("nonzero", "masked_select", "equal", "unique", "_unique2", "bincount")
_WITHOUT_KERNEL = ("_unsafe_view", "detach", "detach_", "lift_fresh", "set_", "resize_")
_FOUR_BITS = {
    torch.ops.unbroken.nf4_mm.default: nf4.multiply,
    torch.ops.unbroken.nf4_weight.default: lambda *arguments: nf4._weight(*arguments),
}


class Trace(TorchDispatchMode):
    """`syncs` lists the places at which the host has waited for the GPU."""

    supports_higher_order_operators = True

    def __init__(self, hardware: costs.Hardware) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.memory = Memory()
        self.ledger = costs.Ledger(hardware)
        self.syncs: list[str] = []
        self.largest_dequantized = 0
        self._kind = ELEMENTWISE
        self._in_graph = False
        self._attention_call: kernels.Call | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start_over(self) -> None:
        self.ledger = costs.Ledger(self.ledger.hardware)
        self.syncs = []
        self.memory.reset_peak()

    @contextmanager
    def labelled(self, kind: str, part: str = ACTIVATIONS) -> Iterator[None]:
        """Book the block's memory-bound kernels as `kind`, and its allocations as `part`."""
        before = self._kind, self.memory.part
        self._kind, self.memory.part = kind, part
        try:
            yield
        finally:
            self._kind, self.memory.part = before

    @contextmanager
    def in_graph(self) -> Iterator[None]:
        """Inside a compiled graph only products and attention are costed here. Inductor's schedule gives the rest."""
        self._in_graph = True
        self.largest_dequantized = 0
        try:
            yield
        finally:
            self._in_graph = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = kwargs.get("device")
        if not any(isinstance(tensor, FakeTensor) for tensor in inputs) and (target is None or target.type != "cuda"):
            return function(*args, **kwargs)
        if function in _FOUR_BITS:
            with self, patch.object(nf4, "_weight", self._dequantize):
                return _FOUR_BITS[function](*args)
        if function is torch.ops.unbroken.all_to_all.default:
            with self:
                return exchange.trade(*args)
        if function.namespace == "unbroken":
            return self._attend(function, args)
        name = function.__name__.partition(".")[0]
        if _waits_for_gpu(name, args, kwargs):
            self.syncs.append(f"{name} at {_caller()}")
        if name == "_local_scalar_dense":
            return 1.0 if args[0].is_floating_point() else 1
        if name == "_to_copy" and target is not None and target.type == "cpu":
            if kwargs.get("non_blocking"):  # an offloaded activation
                self.ledger.host_copy(args[0].nbytes)
                stand_in = torch.ones((), dtype=args[0].dtype).expand(args[0].shape)
                stand_in.fake_pinned = True  # pinning would make a copy of the full size
                return stand_in
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if name == "_to_copy" and args[0].is_cpu and 0 in args[0].stride():
            self.ledger.host_copy(args[0].nbytes)
        with self.fake_mode:
            result = function(*args, **kwargs)
        inputs = [tensor for tensor in inputs if tensor.is_cuda]
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
        if not self._in_graph:
            self.memory.track(outputs)
        if function.namespace == "c10d":
            self._book_collective(name, args, inputs)
        elif inputs + outputs and _launches_kernel(function, name):
            self._book_kernel(name, args, inputs, outputs)
        return result

    def _attend(self, function, args):
        """Run the operator's own code, so that its calls to torch's kernels are checked and costed."""
        forward = function is torch.ops.unbroken.attention.default
        _, self._attention_call = operator.unpack(args if forward else args[4:])
        with self:
            return (operator._forward if forward else operator._backward)._init_fn(*args)

    def _dequantize(self, words, shape, dtype, fused):
        """One kernel, which reads the words and writes the weight."""
        weight = words.new_empty(shape, dtype=dtype)
        self.ledger.kernel("dequantizing", words.nbytes + weight.nbytes)
        self.largest_dequantized = max(self.largest_dequantized, weight.nbytes)
        return weight

    def _book_kernel(self, name, args, inputs, outputs) -> None:
        traffic = costs.traffic(name, inputs, outputs)
        if name in _PRODUCTS:
            self.ledger.product(*args[_PRODUCTS[name] : _PRODUCTS[name] + 2], traffic)
        elif name.startswith("_flash_attention"):
            self.ledger.attention(self._attention_call, name.endswith("backward"), traffic)
        elif not self._in_graph:
            self.ledger.kernel(self._kind, traffic)

    def _book_collective(self, name, args, inputs) -> None:
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        kind = next((kind for word, kind in _COLLECTIVES.items() if word in name), name)
        self.ledger.collective(kind, max(tensor.nbytes for tensor in inputs), dist.get_process_group_ranks(group))


def _launches_kernel(function, name: str) -> bool:
    bookkeeping = getattr(function, "is_view", False) or function.namespace in ("prim", "profiler")
    return not bookkeeping and "empty" not in name and name not in _WITHOUT_KERNEL


def _waits_for_gpu(name: str, args, kwargs) -> bool:
    """Reading a value or a shape back waits, and so does a copy from the host unless it is pinned and asynchronous."""
    if name == "_local_scalar_dense" or name in _READ_BACK:
        return args[0].is_cuda
    if name.startswith("index") and isinstance(args[1], list):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "_to_copy":
        source, target = args[0], kwargs.get("device") or args[0].device
        non_blocking = kwargs.get("non_blocking")
    elif name == "copy_" and isinstance(args[1], torch.Tensor):
        source, target = args[1], args[0].device
        non_blocking = len(args) > 2 and args[2]
    else:
        return False
    if {source.device.type, target.type} != {"cpu", "cuda"}:
        return False
    return not (non_blocking and (fake_cuda.is_pinned(source) or (name == "_to_copy" and source.is_cuda)))


def _caller() -> str:
    frames = [
        frame for frame in traceback.extract_stack() if not {"torch", "gpu_sim"} & set(Path(frame.filename).parts)
    ]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
