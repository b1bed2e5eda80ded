"""The cost model: a kernel takes the longer of its arithmetic and its memory traffic, at fixed sustained rates."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch

from unbroken.models.attention.kernels import Call

PRODUCTS = "matrix products"
ATTENTION = "attention"
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Hardware:
    """Rates are per second and sustained, except for `peak_flops`, which only MFU is measured against.

    Attributes:
        link_bytes: What a GPU sends to another in its node.
        network_bytes: What a node's eight adapters send together, which a ring through all its GPUs can use.
    """

    peak_flops: float = 989e12
    product_flops: float = 700e12
    attention_forward_flops: float = 320e12
    attention_backward_flops: float = 280e12
    memory_bytes: float = 2.6e12
    link_bytes: float = 360e9
    network_bytes: float = 300e9
    host_bytes: float = 45e9
    shortest_kernel: float = 3e-6

    def __str__(self) -> str:
        return (
            f"matrix products at {self.product_flops / 1e12:.0f} TFLOP/s, attention at "
            f"{self.attention_forward_flops / 1e12:.0f} forward and {self.attention_backward_flops / 1e12:.0f} "
            f"backward, memory at {self.memory_bytes / 1e12:g} TB/s, at least {self.shortest_kernel * 1e6:g} µs a "
            f"kernel, and collectives at {self.link_bytes / 1e9:.0f} GB/s in a node and "
            f"{self.network_bytes / 1e9:.0f} between nodes, hidden behind computing unless they are all-to-all"
        )


H100 = Hardware()


@dataclass
class Ledger:
    """What a step has cost so far. `seconds` is by kind of work, and collectives are by name."""

    hardware: Hardware
    seconds: Counter[str] = field(default_factory=Counter)
    kernels: int = 0
    flops: float = 0
    traffic: float = 0
    collectives: Counter[str] = field(default_factory=Counter)
    collective_bytes: Counter[str] = field(default_factory=Counter)
    collective_seconds: float = 0

    def kernel(self, kind: str, traffic: float, flops: float = 0, rate: float = math.inf) -> None:
        hardware = self.hardware
        self.seconds[kind] += max(traffic / hardware.memory_bytes, flops / rate, hardware.shortest_kernel)
        self.kernels += 1
        self.flops += flops
        self.traffic += traffic

    def product(self, left: torch.Tensor, right: torch.Tensor, traffic: float) -> None:
        self.kernel(PRODUCTS, traffic, 2 * left.numel() * right.shape[-1], self.hardware.product_flops)

    def attention(self, call: Call, backward: bool, traffic: float) -> None:
        """Forward is two products for each pair of a query and a key. Backward is five."""
        layout, rule = call.layout, call.rule
        pairs = 0.0
        for queries, keys in zip(layout.lengths, layout.key_lengths, strict=True):
            pairs += _causal_pairs(keys, rule.window) - _causal_pairs(keys - queries, rule.window)
        flops = 4 * call.query.shape[1] * call.query.shape[2] * pairs * (1 if rule.causal else 2)
        if backward:
            self.kernel(ATTENTION, traffic, 2.5 * flops, self.hardware.attention_backward_flops)
        else:
            self.kernel(ATTENTION, traffic, flops, self.hardware.attention_forward_flops)

    def collective(self, name: str, size: int, ranks: list[int]) -> None:
        """`size` is the whole tensor's. On a ring each rank sends all but its own part, and twice to all-reduce."""
        self.collectives[name] += 1
        self.collective_bytes[name] += size
        sent = size * (len(ranks) - 1) / len(ranks) * (2 if name == "all-reduce" else 1)
        on_this_node = sum(rank < _GPUS_IN_A_NODE for rank in ranks)
        rate = self.hardware.link_bytes
        if name == "all-to-all":  # what follows needs its result, and each rank has only its own adapter
            across = size * (1 - on_this_node / len(ranks)) * _GPUS_IN_A_NODE / self.hardware.network_bytes
            self.seconds[name] += max(sent / rate, across)
            return
        if on_this_node < len(ranks):
            rate = self.hardware.network_bytes * on_this_node / _GPUS_IN_A_NODE
        self.collective_seconds += sent / rate

    def host_copy(self, size: int) -> None:
        self.seconds["copies to and from the host"] += size / self.hardware.host_bytes

    @property
    def step_seconds(self) -> float:
        return max(sum(self.seconds.values()), self.collective_seconds)


def _causal_pairs(length: int, window: int | None) -> float:
    reach = min(length, window or length)
    return reach * length - reach**2 / 2


def touched_bytes(tensors: list[torch.Tensor]) -> int:
    """A dimension that is only broadcast is read once."""
    return sum(
        tensor.element_size() * math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tensors
    )


def traffic(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    """The bytes that an eager operator reads and writes. Most read every input and write every output once."""
    read, written = touched_bytes(inputs), touched_bytes(outputs)
    if name in ("copy_", "_foreach_copy_", "chunk_cat", "split_with_sizes_copy"):  # the destination is an input
        return read
    if name in ("index_select", "embedding", "gather", "index"):
        return 2 * written
    if name in ("scatter_add_", "index_add_", "index_copy_"):
        return 2 * touched_bytes(inputs[1:])
    if name == "all_gather_copy_in":
        return 2 * touched_bytes(outputs[:1])
    if name.startswith("new_") or name.endswith("_like") or name in ("zero_", "fill_"):
        return written
    if name == "_fused_adamw_":
        return 2 * read
    return read + written
