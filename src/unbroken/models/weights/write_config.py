"""Writes an export's config.json as its base's, with only what the run has changed.

transformers would write its own version's spelling, in which an older reader silently misses settings such as RoPE's.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

Settings = dict[str, Any]

_OF_THE_FILE = ("_name_or_path", "transformers_version")
_QUANTIZATION = ("quantization_config", "compression_config")
# The keys that transformers 4 reads, where a family has its own: for full attention, and for sliding windows.
_BASES = {
    "gpt_neox": ("rotary_emb_base", None),
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", None),
}
# JSON has no infinity, which Mamba's settings need. transformers 4 writes the bare word, and 5 wraps it under this key.
_WRAPPED_FLOAT = "__float__"


def write_config(model: PreTrainedModel, base: Settings, original: Path, folder: Path, dtype: torch.dtype) -> None:
    """Write the model's config. `base` has the settings in the folder `original` as spelt there, with any overrides."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in _parts(config):
        part.dtype = dtype
    spellings = [json.loads(config.to_json_string(), object_hook=_unwrapped)]
    if base.get("model_type") == config.model_type:
        changed = copy.deepcopy(base)
        _change(changed, _read(config, base), config)
        spellings.insert(0, changed)
    with_both = copy.deepcopy(spellings[0])
    _spell_rope_both_ways(with_both, config)
    # Each family reads the old keys in its own way, so only reading a spelling back shows that it means the same.
    meant = _meaning(_read(config, spellings[-1]).to_dict())
    candidates = (with_both, *spellings)
    settings = next(each for each in candidates if _means(config, each, meant))
    if _WRAPPED_FLOAT in (original / "config.json").read_text("utf-8"):
        settings = json.loads(json.dumps(settings), parse_constant=lambda word: {_WRAPPED_FLOAT: word})
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _change(settings: Settings, read: PreTrainedConfig, wanted: PreTrainedConfig) -> None:
    """Make the settings that `read` was made from mean `wanted`."""
    had = read.to_dict()
    values = json.loads(wanted.to_json_string(use_diff=False), object_hook=_unwrapped)
    for name, value in wanted.to_dict().items():
        if name in wanted.sub_configs and value and isinstance(settings.get(name), dict):
            _change(settings[name], getattr(read, name), getattr(wanted, name))
        elif name not in _OF_THE_FILE and value != had.get(name):
            settings[name] = values[name]
    if "id2label" in settings:
        settings.pop("num_labels", None)
    for alias, name in (wanted.attribute_map | {"torch_dtype": "dtype"}).items():
        if alias in settings and name in values:
            settings[alias] = values[name]
    for name in _QUANTIZATION:  # an export holds values
        settings.pop(name, None)


def _spell_rope_both_ways(settings: Settings, config: PreTrainedConfig) -> None:
    for name in config.sub_configs:
        if isinstance(settings.get(name), dict):
            _spell_rope_both_ways(settings[name], getattr(config, name))
    parameters = getattr(config, "rope_parameters", None) or {}
    scaling = dict(parameters.get("full_attention") or parameters)
    is_newer_than_the_old_keys = "full_attention" in parameters and config.model_type not in _BASES
    if "rope_theta" not in scaling or is_newer_than_the_old_keys:
        return
    settings["rope_parameters"] = copy.deepcopy(parameters)
    base, sliding_base = _BASES.get(config.model_type, ("rope_theta", None))
    settings[base] = scaling.pop("rope_theta")
    if sliding_base:
        settings[sliding_base] = parameters["sliding_attention"]["rope_theta"]
    if share := scaling.pop("partial_rotary_factor", None):
        settings["rotary_pct" if config.model_type == "gpt_neox" else "partial_rotary_factor"] = share
    is_plain = scaling["rope_type"] == "default" and "mrope_section" not in scaling
    if settings.get("rope_scaling") or is_plain:
        return
    scaling["type"] = scaling["rope_type"]  # which models with their own code read
    if config.model_type == "phi3":  # it takes no other keys
        scaling = {name: value for name, value in scaling.items() if name in ("type", "short_factor", "long_factor")}
    settings["rope_scaling"] = scaling


def _parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    return [config, *filter(None, (getattr(config, name) for name in config.sub_configs))]


def _read(like: PreTrainedConfig, settings: Settings) -> PreTrainedConfig:
    return type(like).from_dict(copy.deepcopy(settings))


def _unwrapped(settings: Settings) -> Settings | float:
    return float(settings[_WRAPPED_FLOAT]) if _WRAPPED_FLOAT in settings else settings


def _means(like: PreTrainedConfig, settings: Settings, meant: Settings) -> bool:
    try:
        read = _read(like, settings)
    except Exception:  # each architecture validates in its own way
        return False
    return _includes(_meaning(read.to_dict()), meant)


def _meaning(settings: Settings) -> Settings:
    """Leave out what only repeats another key, or tells of the file."""
    unsaid = (*_OF_THE_FILE, "type") if "rope_type" in settings else _OF_THE_FILE
    kept = {name: value for name, value in settings.items() if name not in unsaid}
    return {name: _meaning(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _includes(whole: Settings, part: Settings) -> bool:
    """Return whether all of `part` is there. A config also keeps any keys that it does not know."""
    for name, value in part.items():
        if isinstance(value, dict) and "model_type" in value and isinstance(whole.get(name), dict):
            if not _includes(whole[name], value):
                return False
        elif whole.get(name) != value:
            return False
    return True
