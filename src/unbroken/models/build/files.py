"""Finds a model's files, and reads its config with the user's overrides."""

import os
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from transformers import AutoConfig, PreTrainedConfig

from unbroken.config.data import local_cache
from unbroken.config.documents import read_document
from unbroken.errors import UserError, did_you_mean, summarise
from unbroken.models.build.head import Head
from unbroken.models.build.tokenizer_files import TOKENIZER_FILES, reason_for
from unbroken.models.weights.scaled import quantization_of, refusal, unreadable_format
from unbroken.storage import Location, StorageError, from_the_hub, is_url, mirror, strictly

# Applies `model.overrides` to a model's settings. A nested setting keeps whatever an override does not name.


Settings = dict[str, Any]

# Config fields that transformers takes from any model without declaring them.
_UNDECLARED_FIELDS = {"tie_word_embeddings", "is_decoder"}
# The fields that all end up in `rope_parameters`.
_ROPE_VALUES = ("rope_theta", "partial_rotary_factor")
_ROPE_FIELDS = ("rope_parameters", "rope_scaling", *_ROPE_VALUES)
_TEXT = "text_config"


def overridden(
    config: PreTrainedConfig, saved: Settings, overrides: Settings, joins_rope: bool, key: str = "model.overrides"
) -> Settings:
    """Return the settings that `config` was made from, with other values.

    Args:
        joins_rope: Whether RoPE's several spellings count as one setting. In the first release they did not.
    """
    settings = dict(saved)
    overrides = _for_the_text(config, overrides)
    if joins_rope and getattr(config, "rope_parameters", None) and overrides.keys() & _ROPE_FIELDS:
        settings = {field: value for field, value in settings.items() if field not in _ROPE_FIELDS}
        settings["rope_parameters"] = _rope(config.rope_parameters, overrides, key)
        overrides = {name: value for name, value in overrides.items() if name not in _ROPE_FIELDS}
    for name, value in overrides.items():
        if not hasattr(config, name) and name not in _UNDECLARED_FIELDS:
            suggestion = did_you_mean(name, [*config.get_text_config().to_dict(), *config.attribute_map])
            raise UserError(f"{key}.{name}: {type(config).__name__} has no such field.{suggestion}")
        field = config.attribute_map.get(name, name)
        if joins_rope and isinstance(value, dict) and isinstance(part := getattr(config, field), PreTrainedConfig):
            settings[field] = overridden(part, settings.get(field) or {}, value, joins_rope, f"{key}.{name}")
        else:
            settings[field] = _merged(settings.get(field), value)
    if isinstance(layers := overrides.get("num_hidden_layers"), int):
        for field, value in settings.items():
            per_layer = "layer" in field and isinstance(value, list) and len(value) == config.num_hidden_layers
            if per_layer and field not in overrides:
                settings[field] = [value[layer % len(value)] for layer in range(layers)]
        if (own := settings.get("per_layer_config")) and "per_layer_config" not in overrides:
            own = {int(layer): values for layer, values in own.items()}
            origins = {layer: layer % config.num_hidden_layers for layer in range(layers)}
            settings["per_layer_config"] = {layer: own[origin] for layer, origin in origins.items() if origin in own}
    return settings


def _for_the_text(config: PreTrainedConfig, overrides: Settings) -> Settings:
    """Hand the fields that a wrapper lacks to its language model."""
    if _TEXT not in config.sub_configs or not isinstance(overrides.get(_TEXT, {}), dict):
        return overrides
    text = getattr(config, _TEXT)
    names = {n for n in overrides if n in _ROPE_FIELDS or (hasattr(text, n) and not hasattr(config, n))}
    if not names:
        return overrides
    inner = {name: overrides[name] for name in names} | overrides.get(_TEXT, {})
    return {name: value for name, value in overrides.items() if name not in names} | {_TEXT: inner}


def _rope(current: Settings, overrides: Settings, key: str) -> Settings:
    """Where each type of layer has a RoPE of its own, values that name no type are for full attention."""
    named = {name: overrides[name] for name in _ROPE_VALUES if name in overrides}
    for name in ("rope_scaling", "rope_parameters"):
        value = overrides.get(name, {})
        if not isinstance(value, dict | None):
            raise UserError(f"{key}.{name}: got {value!r}, but it must be a mapping, such as {{factor: 4.0}}.")
        named |= {"rope_type": "default"} if value is None else value
    if "type" in named:
        named["rope_type"] = named.pop("type")
    types = [name for name, value in current.items() if isinstance(value, dict)]
    if types:
        loose = {name: value for name, value in named.items() if name not in types}
        for_all = dict.fromkeys(["full_attention"] if "full_attention" in types else types, loose)
        named = _merged(for_all, {name: value for name, value in named.items() if name in types})
    return _merged(current, named)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old.get(name), value) for name, value in new.items()}
    return new


# Finds a model's files, in a folder or on the Hub, and reads its config.


# A model's terms bind what is made of it.
LICENCES = ["LICEN[SC]E*", "NOTICE*", "USE_POLICY*"]
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.py", *TOKENIZER_FILES, *LICENCES]
_SUBFOLDERS = ["*/*"]
_WEIGHTS = ["*model*.safetensors", "*model*.bin"]


@dataclass(frozen=True)
class ModelFiles:
    """A local folder: the user's own, a download of Hub commit `revision`, or a `private` copy that only we know of."""

    folder: Path
    revision: str | None = None
    private: bool = False


def locate(name: str, key: str, revision: str | None = None, weights: bool = False) -> ModelFiles:
    """A folder as it is, or a Hub repository downloaded. `key` is the config key, for errors."""
    if is_url(name):
        if not (remote := Location.of(name)).is_folder():
            raise UserError(f"{key}: {name} is not a folder. Name a model's folder or its Hub id.")
        return ModelFiles(on_this_node(remote, weights), private=not remote.is_local)
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(path)
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{key}: {name} is not a folder (from {Path.cwd()}). Name a model's folder or its Hub id.")

    problem = f"{key}: {name} is not a folder, and the Hub did not provide it."
    folder = from_the_hub(partial(_snapshot, name, revision, _SMALL_FILES), name, problem)
    if weights:
        from_the_hub(partial(_download_weights, name, folder), name, problem)
    return ModelFiles(folder, revision=folder.name)


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=_SUBFOLDERS))


def _download_weights(name: str, folder: Path) -> None:
    """Download weights. `snapshot_download` takes any error for being offline, and returns what the cache has."""
    _snapshot(name, folder.name, _WEIGHTS[:1])
    if any(_has_all_weights(folder, pattern) for pattern in _WEIGHTS):
        return
    listed = [file.rfilename for file in HfApi().model_info(name, revision=folder.name).siblings or []]
    for pattern in _WEIGHTS:
        if files := [file for file in listed if fnmatch(file, pattern) and "/" not in file]:
            for file in files:
                hf_hub_download(name, file, revision=folder.name)
            return


def _has_all_weights(folder: Path, pattern: str) -> bool:
    indexes = (read_document(index).get("weight_map", {}) for index in folder.glob(f"{pattern}.index.json"))
    shards = {shard for index in indexes for shard in index.values()}
    return any(folder.glob(pattern)) and all((folder / shard).is_file() for shard in shards)


def on_this_node(folder: Location, weights: bool) -> Path:
    """A model's folder as a path, downloaded if it is remote."""
    if folder.is_local:
        return Path(folder.path)
    patterns = list(_SMALL_FILES)
    if weights:
        patterns += ["*.safetensors", "*model*.bin"]
    return mirror(folder, download_folder(), lambda name: any(fnmatch(name, pattern) for pattern in patterns))


def is_small_file(name: str) -> bool:
    """Return whether a file of this name can be part of a model's config, tokenizer or code."""
    return any(fnmatch(name, pattern) for pattern in _SMALL_FILES)


def download_folder() -> Path:
    """Where this node keeps copies of remote models. On many clusters the nodes cannot write to a user's home."""
    folder = local_cache() / "models"
    existing = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if existing.is_dir() and os.access(existing, os.W_OK):
        return folder
    private = Path(tempfile.gettempdir(), f"unbroken-models-{os.getuid()}")
    private.mkdir(mode=0o700, exist_ok=True)
    if private.lstat().st_uid != os.getuid():
        raise UserError(f"Cannot write to {folder}, and {private} is another user's. Set XDG_CACHE_HOME.")
    return private


def adapters_base(name: str) -> tuple[str, str | None] | None:
    """The base model and the revision that an adapter is for, or None for anything that is not an adapter."""
    folder = locate(name, "MODEL").folder
    if not (folder / "adapter_config.json").is_file():
        return None
    if (folder / "base/config.json").is_file():  # it came with the export, wherever that has been moved
        return str(folder / "base"), None
    settings = read_document(folder / "adapter_config.json")
    return str(settings.get("base_model_name_or_path")), settings.get("revision")


def head_of(folder: Path) -> Head | None:
    """Return the head of the model in a folder, if that is a sequence classifier."""
    return Head.saved_in(read_document(folder / "config.json")) if (folder / "config.json").is_file() else None


def read_config(
    folder: Path, key: str, overrides: dict[str, Any], trust_remote_code: bool, joins_rope: bool = True
) -> PreTrainedConfig:
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise UserError(f"{key}: {folder} is an adapter. Name its base model here, and name it in model.adapter.")
        raise UserError(f"{key}: {folder} has no config.json, so it is not a transformers model.")
    try:
        config = strictly(partial(AutoConfig.from_pretrained, folder, trust_remote_code=trust_remote_code), folder)
    except StorageError:
        raise
    except Exception as error:  # transformers raises half a dozen kinds for a bad file
        raise UserError(f"{key}: cannot read the config in {folder}: {reason_for(error)}") from error
    if name := unreadable_format(quantization_of(folder)):
        raise UserError(f"{key}: {refusal(folder, name)}")
    if overrides:
        settings = saved_settings(folder, config, overrides, joins_rope)
        try:  # afresh, so that what the config derives from the values follows
            config = type(config).from_dict(settings)
        except Exception as error:  # each architecture validates in its own way
            raise UserError(f"model.overrides: {summarise(error)}") from error
    for part in (config, config.get_text_config()):  # the weights are read as their values
        vars(part).pop("quantization_config", None)
        vars(part).pop("compression_config", None)
    return config


def saved_settings(folder: Path, config: PreTrainedConfig, overrides: Settings, joins_rope: bool) -> Settings:
    """Return the settings of the `config` that was read from `folder`, as they are spelt there, with the overrides."""
    saved, _ = strictly(partial(type(config).get_config_dict, folder), folder)
    saved.pop("_commit_hash", None)
    return overridden(config, saved, overrides, joins_rope)
