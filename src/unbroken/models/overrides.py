"""Applies `model.overrides` to a model's settings. A nested setting keeps whatever an override does not name."""

from typing import Any

from transformers import PreTrainedConfig

from unbroken.errors import UserError, did_you_mean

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
