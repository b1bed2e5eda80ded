"""Names that earlier releases stored, and that have changed since."""

from typing import Any

_UNPAIRED_AT_FIRST = "votes"
# A run writes every key of `train`, where a person would not give both ways to size a batch.
_WRITTEN_BY_A_RUN = {"batch_size", "batch_tokens", "max_steps", "epochs", "tile_tokens", "offload_activations"}


def with_current_names(settings: Any) -> Any:
    """Return a stored config, or any part of one, with today's names for its values."""
    if isinstance(settings, list):
        return list(map(with_current_names, settings))
    if not isinstance(settings, dict):
        return settings
    renamed = {"shape": "unpaired"} if settings.get("shape") == _UNPAIRED_AT_FIRST else {}
    if settings.get("deterministic") is True and settings.keys() >= _WRITTEN_BY_A_RUN and "threads" not in settings:
        renamed = {"deterministic": "kernels"}  # which is all that `true` meant before there was `train.threads`
    return {key: with_current_names(value) for key, value in settings.items()} | renamed


def as_addressed(name: str | None, rendering: int) -> str | None:
    """Return a shape or a kind as it goes into the address of prepared data. The first targets cannot be made again."""
    return _UNPAIRED_AT_FIRST if name == "unpaired" and rendering < 4 else name
