"""Writes the finished model from a checkpoint, in one process. The folder is complete or absent."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from unbroken.checkpoint.read import Checkpoint
from unbroken.models.start import StartingModel
from unbroken.models.write import write_model
from unbroken.shards import WEIGHT, TensorSource
from unbroken.storage import sync


@dataclass(frozen=True)
class TrainedWeights:
    """A `TensorSource` of the whole model: what trained from a checkpoint, the rest from where the run started."""

    checkpoint: Checkpoint
    starting: TensorSource

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        source = self.checkpoint if name in self.checkpoint.manifest.tensors else self.starting
        return source.read(name, start, stop, kind)


def export(start: StartingModel, checkpoint: Checkpoint, dtype: torch.dtype, folder: Path) -> None:
    partial, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "replaced"))
    for leftover in (partial, replaced):
        if leftover.exists():
            shutil.rmtree(leftover)
    partial.mkdir()
    write_model(start.skeleton(), TrainedWeights(checkpoint, start.weights()), partial, dtype, start.folder)
    start.tokenizer.save_pretrained(partial)
    for file in partial.rglob("*"):
        sync(file)
    if folder.exists():
        folder.rename(replaced)
    partial.rename(folder)
    sync(folder.parent)
    if replaced.exists():
        shutil.rmtree(replaced)
