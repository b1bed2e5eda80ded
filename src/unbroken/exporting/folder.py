"""Writes the finished model from a checkpoint, with its files divided among the ranks."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from unbroken.checkpoint.read import Checkpoint, TrainedWeights
from unbroken.config import Config
from unbroken.data.fingerprint import fingerprint
from unbroken.distributed import World
from unbroken.errors import Interrupted
from unbroken.models import write
from unbroken.models.bitsandbytes_format import BASE_QUANTIZATION, describe
from unbroken.models.start import StartingModel
from unbroken.runs.sources import Sources
from unbroken.shards import WEIGHT, TensorSource
from unbroken.storage import Draft, Location, writing_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Interruptible:
    """A `TensorSource` that raises once a notice has come."""

    source: TensorSource
    interrupted: Callable[[], bool]

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        if self.interrupted():
            raise Interrupted
        return self.source.read(name, start, stop, kind)


def export(
    sources: Sources,
    config: Config,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    final: Location,
    merge: bool,
    files: dict[str, str],
    world: World,
    interrupted: Callable[[], bool] = lambda: False,
) -> None:
    """Write a folder that is complete or absent. Every rank must call this.

    `merge` folds any adapter into its base. `files` has further texts, by name. The weight files that are finished
    when it is `interrupted` or killed serve the next try.
    """

    def check_base() -> None:
        sources.check(config, checkpoint.manifest.identity)

    def complete(folder: Draft, stack: ExitStack) -> None:
        for name, text in files.items():
            (folder.path / name).write_text(text, "utf-8", "backslashreplace")
        check_base()  # again, since it may have been replaced while it was read
        stack.close()

    world.lead(check_base)
    start = sources.starting_model(config)
    weights = _Interruptible(TrainedWeights(checkpoint, world.each(start.weights)), interrupted)
    content = fingerprint(checkpoint.manifest.files[0].model_dump(), str(dtype), merge, write.MAX_FILE_BYTES)
    with ExitStack() as stack:
        folder = world.lead(lambda: stack.enter_context(writing_folder(final, content)))
        if merge and start.is_quantized:
            log.info("The adapter is merged into the NF4-rounded weights that it was trained over, not the originals.")
        if merge or not start.adaptation:
            world.each(lambda: start.write_merged(weights, folder, dtype, world))
        else:
            _write_adapter(sources, start, weights, dtype, folder, final, world)
        world.lead(lambda: complete(folder, stack))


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
    base = model.path
    revision = model.revision
    if not sources.model.revision:  # it is not on the Hub
        base = str(start.folder.resolve())
        revision = None
    if sources.model.private or model.init == "scratch" or model.weights or model.overrides or model.allow_mismatch:
        # The adapter's base exists nowhere else.
        subfolder = world.lead(lambda: folder.subfolder("base"))
        world.each(lambda: start.write_base(subfolder, dtype, world))
        base = str(final / "base")
        revision = None

    def write_own_files() -> None:
        adaptation.write(weights, folder, dtype, base, revision)
        if start.is_quantized:
            settings = describe(start.architecture.skeleton(), start.quantized, dtype)
            (folder.path / BASE_QUANTIZATION).write_text(json.dumps(settings, indent=2))
        start.write_tokenizer(folder)
        start.write_generation_config(folder)

    world.lead(write_own_files)
