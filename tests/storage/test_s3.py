"""Against moto's server, over HTTP."""

import os
import threading
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.bucket import s3_server
from tests.support.faults import before
from tests.support.prepared import prepared_rows, source_of
from tests.support.runs import assert_identical
from unbroken import Outcome, UserError, load_config
from unbroken.runs.control import Control
from unbroken.storage import Location, StorageError, location, mirror, retries, transfers, writing_folder
from unbroken.training.step import TrainStep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as server:
        yield server


def test_a_large_file_goes_up_in_parallel_parts_and_appears_only_whole(bucket, monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", 5 << 20)
    data, file, together = os.urandom(11 << 20), Location.of(bucket.url()) / "big", threading.Barrier(2)
    monkeypatch.setattr(
        bucket, "on_request", lambda sent: (b"partNumber=1" in sent or b"partNumber=2" in sent) and together.wait(30)
    )
    with file.writing() as upload:
        upload.write(data[:3])
        upload.write(memoryview(data)[3:])
        assert not file.exists()
    assert not together.broken
    assert file.read_bytes() == data
    assert file.read_bytes(len(data) + 1, len(data) + 9) == b""


def test_a_config_on_a_store_that_is_down_is_an_outage(bucket, monkeypatch):
    monkeypatch.setattr(bucket, "down", True)
    with pytest.raises(StorageError, match="Cannot reach s3://runs/job"):
        load_config("s3://runs/job.yaml")


def test_an_upload_that_a_new_owner_has_abandoned_never_appears(bucket, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0)
    folder = Location.of(bucket.url())

    def commit():
        with (folder / "manifest.json").writing() as upload:
            upload.write(b"{}")
            folder.abandon_uploads()

    with pytest.raises(OSError):  # noqa: PT011 - moto and S3 word it differently
        commit()
    assert folder.children() == []


def test_an_outage_is_waited_for_but_not_for_ever_and_is_never_taken_for_absence(bucket, monkeypatch):
    file = Location.of(bucket.url()) / "file"
    file.write_bytes(b"kept")
    monkeypatch.setattr(file.fs, "retries", 1)
    bucket.down = True
    threading.Thread(target=bucket.outage, args=(1,)).start()
    assert file.read_bytes() == b"kept"
    assert bucket.refused
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(bucket, "down", True)
    with pytest.raises(StorageError, match="Cannot reach s3://runs/"):
        file.exists()


def test_raw_data_streams_from_the_store_through_an_outage(bucket, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(location, "_BYTES_PER_READ", 1000)
    expected, url = prepared_rows(tmp_path, tiny.completion_rows(50), tokenizer), "s3://runs/raw"
    (Location.of(url) / "rows.jsonl").write_bytes((tmp_path / "rows.jsonl").read_bytes())
    source = source_of(f"{url}/*.jsonl", tmp_path / "cache")
    bucket.down = True
    threading.Thread(target=bucket.outage, args=(3,)).start()
    assert len(list(source.records(source.files))) == len(expected)


def test_a_folder_is_replaced_only_once_its_successor_is_whole(bucket):
    final = Location.of(bucket.url()) / "export"

    def write(weights, fails):
        with writing_folder(final) as staging:
            with staging.open(weights) as file:
                file.write(b"weights")
            (staging.path / "config.json").write_text(weights)
            assert not fails

    write("old", fails=False)
    with pytest.raises(AssertionError):
        write("lost", fails=True)
    assert [file.name for file in final.files()] == ["config.json", "old"]
    write("new", fails=False)
    assert [file.name for file in final.parent.files()] == ["config.json", "new"]


def _connect(environment, request, world):
    os.environ.update(environment)  # ranks are forked from a server that is older than the bucket
    if request:
        url, name = request
        before(TrainStep, "step", lambda self, batches, step, *rest: step == 2 and Control(Location.of(url)).ask(name))


def test_a_run_on_s3_is_the_run_on_a_disk_through_damage_a_longer_plan_and_a_second_stage(bucket, shop):
    connect = partial(_connect, bucket.environment, None)
    settings = {"data.cache": bucket.url(), "checkpoint.every_steps": 2, "checkpoint.keep": 2}
    run = shop.run(bucket.url(), settings | {"optimizer.schedule": "constant"})
    run.train(ranks=2, changes={"train.max_steps": 4}, patch=connect)
    shard = (run.dir.checkpoints / "step-00000004").children()[-1]
    shard.write_bytes(shard.read_bytes()[:50])
    run.train(ranks=2, patch=connect)
    clean = shop.run("clean", {"optimizer.schedule": "constant"}).train(ranks=2)
    assert_identical(run, clean)
    assert [folder.name[-9:] for folder in run.dir.checkpoints.children()] == ["-00000004", "4.damaged", "-00000006"]
    assert (run.dir.root / "export.earlier/config.json").exists()
    assert (run.dir.root / "metrics.jsonl").read_bytes().count(b"\n") == 6
    assert (run.dir.status().state, run.dir.status().step, run.dir.status().attempts) == ("finished", 6, 2)

    folders = (mirror(run.dir.export, shop.folder, lambda _: True), clean.folder / "export")
    torch.testing.assert_close(*(AutoModelForCausalLM.from_pretrained(f).state_dict() for f in folders), rtol=0, atol=0)
    connect = partial(_connect, bucket.environment | {"XDG_CACHE_HOME": str(shop.folder)}, None)
    second = shop.run(bucket.url(), {"model.path": run.folder}).train(patch=connect)
    assert_identical(second, shop.run("second", {"model.path": clean.folder}).train())


def test_a_stop_reaches_a_run_on_s3(bucket, shop):
    run = shop.run(bucket.url(), {"train.max_steps": 100000})
    run.train(patch=partial(_connect, bucket.environment, (run.folder, "stop")))
    assert run.outcome is Outcome.PAUSED
    assert run.checkpoints() == run.curve("step")[-1:]
    assert not (run.dir.root / "stop").exists()


def test_a_missing_bucket_or_credentials_in_the_url_are_refused_without_repeating_them(bucket, shop):
    connect = partial(_connect, bucket.environment, None)
    with pytest.raises(UserError, match=r"run_dir: cannot write to s3://elsewhere/run .*bucket does not exist"):
        shop.run("s3://elsewhere/run").train(patch=connect)
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY") as caught:
        Location.of("s3://key:hunter/2@runs/run")
    assert "hunter" not in str(caught.value)
