"""The layout of the ranks."""

from dataclasses import dataclass
from typing import Self

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from unbroken.config.schema import EngineConfig
from unbroken.errors import UserError


@dataclass(frozen=True)
class Mesh:
    """The ranks as `replicate` groups of `shard` neighbours. Each group holds the whole model, divided among it."""

    replicate: int
    shard: int
    rank: int

    @classmethod
    def of(cls, config: EngineConfig, ranks: int, rank: int = 0) -> Self:
        shard = ranks
        if config.name == "ddp":
            shard = 1
        elif config.name == "fsdp" and config.shard_size:
            shard = min(config.shard_size, ranks)
        if ranks % shard:
            raise UserError(f"engine.shard_size: {ranks} ranks do not divide into groups of {config.shard_size}.")
        return cls(ranks // shard, shard, rank)

    @property
    def replicate_rank(self) -> int:
        return self.rank // self.shard

    @property
    def shard_rank(self) -> int:
        return self.rank % self.shard

    @property
    def data_parallel(self) -> int:
        """How many shares a global batch is divided into."""
        return self.replicate * self.shard

    @property
    def data_parallel_rank(self) -> int:
        return self.replicate_rank * self.shard + self.shard_rank

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """Form the process groups. Every rank must call this."""
        if self.replicate == 1:
            return init_device_mesh(device_type, (self.shard,), mesh_dim_names=("shard",))
        return init_device_mesh(device_type, (self.replicate, self.shard), mesh_dim_names=("replicate", "shard"))
