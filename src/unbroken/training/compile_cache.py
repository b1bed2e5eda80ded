"""Keeps the compiler's results in the run directory, so that a restart on other nodes does not compile again."""

import hashlib
import logging

import torch

from unbroken.data.fingerprint import fingerprint
from unbroken.distributed import World
from unbroken.errors import ClaimLost, summarise
from unbroken.storage import Location

log = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileCache:
    """Files for each release of torch and kind of device. Each has a SHA-256, and then torch's own cache artifacts.

    Each call of `save` has its own file: of the bytes from a later call, torch loads only what was new in that call.

    The run can do without it, so a file that is damaged or out of reach only costs a compilation.
    """

    def __init__(self, run: Location, world: World) -> None:
        on_gpu = world.device.type == "cuda"
        device = torch.cuda.get_device_name(world.device) if on_gpu else torch.backends.cpu.get_cpu_capability()
        self._folder = run / "compile_cache"
        self._stem = fingerprint(str(torch.__version__), device)
        self._saves = 0
        self._world = world
        self._stored: set[str] = set()

    def load(self) -> None:
        """Put the files' contents into each node's own cache. Every rank must call this."""
        self._world.each(lambda: self._load() if self._world.local_rank == 0 else None)

    def save(self) -> None:
        """Write a file if rank 0 has compiled anything that is not stored."""
        if not self._world.is_leader or not (saved := torch.compiler.save_cache_artifacts()):
            return
        artifacts, listing = saved
        self._saves += 1
        file = self._folder / (f"{self._stem}.bin" if self._saves == 1 else f"{self._stem}-{self._saves}.bin")
        keys = {key for keys in listing.artifacts.values() for key in keys}
        if keys <= self._stored:
            return
        try:
            file.write_bytes(hashlib.sha256(artifacts).digest() + artifacts)
            self._stored = keys
        except (OSError, ClaimLost) as error:
            log.warning("Cannot write %s, so a restart may compile again: %s", file, summarise(error))

    def _load(self) -> None:
        try:
            for file in self._folder.children():
                if file.name.startswith(self._stem):
                    self._unpack(file)
        except OSError as error:
            log.warning("Compiling again, because %s cannot be loaded: %s", self._folder, summarise(error))

    def _unpack(self, file: Location) -> None:
        content = file.read_bytes()
        artifacts = content[_DIGEST_BYTES:]
        if hashlib.sha256(artifacts).digest() != content[:_DIGEST_BYTES]:
            log.warning("Compiling again, because %s does not match its checksum.", file)
        elif listing := torch.compiler.load_cache_artifacts(artifacts):
            self._stored |= {key for keys in listing.artifacts.values() for key in keys}
