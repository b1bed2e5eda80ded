"""What the ranks run on, and how torch is set up for it."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch.utils import deterministic

from unbroken import torch_internals
from unbroken.checkpoint.write import total_bytes
from unbroken.config import Config
from unbroken.config.schema import TrainConfig
from unbroken.distributed import World
from unbroken.engines import DTYPES
from unbroken.errors import UserError
from unbroken.gpus import GPUS, Gpu, gpu_named
from unbroken.swapping import swapped

# The precision that a device computes in, and torch's process-wide switches for the length of a run.


# torch reads the first of these that is set.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def precision(config: TrainConfig, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return gpu_precision(config, torch.cuda.is_bf16_supported(including_emulation=False))
    return DTYPES.get(config.precision, torch.float32)


def gpu_precision(config: TrainConfig, has_bf16: bool) -> torch.dtype:
    if config.precision == "auto":
        if has_bf16:
            return torch.bfloat16
        return torch.float16
    if config.precision == "bf16" and not has_bf16:
        raise UserError("train.precision: this GPU has no bf16. Use fp16 or fp32.")
    return DTYPES[config.precision]


def compiles(config: TrainConfig, fast: bool, device_type: str) -> bool:
    if config.compile != "auto":
        return config.compile
    return device_type == "cuda" and fast and config.activation_checkpointing != "selective"


@contextmanager
def torch_settings() -> Iterator[None]:
    """Set torch's attention and its allocator for this run, and restore the caller's afterwards."""
    used_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes about a second to plan for each new length
    try:
        with _expandable_segments():
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(used_cudnn)


@contextmanager
def determinism(config: Config, device: torch.device) -> Iterator[None]:
    """Set torch's switches as `train.deterministic` needs them, which may change in a run's history."""
    with ExitStack() as stack:
        if config.train.deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
            # torch would fill every new tensor with NaN, which only helps code that reads what it has not written.
            stack.enter_context(swapped(deterministic, fill_uninitialized_memory=False))
        if config.same_bits and device.type == "cpu":
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.train.threads)
        if config.same_bits:
            # A compiler tunes a graph's reductions for the first sizes that it sees, and its cache does not tell them
            # apart. Those are always the self-check's, which follow from these keys.
            tag = f"unbroken {config.train.micro_batch_tokens} {config.data.length} {config.train.threads}"
            stack.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        yield


@contextmanager
def _expandable_segments() -> Iterator[None]:
    """Let the allocator's segments grow, unless the user has chosen. Packs vary in size, and so would fragment them."""
    theirs = next((os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ), "")
    if "expandable_segments" in theirs or "cudaMallocAsync" in theirs:
        yield
        return
    # Setting one option resets the others, so the user's are given again.
    others = f"{theirs.rstrip(', ')}," if theirs.strip() else ""
    torch_internals.set_allocator_settings(f"{others}expandable_segments:True")
    try:
        yield
    finally:
        torch_internals.set_allocator_settings(f"{others}expandable_segments:False")


# What the ranks run on, as far as `auto` goes by it: a device's size and rates, and the links between devices.


# What a GPU that is not in the table is taken for. Slow links make `auto` send as little as memory allows.
_UNKNOWN_GPU = GPUS["a100-pcie"]
# One core in fp32, and gloo between the processes of a host.
_CPU = Gpu(memory_gib=0, tflops=0.1, memory_bytes=10e9, link_bytes=1e9)
# Virtual adapters give no rate. This is a usual one for a cloud's machines.
_UNKNOWN_NETWORK_GBPS = 25.0
# A collective's share of an adapter's line rate.
_NETWORK_EFFICIENCY = 0.75


@dataclass(frozen=True)
class Hardware:
    """The ranks' devices, or the least of them if they differ.

    Attributes:
        device: Its rates.
        capacity: The bytes of a GPU, or a CPU rank's share of its host's.
        network_gbps: A node's line rate to the other nodes.
    """

    device: Gpu
    capacity: float
    ranks_in_a_node: int
    network_gbps: float
    is_gpu: bool = True

    @classmethod
    def of(cls, world: World, network_gbps: float | None) -> Self:
        """Look at the ranks' machines. Every rank must call this, and all get the same answer."""
        is_gpu = world.device.type == "cuda"
        device = _CPU
        capacity = total_bytes()
        if is_gpu:
            properties = torch.cuda.get_device_properties(world.device)
            device = gpu_named(properties.name) or _UNKNOWN_GPU
            capacity = properties.total_memory
        own = {"capacity": capacity, "gbps": network_gbps or adapters_gbps(), "local_rank": world.local_rank}
        everyone = world.table(device._asdict() | own)
        least = {name: min(values) for name, values in everyone.items()}
        ranks_in_a_node = 1 + int(max(everyone["local_rank"]))
        if not is_gpu:
            least["capacity"] /= ranks_in_a_node
        slowest = Gpu._make(type(value)(least[name]) for name, value in device._asdict().items())
        return cls(slowest, least["capacity"], ranks_in_a_node, least["gbps"], is_gpu)

    @property
    def device_type(self) -> str:
        return "cuda" if self.is_gpu else "cpu"

    def ring_rate(self, ranks: int, stride: int = 1) -> float:
        """Return the bytes a second that a rank sends in a ring of so many, which lie `stride` ranks apart.

        A ring leaves each node once, through the share of the adapters that its ranks there have.
        """
        together = self._in_one_node(ranks * stride)
        if together == ranks * stride:
            return self.device.link_bytes
        return min(self.device.link_bytes, max(1, together // stride) * self._network_bytes_for_a_rank)

    def all_to_all_seconds(self, size: float, ranks: int) -> float:
        """Return the time in which each of so many neighbours divides `size` bytes among them all."""
        within = size * (1 - 1 / ranks) / self.device.link_bytes
        across = size * (1 - self._in_one_node(ranks) / ranks) / self._network_bytes_for_a_rank
        return max(within, across)

    def _in_one_node(self, neighbours: int) -> int:
        """Return the fewest of a group's ranks that share a node. Groups that do not divide a node straddle two."""
        return math.gcd(neighbours, self.ranks_in_a_node)

    @property
    def _network_bytes_for_a_rank(self) -> float:
        return _NETWORK_EFFICIENCY * self.network_gbps * 1e9 / 8 / self.ranks_in_a_node


def adapters_gbps(root: Path = Path("/")) -> float:
    """Return this node's rate: that of the RDMA ports that NCCL can use, or else of its fastest Ethernet adapter."""
    rdma = 0.0
    # A container sees its host's ports whether or not it has been given them.
    if (root / "dev/infiniband").exists() and os.environ.get("NCCL_IB_DISABLE") != "1":
        for port in root.glob("sys/class/infiniband/*/ports/*"):
            with suppress(OSError, ValueError):  # it has no link
                if "ACTIVE" in (port / "state").read_text():
                    rdma += float((port / "rate").read_text().partition(" ")[0])
    megabits = [0]
    for adapter in root.glob("sys/class/net/*/device"):  # bridges and the pairs of containers have no device
        with suppress(OSError, ValueError):  # it is down
            megabits.append(int(adapter.with_name("speed").read_text()))
    return rdma or max(megabits) / 1000 or _UNKNOWN_NETWORK_GBPS
