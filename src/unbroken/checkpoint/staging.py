"""The host memory that a save writes from."""

import logging
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from unbroken.shards import Shard

log = logging.getLogger(__name__)


class Staging:
    """A host buffer that is given or allocated once. For shards on a GPU it is pinned, to copy at full speed."""

    def __init__(self, shards: list[Shard], given: torch.Tensor | None = None) -> None:
        self._given = given
        self.gpu = next((shard.values.device for shard in shards if shard.values.is_cuda), None)
        self._sizes = [shard.values.numel() for shard in shards]
        self._buffer: Future[torch.Tensor] | None = None

    def reserve(self) -> Future[torch.Tensor]:
        """Start allocating. Getting fresh pages takes many times longer than the copy, so call this ahead of time."""
        if self._buffer is None:
            # A thread of its own, because CUDA would raise a failed pinning again at that thread's next kernel.
            thread = ThreadPoolExecutor(1, thread_name_prefix="staging")
            self._buffer = thread.submit(self._allocate)
            thread.shutdown(wait=False)
        return self._buffer

    def copy(self, shards: list[Shard]) -> list[Shard]:
        """The same shards on the host, safe from the steps that follow."""
        copies = self.reserve().result().split(self._sizes) if shards else []
        staged = [
            replace(s, values=copy.copy_(s.values, non_blocking=True)) for s, copy in zip(shards, copies, strict=True)
        ]
        if self.gpu:
            torch.cuda.current_stream(self.gpu).synchronize()
        return staged

    def copy_past_the_queue(self, shards: list[Shard]) -> list[Shard]:
        """Do as `copy`, on a stream of its own, since a collective that will never end may block the usual one."""
        if not self.gpu:
            return self.copy(shards)
        with torch.cuda.device(self.gpu), torch.cuda.stream(torch.cuda.Stream(self.gpu)):
            return self.copy(shards)

    def _allocate(self) -> torch.Tensor:
        buffer = torch.zeros(sum(self._sizes), dtype=torch.float32) if self._given is None else self._given
        if self.gpu:
            with torch.cuda.device(self.gpu):
                self._pin(buffer)
        return buffer

    def _pin(self, buffer: torch.Tensor) -> None:
        """Pin the buffer in place. torch's own pinned memory comes in powers of two, so it could take twice as much."""
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
            log.warning("Saves will stall for longer, because pinning host memory failed with CUDA error %d.", code)
            return
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
