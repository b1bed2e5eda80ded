"""Turns pydantic's findings into sentences about dotted keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ValidationError

from unbroken.config.schema import Config
from unbroken.errors import did_you_mean

# What other trainers call our keys. The hint for an unknown key and the manual's table both come from here.


class Row(NamedTuple):
    """One setting. Each trainer's names for it are separated by spaces, and `here` is Markdown."""

    trl: str
    axolotl: str
    llama_factory: str
    here: str


def _alike(names: str, here: str) -> Row:
    return Row(names, names, names, here)


ROWS = [
    Row("", "rl", "stage", "`objective.name`"),
    Row("model_name_or_path", "base_model", "model_name_or_path", "`model.path`"),
    Row("train_dataset dataset_name", "datasets", "dataset", "`data.train`; the shape is detected"),
    Row("eval_dataset", "test_datasets", "eval_dataset", "`data.eval`"),
    Row("", "val_set_size", "val_size", "`data.holdout`, as a share"),
    _alike("output_dir", "`run_dir`"),
    Row("resume_from_checkpoint", "auto_resume_from_checkpoints", "resume_from_checkpoint", "the same command again"),
    Row(
        "per_device_train_batch_size gradient_accumulation_steps",
        "micro_batch_size gradient_accumulation_steps",
        "per_device_train_batch_size gradient_accumulation_steps",
        "`train.batch_size`, which is a device's batch times the accumulation steps times the devices",
    ),
    Row("num_train_epochs", "num_epochs", "num_train_epochs", "`train.epochs`, 1 by default"),
    _alike("learning_rate", "`optimizer.lr`, by default chosen for the objective"),
    Row("lr_scheduler_type", "lr_scheduler", "lr_scheduler_type", "`optimizer.schedule`, cosine by default"),
    Row("optim", "optimizer", "optim", "`optimizer.name`; none is 8-bit or paged"),
    _alike("bf16 fp16", "`train.precision`"),
    Row(
        "gradient_checkpointing",
        "gradient_checkpointing",
        "disable_gradient_checkpointing",
        "`train.activation_checkpointing`",
    ),
    Row("fsdp deepspeed", "fsdp_config deepspeed", "deepspeed", "`engine.name`, and `engine.config` for DeepSpeed"),
    Row("", "context_parallel_size", "", "`engine.context_parallel`"),
    Row("max_length max_seq_length", "sequence_len", "cutoff_len", "`data.max_length`"),
    Row("packing padding_free", "sample_packing", "packing neat_packing", "not needed, since no row is padded"),
    Row("assistant_only_loss", "train_on_inputs", "train_on_prompt mask_history", "`data.mask`, by default replies"),
    Row("dataset_text_field", "field_instruction", "", "`data.columns`"),
    Row("", "", "max_samples", "`data.limit`"),
    Row("", "dataset_prepared_path", "tokenized_path", "`data.cache`"),
    Row("chat_template_path", "chat_template", "template", "`model.chat_template`"),
    Row("peft_config use_peft", "adapter", "finetuning_type", "`model.lora`"),
    Row("lora_r", "lora_r", "lora_rank", "`model.lora.r`"),
    _alike("lora_alpha", "`model.lora.alpha`"),
    _alike("lora_dropout", "`model.lora.dropout`"),
    Row("lora_target_modules", "lora_target_modules", "lora_target", "`model.lora.target_modules`"),
    Row("quantization_config load_in_4bit", "load_in_4bit", "quantization_bit", "`model.quantize: nf4`"),
    Row("beta", "rl_beta", "pref_beta", "`objective.beta`"),
    Row("loss_type", "", "pref_loss", "`objective.loss`"),
    Row("ref_model", "", "ref_model", "`objective.reference`"),
    Row("precompute_ref_log_probs", "", "", "`objective.reference_mode`"),
    Row("teacher_model_name_or_path", "", "", "`objective.teacher`"),
    _alike("eval_steps", "`eval.every_steps`"),
    _alike("save_steps", "`checkpoint.every_steps`"),
    _alike("save_total_limit", "`checkpoint.keep`"),
    _alike("load_best_model_at_end", "`export.checkpoint: best`"),
    Row("", "early_stopping_patience", "early_stopping_steps", "`eval.patience`"),
    Row("report_to", "wandb_project", "report_to", "`tracking.wandb`, `tracking.trackio` or `tracking.tensorboard`"),
    _alike("hub_model_id", "`export.push_to`"),
]


def counterpart(name: str) -> str | None:
    """Return what stands here for another trainer's key, as plain text."""
    for *names, here in ROWS:
        if name in " ".join(names).split():
            return here.replace("`", "")
    return None


def table() -> str:
    lines = ["| There | Here |", "|---|---|"]
    for *names, here in ROWS:
        theirs = ", ".join(f"`{name}`" for name in dict.fromkeys(" ".join(names).split()))
        lines.append(f"| {theirs} | {here} |")
    return "\n".join(lines)


# The sentences.


def explain(error: ValidationError) -> str:
    known = sorted(set(keys_of(Config)))
    problems: dict[str, list[str]] = {}
    for finding in error.errors():
        key = _key(finding["loc"], known)
        if finding["type"] == "extra_forbidden":
            unknown = f"{_key(finding['loc'][:-1], known)}.{finding['loc'][-1]}".lstrip(".")
            problems[unknown] = [f"unknown key.{_suggestion(unknown, known)}"]
        elif finding["type"] == "missing":
            inner = [f"{key}.{name}" for name in ("path", "train") if f"{key}.{name}" in known]
            problems[inner[0] if inner else key] = ["this key is required."]
        elif finding["type"] == "value_error":
            problems[key] = [f"{finding['ctx']['error']}."]
        elif finding["type"] == "model_type":
            problems[key] = [f"this is a section, which holds keys of its own; got {finding['input']!r}."]
        elif finding["type"] == "int_parsing_size":
            problems[key] = [f"got {finding['input']!r}, which is far too large."]
        else:  # a key that takes several types has one finding for each
            expected = finding["msg"].removeprefix("Input ").split(", unable")[0]
            problems.setdefault(key, [f"got {finding['input']!r}, but it"]).append(expected)
    lines = [f"{key}: {_sentence(parts)}" if key else _sentence(parts) for key, parts in problems.items()]
    if len(lines) == 1:
        return lines[0]
    return "".join(f"\n  {line}" for line in lines)


def keys_of(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Every dotted key under a section, the sections' own names included."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            yield from keys_of(inner, f"{prefix}{name}.")


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _key(location: tuple[int | str, ...], known: list[str]) -> str:
    """The deepest known key on a finding's path, which also holds list positions and the names of union members."""
    key = ""
    for part in location:
        if (deeper := f"{key}.{part}".lstrip(".")) in known:
            key = deeper
    return key


def _suggestion(unknown: str, known: list[str]) -> str:
    if unknown in known:
        return " It belongs to another objective."
    name = unknown.split(".")[-1].lower()
    misplaced = [key for key in known if key.split(".")[-1] == name]
    # Axolotl's `adapter` is a kind of adapter, and ours a path, so the table comes first.
    if here := counterpart(name):
        return f" Here that is {here}."
    if misplaced:
        return f" Did you mean {' or '.join(misplaced)}?"
    return did_you_mean(unknown, known)


def _sentence(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return f"{parts[0]} {', or '.join(parts[1:])}."
