"""What a forward pass says about the routers of a mixture of experts, as sums that add up over micro-batches.

Biases that balance a router without a loss, as in DeepSeek V3, are not updated.
"""

import inspect
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from unbroken.data.load.pack import Pack, to_device
from unbroken.models.build.head import has_a_head
from unbroken.models.build.meta_model import experts


class Routing(NamedTuple):
    """The parts of the balancing loss (Fedus et al., 2021), pooled over the layers as transformers pools them.

    Attributes:
        choices: [experts] How often each was among a token's likeliest.
        probabilities: [experts] The sum of the probabilities that each was given, with its gradient.
    """

    choices: torch.Tensor
    probabilities: torch.Tensor

    @classmethod
    def of(cls, router_logits: tuple[torch.Tensor, ...], top_k: int, uses: torch.Tensor) -> Self:
        """`uses` says how many sequences each token is part of."""
        choices = uses.new_zeros(router_logits[0].shape[-1], dtype=torch.int64)
        probabilities = uses.new_zeros(len(choices), dtype=torch.float32)
        each_choice = uses.repeat_interleave(top_k)
        for logits in router_logits:
            chances = logits.flatten(0, -2).softmax(-1)
            choices.index_add_(0, chances.detach().topk(top_k).indices.flatten(), each_choice)
            probabilities = probabilities + (chances * uses[:, None].float()).sum(0)
        return cls(choices, probabilities)

    def loss(self, choices: torch.Tensor, top_k: int) -> torch.Tensor:
        """Return these tokens' part of the loss of a batch in which the experts were chosen so often."""
        tokens = (choices.sum() / top_k).clamp_min(1)
        return len(choices) * (choices / tokens * self.probabilities / tokens).sum()


def has_balancing_loss(model: PreTrainedModel) -> bool:
    """Return whether transformers gives the model that loss. Some configs have a coefficient that nothing reads."""
    if has_a_head(model):
        return False
    return experts(model.config.get_text_config()) > 0 and hasattr(inspect.getmodule(model), "load_balancing_loss_func")


def token_uses(pack: Pack) -> torch.Tensor:
    """[tokens] How many sequences each token is part of: 0 for padding, and more than 1 in a shared prompt."""
    if len(pack.tokens) > 1:
        uses = (torch.arange(pack.tokens.shape[1]) < torch.tensor(pack.lengths)[:, None]).flatten().long()
    else:
        each = [pack.prefixes.count(span) or 1 for span in range(len(pack.lengths))]
        uses = torch.tensor(each).repeat_interleave(torch.tensor(pack.lengths))
    return to_device(uses, pack.tokens.device)


def expert_loads(layers: list[nn.Module], tokens: int | None) -> torch.Tensor | None:
    """[layers, experts] How many of the last forward's first `tokens` each expert took, if they ran grouped."""
    grouped: list[Any] = [layer for layer in layers if hasattr(layer, "chosen_experts")]
    if not grouped:
        return None
    loads = grouped[0].chosen_experts.new_zeros(len(grouped), max(layer.num_experts for layer in grouped))
    for load, layer in zip(loads, grouped, strict=True):
        chosen = layer.chosen_experts[:tokens].flatten().long()
        load.index_add_(0, chosen, torch.ones_like(chosen, dtype=load.dtype))
    return loads.long()
