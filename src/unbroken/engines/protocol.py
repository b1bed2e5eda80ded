"""What training asks of an engine."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist

from unbroken.config.schema import EngineConfig, OptimizerConfig
from unbroken.distributed import World
from unbroken.models.parallel import Parallel
from unbroken.models.parallel.mesh import Mesh
from unbroken.models.scorer import Scorer, Scores
from unbroken.shards import Shard

if TYPE_CHECKING:
    from unbroken.engines.ordered import OrderedGradients

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Setup:
    """What an engine is built from, besides the scorer. `dtype` is what it computes in; master weights are fp32.

    `unused` names the parameters that never get a gradient, and so must not decay. A key of `config` that is still
    `auto` counts as the value that needs the least memory. With `same_bits`, no result may depend on the layout.
    """

    config: EngineConfig
    optimizer: OptimizerConfig
    dtype: torch.dtype
    batch_size: int
    world: World
    unused: frozenset[str] = frozenset()
    same_bits: bool = False

    @property
    def mesh(self) -> Mesh:
        return Mesh.of(self.config, self.world.size, self.world.rank)

    @property
    def replicates_frozen(self) -> bool:
        return self.config.name == "fsdp" and self.config.replicate_frozen is True

    @cached_property
    def parallel(self) -> Parallel:
        """The groups that a scorer divides its work among. Every rank must first ask at the same place."""
        return self.mesh.parallel()


class Frozen(Protocol):
    """A scorer spread over the ranks. It starts without weights: fill its shards before the first call."""

    scorer: Scorer
    replica: int
    replicas: int
    """How many ranks hold the same shards as this one, and which of them this one is."""
    replica_group: dist.ProcessGroup | None
    """Those ranks, or None if they are all the ranks."""

    def __call__(self, *args: Any, **kwargs: Any) -> Scores:
        """Call the scorer. Every rank must make the same number of calls."""
        ...

    def frozen_shards(self) -> list[Shard]:
        """This rank's ranges of the parameters that do not train."""
        ...


class Engine(Frozen, Protocol):
    """A scorer and its optimizer. After filling the shards, call `loaded` before anything else."""

    ordered: "OrderedGradients | None"
    """In a run with the same bits on any ranks, its `backward` takes the place of the engine's."""

    def shards(self) -> list[Shard]:
        """This rank's ranges of what trains, in fp32: each parameter's weight and its optimizer state."""
        ...

    def loaded(self, applied_steps: int) -> None:
        """The shards have been overwritten: bring working copies up to date and set the optimizer's step count."""
        ...

    def begin(self, last: bool) -> None:
        """A micro-batch's forward follows; `last` says whether it is the step's last."""
        ...

    def backward(self, loss: torch.Tensor, loss_scale: float) -> None:
        """Add this loss's gradient to the step's, which is the sum over all micro-batches of all ranks."""
        ...

    def step(self, lr: float, loss_scale: float, norm_limit: float) -> float:
        """Clip, update and clear the gradient, and return its norm before clipping.

        If the norm is not finite, or is above `norm_limit`, nothing but the gradient changes.
        """
        ...

    def close(self) -> None:
        """Undo whatever would outlive the engine, so that another can take its place."""
        ...
