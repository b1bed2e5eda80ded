import random
import shutil
from contextlib import suppress
from functools import partial

import pytest

from unbroken.errors import LeaseLost
from unbroken.storage import Location
from unbroken.tracking import journal
from unbroken.tracking.metrics import Metrics


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_each_step_is_read_once_whatever_was_replayed_or_a_stale_writer_adds(tmp_path, monkeypatch, scheme, seed):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 150)
    rng, run, expected, writers = random.Random(seed), Location.of(f"{scheme}://{tmp_path}"), [], []

    def check_lease(attempt):
        if attempt < len(writers) - 1 and scheme == "file":  # on a store even a write that slips through is harmless
            raise LeaseLost

    for attempt in range(8):
        writers.append(Metrics(run.fenced(partial(check_lease, attempt))))
        del expected[rng.randint(0, len(expected)) :]
        writers[-1].rewind(len(expected), {"amended": attempt})
        expected[-1:] = [line | {"amended": attempt} for line in expected[-1:]]
        for _ in range(rng.randrange(12)):
            expected.append({"step": len(expected) + 1, "step_seconds": 1.0, "attempt": attempt})
            writers[-1].append(expected[-1])
            for stale in writers[:-1]:
                stale.append({"step": 100, "step_seconds": 1.0})
            for writer in writers:
                with suppress(LeaseLost):
                    writer.sync()
        if attempt == 4:
            writers[-1].merge()
        assert list(Metrics(run).read()) == expected
        assert Metrics(run).recent(7) == expected[-7:]
    for writer in writers:
        writer.close()

    if scheme == "memory":  # copied to a disk, the run goes on in one file
        run.fs.get(run.path, str(tmp_path / "copy"), recursive=True)
        Metrics(Location.of(tmp_path / "copy")).rewind(len(expected))
        shutil.rmtree(tmp_path / "copy/metrics")
        assert list(Metrics(Location.of(tmp_path / "copy")).read()) == expected


def test_the_last_lines_of_a_long_file_are_read_from_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_TAIL_BYTES", 50)
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in range(1, 1000)) + '{"ste')
    assert Metrics(Location.of(tmp_path)).recent(100) == [{"step": step} for step in range(900, 1000)]
