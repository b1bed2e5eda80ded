"""The batches that a run trains and evaluates on."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from unbroken.config import Config
from unbroken.config.data import EVAL, TRAIN
from unbroken.data.batches import Batches
from unbroken.data.corpus import Corpus
from unbroken.data.deal import Budget
from unbroken.data.mixture import Blend, Mixture
from unbroken.data.order import Order
from unbroken.data.skips import Skips
from unbroken.distributed import World
from unbroken.models.fast_path import rope_depends_on_length
from unbroken.objectives import Objective


@dataclass(frozen=True)
class Feeds:
    config: Config
    corpora: dict[str, Corpus]
    objective: Objective
    model: PreTrainedConfig
    fast: bool
    micro_batch_tokens: int
    world: World

    def training(self, blend: Blend | None, skips: Skips) -> Batches:
        corpus, seed, shuffle = self.corpora[TRAIN], self.config.seed, self.config.data.shuffle
        order = Mixture(corpus.sizes, blend, seed, shuffle) if blend else Order(len(corpus), seed, shuffle)
        return self._batches(corpus, order, True, skips)

    def evaluations(self) -> dict[str, Batches]:
        """By what the names of their figures begin with."""
        return {
            key.replace(EVAL, "eval", 1).replace(".", "_"): self._batches(
                corpus, Order(len(corpus), 0, False), False, Skips()
            )
            for key, corpus in self.corpora.items()
            if key != TRAIN
        }

    def _batches(self, corpus: Corpus, order: Order | Mixture, training: bool, skips: Skips) -> Batches:
        objective, world = self.objective, self.world
        # Under such a rotary embedding, an example's neighbours would change it.
        alone = rope_depends_on_length(self.model, self.config.data.max_length)
        tokens = 1 if alone else self.micro_batch_tokens
        budget = Budget(tokens, padded=not self.fast)
        return Batches(
            corpus, order, objective.views, objective.needs_previous, budget, world.rank, world.size, training, skips
        )
