"""One global batch through the objective: with gradients for a step, without for evaluation."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from unbroken.data.batches import Batches, MicroBatch, prefetched
from unbroken.data.pack import Pack
from unbroken.distributed import World
from unbroken.engines import Engine
from unbroken.models.scorer import Scores
from unbroken.objectives import MAIN, Context, Objective, Sum, Terms
from unbroken.seeds import derive_seed
from unbroken.training.schedule import spans
from unbroken.training.tally import Tally, count


@dataclass(frozen=True)
class Stepper:
    engine: Engine
    objective: Objective
    world: World
    seed: int

    def step(self, micro_batches: list[MicroBatch], step: int, lr: float, loss_scale: float) -> dict[str, float]:
        """Take optimizer step number `step`, and return its figures."""
        self.engine.scorer.train()
        counts, tally = count(self.objective, micro_batches, self.world), Tally()
        for number, batch in enumerate(micro_batches):
            self._seed_dropout(step, number)
            self.engine.begin(last=number == len(micro_batches) - 1)
            terms, balancing = self._terms(batch)
            loss = torch.stack([value / max(1.0, counts[per]) for value, per in (*terms.loss, *balancing)]).sum()
            self.engine.backward(loss * 0 if batch.filler else loss, loss_scale)
            tally.add(batch, Terms(terms.loss, terms.figures | ({"router_loss": balancing[0]} if balancing else {})))
        grad_norm = self.engine.step(lr, loss_scale)
        figures = tally.means(counts, self.world)
        sizes = {"tokens": int(counts["tokens"]), "examples": int(counts["examples"])}
        return figures | self.objective.derived(figures, training=True) | {"grad_norm": grad_norm, "lr": lr} | sizes

    @torch.no_grad()
    def evaluate(self, batches: Batches, batch_size: int, interrupted: Callable[[], bool]) -> dict[str, float] | None:
        """The objective's means over a whole dataset, or None if a notice came first."""
        self.engine.scorer.eval()
        counts: Counter[str] = Counter()
        tally = Tally()
        for micro_batches in prefetched(lambda span: batches.at(*span), spans(0, len(batches.dataset), batch_size)):
            if self.world.any(notice=interrupted()):
                return None
            counts.update(count(self.objective, micro_batches, self.world))
            for batch in micro_batches:
                tally.add(batch, self._terms(batch)[0])
        figures = tally.means(dict(counts), self.world)
        figures |= self.objective.derived(figures, training=False)
        return {f"eval_{name}": value for name, value in figures.items()}

    def _terms(self, batch: MicroBatch) -> tuple[Terms, list[Sum]]:
        """The objective's terms, and a mixture of experts' balancing loss weighted by this micro-batch's tokens."""
        balancing: list[Sum] = []

        def policy(pack: Pack, summed: bool = False, details: bool = False) -> Scores:
            scores = self.engine(pack, summed, details)
            if scores.router_loss is not None:
                balancing.append(Sum(scores.router_loss * sum(batch.packs[MAIN].lengths), per="tokens"))
            return scores

        on_device = replace(batch, packs={name: pack.to(self.world.device) for name, pack in batch.packs.items()})
        return self.objective.terms(on_device, Context(policy)), balancing

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        seed = derive_seed(self.seed, "dropout", step, self.world.rank, micro_batch)
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
