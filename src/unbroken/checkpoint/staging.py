"""The host memory that a background save writes from."""

import threading
import weakref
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
                buffer = torch.zeros(sum(self._sizes), dtype=torch.float32)
                self._buffer = self._pinned(buffer) if self._gpu else buffer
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

    def _pinned(self, buffer: torch.Tensor) -> torch.Tensor:
        """In place. torch's own pinned memory comes in powers of two, so it could take twice as much."""
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
        return buffer
