"""Writes an export's folder: the model and its card."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from unbroken.checkpoint.read import Checkpoint, TrainedWeights
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.documents import dump_yaml
from unbroken.data.fingerprint import fingerprint
from unbroken.distributed import World
from unbroken.errors import Interrupted, without_secrets
from unbroken.models.build.save import save_base, save_generation_config, save_merged, save_tokenizer
from unbroken.models.build.start import StartingModel
from unbroken.models.nf4.formats import BASE_QUANTIZATION, describe
from unbroken.models.weights import write
from unbroken.models.weights.scaled import quantization_of
from unbroken.runs.sources import Sources
from unbroken.shards import WEIGHT, TensorSource
from unbroken.storage import Location, StagingFolder, writing_folder
from unbroken.tracking.metrics import Metrics

log = logging.getLogger(__name__)


# Writes the finished model from a checkpoint, with its files divided among the ranks.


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
    checkpoints: Sequence[Checkpoint],
    dtype: torch.dtype,
    final: Location,
    merge: bool,
    files: dict[str, str],
    world: World,
    interrupted: Callable[[], bool] = lambda: False,
) -> None:
    """Write the mean of the checkpoints as a folder that is complete or absent. Every rank must call this.

    `merge` folds any adapter into its base. `files` has further texts, by name. The weight files that are finished
    when it is `interrupted` or killed serve the next try.
    """

    def check_base() -> None:
        sources.check(config, checkpoints[-1].manifest.identity)

    def complete(folder: StagingFolder, stack: ExitStack) -> None:
        for name, text in files.items():
            (folder.path / name).write_text(text, "utf-8", "backslashreplace")
        check_base()  # again, since it may have been replaced while it was read
        stack.close()

    world.on_rank_zero(check_base)
    start = sources.starting_model(config)
    starting = world.run_and_sync(start.weights)
    weights = [_Interruptible(TrainedWeights(checkpoint, starting), interrupted) for checkpoint in checkpoints]
    content = fingerprint(*contents_of(checkpoints), str(dtype), merge, write.MAX_FILE_BYTES)
    with ExitStack() as stack:
        folder = world.on_rank_zero(lambda: stack.enter_context(writing_folder(final, content)))
        if merge and start.is_quantized:
            log.info("The adapter is merged into the NF4-rounded weights that it was trained over, not the originals.")
        if merge or not start.adaptation:
            world.run_and_sync(lambda: save_merged(start, weights, folder, dtype, world))
        else:
            _write_adapter(sources, start, weights, dtype, folder, final, world)
        world.on_rank_zero(lambda: complete(folder, stack))


def contents_of(checkpoints: Sequence[Checkpoint]) -> list[dict[str, Any]]:
    """Return what tells checkpoints from all others. A file's name has its attempt, and its header a checksum."""
    return [checkpoint.manifest.files[0].model_dump() for checkpoint in checkpoints]


def _write_adapter(
    sources: Sources,
    start: StartingModel,
    weights: Sequence[TensorSource],
    dtype: torch.dtype,
    folder: StagingFolder,
    final: Location,
    world: World,
) -> None:
    model = start.config
    assert start.adaptation is not None
    adaptation, mean = start.adaptation.averaged(weights)
    base = model.path
    revision = model.revision
    if not sources.model.revision:  # it is not on the Hub
        base = str(start.folder.resolve())
        revision = None
    is_changed = model.init == "scratch" or model.weights or model.overrides or model.allow_mismatch
    if sources.model.private or is_changed or (start.head and start.has_a_new_head):
        # The adapter's base exists nowhere else.
        subfolder = world.on_rank_zero(lambda: folder.subfolder("base"))
        world.run_and_sync(lambda: save_base(start, subfolder, dtype, world))
        base = str(final / "base")
        revision = None

    def write_own_files() -> None:
        adaptation.write(mean, folder, dtype, base, revision)
        if start.is_quantized:
            settings = describe(start.architecture.meta_model(), start.quantized, dtype)
            (folder.path / BASE_QUANTIZATION).write_text(json.dumps(settings, indent=2))
        save_tokenizer(start, folder)
        save_generation_config(start, folder)

    world.on_rank_zero(write_own_files)


# The model card that goes with every export.


_ADAPTER_OVER_NF4 = f"trained over the base in NF4; `{BASE_QUANTIZATION}` has the arguments of its `BitsAndBytesConfig`"
_MERGED_INTO_NF4 = "merged into the base's weights as rounded to NF4, which it was trained over; stored unquantized"
_ADAPTER_OVER_SCALED = "trained over the values of the base's quantized weights, with no activation quantized"
_DEQUANTIZED = "none; the base was quantized, and these weights are stored as their values"


def metrics_at(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the run's progress and loss at this checkpoint, with its latest evaluation."""
    step = checkpoint.manifest.step
    progress = checkpoint.manifest.progress
    metrics = {"step": step, "examples": progress["examples"], "tokens": progress["tokens"]}
    for line in Metrics(checkpoint.folder.parent.parent).read():
        if line["step"] > step:
            continue
        metrics["loss"] = line.get("loss")
        if evaluated := {name: value for name, value in line.items() if name.startswith("eval_")}:
            metrics |= evaluated
            metrics["evaluated_at_step"] = line["step"]
    return metrics


def model_card(
    config: Config, start: StartingModel, steps: list[int], metrics: dict[str, Any], merged: bool, aborted: bool
) -> str:
    model = config.model
    scratch = model.init == "scratch"
    has_lora = bool(model.lora or model.adapter)
    is_adapter = has_lora and not merged
    task = "fill-mask" if config.objective.name == "mlm" else "text-generation"
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if start.head else task,
        "tags": ["unbroken"],
    }
    if model.revision and not scratch:
        header["base_model"] = model.path
    origin = _code(model.path)
    if model.revision:
        origin += f" at {_code(model.revision)}"
    if is_adapter:
        form = "a LoRA adapter"
    elif has_lora:
        form = "LoRA, merged"
    else:
        form = "full weights"
    facts = {
        "Base model": f"none; the architecture is that of {origin}" if scratch else origin,
        "Form": form,
        "Objective": _code(config.objective.name),
        "Data": ", ".join(_code(str(source)) for source in config.data.sources()[TRAIN]),
    }
    if start.is_quantized:
        facts["Quantization"] = _ADAPTER_OVER_NF4 if is_adapter else _MERGED_INTO_NF4
    elif not scratch and (start.is_published_with_scales or quantization_of(start.folder)):
        facts["Quantization"] = _ADAPTER_OVER_SCALED if is_adapter else _DEQUANTIZED
    if len(steps) > 1:
        facts["Averaged"] = f"steps {', '.join(map(str, steps))}; the metrics are those of the last alone"
    if aborted:
        facts["Ended early"] = f"aborted at step {metrics['step']:,}"
    settings = dump_yaml(without_secrets(config.public()))
    fence = _ticks(settings, 3)
    return "\n".join(
        [
            f"---\n{dump_yaml(header)}---\n",
            f"# {_code(config.run_dir.rstrip('/').rpartition('/')[2])}\n",
            *(f"- **{name}**: {text}" for name, text in facts.items()),
            "\n## Metrics\n",
            *(f"- {_code(name)}: {_number(value)}" for name, value in metrics.items()),
            f"\n## Config\n\n{fence}yaml\n{settings}{fence}\n",
        ]
    )


def _number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return str(value)


def _code(text: str) -> str:
    """Return the text as inline Markdown code, without credentials."""
    line = " ".join(without_secrets(text).split())
    ticks = _ticks(line, 1)
    space = " " * ("`" in line)
    return f"{ticks}{space}{line}{space}{ticks}"


def _ticks(text: str, least: int) -> str:
    """Return more backticks than the text has in a row, so that it cannot end them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
