"""What the common GPUs have, by their makers' data sheets."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    """One kind of GPU.

    `memory_gib` is what a process can use, and `tflops` the peak for dense half-precision matrix products.
    """

    memory_gib: float
    tflops: float
    has_bf16: bool = True


GPUS = {
    "b200": Gpu(179, 2250),
    "gh200": Gpu(94, 989),
    "h200": Gpu(139, 989),
    "h200-nvl": Gpu(139, 835),
    "h100": Gpu(79, 989),
    "h100-nvl": Gpu(93, 835),
    "h100-pcie": Gpu(79, 756),
    "a100": Gpu(79, 312),
    "a100-40gb": Gpu(39, 312),
    "l40s": Gpu(44, 362),
    "l40": Gpu(44, 181),
    "l4": Gpu(22, 121),
    "a40": Gpu(44, 150),
    "a10": Gpu(22, 125),
    "a10g": Gpu(22, 70),
    "rtx-a6000": Gpu(47, 155),
    "rtx-6000-ada": Gpu(47, 364),
    "rtx-5090": Gpu(31, 210),
    "rtx-4090": Gpu(23, 165),
    "rtx-4080": Gpu(15, 97),
    "rtx-3090": Gpu(23, 71),
    "v100": Gpu(31, 125, has_bf16=False),
    "v100-16gb": Gpu(15, 125, has_bf16=False),
    "t4": Gpu(14.5, 65, has_bf16=False),
}


def gpu_named(device_name: str) -> Gpu | None:
    """Find a GPU by what the driver calls it, such as "NVIDIA A100-SXM4-40GB"."""
    words = set(re.split(r"[ -]", device_name.lower()))
    fitting = [name for name in GPUS if words.issuperset(name.split("-"))]
    if fitting:
        return GPUS[max(fitting, key=len)]
    return None
