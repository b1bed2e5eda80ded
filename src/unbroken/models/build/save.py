"""Writes a run's starting model back out with new weights, as a folder for plain `from_pretrained`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from unbroken.data.chat import extended_template
from unbroken.distributed import World
from unbroken.models.build.files import saved_settings
from unbroken.models.build.meta_model import Architecture
from unbroken.models.build.start import TOKENS_IN_TEXT, StartingModel
from unbroken.models.build.tokenizer_files import write_processor, write_tokenizer
from unbroken.models.nf4.formats import MERGED_INTO_NF4
from unbroken.models.weights.mean import MeanWeights
from unbroken.models.weights.write import copy_code_and_licences, write_generation_config, write_model
from unbroken.models.weights.write_config import write_config
from unbroken.shards import TensorSource
from unbroken.storage import StagingFolder


def save_merged(
    start: StartingModel, weights: Sequence[TensorSource], folder: StagingFolder, dtype: torch.dtype, world: World
) -> None:
    """Write the mean of the models with these weights, with any adapter folded in."""
    architecture = start.architecture
    if start.adaptation:
        architecture, weights = start.adaptation.merged(weights)
    _save_whole(start, architecture, MeanWeights(weights), folder, dtype, world)
    if start.is_quantized and world.is_rank_zero:
        note = "These weights are NF4's values plus an adapter. Rounding them to NF4 again loses most of that.\n"
        (folder.path / MERGED_INTO_NF4).write_text(note)


def save_base(start: StartingModel, folder: StagingFolder, dtype: torch.dtype, world: World) -> None:
    """Write the model that the adapter sits on."""
    _save_whole(start, start.architecture, start.base_as_trained_on(), folder, dtype, world)


def save_tokenizer(start: StartingModel, folder: StagingFolder) -> None:
    """Write the tokenizer, with the template and the stop token that it was trained with, and any processor."""
    tokenizer = copy.deepcopy(start.tokenizer)
    if start.stops.after_text not in (None, tokenizer.eos_token):
        tokenizer.eos_token = start.stops.after_text
    if start.extends_template:
        tokenizer.chat_template = extended_template(start.tokenizer, start.stops)
    more: dict[str, Any] = {TOKENS_IN_TEXT: list(start.tokens_in_text)} if start.tokens_in_text else {}
    if tokenizer.pad_token is None and start.saved_as.pad_token_id is not None:
        more["pad_token"] = tokenizer.convert_ids_to_tokens(start.saved_as.pad_token_id)
    write_tokenizer(tokenizer, start.shipped_tokenizer(), start.tokenizer_folder, folder.path, more)
    write_processor(tokenizer, start.folder, folder.path)


def save_generation_config(start: StartingModel, folder: StagingFolder) -> None:
    token_ids = dict(start.vocabulary.token_ids)
    if start.conversations or "eos_token_id" in token_ids:
        ids = start.eos_ids
        token_ids["eos_token_id"] = ids[0] if len(ids) == 1 else ids or None
    write_generation_config(start.architecture.meta_model(), start.folder, folder.path, token_ids)


def _save_whole(
    start: StartingModel,
    architecture: Architecture,
    weights: TensorSource,
    folder: StagingFolder,
    dtype: torch.dtype,
    world: World,
) -> None:
    model = architecture.meta_model()
    base = start.without_overrides.config
    texts = (base.get_text_config(), architecture.config.get_text_config())
    leftovers = start.leftovers().fitted(*texts, start.vocabulary.origins)
    write_model(model, weights, folder, dtype, world.rank, world.size, leftovers)
    if world.is_rank_zero:
        settings = saved_settings(start.folder, base, start.config.overrides, joins_rope=start.building > 1)
        write_config(model, settings, start.folder, folder.path, dtype)
        copy_code_and_licences(model, start.folder, folder.path)
        save_generation_config(start, folder)
        save_tokenizer(start, folder)
