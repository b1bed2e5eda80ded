"""A seeded sample of the faults that `make sweep` runs in full."""

import random
from contextlib import nullcontext

import pytest

from tests.support.bucket import s3_server
from tests.support.sweep import FAULTS, Sweep

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("store", "each"), [("disk", 5), ("s3", 2)])
@pytest.mark.sample(1)
def test_a_harmed_storage_call_loses_and_changes_nothing(shop, store, each):
    with s3_server() if store == "s3" else nullcontext() as bucket:
        sweep, rng = Sweep(shop, bucket), random.Random(0)
        calls = [(phase, [number]) for phase, count in enumerate(sweep.calls) for number in range(1, count + 1)]
        cases = [(fault, *call) for fault in FAULTS for call in rng.sample(calls, each)]
        if store == "disk":  # the last calls remove the export's workspace
            cases += [("outage", len(sweep.calls) - 1, [sweep.calls[-1] - back]) for back in range(3)]
        results = [sweep.problem(*case) for case in cases]
    assert [problem for problem, _ in results if problem] == []
    assert any(stopped for _, stopped in results)
