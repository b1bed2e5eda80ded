"""Runs a classifier on a pack: its backbone once over all tokens, and then its own head on each sequence's state."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.data.load.pack import Pack, to_device
from unbroken.models.build.meta_model import pools_by_mean


def pooled_outputs(model: PreTrainedModel, pack: Pack, inputs: dict[str, Any]) -> torch.Tensor:
    """Return [targets, outputs]. `inputs` are the backbone's, and a sequence's one target is where it is pooled."""
    backbone = model.base_model
    pooler = getattr(backbone, "pooler", None)
    by_mean = pools_by_mean(model.config)
    if pooler is not None:
        backbone.pooler = None  # it would take the pack for one sequence
    try:
        hidden = backbone(**inputs, target_rows=None if by_mean else pack.target_rows)[0][0]
    finally:
        if pooler is not None:
            backbone.pooler = pooler
    states = _means(hidden, pack) if by_mean else hidden.index_select(0, pack.target_rows)

    # The model's own forward now sees each state as a sequence of one token, which is not the padding.
    tokens = pack.tokens[0].index_select(0, pack.target_rows)[:, None]
    model.set_submodule(model.base_model_prefix, _Computed(states[:, None], pooler))
    try:
        return model(input_ids=tokens).logits
    finally:
        model.set_submodule(model.base_model_prefix, backbone)


def _means(hidden: torch.Tensor, pack: Pack) -> torch.Tensor:
    """Encoders share no prefix, so each span is a sequence."""
    lengths = np.array(pack.lengths)
    owners = to_device(torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths)), hidden.device)
    sums = hidden.new_zeros((len(lengths), hidden.shape[1]), dtype=torch.float32).index_add(0, owners, hidden.float())
    return (sums / to_device(torch.from_numpy(lengths), hidden.device)[:, None]).to(hidden.dtype)


class _Computed(nn.Module):
    """Stands in for a backbone that has run already."""

    def __init__(self, states: torch.Tensor, pooler: nn.Module | None) -> None:
        super().__init__()
        self._states = states
        self._pooler = pooler

    def forward(self, *_: Any, **__: Any) -> "_Output":
        pooled = None if self._pooler is None else self._pooler(self._states)
        return _Output(last_hidden_state=self._states, pooler_output=pooled)


class _Output(NamedTuple):
    last_hidden_state: torch.Tensor
    pooler_output: torch.Tensor | None

    def __getattr__(self, name: str) -> None:
        """A classifier hands on its backbone's other results, which each family names in its own way."""
        if name.startswith("_"):
            raise AttributeError(name)
