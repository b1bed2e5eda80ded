import itertools
import os
import signal
import socket
import time
from functools import partial

import pytest
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.support.faults import before
from unbroken import Outcome
from unbroken.checkpoint import saver
from unbroken.objectives.causal import Causal
from unbroken.training import attempt
from unbroken.training.placement import Placement
from unbroken.training.shipping import ship


def _stuck_in_a_layer(how, world):
    calls = itertools.count(1)

    def stick(*_):
        if world.rank == 1 and next(calls) == 5:
            time.sleep(100) if how == "asleep" else os.kill(os.getpid(), signal.SIGSTOP)

    before(LlamaMLP, "forward", stick)


@pytest.mark.parametrize(
    ("engine", "how", "verdict"),
    [
        ("fsdp", "asleep", "furthest behind"),
        ("zero3", "asleep", "furthest behind"),
        ("ddp", "stopped", "not answering"),
    ],
)
def test_a_hang_ends_the_attempt_with_every_stack_and_the_name_of_the_rank_that_lags(shop, engine, how, verdict):
    run = shop.run(settings={"resilience.hang_seconds": 2})
    with pytest.raises(ChildProcessError):
        run.train(engine, 3, patch=partial(_stuck_in_a_layer, how))
    (hang,) = (event for event in run.lines("events.jsonl") if event["event"] == "hang")
    assert f"(2): rank 1 on {socket.gethostname()} is {verdict}" in hang["message"]
    stacks = [file.read_text() for file in sorted(run.folder.glob("hangs/*/*"))]
    assert ["in stick" in stack for stack in stacks] == ([False, True, False] if how == "asleep" else [False, False])


def _slow_but_sound(world):
    for owner, name in ((attempt, "preflight"), (Placement, "restore"), (saver, "commit"), (ship, "export")):
        before(owner, name, lambda *_: time.sleep(1.6))
    calls = itertools.count()
    before(Causal, "terms", lambda *_: time.sleep(0.2 if next(calls) else 1.6))  # the first compiles


def test_long_work_that_is_getting_somewhere_does_not_trip_it(shop):
    settings = {
        "resilience.hang_seconds": 1,
        "train.max_steps": 2,
        "train.batch_size": 16,
        "train.micro_batch_tokens": 1,
    }
    run = shop.run(settings=settings | {"data.eval": shop.data("eval", shop.rows[:16])})
    assert run.train(ranks=2, patch=_slow_but_sound).outcome is Outcome.FINISHED
