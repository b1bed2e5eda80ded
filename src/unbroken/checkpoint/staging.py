"""The host memory that a background save writes from."""

from dataclasses import replace

import torch

from unbroken.shards import Shard


class Staging:
    """Allocated at the first save and then reused. Pinned if the shards are on a GPU, for copies at full speed."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)

    def copy(self, shards: list[Shard]) -> list[Shard]:
        """The same shards, safe from the steps that follow."""
        sizes = [shard.values.numel() for shard in shards]
        on_gpu = any(shard.values.is_cuda for shard in shards)
        if len(self._buffer) != sum(sizes):
            self._buffer = torch.empty(sum(sizes), dtype=torch.float32, pin_memory=on_gpu)
        copies = self._buffer.split(sizes) if sizes else []
        staged = [
            replace(s, values=copy.copy_(s.values, non_blocking=True)) for s, copy in zip(shards, copies, strict=True)
        ]
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return staged
