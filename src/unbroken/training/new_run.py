"""Refuses a new run that would look fine and give the wrong model. A run that has begun goes on as it began."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from unbroken.config.data import TRAIN
from unbroken.errors import UserError
from unbroken.models.build.meta_model import vocabulary_tensors
from unbroken.models.build.start import StartingModel
from unbroken.models.nf4.formats import was_trained_over_nf4
from unbroken.runs.inputs import build_objective
from unbroken.training.run import RunSpec

_WITH_A_HEAD = re.compile(r"\w+(For\w*(Classification|QuestionAnswering|MultipleChoice)|RewardModel\w*)")
_DEEPEST_ATTRIBUTE = 3


def check_new_run(spec: RunSpec) -> None:
    start = spec.models()[0]
    _check_head(start)
    _check_adapters_base(start)
    _check_new_tokens(spec, start)
    if name := next(_trainable_in(vars(build_objective(spec.config, start)), "self"), None):
        raise UserError(
            f"objective.name: {spec.config.objective.name} holds parameters in {name}, but only the model's are "
            "trained, saved and exported. If they are meant to stay as they are, call requires_grad_(False) on them."
        )


def _check_head(start: StartingModel) -> None:
    if start.head:
        return
    heads = filter(_WITH_A_HEAD.fullmatch, start.saved_as.config.architectures or ())
    if start.config.init == "pretrained" and not start.config.allow_mismatch and (head := next(heads, None)):
        raise UserError(
            f"model.path: {start.config.path} is a {head}, and this run would drop that head and export a language "
            "model. To go on training the head, set objective.name to classify or reward. Otherwise name the "
            "language model that it was made from, or set model.allow_mismatch: true."
        )


def _check_adapters_base(start: StartingModel) -> None:
    is_another_base = start.adapter_folder and was_trained_over_nf4(start.adapter_folder) and not start.is_quantized
    if is_another_base and not start.config.allow_mismatch:
        raise UserError(
            "model.adapter was trained over a 4-bit base, and would be another model over these weights. Set "
            "model.quantize: nf4 to have that base, or model.allow_mismatch: true to move it."
        )


def _check_new_tokens(spec: RunSpec, start: StartingModel) -> None:
    """New tokens come after the others, so the data's largest id shows whether it holds any."""
    new = start.vocabulary.new_ids
    if not new:
        return
    largest = max(dataset.stats.largest_id for dataset in spec.inputs.corpora(spec.config)[TRAIN].datasets)
    occurs = largest >= min(new) or (start.masked and start.tokenizer.mask_token_id in new)
    model = start.meta_model()
    frozen = sorted(name for name in vocabulary_tensors(model) if not model.get_parameter(name).requires_grad)
    if occurs and frozen:
        raise UserError(
            f"The data holds tokens that are new to the model, and they cannot be learnt while {frozen[0]} is frozen. "
            "Set model.freeze_embeddings: false, and let any model.trainable match it."
        )


def _trainable_in(value: Any, name: str, depth: int = 0) -> Iterator[str]:
    if isinstance(value, nn.Module):
        yield from (name for parameter in value.parameters() if parameter.requires_grad)
    elif isinstance(value, torch.Tensor) and value.requires_grad:
        yield name
    elif isinstance(value, dict | list | tuple) and depth < _DEEPEST_ATTRIBUTE:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _trainable_in(inner, f"{name}.{key}", depth + 1)
