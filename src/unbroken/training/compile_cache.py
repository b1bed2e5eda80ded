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
    """One file for each release of torch and kind of device: a SHA-256, and then torch's own cache artifacts.

    The run can do without it, so a file that is damaged or out of reach only costs a compilation.
    """

    def __init__(self, run: Location, world: World) -> None:
        on_gpu = world.device.type == "cuda"
        device = torch.cuda.get_device_name(world.device) if on_gpu else torch.backends.cpu.get_cpu_capability()
        self._file = run / "compile_cache" / f"{fingerprint(str(torch.__version__), device)}.bin"
        self._world = world
        self._stored: set[str] = set()

    def load(self) -> None:
        """Put the file's contents into each node's own cache. Every rank must call this."""
        self._world.each(lambda: self._load() if self._world.local_rank == 0 else None)

    def save(self) -> None:
        """Write the file if rank 0 has compiled anything that it lacks."""
        if not self._world.is_leader or not (saved := torch.compiler.save_cache_artifacts()):
            return
        artifacts, listing = saved
        keys = {key for keys in listing.artifacts.values() for key in keys}
        if keys <= self._stored:
            return
        try:
            self._file.write_bytes(hashlib.sha256(artifacts).digest() + artifacts)
            self._stored = keys
        except (OSError, ClaimLost) as error:
            log.warning("Cannot write %s, so a restart may compile again: %s", self._file, summarise(error))

    def _load(self) -> None:
        try:
            if self._file.exists():
                self._unpack(self._file.read_bytes())
        except OSError as error:
            log.warning("Compiling again, because %s cannot be loaded: %s", self._file, summarise(error))

    def _unpack(self, content: bytes) -> None:
        artifacts = content[_DIGEST_BYTES:]
        if hashlib.sha256(artifacts).digest() != content[:_DIGEST_BYTES]:
            log.warning("Compiling again, because %s does not match its checksum.", self._file)
        elif listing := torch.compiler.load_cache_artifacts(artifacts):
            self._stored = {key for keys in listing.artifacts.values() for key in keys}
