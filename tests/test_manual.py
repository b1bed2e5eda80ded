"""The manual's links lead somewhere, and the `unbroken` commands that it shows work on a tiny job."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from benchmarks import public_files
from tests.support import tiny
from tests.support.prepared import chat
from tests.support.ranks import FORKS
from unbroken import cli
from unbroken.launch import entry

ROOT = Path(__file__).parents[1]
WORDS_AT_MOST = 16_000
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = [page for page in PAGES if page.name != "tutorial.md"]  # which has a test of its own
# These need a cluster, a store, the Hub or a live run, or run a whole example. Other tests cover them.
ELSEWHERE = re.compile(r"s3://|--ray|--push|^unbroken (ray|node|drill|save|stop|abort)")


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    return [line for line in blocks.splitlines() if line.startswith("unbroken ") and not ELSEWHERE.search(line)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_it_stays_short():
    pages = [page for page in PAGES if page.name not in ("CONTRIBUTING.md", "CHANGELOG.md")]
    assert sum(len(page.read_text().split()) for page in pages) <= WORDS_AT_MOST


def _run(folder, arguments):
    os.chdir(folder)
    os.environ["OMP_NUM_THREADS"] = "1"
    entry.start_method = lambda: "fork"  # torch is imported, but has done nothing
    cli.main(arguments)


def run(folder, command):
    arguments = shlex.split(command, comments=True)[1:]
    if arguments[0] == "slurm":
        arguments.append("--dry-run")
    process = FORKS.Process(target=_run, args=(folder, arguments))
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0, command


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(commands, REFERENCE)), ids=lambda page: page.name)
def test_its_commands_work(page, llama, tmp_path):
    for seed, name in enumerate(("chats", "new", "held_out")):
        chats = [{"messages": chat(row["prompt"], row["completion"])} for row in tiny.completion_rows(12, seed)]
        tiny.write_rows(tmp_path / f"{name}.jsonl", chats)
    tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(12))
    job = {"run_dir": "runs/first", "model": {"path": str(llama)}, "data": {"train": "chats.jsonl", "cache": "cache"}}
    job |= {"train": {"batch_size": 2, "max_steps": 20}, "optimizer": {"schedule": "constant"}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    for command in commands(page):
        if "runs/first" in command and not (tmp_path / "runs/first").exists():
            run(tmp_path, "unbroken train job.yaml")
        run(tmp_path, command)


def test_a_public_file_is_downloaded_once_and_a_failure_says_what_to_do(tmp_path, monkeypatch):
    source = tmp_path / "github" / public_files.SOURCES[public_files.PAIRS][0]
    source.parent.mkdir(parents=True)
    source.write_text("{}\n" * 300)
    monkeypatch.setattr(public_files, "GITHUB", (tmp_path / "github").as_uri())
    assert public_files.fetch(public_files.PAIRS, tmp_path / "data").read_text() == "{}\n" * 200
    shutil.rmtree(tmp_path / "github")
    assert public_files.fetch(public_files.PAIRS, tmp_path / "data").exists()
    with pytest.raises(SystemExit, match=r"Cannot download .* or name a folder that has it"):
        public_files.fetch(public_files.TEXT, tmp_path / "data")
    assert os.listdir(tmp_path / "data") == [public_files.PAIRS]
