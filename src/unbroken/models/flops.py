"""The floating-point operations that a pack needs. Padding and recomputation are not counted, since they are waste."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from unbroken.data.pack import Pack
from unbroken.models.last_block import last_feed_forward
from unbroken.models.settings import experts, largest, per_layer
from unbroken.models.skeleton import blocks


@dataclass(frozen=True)
class _Rates:
    """The operations for each token, each target, and each pair of a query and a key, by window."""

    token: float
    target: float
    pair: dict[float, float]


class Flops:
    def __init__(self, model: PreTrainedModel, causal: bool) -> None:
        self._causal = causal
        self._rates = {backward: _rates(model, backward) for backward in (False, True)}

    def of_pack(self, pack: Pack, backward: bool) -> float:
        starts = (0 if prefix is None else pack.lengths[prefix] for prefix in pack.prefixes)
        return self.of_spans(zip(starts, pack.lengths, strict=True), len(pack.labels), backward)

    def of_spans(self, spans: Iterable[tuple[float, float]], targets: float, backward: bool) -> float:
        """Each span is the length of its prefix and its own."""
        rates = self._rates[backward]
        total = rates.target * targets
        for start, length in spans:
            total += rates.token * length
            for window, rate in rates.pair.items():
                total += rate * (self._pairs(start + length, window) - self._pairs(start, window))
        return total

    def _pairs(self, length: float, window: float) -> float:
        reach = min(length, window)
        return (reach * length - reach**2 / 2) * (1 if self._causal else 2)


def _rates(model: PreTrainedModel, backward: bool) -> _Rates:
    """Count a model's operations.

    Backward goes down to the first parameter that trains, with one product for a matrix, or two if that trains.
    """
    config = model.config.get_text_config()
    head = getattr(model.get_output_embeddings(), "weight", None)
    language = model if config is model.config else model.get_decoder()  # text never runs a vision tower
    parameters = list(language.parameters())
    layers = list(blocks(language))
    reached = dict(zip(parameters, accumulate((backward and p.requires_grad for p in parameters), max), strict=True))
    tables = {module.weight for module in language.modules() if isinstance(module, nn.Embedding)}
    in_blocks = {parameter for layer in layers for parameter in layer.parameters()}
    at_targets = {parameter for module in last_feed_forward(model) for parameter in module.parameters()}
    windows = _windows(config)
    active = (largest(config, "num_experts_per_tok") or 1) / (experts(config) or 1)

    token = 0.0
    target = 0 if head is None else 2 * head.numel() * (1 + backward * (1 + head.requires_grad))
    for name, matrix in language.named_parameters():
        if matrix.ndim > 1 and matrix is not head and matrix not in tables:
            cost = 2 * matrix.numel() * (1 + reached[matrix] * (1 + matrix.requires_grad))
            cost *= active if ".experts." in name else 1
            cost *= max(1, len(windows) // len(layers)) if matrix in in_blocks else 1  # ALBERT runs one block again
            token, target = (token, target + cost) if matrix in at_targets else (token + cost, target)

    pair: dict[float, float] = defaultdict(float)
    for number, (window, width) in enumerate(zip(windows, _attention_widths(config), strict=False)):
        own = layers[number * len(layers) // len(windows)].parameters() if layers else parameters
        pair[window] += 4 * width * (3 if any(reached[parameter] for parameter in own) else 1)
    return _Rates(token, target, pair)


def _windows(config: PreTrainedConfig) -> list[float]:
    """How far back each layer attends."""
    each = zip(per_layer(config, "sliding_window"), per_layer(config, "layer_types"), strict=False)
    return [window if window and kind in (None, "sliding_attention") else math.inf for window, kind in each]


def _attention_widths(config: PreTrainedConfig) -> list[int]:
    each = zip(per_layer(config, "num_attention_heads"), per_layer(config, "head_dim"), strict=False)
    widths = []
    for heads, size in each:
        if not heads:
            widths.append(0)
        elif size:
            widths.append(heads * size)
        else:
            widths.append(largest(config, "hidden_size"))
    return widths
