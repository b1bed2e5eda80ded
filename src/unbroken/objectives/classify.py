"""Sequence classification by cross-entropy, or regression by the squared error, as in transformers."""

import math
from statistics import fmean

import torch
from torch.nn.functional import cross_entropy, one_hot

from unbroken.config.objectives import ClassifyConfig
from unbroken.data.example import Example
from unbroken.data.load.batches import MicroBatch
from unbroken.data.load.pack import Sequence
from unbroken.data.values import Class, Columns, Number
from unbroken.objectives.base import MAIN, Context, Objective, Sum, Terms


class Classify(Objective):
    kind = "texts"
    head = "label"

    @classmethod
    def columns_for(cls, config: ClassifyConfig) -> Columns:
        if config.regression is True:
            return {"label": Number()}
        names = tuple(config.labels) if config.labels else None
        return {"label": Class(names, may_be_a_number=config.regression == "auto" and not names)}

    def views(self, example: Example, previous: Example | None) -> dict[str, list[Sequence]]:
        return {MAIN: self.pooled(example)}

    def terms(self, batch: MicroBatch, context: Context) -> Terms:
        outputs = context.policy(batch.packs[MAIN]).outputs
        labels = batch.column("label")
        # An F1 or a correlation is no mean over examples, so an evaluation gathers the means that it follows from.
        evaluates = not torch.is_grad_enabled()
        if labels.is_floating_point():
            losses = (outputs[:, 0] - labels) ** 2
            metrics = _moments(outputs[:, 0].double(), labels.double()) if evaluates else {}
        else:
            losses = cross_entropy(outputs, labels, reduction="none")
            metrics = {"accuracy": (outputs.argmax(-1) == labels).sum()}
            metrics |= _by_class(outputs, labels) if evaluates else {}
        return Terms([Sum(losses.sum(), per="examples")], {name: Sum(x, per="examples") for name, x in metrics.items()})

    def derived(self, metrics: dict[str, float], training: bool) -> dict[str, float]:
        if "_xy" in metrics:
            spreads = (metrics["_xx"] - metrics["_x"] ** 2) * (metrics["_yy"] - metrics["_y"] ** 2)
            covariance = metrics["_xy"] - metrics["_x"] * metrics["_y"]
            return {"pearson": covariance / math.sqrt(spreads) if spreads > 0 else 0.0}
        # As in scikit-learn, a class that is neither a label nor a prediction does not count.
        named = {name.removeprefix("_named/"): share for name, share in metrics.items() if name.startswith("_named/")}
        scores = [2 * metrics[f"_right/{number}"] / share for number, share in named.items() if share]
        return {"macro_f1": fmean(scores)} if scores else {}


def _by_class(outputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    """Count how often each class is rightly predicted, and how often it is a label or a prediction."""
    predicted, true = (one_hot(each, outputs.shape[1]) for each in (outputs.argmax(-1), labels))
    counts = {"_right": (predicted * true).sum(0), "_named": (predicted + true).sum(0)}
    return {f"{name}/{number}": count for name, each in counts.items() for number, count in enumerate(each)}


def _moments(x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"_x": x.sum(), "_y": y.sum(), "_xx": x @ x, "_yy": y @ y, "_xy": x @ y}
