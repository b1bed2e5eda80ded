"""Which cases of a large test run every time, and which count as thorough.

The draw changes with the commit, so that CI comes to every case in time. `TEST_SEED` repeats one.
"""

import os
import random
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest


def _commit():
    """Outside a clone there is none."""
    found = subprocess.run("git rev-parse HEAD", shell=True, cwd=Path(__file__).parent, capture_output=True, text=True)
    return found.stdout or "0"


SEED = (os.environ.get("TEST_SEED") or _commit())[:8]


def draw(cases, count, purpose):
    return random.Random(f"{SEED} {purpose}").sample(cases, min(count, len(cases)))


def leave_the_rest_to_thorough(items):
    """Of a test or a module with `sample(count)`, keep the cases that are marked `always`, and so many others."""
    groups = defaultdict(list)
    for item in items:
        node, sample = next(item.iter_markers_with_node("sample"), (None, None))
        if sample and not item.get_closest_marker("always") and not item.get_closest_marker("thorough"):
            groups[node.nodeid.partition("[")[0], *sample.args].append(item)
    for (name, count), cases in groups.items():
        kept = draw(cases, count, name)
        for case in cases:
            if case not in kept:
                case.add_marker(pytest.mark.thorough)
