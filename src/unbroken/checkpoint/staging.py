"""The host memory that a background save writes from."""

import threading
from contextlib import nullcontext
from dataclasses import replace

import torch

from unbroken.shards import Shard


class Staging:
    """Allocated once and reused. Pinned if the shards are on a GPU, for copies at full speed."""

    def __init__(self, shards: list[Shard]) -> None:
        self._sizes = [shard.values.numel() for shard in shards]
        self._gpu = next((shard.values.device for shard in shards if shard.values.is_cuda), None)
        self._buffer: torch.Tensor | None = None
        self._lock = threading.Lock()

    def reserve(self) -> torch.Tensor:
        """Getting fresh pages takes many times longer than the copy, so call this ahead of time, on another thread."""
        with self._lock, torch.cuda.device(self._gpu) if self._gpu else nullcontext():
            if self._buffer is None:
                self._buffer = torch.zeros(sum(self._sizes), dtype=torch.float32, pin_memory=self._gpu is not None)
            return self._buffer

    def copy(self, shards: list[Shard]) -> list[Shard]:
        """The same shards, safe from the steps that follow."""
        copies = self.reserve().split(self._sizes) if shards else []
        staged = [
            replace(s, values=copy.copy_(s.values, non_blocking=True)) for s, copy in zip(shards, copies, strict=True)
        ]
        if self._gpu:
            torch.cuda.current_stream(self._gpu).synchronize()
        return staged
