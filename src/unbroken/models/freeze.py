"""Narrows down which parameters train."""

from torch import nn

from unbroken.config.schema import ModelConfig
from unbroken.errors import UserError, some_of
from unbroken.models.skeleton import blocks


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
