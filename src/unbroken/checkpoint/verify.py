"""Reads checkpoints through to the last byte, to find damage before a restore does."""

import math
from collections.abc import Iterator

from unbroken.checkpoint.format import MANIFEST, DamagedCheckpoint, folders
from unbroken.checkpoint.read import Checkpoint
from unbroken.errors import RunFailed, UserError
from unbroken.shards import WEIGHT
from unbroken.storage import Location

_ELEMENTS_PER_READ = 1 << 26


def verify(path: Location) -> Iterator[tuple[Location, str, bool]]:
    """Check a run's checkpoints, or one. Yield each, what was found, and whether that is damage."""
    found = [path] if (path / MANIFEST).exists() else list(folders(path / "checkpoints").values())
    if not any((folder / MANIFEST).exists() for folder in found):
        raise UserError(f"{path} holds no complete checkpoint. Name a run directory or one of its checkpoints.")
    for folder in found:
        try:
            if (folder / MANIFEST).exists():
                yield folder, f"intact, {_read_through(Checkpoint(folder)):,} parameters", False
            else:
                yield folder, "unfinished; no restore will use it", False
        except (DamagedCheckpoint, RunFailed) as damage:
            if (folder / MANIFEST).exists():
                yield folder, str(damage), True
            else:  # a live run has pruned it under us
                yield folder, "deleted meanwhile", False


def _read_through(checkpoint: Checkpoint) -> int:
    sizes = {name: math.prod(tensor.shape) for name, tensor in checkpoint.manifest.tensors.items()}
    kinds = checkpoint.kinds()
    for name, size in sizes.items():
        for kind in kinds[name] or [WEIGHT]:
            for start in range(0, size, _ELEMENTS_PER_READ):
                checkpoint.read(name, start, min(size, start + _ELEMENTS_PER_READ), kind)
    return sum(sizes.values())
