"""Writes the finished model from a checkpoint, in one process. The folder is complete or absent."""

from dataclasses import dataclass

import torch

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.shards import WEIGHT, TensorSource
from unbroken.storage import Location, writing_folder
from unbroken.training.startup.sources import Sources


@dataclass(frozen=True)
class TrainedWeights:
    """A `TensorSource` of the whole model: what trained from a checkpoint, the rest from where the run started."""

    checkpoint: Checkpoint
    starting: TensorSource

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        source = self.checkpoint if name in self.checkpoint.manifest.tensors else self.starting
        return source.read(name, start, stop, kind)


def export(
    sources: Sources,
    config: Config,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    final: Location,
    merge: bool,
    files: dict[str, str],
) -> None:
    """`merge` folds any adapter into its base. `files` has further texts, by name."""
    start = sources.starting_model(config)
    weights = TrainedWeights(checkpoint, start.weights())
    with writing_folder(final) as folder:
        for name, text in files.items():
            (folder.path / name).write_text(text, "utf-8", "backslashreplace")
        if merge or not start.adaptation:
            start.write_merged(weights, folder, dtype)
            return
        model = config.model
        base, revision = (model.path, model.revision) if sources.model.revision else (str(start.folder.resolve()), None)
        if sources.model.private or model.init == "scratch" or model.weights or model.overrides or model.allow_mismatch:
            # The adapter's base exists nowhere else.
            start.write_base(folder.subfolder("base"), dtype)
            base, revision = str(final / "base"), None
        start.adaptation.write(weights, folder, dtype, base, revision)
        start.tokenizer.save_pretrained(folder.path)
