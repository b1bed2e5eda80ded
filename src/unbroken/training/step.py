"""One global batch through the objective: with gradients for a step, without for evaluation."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch

from unbroken.data.batches import Batches, MicroBatch, prefetched
from unbroken.data.pack import Pack
from unbroken.distributed import World
from unbroken.engines import Engine, Frozen
from unbroken.models.scorer import Scores
from unbroken.objectives import MAIN, Context, Objective, Sum, Terms
from unbroken.seeds import derive_seed
from unbroken.training.precompute import StoredScores
from unbroken.training.reference import Reference
from unbroken.training.schedule import spans
from unbroken.training.tally import Counts, Tally, count

_Scored = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Evaluator:
    """Runs batches through the objective without gradients.

    `beat` is called as work gets done, and `count` with each pack and whether a backward pass follows.
    """

    engine: Frozen
    objective: Objective
    reference: Reference
    world: World
    beat: Callable[[], None]
    count: Callable[[Pack, bool], None]

    def evaluate(
        self, sets: dict[str, Batches], batch_size: int, interrupted: Callable[[], bool]
    ) -> dict[str, float] | None:
        """The objective's means over each set, after that set's name; or None if a notice came first."""
        metrics: dict[str, float] = {}
        for prefix, batches in sets.items():
            if (means := self._means(batches, batch_size, interrupted)) is None:
                return None
            metrics |= {f"{prefix}_{name}": value for name, value in means.items()}
        return metrics

    @torch.no_grad()
    def _means(self, batches: Batches, batch_size: int, interrupted: Callable[[], bool]) -> dict[str, float] | None:
        self.engine.scorer.eval()
        totals: Counter[str] = Counter()
        tally = Tally()
        for on_host in prefetched(
            lambda span: batches.at(*span), spans(0, len(batches.corpus), batch_size, batches.skips)
        ):
            if self.world.any(notice=interrupted()):
                return None
            prepared, counts, prepass = self._begin(on_host)
            totals.update(counts())
            for batch, reference in prepared:
                tally.add(batch, self.objective.terms(batch, self._context(batch, reference, prepass, [])))
        metrics = tally.means(self.world.sum(tally.local()), totals)
        return metrics | self.objective.derived(metrics, training=False)

    @torch.no_grad()
    def _begin(self, on_host: list[MicroBatch]) -> tuple[list[tuple[MicroBatch, _Scored]], Counts, dict[str, float]]:
        """The micro-batches on the device with their references, the denominators, and the objective's prepass."""
        counts = count(self.objective, on_host, self.world)
        tally = Tally()
        micro_batches = [batch.to(self.world.device) for batch in on_host]
        prepared: list[tuple[MicroBatch, _Scored]] = [(b, cache(partial(self._scored, b))) for b in micro_batches]
        for batch, reference in prepared:
            tally.add(batch, Terms([], self.objective.prepass(batch, self._context(batch, reference, {}, []))))
        sums = self.world.sum(tally.local())
        return prepared, counts, tally.means(sums, counts()) if sums else {}

    def _scored(self, batch: MicroBatch, view: str) -> torch.Tensor:
        if not batch.filler and not isinstance(self.reference, StoredScores):
            self.count(batch.packs[view], False)
        return self.reference(batch, view)

    def _context(
        self, batch: MicroBatch, reference: _Scored, prepass: dict[str, float], balancing: list[Sum]
    ) -> Context:
        """A mixture of experts' balancing loss goes to `balancing`, weighted by this micro-batch's tokens."""

        def policy(pack: Pack, summed: bool = False, details: bool = False) -> Scores:
            scores = self.engine(pack, summed, details)
            self.beat()
            if not batch.filler:
                self.count(pack, torch.is_grad_enabled())
            if scores.router_loss is not None:
                balancing.append(Sum(scores.router_loss * sum(batch.packs[MAIN].lengths), per="tokens"))
            return scores

        return Context(policy, reference, prepass)


@dataclass(frozen=True)
class Taken:
    """A step as one rank knows it, before the ranks have added up their tallies."""

    tally: Tally
    counts: dict[str, float]
    grad_norm: float
    lr: float


@dataclass(frozen=True)
class Stepper(Evaluator):
    engine: Engine

    def step(
        self, micro_batches: list[MicroBatch], step: int, lr: float, loss_scale: float, norm_limit: float
    ) -> Taken:
        """Take optimizer step number `step`."""
        self.engine.scorer.train(not self.objective.uses_reference)  # dropout would blur the comparison
        prepared, counts, prepass = self._begin(micro_batches)
        tally = Tally()
        for number, (batch, reference) in enumerate(prepared):
            self._seed_dropout(step, number)
            self.engine.begin(last=number == len(micro_batches) - 1)
            balancing: list[Sum] = []
            terms = self.objective.terms(batch, self._context(batch, reference, prepass, balancing))
            loss = torch.stack([value / max(1.0, counts()[per]) for value, per in (*terms.loss, *balancing)]).sum()
            self.engine.backward(loss * 0 if batch.filler else loss, loss_scale)
            self.beat()
            tally.add(batch, Terms(terms.loss, terms.metrics | ({"router_loss": balancing[0]} if balancing else {})))
        return Taken(tally, counts(), self.engine.step(lr, loss_scale, norm_limit), lr)

    def metrics(self, taken: Taken, totals: Mapping[str, float]) -> dict[str, float]:
        """The step's metrics, from the sum of every rank's tally."""
        metrics = taken.tally.means(totals, taken.counts)
        metrics |= self.objective.derived(metrics, training=True)
        sizes = {name: int(taken.counts[name]) for name in ("tokens", "examples")}
        return metrics | {"grad_norm": taken.grad_norm, "lr": taken.lr} | sizes

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        seed = derive_seed(self.objective.job.seed, "dropout", step, self.world.rank, micro_batch)
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
