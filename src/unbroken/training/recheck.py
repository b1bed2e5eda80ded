"""Catches a device that computes wrongly: two ranks that compute the same micro-batch must get the same bits."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from unbroken.data.load.batches import Draw, MicroBatch
from unbroken.distributed import World

# Any reader of JSON holds a number of this size exactly.
_DIGEST_BYTES = 6


def digest_of(numbers: Iterable[float]) -> int:
    text = " ".join(float(number).hex() for number in numbers)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:_DIGEST_BYTES])


class Result(NamedTuple):
    rank: int
    digest: int


class Dispute(NamedTuple):
    """A micro-batch for which two ranks have different `results`."""

    number: int
    draws: list[Draw]
    results: list[Result]


class Evidence:
    """All that a rank has computed from the micro-batches of a step that are checked."""

    def __init__(self) -> None:
        self._tensors: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._draws: dict[int, list[Draw]] = {}

    def __bool__(self) -> bool:
        return bool(self._draws)

    def note(self, batch: MicroBatch, *tensors: torch.Tensor | None) -> None:
        if batch.is_checked and batch.number is not None:
            self._draws[batch.number] = batch.draws
            self._tensors[batch.number] += [each.detach().double().flatten() for each in tensors if each is not None]

    def dispute(self, world: World) -> Dispute | None:
        """Return the first micro-batch that ranks disagree on. Every rank must call this, and gets the same answer."""
        for number, results in sorted(self._results(world).items()):
            if len({result.digest for result in results}) > 1:
                draws = world.all_gather(self._draws.get(number))
                return Dispute(number, draws[results[0].rank] or [], results)
        return None

    def results_for(self, number: int, world: World) -> list[Result]:
        return self._results(world)[number]

    def _results(self, world: World) -> dict[int, list[Result]]:
        own = {number: digest_of(torch.cat(tensors).tolist()) for number, tensors in self._tensors.items()}
        results = defaultdict(list)
        for rank, digests in enumerate(world.all_gather(own)):
            for number, digest in digests.items():
                results[number].append(Result(rank, digest))
        return results


@dataclass
class Mismatch(Exception):
    """These `ranks` have computed wrongly. Unless that `is_decided`, they disagree and any of them may be right."""

    ranks: list[int]
    is_decided: bool

    @classmethod
    def decided(cls, results: list[Result]) -> Self:
        """A wrong result seldom comes twice, unless one device repeats it. So the commonest is taken to be right."""
        (right, most), *others = Counter(result.digest for result in results).most_common()
        if others and others[0][1] == most:
            return cls(sorted({result.rank for result in results}), is_decided=False)
        return cls(sorted({result.rank for result in results if result.digest != right}), is_decided=True)
