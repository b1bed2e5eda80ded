"""Seeded properties of mixtures, held-out sets and packs, and whole runs that use them."""

import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from tests.support import tiny
from tests.support.runs import assert_identical, assert_same_curve
from unbroken import UserError
from unbroken.data.load.corpus import Holdout
from unbroken.data.load.order import Blend, Mixture
from unbroken.data.load.pack import IGNORE, Sequence, completions, pack
from unbroken.runs.inputs import gather_inputs


@pytest.mark.parametrize("seed", range(20))
def test_a_mixture_is_exact_over_each_block_and_draws_each_example_once_per_epoch_across_a_change(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 40) for _ in range(rng.randint(2, 5))]
    before, after = ([rng.choice([0.1, 0.25, 1, 3]) for _ in sizes] for _ in range(2))
    after[0] = 0
    change = rng.randint(1, 500)
    first = Blend.of(before, 0, None)
    mixtures = [Mixture(sizes, blend, seed, True) for blend in (first, Blend.of(after, change, first))]
    indices, epochs = np.concatenate([mixtures[0].at(0, change), mixtures[1].at(change, 2000)], axis=1)
    sources = np.searchsorted(np.cumsum(sizes), indices, "right")

    block, shares = sum(mixtures[1].blend.quotas), [Fraction(str(weight)) for weight in after]
    for start in range(change, 2000 - block, block):
        found = Counter(sources[start : start + block].tolist())
        assert [Fraction(found[s], block) for s in range(len(sizes))] == [share / sum(shares) for share in shares]
    for source, size in enumerate(sizes):
        mine = (indices - sum(sizes[:source]))[sources == source]
        assert epochs[sources == source].tolist() == [draw // size for draw in range(len(mine))]
        assert all(sorted(mine[at : at + size]) == list(range(size)) for at in range(0, len(mine) - size + 1, size))
    start = rng.randint(change, 1990)
    assert mixtures[1].at(start, start + 7)[0].tolist() == indices[start : start + 7].tolist()


def test_the_order_of_a_mixture_and_the_held_out_examples_never_change():
    mixture = Mixture([5, 7], Blend.of([0.7, 0.3], 0, None), 0, True)
    assert mixture.at(10**12, 10**12 + 10)[0].tolist() == [2, 9, 0, 3, 4, 5, 1, 4, 10, 1]
    assert [Holdout(0.05, 0, True).original(index, 100) for index in range(5)] == [0, 22, 44, 69, 86]


@pytest.mark.parametrize("size", [1, 2, 3, 10, 97, 1000])
@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.37, 0.5])
def test_a_holdout_and_the_rest_divide_the_examples(size, fraction):
    held, rest = (
        [h.original(n, size) for n in range(h.count(size))] for h in (Holdout(fraction, 1, s) for s in (1, 0))
    )
    assert sorted(held + rest) == list(range(size))
    assert rest == sorted(rest)
    assert abs(len(held) - fraction * size) <= 1


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_every_target_of_a_pack_sees_exactly_its_own_tokens(seed, padded):
    rng = np.random.default_rng(seed)

    def tokens():
        return rng.integers(1, 99, rng.integers(1, 9))

    sequences = []
    for _ in range(rng.integers(1, 6)):
        row = tokens()
        alone = [Sequence(row, np.where(rng.random(len(row)) < 0.5, row + 100, IGNORE))]
        sequences += (
            completions(tokens(), *(tokens() for _ in range(rng.integers(1, 4)))) if rng.random() < 0.5 else alone
        )
    expected = [
        (number, joined.tokens[: place + 1].tolist(), label)
        for number, joined in enumerate(sequence.joined() for sequence in sequences)
        for place, label in enumerate(joined.labels.tolist())
        if label != IGNORE
    ]

    packed = pack(sequences, padded)
    flat, widths = (
        packed.tokens.flatten().tolist(),
        [packed.tokens.shape[1]] * len(sequences) if padded else packed.lengths,
    )
    starts, found = np.cumsum([0, *widths]), []
    for row, owner, label in zip(
        *(t.tolist() for t in (packed.target_rows, packed.owners, packed.labels)), strict=True
    ):
        span = np.searchsorted(starts, row, "right") - 1
        prefix = packed.prefixes[span]
        seen = ([] if prefix is None else flat[starts[prefix] : starts[prefix + 1]]) + flat[starts[span] : row + 1]
        assert packed.positions.flatten()[row] == len(seen) - 1
        found.append((owner, seen, label))
    assert found == expected


@pytest.mark.slow
def test_a_mixture_of_text_and_rows_survives_interruptions_and_new_weights(shop):
    paths = [shop.data("text", tiny.text_rows(30)), shop.data("rows", shop.rows)]

    def weighted(*weights):
        return {"data.train": [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]}

    clean = shop.run("clean", weighted(2, 5)).train(stop_at=3).train(changes=weighted(1, 0))
    run = shop.run("run", weighted(2, 5)).train("zero3", 2, stop_at=1).train("ddp", 3, stop_at=3)
    run.train(changes=weighted(1, 0), stop_at=4).train(ranks=2, changes=weighted(1, 0))
    assert_same_curve(run.lines(), clean.lines())
    assert [(event["step"], event["new"]) for event in run.events("change")] == [(3, [1, 0])]
    assert min(run.curve("tokens")[3:]) > 6 * 64 > max(run.curve("tokens")[:3])  # only windows after the change
    with pytest.raises(UserError, match="weighted or not"):
        run.train(changes={"data.train": [{"path": path} for path in paths]})


@pytest.mark.slow
def test_held_out_rows_are_evaluated_and_never_trained_on_and_named_sets_are_evaluated_apart(shop):
    config = shop.run().config({"data.holdout": 0.2})
    evaluated = gather_inputs(config, weights=False).corpora(config)["data.eval"].datasets[0]
    held = [evaluated.entry_of(index) for index in range(5)]
    assert len(evaluated) == 5
    others = shop.data("other", tiny.completion_rows(2, seed=5))
    sets = {"held": shop.data("held", [shop.rows[n] for n in held]), "other": others}
    rest = shop.data("rest", [row for number, row in enumerate(shop.rows) if number not in held])
    run = shop.run("run", {"data.holdout": 0.2}).train()
    by_hand = shop.run(
        "by_hand", {"data.train": rest, "data.eval": sets, "checkpoint.keep_best": "eval_held_loss"}
    ).train()
    assert_identical(run, by_hand)
    assert run.curve("eval_loss") == by_hand.curve("eval_held_loss") != by_hand.curve("eval_other_loss")
