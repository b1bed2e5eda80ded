"""Finds a model's files, in a folder or on the Hub, and reads its config and tokenizer."""

import os
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from unbroken.config.data import local_cache
from unbroken.config.documents import read_document
from unbroken.errors import UserError, summarise
from unbroken.models.bitsandbytes_format import is_published_in_nf4
from unbroken.models.overrides import overridden
from unbroken.storage import Location, StorageError, from_the_hub, is_url, mirror, strictly

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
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

    refusal = f"{key}: {name} is not a folder, and the Hub did not provide it."
    folder = from_the_hub(partial(_snapshot, name, revision, _SMALL_FILES), name, refusal)
    if weights:
        from_the_hub(partial(_download_weights, name, folder), name, refusal)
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


def has_tokenizer(folder: Path) -> bool:
    return any(
        (folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
    )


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
        raise UserError(f"{key}: cannot read the config in {folder}: {_reason(error)}") from error
    is_quantized = is_published_in_nf4(folder, key)
    if overrides:
        config = _overridden(config, folder, overrides, joins_rope)
    if is_quantized:  # the weights are read as their values
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
    return config


def _overridden(
    config: PreTrainedConfig, folder: Path, overrides: dict[str, Any], joins_rope: bool
) -> PreTrainedConfig:
    """The config built afresh with other values, so that what it derives from them follows."""
    saved, _ = strictly(partial(type(config).get_config_dict, folder), folder)
    settings = overridden(config, saved, overrides, joins_rope)
    try:
        return type(config).from_dict(settings)
    except Exception as error:  # each architecture validates in its own way
        raise UserError(f"model.overrides: {summarise(error)}") from error


def read_tokenizer(folder: Path, key: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    advice = "Set model.tokenizer to a folder or Hub id that has one."
    try:
        tokenizer = strictly(
            partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=trust_remote_code), folder
        )
    except StorageError:
        raise
    except Exception as error:  # as for the config, and `tokenizers` raises a bare Exception
        raise UserError(f"{key}: cannot load a tokenizer from {folder}. {advice} ({_reason(error)})") from error
    # Given only a config.json, transformers makes up a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{key}: {folder} has no tokenizer files. {advice}")
    if not tokenizer.chat_template and (file := folder / "chat_template.json").is_file():  # a processor's
        tokenizer.chat_template = read_document(file).get("chat_template")
    return tokenizer


def _reason(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository. Read that code, then set model.trust_remote_code: true."
    return summarise(error)
