"""Some benchmarks write the stored formats themselves, so a change of format must reach them too."""

from importlib import import_module
from pathlib import Path

import pytest

from unbroken.data.corpus import Corpus
from unbroken.data.dataset import Dataset
from unbroken.storage import Location


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return import_module


@pytest.mark.parametrize(("windows", "examples"), [(True, 3 * 2**17 // 4096), (False, 3 * 2**17 // 512)])
def test_the_synthetic_dataset_reads_as_a_prepared_one(script, monkeypatch, tmp_path, windows, examples):
    data_path = script("data_path")
    monkeypatch.setattr(data_path, "SHARD_TOKENS", 2**17)
    monkeypatch.setattr(data_path, "TRILLION", 3 * 2**17)
    data_path.synthesise(tmp_path / "data", windows)
    corpus = Corpus([Dataset(Location.of(str(tmp_path / "data")))])
    assert len(corpus) == examples
    assert corpus.read([0])[0].tokens[:4].tolist() == [0, 1, 2, 3]
    data_path.first_batch(str(tmp_path / "data"), 0.5)


def test_a_simulated_checkpoint_read_on_the_ranks_that_wrote_it_fetches_nothing_twice(script):
    assert script("growth").simulate(8, 8)["excess"] == 1
