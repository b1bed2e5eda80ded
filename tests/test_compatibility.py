"""A run and its prepared data as format version 1 wrote them. The fixture is never made again."""

import json
import shutil
from pathlib import Path

import pytest

import unbroken
from tests.support.runs import Run, assert_same_curve
from unbroken.data.dataset import Dataset
from unbroken.storage import Location

FIXTURE = Path(__file__).parent / "fixtures/format-1"


@pytest.mark.parametrize(("engine", "keeps_cache"), [("fsdp", True), ("zero3", False)])
def test_a_run_of_version_1_resumes_to_the_recorded_losses(tmp_path, monkeypatch, engine, keeps_cache):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "old"))
    if not keeps_cache:  # the raw data must still give the tokens that the run began with
        shutil.rmtree("cache")
    run = Run(Path("job.yaml"), Path("run"), {})
    assert (run.dir.status().state, run.dir.status().step) == ("preempted", 3)
    run.train(engine, 3)
    assert [event["step"] for event in run.events("restore")] == [3]
    assert_same_curve(run.lines(), json.loads(Path("expected.json").read_text()), ["eval_loss"])


def test_prepared_data_of_version_1_opens(tokenizer):
    datasets = {
        dataset.windows: dataset for dataset in map(Dataset, Location.of(FIXTURE / "cache/prepared").children())
    }
    rows = [json.loads(line) for line in (FIXTURE / "rows.jsonl").read_text().splitlines()]
    assert len(datasets[False]) == len(rows)
    assert tokenizer.decode(datasets[False].read(2).tokens) == f"<s>{rows[2]['prompt']}{rows[2]['completion']}</s>"
    assert len(datasets[True].read(0).tokens) == 48


def test_the_public_interface_only_grows():
    assert set(unbroken.__all__) >= {"Config", "Outcome", "RunFailed", "UserError", "load_config", "train"}
