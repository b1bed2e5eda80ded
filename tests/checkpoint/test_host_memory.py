"""Saves and snapshots on hosts that have little memory."""

import errno
import itertools
import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.faults import address_space, before, on_each_storage_change
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical
from unbroken.checkpoint import saver, write
from unbroken.checkpoint.format import RunState, folder_of
from unbroken.checkpoint.memory import NodeMemory
from unbroken.checkpoint.saver import Saver
from unbroken.checkpoint.snapshots import Links
from unbroken.checkpoint.snapshotter import Snapshotter
from unbroken.checkpoint.write import free_bytes, total_bytes
from unbroken.config.schema import CheckpointConfig
from unbroken.errors import RankError
from unbroken.objectives.causal import Causal
from unbroken.shards import WEIGHT, Shard
from unbroken.storage import Location
from unbroken.training.step import TrainStep

MIB = 2**20
EVERY_TWO = {"checkpoint.every_steps": 2}


class Halves:
    """An engine whose two ranks each hold half of one tensor."""

    replica = 0
    replicas = 1

    def __init__(self, world, rank_bytes):
        count = rank_bytes // 4
        values = torch.rand(count, generator=torch.Generator().manual_seed(world.rank))
        self._shards = [Shard("w", WEIGHT, (2 * count,), world.rank * count, values)]

    def shards(self):
        return self._shards


def _saver(world, folder, engine, node="a"):
    owner = SimpleNamespace(may_commit=lambda: None, committed=lambda *_: None, failed=print)
    return Saver(Location.of(folder), CheckpointConfig(), engine, world, node, "attempt", owner)


def _save(saving):
    """Save in the background if that can be done, and return whether it had to stream."""
    bounces = []
    before(saver, "write_rank", lambda *arguments: bounces.append(arguments[-1]))
    saving.save(RunState(step=1, progress={}, config={}, identity={}), set(), background=True)
    has_returned_early = saving.busy()
    saving.wait()
    assert not (bounces[0] and has_returned_early)
    return bounces[0] is not None


def _save_under_a_limit(world, folder, when):
    engine = Halves(world, 192 * MIB)
    limit = address_space(spare=128 * MIB)  # of which malloc may take 64 for a new thread
    if when == "from the start" and world.rank == 1:
        limit.__enter__()
    saving = _saver(world, folder / when, engine)
    if when in ("later", "past the check") and world.rank == 1:
        limit.__enter__()
    if when == "past the check":
        write.free_address_space = lambda: 2**40
    streamed = _save(saving)
    (slots,) = NodeMemory("launch", "a").slots(1)
    return streamed, Snapshotter(slots, True, engine, world, Links(), "attempt", lambda: None).shortage


def _files(folder):
    return {file.name: file.read_bytes() for file in Path(folder_of(Location.of(folder), 1).path).iterdir()}


@pytest.mark.parametrize("when", ["from the start", "later", "past the check"])
@pytest.mark.slow
def test_under_ulimit_on_one_rank_all_stream_the_same_bytes_and_take_no_snapshots(tmp_path, when):
    assert on_ranks(2, _save_under_a_limit, tmp_path, "never") == [(False, None)] * 2
    for streamed, shortage in on_ranks(2, _save_under_a_limit, tmp_path, when):
        assert streamed
        assert when == "past the check" or "`ulimit -v`" in shortage
    assert _files(tmp_path / when) == _files(tmp_path / "never")


def _save_with_room_for_one_rank(world, folder, layout):
    write.free_bytes = lambda: 3 * MIB
    return _save(_saver(world, folder, Halves(world, MIB), layout[world.rank]))


@pytest.mark.parametrize(("layout", "streams"), [("aa", True), ("ab", False)])
def test_all_ranks_of_a_node_count(tmp_path, layout, streams):
    assert on_ranks(2, _save_with_room_for_one_rank, tmp_path, layout) == [streams] * 2


def _streaming(also, world):
    write.free_bytes = lambda: 2**10 if world.rank == world.size - 1 else 2**40
    write.PIECE_ELEMENTS = saver.PIECE_ELEMENTS = 100

    def check(folder, attempt, rank, shards, bounce):
        assert bounce is not None

    before(saver, "write_rank", check)
    if also:
        also(world)


def _fill_the_disk_once(world):
    counter = itertools.count()

    def fail(path):
        if "step-00000002/.rank-" in path and world.rank == 1 and next(counter) == 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    on_each_storage_change(fail)


@pytest.mark.parametrize("engine", ["fsdp", "ddp"])
@pytest.mark.slow
def test_a_save_that_streams_is_retried_with_the_step_that_was_due(shop, engine):
    run = shop.run(settings=EVERY_TWO | {"checkpoint.retry_seconds": 0.05})
    run.train(engine, 2, stop_at=3, patch=partial(_streaming, _fill_the_disk_once))
    assert len(run.events("save_failed")) == 1
    os.remove(run.folder / "checkpoints/step-00000003/manifest.json")
    assert_identical(run.train(engine, 2), shop.run("clean").train(engine, 2))
    assert run.events("restore")[-1]["step"] == 2


def _hang_in_a_write(world):
    before(saver, "write_rank", lambda *_: time.sleep(100))


def test_a_save_that_streams_has_its_timeout(shop):
    run = shop.run(settings=EVERY_TWO | {"checkpoint.timeout_minutes": 0.005})
    with pytest.raises(RankError, match=r"outlasted checkpoint\.timeout_minutes"):
        run.train(patch=partial(_streaming, _hang_in_a_write))


def _raise_in_step_4(world):
    steps = []
    before(TrainStep, "step", lambda self, batches, step, *rest: steps.append(step))
    before(Causal, "terms", lambda *_: world.rank == 1 and steps[-1] == 4 and 1 / 0)


@pytest.mark.slow
def test_the_save_after_an_error_streams(shop):
    run = shop.run()
    with pytest.raises((ZeroDivisionError, RuntimeError)):  # the other rank may report its lost peer first
        run.train(ranks=2, patch=partial(_streaming, _raise_in_step_4))
    assert run.checkpoints() == [3]
    assert_identical(run.train(ranks=2), shop.run("clean").train(ranks=2))


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 5000\nshmem 100"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 100"),
    ],
)
def test_a_jobs_memory_limit_counts_and_its_page_cache_does_not(tmp_path, line, folder, limit, usage):
    files = {"proc/self/cgroup": f"1:cpu:/job\n{line}\n", f"sys/fs/cgroup/{folder}/step/{limit}": "max\n"}
    files |= {f"sys/fs/cgroup/{folder}/{limit}": "1000\n", f"sys/fs/cgroup/{folder}/memory.stat": usage}
    for name, text in files.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(text)
    assert (free_bytes(tmp_path), total_bytes(tmp_path)) == (600, 1000)
