"""A language model inside a multimodal checkpoint. Only it trains, and the towers beside it are never even loaded."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from unbroken.models.skeleton import blocks, language_model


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
    return paths[language_model(model)], paths[model.get_output_embeddings()]
