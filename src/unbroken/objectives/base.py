"""What an objective is. It states sums; the training step divides each by a count over the whole global batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from transformers import PreTrainedTokenizerBase

from unbroken.data.batches import MicroBatch
from unbroken.data.example import Example, Kind
from unbroken.data.pack import Pack, Sequence
from unbroken.models.scorer import Scores

MAIN = "main"


class Sum(NamedTuple):
    """A micro-batch's part of a mean: a total, and the name of the count that it is to be divided by."""

    value: torch.Tensor
    per: str


class Terms(NamedTuple):
    """The loss is the sum of its parts' means. Each figure's mean is reported under its name."""

    loss: list[Sum]
    figures: dict[str, Sum]


class Policy(Protocol):
    def __call__(self, pack: Pack, summed: bool = False, details: bool = False) -> Scores: ...


@dataclass(frozen=True)
class Context:
    """What an objective scores with.

    Attributes:
        policy: The model being trained. Call it once for each micro-batch, whatever the micro-batch holds.
    """

    policy: Policy


@dataclass
class Objective(ABC):
    """Attributes:
    config: The `objective` section of the run's config.
    attend_across_documents: Whether a window of plain text is one sequence.
    """

    kind: ClassVar[Kind]

    config: Any
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    seed: int
    attend_across_documents: bool = False

    @abstractmethod
    def views(self, example: Example, previous: Callable[[], Example]) -> dict[str, list[Sequence]]:
        """The sequences to score for one example. Each name becomes one of `MicroBatch.packs`; MAIN is required."""

    def counts(self, batch: MicroBatch) -> dict[str, int]:
        """Denominators other than "examples", "targets" and "tokens", which are always counted."""
        return {}

    @abstractmethod
    def terms(self, batch: MicroBatch, context: Context) -> Terms:
        """One micro-batch's sums. Every micro-batch must give the same names."""

    def derived(self, figures: dict[str, float], training: bool) -> dict[str, float]:
        """Figures that follow from the means."""
        return {}
