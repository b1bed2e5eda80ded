"""Keeps the compiler's results in the run directory, so that a restart on other nodes does not compile again."""

import hashlib
import hmac
import logging
import os
import secrets
import tempfile
from contextlib import suppress

import torch

from unbroken.config.data import local_cache
from unbroken.data.fingerprint import fingerprint
from unbroken.distributed import World
from unbroken.errors import LeaseLost, summarise
from unbroken.storage import Location

log = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileCache:
    """Files for each release of torch and kind of device. Each has an HMAC, and then torch's own cache artifacts.

    torch unpickles those, so whoever could write to the run would otherwise run code on every node.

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
        self._world.run_and_sync(lambda: self._load() if self._world.local_rank == 0 else None)

    def save(self) -> None:
        """Write a file if rank 0 has compiled anything that is not stored."""
        if not self._world.is_rank_zero or not (saved := torch.compiler.save_cache_artifacts()):
            return
        artifacts, listing = saved
        self._saves += 1
        file = self._folder / (f"{self._stem}.bin" if self._saves == 1 else f"{self._stem}-{self._saves}.bin")
        keys = {key for keys in listing.artifacts.values() for key in keys}
        if keys <= self._stored:
            return
        try:
            file.write_bytes(_signature(artifacts) + artifacts)
            self._stored = keys
        except (OSError, LeaseLost) as error:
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
        if not hmac.compare_digest(_signature(artifacts), content[:_DIGEST_BYTES]):
            log.info("Compiling again, because %s is damaged or was signed with another key.", file)
        elif listing := torch.compiler.load_cache_artifacts(artifacts):
            self._stored |= {key for keys in listing.artifacts.values() for key in keys}


def _signature(artifacts: bytes) -> bytes:
    return hmac.digest(_key(), artifacts, "sha256")


def _key() -> bytes:
    """Return a key that is not in the run: the user's secret, or else one that only this user's cache holds."""
    if secret := os.environ.get("UNBROKEN_SECRET"):
        return secret.encode()
    file = local_cache() / "compile_cache.key"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        # Nodes may share the folder. A link appears whole, and only the first succeeds.
        with tempfile.NamedTemporaryFile(dir=file.parent) as staging, suppress(FileExistsError):
            staging.write(secrets.token_bytes(32))
            staging.flush()
            os.fsync(staging.fileno())
            os.link(staging.name, file)
    return file.read_bytes()
