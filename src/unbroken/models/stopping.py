"""The tokens that stop a model's generation: those that it came with, and those that end its trained replies."""

from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from unbroken.config.documents import read_document
from unbroken.shards import TensorSource

# Rows that no gradient has told apart are this alike, while those of trained tokens seldom pass 0.9.
_UNTRAINED_FROM = 0.98
# Tuning for chat can move a row very little: SmolLM2-Instruct stops well at 0.99.
_UNTRAINED_STOP_FROM = 0.999
_MOST_ROWS_COMPARED = 2048


def saved_eos_ids(folder: Path, config: PreTrainedConfig) -> list[int]:
    """The ids at which the model in this folder stops, under transformers and peft."""
    ids = getattr(config.get_text_config(), "eos_token_id", None)
    if (file := folder / "generation_config.json").is_file():
        ids = read_document(file).get("eos_token_id", ids)
    if isinstance(ids, int):
        return [ids]
    return list(ids or [])


def has_untrained_rows(
    model: PreTrainedModel, weights: TensorSource, tokenizer: PreTrainedTokenizerBase, ids: list[int], are_stops: bool
) -> bool:
    """Return whether the head cannot tell one of these tokens from another added token.

    A base model's chat markers were never targets, so their rows have all moved alike. No adapter below the head can
    then make one of them the likeliest. If the model was published to stop at them (`are_stops`), it takes more
    to show that.
    """
    head = model.get_output_embeddings().weight
    name = next(name for name, parameter in model.named_parameters() if parameter is head)
    rows, width = head.shape
    added = sorted(tokenizer.added_tokens_decoder, key=lambda other: min(abs(other - each) for each in ids))
    compared = [each for each in dict.fromkeys([*ids, *added[:_MOST_ROWS_COMPARED], rows - 1]) if each < rows]
    vectors = torch.stack([weights.read(name, each * width, (each + 1) * width).float() for each in compared])
    directions = torch.nn.functional.normalize(vectors, dim=1)
    own = len(set(ids))
    alike = (directions @ directions.T).fill_diagonal_(0)[:own]
    limit = _UNTRAINED_STOP_FROM if are_stops else _UNTRAINED_FROM
    return bool((alike > limit).any() or (vectors[:own].norm(dim=1) == 0).any())
