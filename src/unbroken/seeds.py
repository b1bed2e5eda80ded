"""Randomness is derived, never stored: every random choice is seeded by what it is for."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed from the run's seed and a purpose such as ("dropout", step, rank, micro_batch)."""
    text = "/".join(str(part) for part in (seed, *purpose))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def uniforms(seed: int, count: int) -> NDArray[np.float64]:
    """Draw numbers in [0, 1) from SplitMix64. Unlike a library's stream, they cannot change with an upgrade."""
    states = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    return (mix(states) >> np.uint64(11)) / 2.0**53


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's finaliser, in which every input bit reaches every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
