"""One global batch through the objective: with gradients for a step, without for an evaluation."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch

from unbroken import exact
from unbroken.data.load.batches import Batches, MicroBatch, prefetched
from unbroken.data.load.pack import Pack
from unbroken.distributed import World
from unbroken.engines import Engine, Frozen
from unbroken.errors import UserError
from unbroken.models.fast.divergence import Distribution, Divergence
from unbroken.models.scorer import Scores
from unbroken.objectives import MAIN, Context, Objective, Sum, Terms
from unbroken.seeds import derive_seed
from unbroken.shards import WEIGHT
from unbroken.tracking.metrics import DIGEST
from unbroken.training.accumulator import Counts, MetricAccumulator, count, means, reported
from unbroken.training.balancing import Balancing
from unbroken.training.evaluation_state import EvaluationTotals, SetTotals
from unbroken.training.recheck import Evidence, Mismatch, digest_of
from unbroken.training.reference import FrozenCopy, Reference, StoredScores
from unbroken.training.schedule import spans

# A limit that every gradient's norm exceeds.
_NO_UPDATE = -1.0
_WEIGHTS = "weights/checksum"


class _Loaded(NamedTuple):
    """A micro-batch on the device, with the reference's scores for it by view.

    `origin` is what seeds its dropout: the rank and its place there, or a number that no layout changes.
    """

    batch: MicroBatch
    reference: Callable[[str], torch.Tensor]
    origin: tuple[int, int]


@dataclass
class _GlobalBatch:
    """One rank's micro-batches, and what those of all ranks share.

    Attributes:
        number: The step, or in an evaluation the position.
        prepass: The means that the objective's prepass has found.
    """

    number: int
    micro_batches: list[_Loaded]
    counts: Counts
    prepass: dict[str, float] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)


@dataclass(frozen=True)
class Evaluator:
    """Runs batches through the objective without gradients.

    `beat` is called as work gets done, and `count` with each pack and whether a backward pass follows.
    """

    engine: Frozen
    objective: Objective
    reference: Reference
    world: World
    beat: Callable[[], None] = lambda: None
    count: Callable[[Pack, bool], None] = lambda *_: None

    def evaluate(
        self,
        sets: dict[str, Batches],
        batch_size: int,
        interrupted: Callable[[], bool],
        totals: EvaluationTotals | None = None,
    ) -> dict[str, float] | None:
        """The objective's means over each set, after that set's name; or None if a notice came first.

        It goes on from `totals`, and leaves in them what it has done.
        """
        if totals is None:
            totals = {}
        metrics: dict[str, float] = {}
        for prefix, batches in sets.items():
            so_far = totals.setdefault(prefix, SetTotals())
            self._add_up(batches, batch_size, len(batches.corpus), interrupted, so_far)
            if so_far.position < len(batches.corpus):
                return None
            metrics |= self._named(prefix, means(so_far.sums, so_far.counts))
        return metrics

    def metric_names(self, sets: dict[str, Batches], batch_size: int) -> list[str]:
        """Find from one batch all the names that an evaluation can give."""
        batches = next(iter(sets.values()))
        totals = SetTotals()
        self._add_up(batches, batch_size, min(batch_size, len(batches.corpus)), lambda: False, totals)
        metrics = means(totals.sums, {name: max(1.0, count) for name, count in totals.counts.items()})
        return [name for prefix in sets for name in self._named(prefix, metrics)]

    def loss_of(self, on_host: list[MicroBatch]) -> float:
        """Return the objective's loss on one batch, of which this is the rank's share."""
        return means(*self._sums_and_counts(on_host, 0))["loss"]

    def _named(self, prefix: str, metrics: dict[str, float]) -> dict[str, float]:
        metrics = metrics | self.objective.derived(metrics, training=False)
        return {f"{prefix}_{name}": value for name, value in reported(metrics).items()}

    def _add_up(
        self, batches: Batches, batch_size: int, stop: int, interrupted: Callable[[], bool], totals: SetTotals
    ) -> None:
        """Add the batches up to position `stop` to `totals`, or as many as come before a notice."""
        remaining = spans(totals.position, stop, batch_size, batches.skips)
        for end, on_host in prefetched(lambda span: (span[1], batches.at(*span)), remaining):
            if self.world.any(notice=interrupted()):
                return
            sums, counts = self._sums_and_counts(on_host, totals.position)
            _add_to(totals.sums, sums)
            _add_to(totals.counts, counts)
            totals.position = end

    @torch.no_grad()
    def _sums_and_counts(self, on_host: list[MicroBatch], position: int) -> tuple[dict[str, float], dict[str, float]]:
        self.engine.scorer.eval()
        whole = self._begin(on_host, position)
        accumulator = MetricAccumulator()
        for each in whole.micro_batches:
            self._seed("evaluation", position, *each.origin)
            accumulator.add(each.batch, self.objective.terms(each.batch, self._context(each, whole.prepass)))
        return accumulator.over_ranks(self.world), whole.counts()

    def _begin(self, on_host: list[MicroBatch], number: int) -> _GlobalBatch:
        """Put the micro-batches on the device, and find the denominators and the means of the objective's prepass."""
        counts = count(self.objective, on_host, self.world)
        whole = _GlobalBatch(number, [self._loaded(batch, place) for place, batch in enumerate(on_host)], counts)
        accumulator = MetricAccumulator()
        for each in whole.micro_batches:
            accumulator.add(each.batch, self._prepass(each, whole))
        if sums := accumulator.over_ranks(self.world):
            whole.prepass = means(sums, counts())
        return whole

    def _loaded(self, on_host: MicroBatch, place: int) -> _Loaded:
        batch = on_host.to(self.world.device)
        origin = (self.world.rank, place) if batch.number is None else (0, batch.number)
        return _Loaded(batch, cache(partial(self._reference_scores, batch)), origin)

    @torch.no_grad()
    def _prepass(self, each: _Loaded, whole: _GlobalBatch) -> Terms:
        self._seed("prepass", whole.number, *each.origin)
        terms = Terms([], self.objective.prepass(each.batch, self._context(each, {})))
        whole.evidence.note(each.batch, *_values_of(terms))
        return terms

    def _reference_scores(self, batch: MicroBatch, view: str) -> torch.Tensor:
        if batch.is_counted and not isinstance(self.reference, StoredScores):
            self.count(batch.packs[view], False)
        return self.reference(batch, view)

    def _context(self, each: _Loaded, prepass: dict[str, float], scored: list[Scores] | None = None) -> Context:
        """What the policy returns is also added to `scored`."""

        def policy(
            pack: Pack, summed: bool = False, details: bool = False, divergence: Divergence | None = None
        ) -> Scores:
            scores = self.engine(pack, summed, details, divergence)
            self.beat()
            if each.batch.is_counted:
                self.count(pack, torch.is_grad_enabled())
            if scored is not None:
                scored.append(scores)
            return scores

        return Context(policy, each.reference, prepass, self._teacher)

    def _teacher(self, pack: Pack) -> Distribution:
        if not (self.objective.uses_teacher and isinstance(self.reference, FrozenCopy)):
            raise UserError("objective.name: this objective asks for a teacher, so it must set uses_teacher = True.")
        distribution = self.reference.distribution(pack)
        self.beat()
        return distribution

    def _seed(self, *purpose: str | int) -> None:
        seed = derive_seed(self.objective.job.seed, *purpose)
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class StepResult:
    """A step as one rank knows it, before the ranks have added up their `readings`.

    In a run with the same bits on any ranks, `checksum` is of this rank's part of the new weights.
    """

    accumulator: MetricAccumulator
    counts: dict[str, float]
    grad_norm: float
    lr: float
    checksum: torch.Tensor | None = None

    def readings(self) -> dict[str, float]:
        """Return this rank's entries for `World.table`."""
        if self.checksum is None:
            return self.accumulator.local()
        return self.accumulator.local() | {_WEIGHTS: self.checksum.item()}

    def metrics(self, table: Mapping[str, list[float]]) -> dict[str, float]:
        """Return the step's metrics, without those that the objective derives."""
        metrics = means(self.accumulator.totals(table), self.counts)
        metrics |= {"grad_norm": self.grad_norm, "lr": self.lr}
        metrics |= {name: int(self.counts[name]) for name in ("tokens", "examples")}
        if self.checksum is not None:
            metrics[DIGEST] = digest_of([exact.combined(table[_WEIGHTS]), *metrics.values()])
        return metrics


@dataclass(frozen=True)
class TrainStep(Evaluator):
    """Takes steps. It sets `updating` once every rank has been through its last backward, and so will update too.

    `batches` gives it a micro-batch again, if two ranks have disagreed on one.
    """

    engine: Engine
    batches: Batches | None = None
    updating: threading.Event = field(default_factory=threading.Event)
    holding_update: AbstractContextManager[object] = field(default_factory=threading.Lock)
    balances_the_batch: bool = True
    before_update: Callable[[], None] = lambda: None

    def step(
        self, micro_batches: list[MicroBatch], step: int, lr: float, loss_scale: float, norm_limit: float
    ) -> StepResult:
        """Take optimizer step number `step`, or raise `Mismatch` on every rank and leave the weights as they are."""
        self._set_training_mode()
        whole = self._begin(micro_batches, step)
        balancing = Balancing(self.engine, self.world, self.balances_the_batch)
        # The first micro-batch's own forward comes in time, but which one is first depends on the layout.
        for each in whole.micro_batches[0 if self.engine.ordered else 1 :]:
            self._look_ahead(each, whole, balancing)
        accumulator = MetricAccumulator()
        for each in whole.micro_batches:
            self.engine.begin(each is whole.micro_batches[-1])
            accumulator.add(each.batch, self._forward_and_backward(each, whole, balancing, loss_scale))
        loads = balancing.load_metrics()
        for each in whole.micro_batches:  # as means over examples, so that the sum over ranks leaves them as they are
            weighted = {name: Sum(load * len(each.batch.examples), "examples") for name, load in loads.items()}
            accumulator.add(each.batch, Terms([], weighted))

        self.before_update()
        # Under NCCL a backward returns once it is queued, so only this shows that no other rank has failed in its own.
        # The GPU is still working through that queue meanwhile.
        if self.world.any(has_checks=bool(whole.evidence)):
            self._compare(whole, balancing, loss_scale)
        with self.holding_update:
            self.updating.set()
        if not whole.counts()["examples"]:  # all were excluded, and momentum and decay must not move the weights either
            norm_limit = _NO_UPDATE
        grad_norm = self.engine.step(lr, loss_scale, norm_limit)
        return StepResult(accumulator, whole.counts(), grad_norm, lr, self._checksum_of_weights())

    def probe(self, batch: MicroBatch) -> tuple[float, float]:
        """Return the mean negative log-probability of a batch's targets and its gradient's norm, and change nothing."""
        self._set_training_mode()  # as in a step, or blocks would compile again
        self._seed("dropout", 0, self.world.rank, 0)
        self.engine.begin(True)
        pack = batch.to(self.world.device).packs[MAIN]
        loss = -self.engine(pack, True, False).values.sum() / max(1, len(pack.labels))
        if self.engine.ordered:
            self.engine.ordered.backward(loss, adds=self.world.is_rank_zero)
        else:
            self.engine.backward(loss / self.world.size, 1.0)
        norm = self.engine.step(0.0, 1.0, _NO_UPDATE)
        return self.world.sum({"loss": loss.item()})["loss"] / self.world.size, norm

    def _set_training_mode(self) -> None:
        self.engine.scorer.train(self.objective.trains_with_dropout())

    def _look_ahead(self, each: _Loaded, whole: _GlobalBatch, balancing: Balancing) -> None:
        if balancing.looks_ahead:
            self._seed("dropout", whole.number, *each.origin)
            whole.evidence.note(each.batch, balancing.look_ahead(each.batch))
            self.beat()

    def _forward_and_backward(self, each: _Loaded, whole: _GlobalBatch, balancing: Balancing, scale: float) -> Terms:
        batch = each.batch
        self._seed("dropout", whole.number, *each.origin)
        scored: list[Scores] = []
        terms = self.objective.terms(batch, self._context(each, whole.prepass, scored))
        counts = whole.counts()
        router = balancing.add(batch, scored[-1].router_loss, counts["tokens"])
        loss = torch.stack([value / max(1.0, counts[per]) for value, per in (*terms.loss, *router)]).sum()
        if self.engine.ordered:
            checksum = self.engine.ordered.backward(loss * scale, adds=not batch.filler, is_checked=batch.is_checked)
            whole.evidence.note(batch, checksum, *_values_of(terms))
        else:
            self.engine.backward(loss * 0 if batch.filler else loss, scale)
        self.beat()
        if router:
            return Terms(terms.loss, terms.metrics | {"router_loss": router[0]})
        return terms

    def _compare(self, whole: _GlobalBatch, balancing: Balancing, loss_scale: float) -> None:
        """If two ranks have different results for a micro-batch, have all ranks compute it, and raise `Mismatch`."""
        dispute = whole.evidence.dispute(self.world)
        if dispute is None:
            return
        assert self.batches is not None
        again = self._loaded(self.batches.on_every_rank(dispute.draws, dispute.number), 0)
        whole.evidence = Evidence()
        self._prepass(again, whole)
        self._look_ahead(again, whole, balancing)
        self.engine.begin(True)
        self._forward_and_backward(again, whole, balancing, loss_scale)
        raise Mismatch.decided([*dispute.results, *whole.evidence.results_for(dispute.number, self.world)])

    def _checksum_of_weights(self) -> torch.Tensor | None:
        """Each replica takes its own part of the ranges that it shares with the others."""
        engine = self.engine
        if not engine.ordered:
            return None
        weights = [shard.values for shard in engine.shards() if shard.kind == WEIGHT]
        return exact.checksum(
            (each.tensor_split(engine.replicas)[engine.replica] for each in weights), self.world.device
        )


def _values_of(terms: Terms) -> list[torch.Tensor]:
    return [part.value for part in (*terms.loss, *terms.metrics.values())]


def _add_to(totals: dict[str, float], more: Mapping[str, float]) -> None:
    for name, value in more.items():
        totals[name] = totals.get(name, 0.0) + value
