"""A head on a sequence's pooled state, in the place of the language model's. It is transformers' own classifier."""

import re
from dataclasses import dataclass
from typing import Any, Self

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

REGRESSION = "regression"
CLASSIFICATION = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
_CLASS = re.compile(r"\w+ForSequenceClassification")


@dataclass(frozen=True)
class Head:
    """The name of each output, and what transformers calls their loss, if it has a name for that."""

    labels: tuple[str, ...]
    problem_type: str | None = None

    @classmethod
    def unnamed(cls, outputs: int) -> Self:
        return cls(tuple(f"LABEL_{number}" for number in range(outputs)))

    @classmethod
    def saved_in(cls, settings: dict[str, Any]) -> Self | None:
        """Read a model's config.json."""
        if not any(map(_CLASS.fullmatch, settings.get("architectures") or ())):
            return None
        names = {int(number): str(name) for number, name in (settings.get("id2label") or {}).items()}
        labels = tuple(names[number] for number in sorted(names)) or cls.unnamed(settings.get("num_labels", 2)).labels
        return cls(labels, settings.get("problem_type"))

    def can_be_called(self, labels: tuple[str, ...]) -> bool:
        """Return whether these names leave each output its meaning. Mere numbers can take any names."""
        if len(labels) != len(self.labels):
            return False
        is_unnamed = all(name.removeprefix("LABEL_") == str(number) for number, name in enumerate(self.labels))
        return is_unnamed or list(map(str.casefold, labels)) == list(map(str.casefold, self.labels))

    def put_into(self, config: PreTrainedConfig) -> None:
        config.id2label = dict(enumerate(self.labels))
        config.label2id = {name: number for number, name in enumerate(self.labels)}
        config.problem_type = self.problem_type


def has_a_head(model: nn.Module) -> bool:
    return any(_CLASS.fullmatch(kind.__name__) for kind in type(model).__mro__)


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return what a classifier has beside its backbone, by name."""
    if not has_a_head(model):
        return {}
    children = ((name, child) for name, child in model.named_children() if child is not model.base_model)
    return {name: child for name, child in children if next(child.parameters(), None) is not None}


def output_layer(model: PreTrainedModel) -> nn.Linear:
    """Return the last linear layer, which has a row for each token or for each of a head's outputs."""
    if not has_a_head(model):
        return model.get_output_embeddings()
    inside = (module for child in head_modules(model).values() for module in child.modules())
    return [module for module in inside if isinstance(module, nn.Linear)][-1]


def is_part_of_the_head(model: PreTrainedModel, name: str) -> bool:
    """Return whether a language model may lack this parameter. BERT keeps its pooler inside the backbone."""
    paths = [*head_modules(model), f"{model.base_model_prefix}.pooler"]
    return has_a_head(model) and name.startswith(tuple(f"{path}." for path in paths))
