import subprocess
import sys

import pytest

from tests.support.runs import assert_identical
from tests.support.waiting import answers, free_port, until
from unbroken.errors import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:hun/ter@2@host/run", "sftp://***@host/run"),
        ("ftp://me:p@s s/@host/run", "ftp://***@host/run"),
        ("https://host/my file.jsonl?TOKEN", "https://host/my file.jsonl?***"),
        ("see https://token@host/a.", "see https://***@host/a."),
        ("'https://host/a.jsonl?X-Amz-Signature=abc&b=c' is gone", "'https://host/a.jsonl?***' is gone"),
        ("hf://datasets/a/b@main/part-?.jsonl", "hf://datasets/a/b@main/part-?.jsonl"),
        ("abfs://container@account.dfs.core.windows.net/run", "abfs://container@account.dfs.core.windows.net/run"),
        ("abfs://container:key@account/run", "abfs://***@account/run"),
        ("mail me@example.com: why?a=b", "mail me@example.com: why?a=b"),
    ],
)
def test_only_credentials_are_starred_out(text, shown):
    assert without_secrets({"keys": [text]}) == {"keys": [shown]}


@pytest.fixture
def ftp(tmp_path):
    port = free_port()
    (tmp_path / "served").mkdir()
    options = ["--interface=127.0.0.1", f"--port={port}", "--write", "--username=me", "--password=hunter2"]
    command = [sys.executable, "-m", "pyftpdlib", *options, f"--directory={tmp_path}/served"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        until(lambda: answers(port))
        yield f"ftp://me:hunter2@127.0.0.1:{port}"
        server.kill()


@pytest.mark.slow
def test_a_run_on_another_file_system_is_the_same_and_records_no_credentials(shop, ftp):
    run = shop.run(f"{ftp}/run", {"data.cache": f"{ftp}/cache", "checkpoint.keep": 1})
    run.train(ranks=2, stop_at=2).train(ranks=2)
    assert_identical(run, shop.run("clean").train(ranks=2))
    assert run.checkpoints() == [6]
    assert "run_dir: ftp://***@127.0.0.1" in (shop.folder / "served/run/config.yaml").read_text()
    assert not any(b"hunter2" in file.read_bytes() for file in (shop.folder / "served").rglob("*") if file.is_file())

    command = [sys.executable, "-m", "unbroken", "train", shop.file, f"run_dir={run.folder}", "seed=1"]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=200).stderr
    assert "Cannot continue ftp://***@127.0.0.1" in refusal
    assert "hunter2" not in refusal
