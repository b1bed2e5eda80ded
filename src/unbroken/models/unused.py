"""Finds the parameters that text never reaches, such as a vision tower's or cross-attention's.

Weight decay would shrink them at every step. No engine can tell them from those whose gradient is zero, so they are
found beforehand, on a small copy of the model.
"""

import logging
import re
from dataclasses import replace

import torch

from unbroken.data.pack import pack
from unbroken.errors import summarise
from unbroken.models.fast_path import probes, shrunk
from unbroken.models.lora_names import base_name
from unbroken.models.scorer import Scorer
from unbroken.models.skeleton import Architecture, materialise
from unbroken.models.start import StartingModel

log = logging.getLogger(__name__)

_ADAPTERS_PART = re.compile(r"\.(lora_\w+|modules_to_save)\..*")
_EXPERTS_NUMBER = re.compile(r"(?<=experts\.)\d+")


def unused_parameters(start: StartingModel, max_length: int) -> frozenset[str]:
    """Return the names of the parameters that would train, but that get no gradient from any text."""
    try:
        small = replace(start.architecture, config=shrunk(start.architecture.config, max_length))
        unreached = _unreached(small)
    except Exception as error:  # an unknown architecture may raise anything, and still trains
        log.warning("Weight decay applies to any parameter that is never used, too: %s", summarise(error))
        return frozenset()
    trained = (name for name, parameter in start.skeleton().named_parameters() if parameter.requires_grad)
    return frozenset(name for name in trained if _kind_of(name) in unreached)


def _unreached(small: Architecture) -> set[str]:
    model = small.skeleton().eval()
    model.set_experts_implementation("eager")  # which takes any width
    parameters = dict(model.named_parameters())
    for parameter in parameters.values():
        materialise(parameter, torch.device("cpu"))
    model.requires_grad_(True)
    total = Scorer(model, fast=False)(pack(probes(small.masked)[:1], padded=True)).logprobs.sum()
    gradients = torch.autograd.grad(total, list(parameters.values()), allow_unused=True)
    reached = (name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None)
    return set(map(_kind_of, parameters)) - set(map(_kind_of, reached))


def _kind_of(name: str) -> str:
    """An adapter goes with the weight that it adapts, and an expert with the others of its layer."""
    return _EXPERTS_NUMBER.sub("*", _ADAPTERS_PART.sub(".weight", base_name(name)))
