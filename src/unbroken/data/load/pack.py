"""Lays sequences out as the tensors of one forward pass: end to end, or padded for the plain path.

On the plain path a window of many short documents is padded to one row for each, which can far exceed
`train.micro_batch_tokens`. `data.attend_across_documents` avoids that.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch

from unbroken.data.example import Flags, Ints

IGNORE = -100


@dataclass(frozen=True, eq=False)
class Sequence:
    """Tokens that attend to each other and to nothing else in the pack.

    Attributes:
        tokens: [length]
        labels: [length] The token to predict at each position, or IGNORE. Already shifted, for a causal model.
        prefix: Tokens that come first and predict nothing. Neighbours that hold the same array compute it once.
        second_segment: Where a pair's second text begins, for a model that has token types.
    """

    tokens: Ints
    labels: Ints
    prefix: Ints | None = None
    second_segment: int | None = None

    def joined(self) -> "Sequence":
        if self.prefix is None:
            return self
        labels = np.concatenate([np.full(len(self.prefix), IGNORE), self.labels])
        return Sequence(np.concatenate([self.prefix, self.tokens]), labels)


def next_tokens(tokens: Ints, targets: np.ndarray) -> Sequence:
    """A sequence in which each target is predicted from the position before it."""
    return Sequence(tokens, np.append(np.where(targets[1:], tokens[1:], IGNORE), IGNORE))


def completions(prompt: Ints, *endings: Ints, targets: list[Flags] | None = None) -> list[Sequence]:
    """One sequence for each ending, sharing the prompt. Without `targets`, all of an ending's tokens are targets."""
    # The prompt's last token predicts a different target for each ending, so each ending has its own copy of it.
    prefix = prompt[:-1] if len(prompt) > 1 else None
    labels = list(endings)
    if targets:
        labels = [
            np.where(flags[: len(ending)], ending, IGNORE) for ending, flags in zip(endings, targets, strict=True)
        ]
    pairs = zip(endings, labels, strict=True)
    return [Sequence(np.concatenate([prompt[-1:], ending[:-1]]), own, prefix) for ending, own in pairs]


@dataclass(frozen=True)
class Pooling:
    """Where a head reads a sequence, as transformers does: an encoder's first token, or the last before padding."""

    is_an_encoder: bool
    pad_token_id: int | None

    def sequence(self, tokens: Ints, prefix: Ints | None = None, second_segment: int | None = None) -> Sequence:
        """Return a sequence whose one target is that token."""
        if prefix is not None and (self.is_an_encoder or not len(prefix) or (tokens == self.pad_token_id).all()):
            tokens = np.concatenate([prefix, tokens])
            prefix = None
        labels = np.full(len(tokens), IGNORE)
        labels[0 if self.is_an_encoder else np.flatnonzero(tokens != self.pad_token_id).max(initial=0)] = 0
        return Sequence(tokens, labels, prefix, second_segment)


@dataclass(frozen=True)
class Pack:
    """One micro-batch, as the scorer takes it.

    Attributes:
        tokens: [1, total] end to end, or [sequences, longest] padded on the right.
        positions: Like `tokens`: each token's place in its own sequence.
        lengths: The tokens in each span. A span is a sequence, or a prefix that later spans share.
        prefixes: For each span, the span that is its prefix, or None.
        target_rows: [targets] Where in the flattened `tokens` a label is predicted.
        labels: [targets]
        owners: [targets] The sequence that each target belongs to.
        sequences: How many sequences were packed.
        moved_rows: `target_rows` on the device and on the host, once the pack has been moved.
        is_long: Whether it, or the pack that another rank runs beside it, has an example that needs the leanest way.
        token_types: Like `tokens`, if any sequence has a second segment.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    lengths: tuple[int, ...]
    prefixes: tuple[int | None, ...]
    target_rows: torch.Tensor
    labels: torch.Tensor
    owners: torch.Tensor
    sequences: int
    moved_rows: tuple[torch.Tensor, torch.Tensor] | None = None
    is_long: bool = False
    token_types: torch.Tensor | None = None

    def to(self, device: torch.device) -> Self:
        tensors = {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), torch.Tensor)}
        moved: dict[str, Any] = {name: to_device(tensor, device) for name, tensor in tensors.items()}
        if self.target_rows.is_cpu:
            moved["moved_rows"] = (moved["target_rows"], self.target_rows)
        return replace(self, **moved)

    def target_rows_on_host(self) -> Ints:
        """Return `target_rows`, without waiting for a GPU unless they have been replaced there."""
        if self.moved_rows and self.moved_rows[0] is self.target_rows:
            return self.moved_rows[1].numpy()
        if not len(self.target_rows):
            return np.empty(0, np.int64)
        return self.target_rows.cpu().numpy()

    def per_sequence(self, values: torch.Tensor) -> torch.Tensor:
        """[targets] summed into [sequences]."""
        return values.new_zeros(self.sequences).index_add(0, self.owners, values)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the GPU's queue."""
    if tensor.device == device:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def pack(sequences: list[Sequence], padded: bool) -> Pack:
    spans: list[Sequence] = []
    owners: list[int] = []
    prefixes: list[int | None] = []
    shared: int | None = None
    for number, sequence in enumerate(sequences):
        prefix = sequence.prefix
        neighbours = sequences[max(0, number - 1) : number + 2]
        if padded or prefix is None or sum(other.prefix is prefix for other in neighbours) == 1:
            sequence = sequence.joined()
            shared = None
        elif shared is None or spans[shared].tokens is not prefix:
            shared = len(spans)
            spans.append(Sequence(prefix, np.full(len(prefix), IGNORE)))
            owners.append(number)
            prefixes.append(None)
        spans.append(sequence)
        owners.append(number)
        prefixes.append(shared)

    lengths = [len(span.tokens) for span in spans]
    widths = [max(lengths)] * len(spans) if padded else lengths
    starts = [0 if prefix is None else lengths[prefix] for prefix in prefixes]

    def laid_out(arrays: list[Ints], padding: int) -> torch.Tensor:
        flat = np.full(sum(widths), padding, dtype=np.int64)
        for array, stop, width in zip(arrays, np.cumsum(widths), widths, strict=True):
            flat[stop - width : stop - width + len(array)] = array
        return torch.from_numpy(flat).view(len(spans) if padded else 1, -1)

    labels = laid_out([span.labels for span in spans], IGNORE).flatten()
    rows = (labels != IGNORE).nonzero().flatten()
    token_types = None
    if any(span.second_segment for span in spans):
        types = (np.arange(len(span.tokens)) >= (span.second_segment or len(span.tokens)) for span in spans)
        token_types = laid_out([each.astype(np.int64) for each in types], 0)
    return Pack(
        tokens=laid_out([span.tokens for span in spans], 0),
        positions=laid_out([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)], 0),
        lengths=tuple(lengths),
        prefixes=tuple(prefixes),
        target_rows=rows,
        labels=labels[rows],
        owners=torch.from_numpy(np.repeat(owners, widths))[rows],
        sequences=len(sequences),
        token_types=token_types,
    )
