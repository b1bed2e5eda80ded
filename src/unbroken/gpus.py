"""What the common GPUs have, by their makers' data sheets."""

import re
from typing import NamedTuple

GIB = 2**30

# Bytes a second that a GPU sends in a collective within its node. NVLink sustains four fifths of its data sheet.
# Over PCIe a ring passes through the host's bridges, and sustains well under half of a slot's rate.
_NVLINK_5 = 720e9
_NVLINK_4 = 360e9
_NVLINK_3 = 240e9
_NVLINK_2 = 120e9
_PCIE_5 = 24e9
_PCIE_4 = 12e9
_PCIE_3 = 6e9


class Gpu(NamedTuple):
    """One kind of GPU.

    Attributes:
        memory_gib: What a process can use.
        tflops: The peak for dense half-precision matrix products.
        memory_bytes: The peak bytes a second of its memory.
        link_bytes: The bytes a second that it sends to the others of its node.
        groups_products: Whether torch runs all of a layer's experts in one kernel on it.
    """

    memory_gib: float
    tflops: float
    memory_bytes: float
    link_bytes: float
    has_bf16: bool = True
    groups_products: bool = False


GPUS = {
    "b200": Gpu(179, 2250, 8000e9, _NVLINK_5, groups_products=True),
    "gh200": Gpu(94, 989, 4000e9, _NVLINK_4, groups_products=True),
    "h200": Gpu(139, 989, 4800e9, _NVLINK_4, groups_products=True),
    "h200-nvl": Gpu(139, 835, 4800e9, _PCIE_5, groups_products=True),
    "h100": Gpu(79, 989, 3350e9, _NVLINK_4, groups_products=True),
    "h100-nvl": Gpu(93, 835, 3900e9, _PCIE_5, groups_products=True),
    "h100-pcie": Gpu(79, 756, 2000e9, _PCIE_5, groups_products=True),
    "a100": Gpu(79, 312, 2039e9, _NVLINK_3),
    "a100-40gb": Gpu(39, 312, 1555e9, _NVLINK_3),
    "a100-pcie": Gpu(79, 312, 1935e9, _PCIE_4),
    "a100-pcie-40gb": Gpu(39, 312, 1555e9, _PCIE_4),
    "l40s": Gpu(44, 362, 864e9, _PCIE_4),
    "l40": Gpu(44, 181, 864e9, _PCIE_4),
    "l4": Gpu(22, 121, 300e9, _PCIE_4),
    "a40": Gpu(44, 150, 696e9, _PCIE_4),
    "a10": Gpu(22, 125, 600e9, _PCIE_4),
    "a10g": Gpu(22, 70, 600e9, _PCIE_4),
    "rtx-a6000": Gpu(47, 155, 768e9, _PCIE_4),
    "rtx-6000-ada": Gpu(47, 364, 960e9, _PCIE_4),
    "rtx-5090": Gpu(31, 210, 1792e9, _PCIE_5),
    "rtx-4090": Gpu(23, 165, 1008e9, _PCIE_4),
    "rtx-4080": Gpu(15, 97, 717e9, _PCIE_4),
    "rtx-3090": Gpu(23, 71, 936e9, _PCIE_4),
    "v100": Gpu(31, 125, 900e9, _NVLINK_2, has_bf16=False),
    "v100-16gb": Gpu(15, 125, 900e9, _NVLINK_2, has_bf16=False),
    "t4": Gpu(14.5, 65, 320e9, _PCIE_3, has_bf16=False),
}


def usual_network_gbps(gpu: Gpu, gpus_in_a_node: int) -> float:
    """Return the rate between such nodes as they are usually sold. With NVLink, each GPU has an adapter of its own."""
    for_a_gpu = {_NVLINK_5: 400, _NVLINK_4: 400, _NVLINK_3: 200}.get(gpu.link_bytes)
    return for_a_gpu * gpus_in_a_node if for_a_gpu else 100


def gpu_named(device_name: str) -> Gpu | None:
    """Find a GPU by what the driver calls it, such as "NVIDIA A100-SXM4-40GB"."""
    words = set(re.split(r"[ -]", device_name.lower()))
    fitting = [name for name in GPUS if words.issuperset(name.split("-"))]
    if fitting:
        return GPUS[max(fitting, key=len)]
    return None
