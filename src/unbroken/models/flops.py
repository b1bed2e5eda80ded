"""The floating-point operations that a pack needs. Padding and recomputation are not counted, since they are waste."""

from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import PreTrainedModel

from unbroken.data.pack import Pack
from unbroken.models.last_block import last_feed_forward


@dataclass(frozen=True)
class Flops:
    """Of a forward pass: for each token, target, and pair of a query and a key. `_trained` is the part that trains."""

    token: float
    token_trained: float
    target: float
    target_trained: float
    pair: float
    causal: bool

    @classmethod
    def of(cls, model: PreTrainedModel, causal: bool) -> Self:
        config, head = model.config.get_text_config(), getattr(model.get_output_embeddings(), "weight", None)
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        experts = next(
            (n for name in ("num_local_experts", "num_experts", "n_routed_experts") if (n := getattr(config, name, 0))),
            1,
        )
        active = (getattr(config, "num_experts_per_tok", None) or 1) / experts
        costs = {
            parameter: 2 * parameter.numel() * (active if ".experts." in name else 1)
            for name, parameter in model.named_parameters()
            if parameter.ndim > 1 and (parameter is head or parameter not in tables)
        }
        late = {head, *(parameter for module in last_feed_forward(model) for parameter in module.parameters())}
        by_token, by_target = ([p for p in costs if (p in late) == is_late] for is_late in (False, True))
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // max(1, heads))
        return cls(
            token=sum(costs[p] for p in by_token),
            token_trained=sum(costs[p] for p in by_token if p.requires_grad),
            target=sum(costs[p] for p in by_target),
            target_trained=sum(costs[p] for p in by_target if p.requires_grad),
            pair=4 * width * getattr(config, "num_hidden_layers", 0),
            causal=causal,
        )

    def of_pack(self, pack: Pack, backward: bool) -> float:
        pairs = sum(
            length * (length / (1 + self.causal) + (0 if prefix is None else pack.lengths[prefix]))
            for length, prefix in zip(pack.lengths, pack.prefixes, strict=True)
        )
        return self.total(sum(pack.lengths), len(pack.labels), pairs, backward)

    def total(self, tokens: float, targets: float, pairs: float, backward: bool) -> float:
        """Backward multiplies by each matrix once for its input, and once more if it trains."""
        linear, attention = self.token * tokens + self.target * targets, self.pair * pairs
        if not backward:
            return linear + attention
        return 2 * linear + self.token_trained * tokens + self.target_trained * targets + 3 * attention
