import random

import numpy as np
import pytest

from unbroken.data.load import order
from unbroken.data.load.batches import prefetched
from unbroken.data.load.dealing import Budget, balance
from unbroken.data.load.order import Order


def test_the_order_is_pinned():
    """These values are part of the format. If they change, every resumed run changes its data."""
    assert Order(10, 0, True).at(0, 20)[0].tolist() == [8, 5, 4, 0, 7, 6, 9, 3, 2, 1, 5, 9, 2, 7, 4, 8, 3, 0, 6, 1]
    assert Order(10**9 + 7, 3, True).at(5 * 10**9, 5 * 10**9 + 3)[0].tolist() == [603128023, 297642701, 844538439]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4099])
@pytest.mark.parametrize("blockwise", [False, True])
def test_each_epoch_holds_each_example_once_wherever_it_is_entered(size, blockwise, monkeypatch):
    if blockwise:
        for name, value in {"FULL_SHUFFLE_LIMIT": 0, "BLOCK": 8, "RUN": 64}.items():
            monkeypatch.setattr(order, name, value)
    shuffled = Order(size, 5, True)
    indices, epochs = shuffled.at(0, 3 * size)
    assert (np.sort(indices.reshape(3, size)) == np.arange(size)).all()
    assert epochs.tolist() == [position // size for position in range(3 * size)]
    assert shuffled.at(size // 2, 2 * size + 1)[0].tolist() == indices[size // 2 : 2 * size + 1].tolist()
    assert size < 16 or len({tuple(epoch) for epoch in indices.reshape(3, size).tolist()}) == 3


def test_the_shuffle_favours_no_place():
    firsts = np.bincount([Order(10, seed, True).at(0, 1)[0][0] for seed in range(2000)])
    assert ((firsts - 200) ** 2 / 200).sum() < 27.9  # chi-squared with 9 degrees of freedom, at 0.001


@pytest.mark.parametrize("padded", [False, True])
def test_a_step_is_dealt_whole_and_evenly(padded):
    rng = random.Random(0)
    for _ in range(300):
        lengths = [rng.randint(1, 100) for _ in range(rng.randint(1, 60))]
        ranks, budget = rng.randint(1, 8), rng.randint(1, 400)
        hands = balance(lengths, ranks, Budget(budget, padded))
        assert sorted(place for hand in hands for group in hand for place in group) == list(range(len(lengths)))
        assert len(hands) == ranks
        assert len({len(hand) for hand in hands}) == 1
        loads = [sum(lengths[place] for group in hand for place in group) for hand in hands]
        assert max(loads) - min(loads) <= max(lengths)
        for sizes in ([lengths[place] for place in group] for hand in hands for group in hand if len(group) > 1):
            assert (max(sizes) * len(sizes) if padded else sum(sizes)) <= budget


def test_prefetching_keeps_the_order_and_raises_in_place():
    results = prefetched(lambda number: 6 // number, [1, 2, 0, 3])
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
