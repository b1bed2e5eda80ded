"""What an objective is. It states sums; the training step divides each by a count over the whole global batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from transformers import PreTrainedTokenizerBase

from unbroken.data.example import Example, Kind
from unbroken.data.load.batches import MicroBatch
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.pack import Pack, Pooling, Sequence
from unbroken.data.values import Columns
from unbroken.models.fast.divergence import Distribution, Divergence
from unbroken.models.scorer import Scores

MAIN = "main"


class Sum(NamedTuple):
    """A micro-batch's part of a mean: a total, and the name of the count that it is to be divided by."""

    value: torch.Tensor
    per: str


class Terms(NamedTuple):
    """One micro-batch's sums. The loss is the sum of its parts' means, and each metric's mean is reported by name.

    A metric whose name begins with an underscore is only for `Objective.derived`.
    """

    loss: list[Sum]
    metrics: dict[str, Sum]


class Policy(Protocol):
    def __call__(
        self, pack: Pack, summed: bool = False, details: bool = False, divergence: Divergence | None = None
    ) -> Scores: ...


@dataclass(frozen=True)
class Context:
    """What an objective scores one micro-batch with.

    Attributes:
        policy: The model being trained. `terms` calls it exactly once, whatever the micro-batch holds.
        reference: From a view's name to the reference's log-probability of each of its sequences. Asking
            again for the same micro-batch costs nothing.
        prepass: The means that `Objective.prepass` found over the whole global batch.
        teacher: From a pack to the teacher's distribution at its targets, of which the policy takes a `Divergence`.
    """

    policy: Policy
    reference: Callable[[str], torch.Tensor]
    prepass: dict[str, float]
    teacher: Callable[[Pack], Distribution]


@dataclass(frozen=True)
class Job:
    """What an objective may know of the run. `config` is its own section."""

    config: Any
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    seed: int
    max_length: int
    attend_across_documents: bool
    pooling: Pooling | None = None


class Objective(ABC):
    """Subclass this for an objective of your own; docs/objectives.md shows one.

    Attributes:
        kind: The rows that it trains on.
        columns: What else it needs of each row, as a `Number` or a `Class` by name. See `MicroBatch.column`.
        head: The number of outputs of a head on each sequence's pooled state, or the column that it predicts. The
            policy then gives `outputs` for the sequences of `pooled`, and no log-probabilities.
        uses_teacher: Whether it calls `Context.teacher`, which is the model that `objective.teacher` names.
        has_dropout: Whether the policy trains with the dropout that it has.
        uses_reference: Whether it calls `Context.reference`. If so, the policy runs without dropout.
        reference_views: The views that it asks the reference about, if not all.
        needs_previous: Whether `views` is given the example before in the global batch.
    """

    kind: ClassVar[Kind]
    columns: ClassVar[Columns] = {}
    head: ClassVar[int | str | None] = None
    uses_teacher: ClassVar[bool] = False
    has_dropout: ClassVar[bool] = True
    uses_reference: ClassVar[bool] = False
    reference_views: tuple[str, ...] | None = None
    needs_previous: bool = False

    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = job.config

    @classmethod
    def columns_for(cls, config: Any) -> Columns:
        """Override this if the columns depend on the config."""
        return cls.columns

    @classmethod
    def trains_with_dropout(cls) -> bool:
        return cls.has_dropout and not cls.uses_reference  # it would blur the comparison

    def pooled(self, example: Example) -> list[Sequence]:
        """Return an example's sequence for the head, or a pair's two. A decoder computes their beginning once."""
        pooling = self.job.pooling
        assert pooling is not None, "only an objective with a head has pooled sequences"
        if self.kind == "pairs":
            shared, *sides = example.shared_and_sides()
            return [pooling.sequence(side, shared) for side in sides]
        _, *second = example.parts
        return [pooling.sequence(example.tokens, second_segment=second[0].start if second else None)]

    def check(self, corpus: Corpus, key: str) -> None:  # noqa: B027  (optional)
        """Raise `UserError`, or log a warning, about the prepared data of config key `key`."""

    @abstractmethod
    def views(self, example: Example, previous: Example | None) -> dict[str, list[Sequence]]:
        """The sequences to score for one example. Each name becomes one of `MicroBatch.packs`; MAIN is required."""

    def counts(self, batch: MicroBatch) -> dict[str, int]:
        """Return denominators other than "examples", "targets" and "tokens", which are always counted."""
        return {}

    def prepass(self, batch: MicroBatch, context: Context) -> dict[str, Sum]:
        """Return sums to take without gradients over the whole global batch, before any of its terms."""
        return {}

    @abstractmethod
    def terms(self, batch: MicroBatch, context: Context) -> Terms:
        """One micro-batch's sums. Every micro-batch must give the same names."""

    def derived(self, metrics: dict[str, float], training: bool) -> dict[str, float]:
        """Return metrics that follow from the means."""
        return {}
