"""Writes the finished model from a checkpoint, with its files divided among the ranks."""

from contextlib import ExitStack

import torch

from unbroken.checkpoint.read import Checkpoint, TrainedWeights
from unbroken.config import Config
from unbroken.distributed import World
from unbroken.models.start import StartingModel
from unbroken.runs.sources import Sources
from unbroken.shards import TensorSource
from unbroken.storage import Draft, Location, writing_folder


def export(
    sources: Sources,
    config: Config,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    final: Location,
    merge: bool,
    files: dict[str, str],
    world: World,
) -> None:
    """Write a folder that is complete or absent. Every rank must call this.

    `merge` folds any adapter into its base. `files` has further texts, by name.
    """
    start = sources.starting_model(config)
    weights = TrainedWeights(checkpoint, world.each(start.weights))
    with ExitStack() as stack:
        folder = world.lead(lambda: stack.enter_context(writing_folder(final)))
        if merge or not start.adaptation:
            world.each(lambda: start.write_merged(weights, folder, dtype, world))
        else:
            _write_adapter(sources, start, weights, dtype, folder, final, world)
        world.lead(lambda: _complete(folder, files, stack))


def _write_adapter(
    sources: Sources,
    start: StartingModel,
    weights: TensorSource,
    dtype: torch.dtype,
    folder: Draft,
    final: Location,
    world: World,
) -> None:
    model = start.config
    adaptation = start.adaptation
    assert adaptation is not None
    base, revision = (model.path, model.revision) if sources.model.revision else (str(start.folder.resolve()), None)
    if sources.model.private or model.init == "scratch" or model.weights or model.overrides or model.allow_mismatch:
        # The adapter's base exists nowhere else.
        subfolder = world.lead(lambda: folder.subfolder("base"))
        world.each(lambda: start.write_base(subfolder, dtype, world))
        base = str(final / "base")
        revision = None

    def write() -> None:
        adaptation.write(weights, folder, dtype, base, revision)
        start.tokenizer.save_pretrained(folder.path)

    world.lead(write)


def _complete(folder: Draft, files: dict[str, str], stack: ExitStack) -> None:
    for name, text in files.items():
        (folder.path / name).write_text(text, "utf-8", "backslashreplace")
    stack.close()
