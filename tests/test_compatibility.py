"""Runs and their prepared data as each version of the formats wrote them. No fixture is ever made again."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

import unbroken
from tests.support import tiny
from tests.support.runs import Run, assert_identical, assert_same_curve
from unbroken.data.load.dataset import Dataset
from unbroken.data.prepare.write import read_origins
from unbroken.data.values import Number
from unbroken.storage import Location, checksummed_json, parse_checksummed

FIXTURE = Path(__file__).parent / "fixtures/format-1"
# Two runs on a multimodal base that have changed their rate and added a source, with an excluded row and Muon or QLoRA.
SECOND = FIXTURE.with_name("format-2")
# Runs with that release's default rate and length, on rows that are now read otherwise. They have no cache.
THIRD = FIXTURE.with_name("rendering-3")
# Runs with the `auto` rate and length and a state.json: a deterministic one, and those with a head or a teacher.
FOURTH = FIXTURE.with_name("format-3")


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


@pytest.mark.parametrize(("name", "engine", "keeps_cache"), [("muon", "zero3", True), ("qlora", "fsdp", False)])
def test_a_run_on_data_of_version_2_resumes_to_the_recorded_losses(tmp_path, monkeypatch, name, engine, keeps_cache):
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "old"))
    if not keeps_cache:
        shutil.rmtree("cache")
    run = Run(Path(name, "config.yaml"), Path(name), {})
    manifest = run.dir.latest().manifest
    assert (manifest.step, manifest.rendering, manifest.building) == (4, 3, 2)
    run.train(engine, 3)
    assert run.events("restore")[-1]["step"] == 4
    assert_same_curve(run.lines(), json.loads(Path("expected.json").read_text())[name], ["eval_loss", "tokens"])


def test_a_run_from_before_auto_chose_the_layout_keeps_its_own_on_the_same_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "old"))
    unset = {"engine.shard_size": "auto", "engine.expert_parallel": "auto"}  # as in the user's own file
    run = Run(Path("muon/config.yaml"), Path("muon"), unset)
    run.train("auto", 2, stop_at=5)
    unbroken.fork("muon", "fork")
    run.train("auto", 2, stop_at=6)
    assert_identical(Run(Path("fork/config.yaml"), Path("fork"), {}).train("auto", 2, stop_at=6), run)
    run.train("auto", 3)
    chosen = [(event["shard_size"], event["keep_gathered"]) for event in run.events("auto")[2:]]
    assert chosen == [(2, False), (2, False), (1, False)]
    assert_same_curve(run.lines(), json.loads(Path("expected.json").read_text())["muon"], ["eval_loss", "tokens"])


def test_prepared_data_of_version_2_opens_with_its_rows(tokenizer):
    rows = [json.loads(line) for line in (SECOND / "more.jsonl").read_text().splitlines()]
    datasets = [each for each in map(Dataset, Location.of(SECOND / "cache/prepared").children()) if len(each) == 5]
    assert datasets
    for dataset in datasets:
        chat = tokenizer.apply_chat_template(rows[2]["messages"], tokenize=False)
        assert chat.rstrip() in tokenizer.decode(dataset.read(2).tokens)
        assert read_origins(dataset.folder, 0, 0)["row"].tolist() == [1, 2, 3, 4, 5]


def test_deterministic_keeps_its_earlier_meaning_only_in_what_a_release_wrote(tmp_path):
    written = yaml.safe_load((FIXTURE.with_name("rolled-back") / "run/config.yaml").read_text())
    by_hand = written | {"train": {"micro_batch_tokens": 256}}
    for settings, expected in ((written, "kernels"), (by_hand, True)):
        settings["train"]["deterministic"] = True
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        assert unbroken.load_config(tmp_path / "config.yaml").train.deterministic == expected


def test_a_stored_run_that_names_a_shape_as_the_first_release_did_goes_on(shop):
    settings = {"objective.name": "kto", "data.shape": "unpaired", "data.train": shop.data("rows", tiny.vote_rows(14))}
    run = shop.run(settings=settings).train(stop_at=2)
    manifest, config = run.dir.latest().folder / "manifest.json", run.folder / "config.yaml"
    stored = parse_checksummed(manifest.read_bytes())
    stored["config"]["data"]["shape"] = "votes"
    manifest.write_bytes(checksummed_json(stored))
    config.write_text(config.read_text().replace("shape: unpaired", "shape: votes"))
    assert_identical(Run(config, run.folder, {}).train(), shop.run("clean", settings).train())


@pytest.mark.parametrize("name", ["chats", "pairs", "unpaired", "masked", "text"])
def test_a_run_of_rendering_3_keeps_its_rate_its_length_and_its_examples(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(THIRD, tmp_path / "old"))
    expected = json.loads(Path("expected.json").read_text())[name]
    run = Run(Path(f"{name}.yaml"), Path(name), {})
    run.train("auto")
    assert run.events("restore")[-1]["step"] == 2
    assert_same_curve(run.lines(), expected["lines"], ["eval_loss", "tokens", "examples"])
    assert run.curve("lr") == [line["lr"] for line in expected["lines"]]
    assert sorted(folder.name for folder in Path("cache/prepared").iterdir()) == expected["addresses"]
    assert len(unbroken.batch(name, 1)) == expected["lines"][0]["examples"]


def test_a_run_that_has_rolled_back_and_stepped_down_goes_on_with_both_and_so_does_its_fork(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.with_name("rolled-back"), tmp_path / "old"))
    unbroken.fork("run", "fork")
    run = Run(Path("job.yaml"), Path("run"), {}).train("auto")
    assert_same_curve(run.lines(), json.loads(Path("expected.json").read_text()), ["position"])
    assert run.events("auto")[-1]["micro_batch_tokens"] == run.events("step_down")[-1]["micro_batch_tokens"] < 512
    assert_identical(Run(Path("fork/config.yaml"), Path("fork"), {}).train("auto"), run)
    first, leaner = run.json("state.json")["tunings"]
    assert (first["after_step"], first["settings"]["micro_batch_tokens"], first["is_a_step_down"]) == (0, 512, False)
    assert (leaner["after_step"], leaner["settings"]["micro_batch_tokens"], leaner["is_a_step_down"]) == (6, 112, True)


@pytest.mark.parametrize(
    ("name", "engine", "keeps_cache"),
    [
        ("deterministic", "fsdp", True),
        ("classify", "zero3", True),
        ("reward", "ddp", False),
        ("distill", "fsdp", False),
    ],
)
def test_a_run_of_rendering_4_resumes_to_the_recorded_losses(tmp_path, monkeypatch, name, engine, keeps_cache):
    monkeypatch.chdir(shutil.copytree(FOURTH, tmp_path / "old"))
    addresses = set(os.listdir("cache/prepared"))
    if not keeps_cache:
        shutil.rmtree("cache")
    run = Run(Path(f"{name}.yaml"), Path(name), {})
    assert run.dir.latest().manifest.rendering == 4
    run.train(engine, 2)
    expected = json.loads(Path("expected.json").read_text())[name]
    assert run.events("restore")[-1]["step"] == 3
    assert_same_curve(run.lines(), expected, ["eval_loss", "tokens", "examples"])
    assert run.curve("lr") == [line["lr"] for line in expected]
    assert set(os.listdir("cache/prepared")) <= addresses
    assert len(run.curve("digest")) == (6 if name == "deterministic" else 0)


def test_prepared_data_of_version_3_opens_with_its_columns():
    folders = Location.of(FOURTH / "cache/prepared").children()
    assert {(folder / "manifest.json").read_json()["version"] for folder in folders} == {3}
    (folder,) = [folder for folder in folders if "pairs" in Dataset(folder).stats.shapes]
    pairs = Dataset(folder, columns={"margin": Number()})
    margins = [json.loads(line)["margin"] for line in (FOURTH / "pairs.jsonl").read_text().splitlines()]
    assert [pairs.read(row).values["margin"] for row in range(len(pairs))] == margins
