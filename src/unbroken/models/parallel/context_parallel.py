"""One rank's share of a pack under context parallelism.

Every rank of the group is given the whole pack, runs an equal run of its tokens, and gets the whole pack's scores
back. So an objective cannot tell that there are several.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import pad

from unbroken.data.load.pack import Pack
from unbroken.models.parallel import RankGroup


class ContextShare:
    """The share of one rank of `group`.

    Attributes:
        pack: Its own tokens and targets, with the spans of the whole pack. A last span pads that to a multiple of the
            ranks.
        real_tokens: How many of its tokens are not such padding.
    """

    def __init__(self, whole: Pack, group: RankGroup) -> None:
        self._group = group
        total = whole.tokens.shape[1]
        each = math.ceil(total / group.size)
        start = group.rank * each
        self._padding = each * group.size - total
        self._tokens = slice(start, start + each)
        self.real_tokens = min(each, max(0, total - start))
        first, stop = np.searchsorted(whole.target_rows_on_host(), [start, start + each]).tolist()
        self._targets_around = (first, len(whole.labels) - stop)
        self.pack = replace(
            whole,
            tokens=self.own(whole.tokens),
            positions=self.own(whole.positions),
            lengths=(*whole.lengths, self._padding) if self._padding else whole.lengths,
            prefixes=(*whole.prefixes, None) if self._padding else whole.prefixes,
            target_rows=whole.target_rows[first:stop] - start,
            labels=whole.labels[first:stop],
            owners=whole.owners[first:stop],
            token_types=None if whole.token_types is None else self.own(whole.token_types),
        )

    def own(self, values: torch.Tensor) -> torch.Tensor:
        """Return this rank's part of [..., the whole pack's tokens]."""
        return pad(values, (0, self._padding))[..., self._tokens].clone()

    def joined(self, values: torch.Tensor) -> torch.Tensor:
        """Return the whole pack's [targets, ...] from each rank's own, or its total from each rank's."""
        if values.ndim:
            values = pad(values, (0, 0) * (values.ndim - 1) + self._targets_around)
        return self._group.sum(values)
