"""What may change between two attempts of one run: each config field declares its policy."""

import math
from collections.abc import Iterator
from typing import Any

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.documents import flatten
from unbroken.config.section import OnResume
from unbroken.data.fingerprint import fingerprint
from unbroken.data.prepare.write import CHATS_VERSION
from unbroken.errors import UserError, without_secrets
from unbroken.runs.chain import saved_config
from unbroken.runs.data_settings import as_begun
from unbroken.runs.history import on_resume
from unbroken.runs.inputs import Inputs
from unbroken.runs.sources import CONVERSATIONS

# Recorded because they decide where patience ends and what training leaves out. They also apply to a finished run.
EVALUATION_KEYS = ("data.eval", "eval.every_steps", "eval.every_epoch", "checkpoint.keep_best")
_WEIGHTED = "data.train (weighted or not)"
_HOW_TO_ADD = "write data.train as [{path: old.jsonl}, {path: new.jsonl}]"
_NEWER_KEYS = ("data.split_turns", "model.eos_token", "model.special_tokens", "model.quantize")


def identity(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Fingerprint what the config's paths hold, by key."""
    weighted = {_WEIGHTED: bool(config.data.weights)}
    return inputs.sources.identity(config) | {TRAIN: inputs.corpora(config)[TRAIN].fingerprint} | weighted


def reference_fingerprint(config: Config, held: dict[str, Any], dtype: object) -> str:
    """Fingerprint all that the reference's scores depend on. `held` is the run's `identity`."""
    settings = {key: value for key, value in flatten(config.public()) if on_resume(key) is OnResume.REFUSED}
    settings = {key: value for key, value in settings.items() if not key.startswith("optimizer.")}
    for key in _NEWER_KEYS:  # so that stored scores stay found
        if not settings[key]:
            del settings[key]
    if config.same_bits:  # other runs' scores depend, in their last bits, on which examples were scored together
        settings |= {"train.threads": config.train.threads, "model.fast_path": config.model.fast_path}
    return fingerprint(settings, held, str(dtype))


def saved_source_count(checkpoint: Checkpoint) -> int:
    """Return how many sources the run was training on at this checkpoint."""
    return len(saved_config(checkpoint).data.sources()[TRAIN])


def refuse_changes(
    checkpoint: Checkpoint, config: Config, now: dict[str, Any] | None = None, verb: str = "continue"
) -> None:
    """Stop if this config would make another run of the checkpoint.

    Args:
        now: The config's `identity`, once that is known.
        verb: What the user has asked to do with the run, for the error.
    """
    earlier = checkpoint.manifest.identity
    changed = {key: (old, new) for key, old, new in _changes(checkpoint, config, OnResume.REFUSED)}
    if checkpoint.manifest.automatic_limit and "data.max_length" in changed:
        old_length, new_length = changed["data.max_length"]
        if new_length > old_length and not (now and earlier[TRAIN] != now[TRAIN]):  # it grows for longer rows
            del changed["data.max_length"]
    changes = [f"{key} no longer holds what it did" for key, value in (now or {}).items() if earlier.get(key) != value]
    changes += [f"{key} was {old!r} and is now {new!r}" for key, (old, new) in changed.items()]
    was_rendered_otherwise = earlier.get(CONVERSATIONS) and checkpoint.manifest.rendering < CHATS_VERSION
    if now and was_rendered_otherwise and earlier[TRAIN] != now[TRAIN]:
        raise UserError(
            f"Cannot {verb} {config.run_dir}: an earlier release prepared its chats, and unless they have changed, "
            "it chose other targets, some of which may have been wrong. Name the data.cache that still holds that "
            f"data, or {_how_to_start_anew(checkpoint, config)}"
        )
    if changes:
        has_other_data = now and earlier[TRAIN] != now[TRAIN]
        adding = f"To add data, {_HOW_TO_ADD} and set data.add_sources. " if has_other_data else ""
        raise UserError(
            f"Cannot {verb} {config.run_dir} from step {checkpoint.manifest.step}: {'; '.join(changes)}. {adding}"
            f"Undo the change, or {_how_to_start_anew(checkpoint, config)}"
        )


def _how_to_start_anew(checkpoint: Checkpoint, config: Config) -> str:
    overrides = f"run_dir=NEW model.path={checkpoint.folder}"
    if config.model.quantize and saved_config(checkpoint).model.quantize:
        overrides += " model.quantize=null"  # its adapter is merged in, and must not be rounded away
    return f"start a new run from these weights: {overrides}"


def refuse_other_data(
    checkpoint: Checkpoint, config: Config, inputs: Inputs, now: dict[str, Any], may_add: bool, verb: str = "continue"
) -> None:
    """Do as `refuse_changes` with the run's identity, but let new sources follow the old if the run `may_add` them."""
    saved = saved_config(checkpoint)
    before = saved_source_count(checkpoint)
    count = len(config.data.sources()[TRAIN])
    earlier = checkpoint.manifest.identity
    if count > before and _first_sources(config, inputs, before) == earlier[TRAIN]:
        if not may_add:
            problem = "data.train has more sources than the run had. To add them, set data.add_sources=true"
            raise UserError(f"Cannot {verb} {config.run_dir} from step {checkpoint.manifest.step}: {problem}.")
        if config.data.weights and not saved.data.weights and before > 1:
            raise UserError("data.train: the run shuffles its sources together, so it cannot take weights now.")
        if saved.data.weights and not config.data.weights:
            raise UserError("data.train: the run has weights, so the new sources need them too.")
        now = now | {TRAIN: earlier[TRAIN], _WEIGHTED: earlier[_WEIGHTED]}
    elif count < before and now[TRAIN] != earlier[TRAIN]:
        raise UserError(
            f"Cannot {verb} {config.run_dir}: data.train no longer holds what it did, which was {before} sources. "
            f"List them all, as {config.run_dir}/config.yaml does."
        )
    elif config.data.add_sources and now[TRAIN] != earlier[TRAIN]:
        raise UserError(
            f"data.add_sources: data.train must begin with the run's {before} source{'s' * (before > 1)}, unchanged. "
            f"A list of plain paths is one source, so {_HOW_TO_ADD}."
        )
    refuse_changes(checkpoint, config, now, verb)


def refuse_other_examples(checkpoint: Checkpoint, config: Config, inputs: Inputs) -> None:
    """Stop unless the sources that the checkpoint was trained on still hold what they did."""
    if _first_sources(config, inputs, saved_source_count(checkpoint)) != checkpoint.manifest.identity[TRAIN]:
        raise UserError(f"{TRAIN} no longer holds what it did. Put back the files that the run was trained on.")


def _first_sources(config: Config, inputs: Inputs, count: int) -> str:
    return inputs.corpora(config)[TRAIN].of_first(count).fingerprint


def recorded_changes(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """The changes that apply from here on, each with its old and its new value."""
    changes = {key: (old, new) for key, old, new in _changes(checkpoint, config, OnResume.RECORDED)}
    saved = saved_config(checkpoint)
    old_sources = [str(source) for source in saved.data.sources()[TRAIN]]
    new_sources = [str(source) for source in config.data.sources()[TRAIN]]
    if len(old_sources) != len(new_sources):
        changes[TRAIN] = (old_sources, new_sources)
    if saved.data.weights != config.data.weights:
        changes["data.train's weights"] = (saved.data.weights, config.data.weights)
    return changes


def _changes(checkpoint: Checkpoint, config: Config, policy: OnResume) -> Iterator[tuple[str, Any, Any]]:
    old, new = (dict(flatten(as_begun(c, checkpoint.manifest).public())) for c in (saved_config(checkpoint), config))
    deterministic = config.train.deterministic is True
    for key in old | new:
        if _comparable(old.get(key)) != _comparable(new.get(key)) and on_resume(key, deterministic) is policy:
            yield key, old.get(key), new.get(key)


def _comparable(value: Any) -> Any:
    """Return a value as the first manifests held it: with URLs in any text starred out, and null for infinity."""
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return without_secrets(value)
