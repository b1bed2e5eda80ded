"""Features together: each combination is killed, goes on under another layout, and is compared with one process.

`make test-slow` runs one of each of the KINDS. With the rest, in `make test-thorough`, every pair of choices occurs.
"""

import os
import random
from itertools import combinations, product

import pytest

from tests.objectives.test_same_run import metrics_of
from tests.support import sampling
from tests.support.combinations import FEATURES, REFUSALS, Combination, covering
from tests.support.kills import Kill, KilledJob
from tests.support.runs import assert_same_bits, assert_same_curve
from unbroken import UserError

SEED = int(os.environ.get("COMBINATIONS_SEED", 0))
DRAWN = covering(SEED)
KINDS = {
    "compiled on several ranks": lambda each: each.execution == "compiled" and each.ranks > 1,
    "context": lambda each: each.execution == "eager" and each.layout == "context",
    "expert": lambda each: each.execution == "eager" and each.layout == "expert",
    "same bits": Combination.keeps_the_bits,
    "any": lambda each: each.execution == "eager",
}
SAMPLE = [sampling.draw(list(filter(is_one, DRAWN)), 1, kind)[0] for kind, is_one in KINDS.items()]


def test_every_pair_occurs_unless_it_is_refused_or_cannot_take_effect():
    choices = [[(feature, choice) for choice in options] for feature, options in FEATURES.items()]
    every = {pair for first, second in combinations(choices, 2) for pair in product(first, second)}
    missing = {(first[1], second[1]) for first, second in every.difference(*map(Combination.pairs, DRAWN))}
    refused = {("mlm", "hybrid"), ("mlm", "mixture"), ("mlm", "expert"), ("hybrid", "context")}
    refused |= {(family, "expert") for family in ("dense", "sliding", "hybrid")}
    without_effect = {(1, "context"), (1, "expert"), ("ddp", "expert"), ("zero2", "expert"), ("zero3", "expert")}
    without_effect |= {(choice, "deterministic") for choice in ("zero2", "zero3", "context", "expert")}
    without_effect |= {("mlm", "fp8"), ("mlm", "mxfp4")}
    assert missing == refused | without_effect


@pytest.mark.parametrize(
    ("choices", "reason"), REFUSALS, ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else ""
)
def test_what_cannot_work_is_refused_at_the_start_with_its_reason(shop, choices, reason):
    run = shop.run(settings=Combination(**choices).settings(shop))
    with pytest.raises(UserError, match=reason):
        run.train(ranks=2)
    assert not (run.folder / "metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "first", [pytest.param(each, marks=[] if each in SAMPLE else pytest.mark.thorough) for each in DRAWN], ids=str
)
def test_it_keeps_the_curve_of_one_process(shop, first):
    rng = random.Random(f"{SEED} {first}")
    second = first.on_another_layout(rng)
    saves = {"checkpoint.every_steps": 2}
    kills = [Kill("job", "step", 4, rng.randrange(first.ranks), rng.random())]
    if first.recovery == "snapshots":  # they are lost with the job, so a part of it goes first
        victim = "node" if first.launcher == "node" and first.ranks > 1 else "rank"
        kills.insert(0, Kill(victim, "step", 2, rng.randrange(first.ranks), rng.random()))
        saves = {"checkpoint.every_steps": 3}
    job = KilledJob(shop.run(settings=first.settings(shop) | saves), first.ranks, first.launcher, 800).plan(kills)
    assert not job.start()
    assert not job.kills_left()
    run = KilledJob(shop.run(settings=second.settings(shop) | saves), second.ranks).finish().run

    clean = shop.run("clean", first.in_one_process().settings(shop)).train()
    assert_same_curve(run.lines(), clean.lines(), set(metrics_of(clean)) - {"digest"})
    if first.keeps_the_bits():
        assert_same_bits(run, clean)
    assert run.events("restore")[-1]["step"] >= 2
    assert not run.events("fallback")
    ready = run.events("ready")[0]
    assert ready["kernels"]["compiled_blocks"] == (first.execution == "compiled")
    for layout in ("context", "expert"):
        assert (ready[f"{layout}_parallel"] > 1) == (first.layout == layout)
    if first.recovery == "snapshots":
        assert run.events("restore")[0]["source"] == {"rank": "memory", "node": "peer"}[victim]
