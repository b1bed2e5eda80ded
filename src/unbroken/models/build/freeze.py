"""Narrows down which parameters train."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from unbroken.config.schema import ModelConfig
from unbroken.errors import UserError, some_of
from unbroken.models.build.head import output_layer
from unbroken.models.build.meta_model import blocks, language_model

# A language model inside a multimodal checkpoint. Only it trains, and the towers beside it are never even loaded.


def beside_the_text(model: PreTrainedModel) -> list[str]:
    """Return the paths of a wrapper's towers and projectors: all that has weights, but the decoder and the head."""
    own = _text_paths(model)

    def others(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            path = prefix + name
            if any(each.startswith(f"{path}.") for each in own):
                yield from others(child, f"{path}.")
            elif path not in own and next(child.parameters(), None) is not None:
                yield path

    return list(others(model, ""))


def keep_only_the_text(model: PreTrainedModel) -> None:
    """Take the towers out and freeze the rest of the wrapper. Projectors stay, since some models run them on text."""
    own = {parameter for path in _text_paths(model) for parameter in model.get_submodule(path).parameters()}
    for parameter in set(model.parameters()) - own:
        parameter.requires_grad_(False)
    for path in beside_the_text(model):
        module = model.get_submodule(path)
        if isinstance(module, PreTrainedModel) or next(blocks(module), None) is not None:
            model.set_submodule(path, nn.Module())


def text_only_names(model: PreTrainedModel) -> dict[str, str]:
    """Map the paths of the language model's modules and parameters to those that it has in a class of its own."""
    decoder, head = _text_paths(model)
    names: dict[str, str] = {}
    for path, plain in ((decoder, "model"), (head, "lm_head")):
        module = model.get_submodule(path)
        names |= {path + name[len(plain) :]: name for name, _ in module.named_modules(prefix=plain)}
        names |= {path + name[len(plain) :]: name for name, _ in module.named_parameters(prefix=plain)}
    return names


def _text_paths(model: PreTrainedModel) -> tuple[str, str]:
    paths = {module: path for path, module in model.named_modules()}
    return paths[language_model(model)], paths[output_layer(model)]


# What the config freezes.


def freeze(model: nn.Module, config: ModelConfig, other_names: dict[str, str]) -> None:
    """Apply `trainable`, `freeze_layers` and `freeze_embeddings`.

    Each only ever freezes, so they combine with each other and with an adapter. A pattern may match a parameter's name
    or the one in `other_names`.
    """
    named = list(model.named_parameters(remove_duplicate=False))
    named += [(other_names[name], parameter) for name, parameter in named if name in other_names]
    for pattern in config.trainable:
        if not any(pattern.search(name) for name, parameter in named if parameter.requires_grad):
            examples = some_of(name for name, parameter in named if parameter.requires_grad)
            raise UserError(
                f"model.trainable: {pattern.pattern} matches no parameter that could train, such as {examples}."
            )
    if config.trainable:
        matched = {parameter for name, parameter in named if any(pattern.search(name) for pattern in config.trainable)}
        for parameter in set(model.parameters()) - matched:
            parameter.requires_grad_(False)

    layers = list(blocks(model))
    if config.freeze_layers > len(layers):
        raise UserError(f"model.freeze_layers: the model has only {len(layers)} layers.")
    frozen = layers[: config.freeze_layers]
    if config.freeze_embeddings:
        frozen += [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for module in frozen:
        module.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("model: freeze_embeddings, freeze_layers and trainable leave nothing to train.")
