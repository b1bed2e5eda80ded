"""What may change between two attempts of one run: each key is free, recorded or refused."""

from collections.abc import Iterator
from typing import Any

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.documents import flatten
from unbroken.data.fingerprint import fingerprint
from unbroken.errors import UserError
from unbroken.training.startup.chain import saved_config
from unbroken.training.startup.inputs import Inputs

_REFUSED = (
    "seed",
    "objective",
    "model",
    "data.max_length",
    "data.mask",
    "data.holdout",
    "data.shuffle",
    "data.attend_across_documents",
)
_RECORDED = (
    "optimizer",
    "data.skip",
    "resilience.spike_factor",
    "resilience.max_bad_steps",
    "train.batch_size",
    "train.batch_tokens",
    "train.max_steps",
    "train.epochs",
    "train.precision",
)
# Paths are compared by what they hold, so that files may move.
_PATHS = ("model.path", "model.revision", "model.tokenizer", "model.chat_template", "model.weights", "model.adapter")
_FREE = (*_PATHS, "objective.reference", "objective.reference_mode", "model.fast_path", "model.trust_remote_code")


def identity(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Fingerprints of what the config's paths hold, by key."""
    weighted = {"data.train (weighted or not)": bool(config.data.weights)}
    return inputs.sources.identity(config) | {TRAIN: inputs.corpora(config)[TRAIN].fingerprint} | weighted


def reference_fingerprint(config: Config, held: dict[str, Any], dtype: object) -> str:
    """Equal for two attempts whose reference gives the same example the same scores. `held` is their `identity`."""
    settings = flatten(config.public())
    return fingerprint({key: value for key, value in settings if _is_one_of(key, _REFUSED)}, held, str(dtype))


def refuse_changes(checkpoint: Checkpoint, config: Config, now: dict[str, Any] | None = None) -> None:
    """Stop if this config would make another run of the checkpoint. `now` is its `identity`, once that is known."""
    changes = [f"{key} was {old!r} and is now {new!r}" for key, old, new in _changes(checkpoint, config, _REFUSED)]
    earlier = checkpoint.manifest.identity
    changes += [f"{key} no longer holds what it did" for key, value in (now or {}).items() if earlier.get(key) != value]
    if changes:
        raise UserError(
            f"Cannot continue {config.run_dir} from step {checkpoint.manifest.step}: {'; '.join(changes)}. "
            f"Undo the change, or start a new run from these weights: run_dir=NEW model.path={checkpoint.folder}"
        )


def recorded_changes(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """The changes that apply from here on, each with its old and its new value."""
    changes = {key: (old, new) for key, old, new in _changes(checkpoint, config, _RECORDED)}
    weights = saved_config(checkpoint).data.weights, config.data.weights
    return changes | ({"data.train's weights": weights} if weights[0] != weights[1] else {})


def _changes(checkpoint: Checkpoint, config: Config, watched: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    old, new = (dict(flatten(c.public())) for c in (saved_config(checkpoint), config))
    for key in old | new:
        if old.get(key) != new.get(key) and _is_one_of(key, watched):
            yield key, old.get(key), new.get(key)


def _is_one_of(key: str, watched: tuple[str, ...]) -> bool:
    return key not in _FREE and any(f"{key}.".startswith(f"{prefix}.") for prefix in watched)
