"""What may change between two attempts of one run: each config field declares its policy."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.documents import flatten
from unbroken.config.explain import sections_in
from unbroken.config.section import OnResume, declared
from unbroken.data.fingerprint import fingerprint
from unbroken.data.prepare import CHATS_VERSION
from unbroken.errors import UserError, without_secrets
from unbroken.runs.chain import saved_config
from unbroken.runs.inputs import Inputs
from unbroken.runs.sources import CONVERSATIONS

_NEWER_KEYS = ("data.split_turns", "model.eos_token", "model.special_tokens", "model.quantize")


def on_resume(key: str) -> OnResume:
    """Return the policy that a dotted key's field declares. Keys with no field, as peft's, are refused."""
    sections: list[type[BaseModel]] = [Config]
    for name in key.split("."):
        fields = [section.model_fields[name] for section in sections if name in section.model_fields]
        if not fields:
            return OnResume.REFUSED
        if policy := declared(fields[0]):
            return policy
        sections = list(sections_in(fields[0].annotation))
    # A whole section is null, as model.lora can be. It goes with its first key.
    return on_resume(f"{key}.{next(iter(sections[0].model_fields))}")


def identity(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Fingerprint what the config's paths hold, by key."""
    weighted = {"data.train (weighted or not)": bool(config.data.weights)}
    return inputs.sources.identity(config) | {TRAIN: inputs.corpora(config)[TRAIN].fingerprint} | weighted


def reference_fingerprint(config: Config, held: dict[str, Any], dtype: object) -> str:
    """Fingerprint all that the reference's scores depend on. `held` is the run's `identity`."""
    settings = {key: value for key, value in flatten(config.public()) if on_resume(key) is OnResume.REFUSED}
    settings = {key: value for key, value in settings.items() if not key.startswith("optimizer.")}
    for key in _NEWER_KEYS:  # so that stored scores stay found
        if not settings[key]:
            del settings[key]
    return fingerprint(settings, held, str(dtype))


def refuse_changes(checkpoint: Checkpoint, config: Config, now: dict[str, Any] | None = None) -> None:
    """Stop if this config would make another run of the checkpoint. `now` is its `identity`, once that is known."""
    changes = [
        f"{key} was {old!r} and is now {new!r}" for key, old, new in _changes(checkpoint, config, OnResume.REFUSED)
    ]
    earlier = checkpoint.manifest.identity
    changes += [f"{key} no longer holds what it did" for key, value in (now or {}).items() if earlier.get(key) != value]
    was_rendered_otherwise = earlier.get(CONVERSATIONS) and checkpoint.manifest.rendering < CHATS_VERSION
    if now and was_rendered_otherwise and earlier[TRAIN] != now[TRAIN]:
        raise UserError(
            f"Cannot continue {config.run_dir}: an earlier release prepared its chats, and unless they have changed, "
            "it chose other targets, some of which may have been wrong. Name the data.cache that still holds that "
            f"data, or start a new run from these weights: run_dir=NEW model.path={checkpoint.folder}"
        )
    if changes:
        raise UserError(
            f"Cannot continue {config.run_dir} from step {checkpoint.manifest.step}: {'; '.join(changes)}. "
            f"Undo the change, or start a new run from these weights: run_dir=NEW model.path={checkpoint.folder}"
        )


def recorded_changes(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """The changes that apply from here on, each with its old and its new value."""
    changes = {key: (old, new) for key, old, new in _changes(checkpoint, config, OnResume.RECORDED)}
    weights = saved_config(checkpoint).data.weights, config.data.weights
    return changes | ({"data.train's weights": weights} if weights[0] != weights[1] else {})


def _changes(checkpoint: Checkpoint, config: Config, policy: OnResume) -> Iterator[tuple[str, Any, Any]]:
    old, new = (dict(flatten(c.public())) for c in (saved_config(checkpoint), config))
    for key in old | new:
        if _comparable(old.get(key)) != _comparable(new.get(key)) and on_resume(key) is policy:
            yield key, old.get(key), new.get(key)


def _comparable(value: Any) -> Any:
    """Return a value as the first manifests held it: with URLs in any text starred out, and null for infinity."""
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return without_secrets(value)
