"""Through the commands: a spike, its row, a fork without it, and the two compared."""

import html
import json
import re
import shlex
from functools import partial

import pytest
from typer.testing import CliRunner

from tests.support.bucket import s3_server
from tests.support.runs import Run
from unbroken.cli.app import app

BAD = "<img src=x onerror=alert(1)> [bold]QZ"


def call(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, shop):
    if request.param == "disk":
        yield shop.folder.joinpath, None
        return
    with s3_server() as server:
        yield partial("{}/{}".format, server.url()), server.connect


@pytest.mark.slow
def test_a_planted_row_is_found_from_its_spike_and_left_out_of_a_fork(shop, storage):
    place, connect = storage
    rows = [{"prompt": f"{n}", "completion": " the river"} for n in range(120)]
    rows[98] = {"prompt": "a", "completion": BAD}
    file = shop.data("planted", rows)
    settings = {"data.train": file, "data.shuffle": False, "train.batch_size": 4, "train.max_steps": 30}
    settings |= {"checkpoint.keep_every_steps": 10, "optimizer.lr": 1e-2}
    parent = Run(shop.file, place("parent"), settings).train(patch=connect)

    page = shop.folder / "page.html"
    call("report", parent.folder, "--output", page)
    (command,) = set(re.findall(r"unbroken (batch .+ --step \d+ --score)", html.unescape(page.read_text())))
    assert shlex.split(command) == ["batch", str(parent.folder), "--step", "25", "--score"]
    worst, *others = json.loads(call(*shlex.split(command), "--json"))
    assert (worst["file"], worst["row"]) == (file, 99)
    assert worst["loss"] > 2 * max(each["loss"] for each in others)
    assert f"«{BAD}" in call(*shlex.split(command))

    new = place("clean")
    printed = call("fork", parent.folder, new, "--step", 20, "data.exclude=planted.jsonl:99")
    clean = Run(shlex.split(printed)[-1], new, {}).train(patch=connect)
    assert clean.curve("loss")[:24] == parent.curve("loss")[:24]
    assert clean.curve("examples")[23:26] == [4, 3, 4]
    assert clean.curve("loss")[24] < parent.curve("loss")[24] / 2

    call("report", parent.folder, clean.folder, "--output", page)
    before_library, _, rest = page.read_text().partition("<script>")
    ours = before_library + rest.rpartition("<script>")[2]
    assert "planted.jsonl:99" in ours
    assert "data.exclude" in ours
    assert "&lt;img src=x" in ours
    assert "<img" not in ours
    call("report", parent.folder, "--output", page, "--no-rows")
    assert "img src=x" not in page.read_text()
