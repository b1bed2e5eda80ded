"""Tells a step whose loss or gradient stands out from those just before it."""

import heapq
import math
import shlex
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from unbroken.tracking.journal import Line

STEPS_REMEMBERED = 30
_FEWEST_STEPS = 8
# A loss must rise by this many usual changes from step to step, and by this share. A norm must rise by this factor.
_CHANGES = 6
_LEAST_RISE = 0.1
_NORM_FACTOR = 5
# The steps after a spike are often high because of it.
_AFTERMATH = 5


class Spike(NamedTuple):
    """A step, what is odd about it, and how far it stands out, where 1 is barely."""

    step: int
    finding: str
    size: float


class Spikes:
    def __init__(self, earlier: Iterable[Line] = ()) -> None:
        self._losses: deque[float] = deque(maxlen=STEPS_REMEMBERED)
        self._norms: deque[float] = deque(maxlen=STEPS_REMEMBERED)
        self._quiet_until = 0
        for line in earlier:
            self.see(line)

    def see(self, line: Mapping[str, float | None]) -> Spike | None:
        """Take in a step's metrics. A skipped step is a spike, unless it may only have been fp16 finding its scale."""
        step = int(line["step"] or 0)
        loss = line.get("loss")
        norm = line.get("grad_norm")
        if line.get("skipped"):
            is_an_overflow = "loss_scale" in line and loss is not None and math.isfinite(loss)
            return None if is_an_overflow else Spike(step, "it was skipped for its gradient", math.inf)
        if loss is None or norm is None:
            return None
        spike = self._judge(step, loss, norm) if len(self._losses) >= _FEWEST_STEPS else None
        self._losses.append(loss)
        self._norms.append(norm)
        if spike is None or step <= self._quiet_until:
            return None
        self._quiet_until = step + _AFTERMATH
        return spike

    def _judge(self, step: int, loss: float, norm: float) -> Spike | None:
        usual = median(list(self._losses)[-_FEWEST_STEPS:])
        # Deviations from the median would take a falling loss for noise.
        noise = median(abs(after - before) for before, after in pairwise(self._losses))
        margin = max(_CHANGES * noise, _LEAST_RISE * abs(usual))
        if loss - usual > margin > 0:
            return Spike(step, f"its loss is {loss:.3g}, after about {usual:.3g}", (loss - usual) / margin)
        usual = median(self._norms)
        if norm > _NORM_FACTOR * usual > 0:
            return Spike(step, f"its gradient norm is {norm:.3g}, after about {usual:.3g}", norm / usual / _NORM_FACTOR)
        return None


def batch_command(run: str, step: int) -> str:
    return f"unbroken batch {shlex.quote(run)} --step {step} --score"


def largest_spikes(lines: Iterable[Line], count: int) -> list[Spike]:
    """Return a run's largest spikes, in the order of their steps."""
    spikes = filter(None, map(Spikes().see, lines))
    return sorted(heapq.nlargest(count, spikes, key=lambda spike: spike.size))
