"""A run's metrics as curves, thinned so that a page stays quick at any number of steps."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from unbroken.tracking.journal import Line
from unbroken.tracking.metrics import DIGEST

MOST_POINTS = 1500
_NOT_CURVES = {"step", "epoch", "position", "examples", "tokens", "tflops", "skipped", "step_seconds", DIGEST}

# Steps and values.
Curve = tuple[NDArray[np.float64], NDArray[np.float64]]


def curves(lines: Iterable[Line]) -> dict[str, Curve]:
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for line in lines:
        step = line["step"]
        for name, value in line.items():
            if value is not None and name not in _NOT_CURVES:
                points[name].extend((step, value))
    return {name: _thinned(*np.array(pairs).reshape(-1, 2).T) for name, pairs in points.items()}


def _thinned(steps: NDArray[np.float64], values: NDArray[np.float64]) -> Curve:
    """Thin a curve to the lowest and the highest point of each stretch, so that no spike is lost."""
    if len(steps) <= MOST_POINTS:
        return steps, values
    width = math.ceil(2 * len(steps) / MOST_POINTS)
    stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    starts = width * np.arange(len(stretches))
    kept = np.unique([0, len(steps) - 1, *(starts + stretches.argmin(1)), *(starts + stretches.argmax(1))])
    return steps[kept], values[kept]
