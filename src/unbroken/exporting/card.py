"""The model card that goes with every export."""

import re
from typing import Any

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.documents import dump_yaml
from unbroken.errors import without_secrets
from unbroken.models.bitsandbytes_format import BASE_QUANTIZATION
from unbroken.tracking.metrics import Metrics

_ADAPTER_OVER_NF4 = f"trained over the base in NF4; `{BASE_QUANTIZATION}` has the arguments of its `BitsAndBytesConfig`"
_MERGED_INTO_NF4 = "merged into the base's weights as rounded to NF4, which it was trained over; stored unquantized"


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


def model_card(config: Config, metrics: dict[str, Any], merged: bool, aborted: bool, quantized: bool) -> str:
    model = config.model
    scratch = model.init == "scratch"
    has_lora = bool(model.lora or model.adapter)
    is_adapter = has_lora and not merged
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "fill-mask" if config.objective.name == "mlm" else "text-generation",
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
    if quantized:
        facts["Quantization"] = _ADAPTER_OVER_NF4 if is_adapter else _MERGED_INTO_NF4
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
