"""Puts a model on the ranks: a skeleton under an engine, then each rank's own ranges of the weights."""

import logging

import torch

from unbroken.checkpoint.read import Checkpoint
from unbroken.config.schema import TrainConfig
from unbroken.engines import Engine, Frozen, Setup, start_engine, start_frozen
from unbroken.models.fast_path import kernel_objection
from unbroken.models.scorer import Scorer
from unbroken.models.skeleton import stored_buffers
from unbroken.models.start import StartingModel
from unbroken.shards import WEIGHT, TensorSource, fill
from unbroken.storage import in_parallel
from unbroken.training import tuning

log = logging.getLogger(__name__)


class Placement:
    def __init__(self, setup: Setup, fast: bool) -> None:
        self._setup, self._fast = setup, fast
        self._use_kernel = fast and self._kernel_works()

    def policy(self, start: StartingModel, config: TrainConfig, tokens: int) -> tuple[Engine, dict[str, int]]:
        """The model to train, still without weights, and its size. `tokens` is the most in one micro-batch."""
        model, setup = start.skeleton(), self._setup
        sizes = {
            "trainable_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "total_parameters": sum(p.numel() for p in model.parameters()),
        }
        scorer = Scorer(model, self._fast, self._use_kernel, config.compile)
        memory = tuning.device_memory(setup.world.device)
        if how := tuning.recomputes(config, model.config.get_text_config(), tokens, setup.dtype.itemsize, memory):
            scorer.checkpoint_activations(selective=how == "selective")
        return start_engine(scorer, setup), sizes

    def restore(self, engine: Engine, start: StartingModel, checkpoint: Checkpoint | None, adam_steps: int) -> None:
        """What trains comes from the checkpoint if there is one; all else always comes from the starting model."""

        def load() -> None:
            starting = start.weights()
            _fill_frozen(engine, starting)
            if checkpoint:
                in_parallel(lambda shard: fill([shard], checkpoint), engine.shards(), not checkpoint.folder.is_local)
            else:
                fill((shard for shard in engine.shards() if shard.kind == WEIGHT), starting)

        self._setup.world.each(load)
        engine.loaded(adam_steps)

    def frozen(self, start: StartingModel, weights: TensorSource | None = None) -> Frozen:
        """A model that only scores, filled from `weights` or its own files, and never from the policy."""
        placed = start_frozen(Scorer(start.skeleton(), self._fast, self._use_kernel), self._setup)
        self._setup.world.each(lambda: _fill_frozen(placed, weights or start.weights()))
        return placed

    def _kernel_works(self) -> bool:
        world, dtype = self._setup.world, self._setup.dtype
        if world.device.type != "cuda" or dtype == torch.float32:
            return False
        reason = kernel_objection(world.device, dtype)
        if failed := world.any(failed=reason is not None):
            log.info("Attention runs example by example, not in one kernel: %s.", reason or "another rank's GPU cannot")
        return not failed


def _fill_frozen(placed: Frozen, source: TensorSource) -> None:
    fill(placed.frozen_shards(), source)
    for name, buffer in stored_buffers(placed.scorer.model).items():
        buffer.copy_(source.read(name, 0, buffer.numel()).view(buffer.shape))
