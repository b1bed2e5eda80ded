"""What the common GPUs have, by their makers' data sheets."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    """`tflops` is the peak for dense half-precision matrix products."""

    memory_gib: float
    tflops: float


GPUS = {
    "b200": Gpu(179, 2250),
    "h200": Gpu(139, 989),
    "h100": Gpu(79, 989),
    "h100-nvl": Gpu(93, 835),
    "h100-pcie": Gpu(79, 756),
    "a100": Gpu(79, 312),
    "a100-40gb": Gpu(39, 312),
    "l40s": Gpu(44, 362),
    "l4": Gpu(22, 121),
}


def gpu_named(device_name: str) -> Gpu | None:
    """From what the driver calls it, such as "NVIDIA A100-SXM4-40GB"."""
    words = set(re.split(r"[ -]", device_name.lower()))
    fitting = [name for name in GPUS if words.issuperset(name.split("-"))]
    return GPUS[max(fitting, key=len)] if fitting else None
