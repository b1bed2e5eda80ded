"""What may change between two attempts of one run: each key is free, recorded or refused."""

from collections.abc import Iterator
from typing import Any

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.documents import flatten
from unbroken.data.dataset import Dataset
from unbroken.data.fingerprint import fingerprint, fingerprint_file
from unbroken.errors import UserError
from unbroken.models.files import identifying_files
from unbroken.storage import Location
from unbroken.training.inputs import Inputs

# Compared as written. Paths are compared by what they hold instead, so that files may move.
_REFUSED = (
    "seed",
    "objective",
    "model.init",
    "model.overrides",
    "data.max_length",
    "data.shuffle",
    "data.attend_across_documents",
)
_RECORDED = (
    "optimizer",
    "train.batch_size",
    "train.batch_tokens",
    "train.max_steps",
    "train.epochs",
    "train.precision",
)


def identity(config: Config, inputs: Inputs) -> dict[str, str]:
    """Fingerprints of what the config's paths hold, by key."""
    cache = Location.of(config.data.cache_url)
    files = identifying_files(inputs.model, weights=config.model.init == "pretrained")
    return {
        "model.path": fingerprint(inputs.model.revision, [fingerprint_file(file, cache) for file in files]),
        "model.tokenizer": fingerprint(inputs.starting_model(config).tokenizer.get_vocab()),
        "data.train": Dataset(inputs.data["data.train"]).fingerprint,
    }


def refuse_changes(checkpoint: Checkpoint, config: Config, now: dict[str, str] | None = None) -> None:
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
    return {key: (old, new) for key, old, new in _changes(checkpoint, config, _RECORDED)}


def _changes(checkpoint: Checkpoint, config: Config, watched: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    # Validating the old config gives keys that were added since their defaults.
    old, new = (
        dict(flatten(c.model_dump(mode="json"))) for c in (Config.model_validate(checkpoint.manifest.config), config)
    )
    for key in old | new:
        if old.get(key) != new.get(key) and any(f"{key}.".startswith(f"{prefix}.") for prefix in watched):
            yield key, old.get(key), new.get(key)
