"""The command as users run it, in processes of its own."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch.distributed as dist

from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_curve
from unbroken import UserError
from unbroken.distributed import World
from unbroken.errors import Outage, RankError
from unbroken.storage import Location

pytestmark = pytest.mark.slow

UNBROKEN = [sys.executable, "-m", "unbroken"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
ENDLESS = ["train.max_steps=100000", "optimizer.schedule=constant"]


def call(*command, seconds=200):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=seconds, env=environment, check=False
    )


@contextmanager
def training(shop, *arguments, command=None):
    """A run in a process group of its own, once it has taken a new step, and the processes under it."""
    metrics = shop.folder / "run/metrics.jsonl"

    def steps():
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    before, deadline = steps(), time.monotonic() + 120
    command = command or [*UNBROKEN, "train", shop.file, *ENDLESS, *arguments]
    process = psutil.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
    try:
        while steps() <= before:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        ranks = process.children()
        yield process, [*(helper for rank in ranks for helper in rank.children(recursive=True)), *ranks]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def assert_gone(processes, seconds=10):
    _, alive = psutil.wait_procs(processes, timeout=seconds)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_signal_to_the_launcher_its_group_or_one_rank_commits_and_exits_75(shop):
    run = shop.run(settings={"optimizer.schedule": "constant"})
    attempts = [
        (["--nproc=2"], lambda launcher, ranks: launcher.send_signal(signal.SIGTERM)),
        (["--nproc=3", "engine.name=deepspeed"], lambda launcher, ranks: os.killpg(launcher.pid, signal.SIGINT)),
        (["--nproc=2", "engine.name=ddp"], lambda launcher, ranks: ranks[-1].send_signal(signal.SIGUSR1)),
    ]
    for arguments, interrupt in attempts:
        with training(shop, *arguments) as (launcher, ranks):
            interrupt(launcher, ranks)
            assert launcher.wait(60) == 75
            assert_gone(ranks)
            assert launcher.stderr.read() == ""
        assert run.checkpoints()[-1] == run.curve("step")[-1]
    steps = run.curve("step")[-1] + 2
    finished = call(*TORCHRUN, "-m", "unbroken", "train", shop.file, *ENDLESS, f"train.max_steps={steps}")
    assert finished.returncode == 0, finished.stderr
    last_line = rf"^step {steps}/{steps}  loss [\d.]+  lr \S+  [\d,]+ tokens/s  0:00:00 left$"
    assert len(re.findall(last_line, finished.stdout, re.M)) == 1
    assert_same_curve(run.lines(), shop.run("clean", run.settings | {"train.max_steps": steps}).train().lines())


def test_a_script_that_spawns_its_ranks_is_interrupted_alike(shop):
    script = shop.folder / "script.py"
    script.write_text(
        "import sys, torch, unbroken\n"
        "if __name__ == '__main__':\n"
        "    sys.exit(unbroken.train(unbroken.load_config(sys.argv[1], sys.argv[2:]), nproc=2).exit_code)\n"
    )
    with training(shop, command=[sys.executable, script, shop.file, *ENDLESS]) as (launcher, ranks):
        os.killpg(launcher.pid, signal.SIGTERM)
        assert launcher.wait(60) == 75
        assert_gone(ranks)
    assert shop.run().checkpoints() == shop.run().curve("step")[-1:]


def test_a_signal_while_starting_exits_75(shop):
    process = psutil.Popen([*UNBROKEN, "train", shop.file, *ENDLESS, "--nproc=2"])
    while not any("libtorch" in mapping.path for mapping in process.memory_maps()):
        time.sleep(0.02)
    process.terminate()
    assert process.wait(120) == 75


def test_killing_the_launcher_leaves_no_orphan(shop):
    with training(shop, "--nproc=2") as (launcher, ranks):
        ranks[-1].suspend()
        launcher.kill()
        assert_gone(ranks)


def test_a_second_ctrl_c_exits_at_once(shop):
    with training(shop, "--nproc=2") as (launcher, ranks):
        ranks[-1].suspend()  # so that the first cannot be answered
        os.killpg(launcher.pid, signal.SIGINT)
        time.sleep(0.5)
        os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.wait(10) == 130
        assert_gone(ranks)


def kill_a_rank_of_the_next_attempt(run, attempts):
    while len(run.events("ready")) < attempts:
        time.sleep(0.02)
    os.kill(run.events("start")[-1]["processes"][-1][1], signal.SIGKILL)


def test_only_failures_without_progress_spend_the_budget(shop):
    run = shop.run()
    with training(shop, "--nproc=2", "resilience.max_restarts=1", "checkpoint.snapshot_every_steps=null") as (
        launcher,
        _,
    ):
        for attempt in (1, 2, 3):
            assert call(*UNBROKEN, "save", run.folder).stdout == "Saved.\n"
            kill_a_rank_of_the_next_attempt(run, attempt)
            while len(run.events("ready")) <= attempt:
                assert launcher.poll() is None
                time.sleep(0.02)
        kill_a_rank_of_the_next_attempt(run, 4)
        assert launcher.wait(60) == 1
        errors = launcher.stderr.read()
    assert [event["failures"] for event in run.events("failure")] == [1, 1, 1, 2]
    assert errors.splitlines()[-1].startswith("error: Rank 1 was killed by SIGKILL. Giving up")


def test_a_live_run_refuses_a_second_job_and_obeys_stop_and_abort(shop):
    run = shop.run()
    with training(shop, "resilience.max_restarts=0") as (launcher, _):
        with pytest.raises(UserError, match="in use by a live job"):
            run.train()
        assert call(*UNBROKEN, "stop", run.folder).stdout.startswith("Paused")
        assert launcher.wait(60) == 0
    assert run.checkpoints() == run.curve("step")[-1:]
    assert not (run.folder / "export").exists()
    assert call(*UNBROKEN, "save", run.folder).returncode == 2
    with training(shop, "--nproc=2") as (launcher, _):
        assert call(*UNBROKEN, "abort", run.folder).returncode == 0
        assert (run.folder / "export/model.safetensors").exists()
        assert launcher.wait(60) == 0
    assert run.json("train_results.json")["aborted_at"] == run.curve("step")[-1]

    assert call(*UNBROKEN, "verify", run.folder).stdout.count("intact, 24,000 parameters") == 2
    shard = next((run.folder / "checkpoints").glob("*/rank-00001-*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    verified = call(*UNBROKEN, "verify", run.folder)
    assert verified.returncode == 1
    assert f"{shard} is damaged" in verified.stdout


@pytest.mark.timeout(900)
@pytest.mark.thorough
def test_the_drill_passes_with_tokens_and_experts_divided(shop):
    model = tiny.save_model("mixtral", shop.folder / "mixture")
    layout = [f"model.path={model}", "engine.context_parallel=2", "engine.expert_parallel=2"]
    faults = ["--fault=kill-in-a-step", "--fault=another-rank-count"]
    result = call(*UNBROKEN, "drill", shop.file, *layout, *faults, "--keep", shop.folder / "drill", seconds=800)
    assert result.returncode == 0, result.stdout + result.stderr
    readies = shop.run("drill/faulty").events("ready")
    assert [(ready["context_parallel"], ready["expert_parallel"]) for ready in readies] == [(2, 2), (2, 2), (1, 1)]


@pytest.mark.timeout(900)
def test_the_drill_catches_a_node_that_computes_wrongly(shop):
    options = ["train.deterministic=true", "train.micro_batch_tokens=1", "--fault=wrong-result"]
    result = call(*UNBROKEN, "drill", shop.file, *options, "--keep", shop.folder / "drill", seconds=800)
    assert result.returncode == 0, result.stdout + result.stderr
    faulty = shop.run("drill/faulty")
    assert len(faulty.events("left_out")) == 1
    assert faulty.events("wrong_result")
    assert faulty.curve("digest") == shop.run("drill/clean").curve("digest")


@pytest.mark.timeout(900)
def test_the_drill_survives_every_fault(shop):
    options = ["train.micro_batch_tokens=1", "--keep", shop.folder / "drill"]
    result = call(*UNBROKEN, "drill", shop.file, *options, seconds=800)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (shop.folder / "run").exists()
    faulty = shop.run("drill/faulty")
    assert_same_curve(faulty.lines(), shop.run("drill/clean").lines())
    assert re.search(r"^notice +\d+ +0 +[\d.]+ s$", result.stdout, re.M)  # a notice loses no step
    assert [len(faulty.events(name)) for name in ("failure", "damage", "notice")] == [4, 1, 5]
    assert faulty.events("save_failed")
    assert [event["node"] for event in faulty.events("left_out")] == ["node1"]
    assert "being prepared again" in (shop.folder / "drill/faulty.log").read_text()
    assert [event["ranks"] for event in faulty.events("start")] == [2] * 9 + [1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=2", "Did you mean train.batch_size?"),
        ("data.train=gone.jsonl", "data.train: no such file: gone.jsonl"),
        ("model.path=./no-such-model", "model.path: ./no-such-model is not a folder"),
        ("data.train={empty}", "it is empty"),
    ],
)
def test_wrong_input_exits_2_with_one_line(shop, override, message):
    result = call(*UNBROKEN, "train", shop.file, override.format(empty=shop.data("empty", [])), "--nproc=2")
    assert result.returncode == 2
    assert result.stdout.count("Preparing") <= 1  # and it is not retried
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert not (shop.folder / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.path": "not a model id"}, "the Hub did not provide it"),
        ({"data.max_length": 2}, "no row has a target within data.max_length"),
        ({"model.overrides.num_hiden_layers": 1}, "Did you mean num_hidden_layers"),
        ({"model.overrides.num_hidden_layers": 3}, "9 missing: model.layers.2"),
        ({"data.exclude": "train.jsonl:99"}, "no example comes from"),
        ({"optimizer.lr": 1e30, "train.max_steps": 50}, "diverged"),
    ],
)
def test_every_rank_stops_with_the_cause(shop, changes, message):
    with pytest.raises(UserError, match=message):
        shop.run().train("fsdp", 3, changes)


def test_a_model_is_not_given_more_positions_or_tokens_than_it_has(shop):
    with pytest.raises(UserError, match="only 130 positions"):
        shop.run().train(changes={"model.path": tiny.save_model("gpt2", shop.folder / "gpt2"), "data.max_length": 131})
    with pytest.raises(UserError, match="token id 331"):
        shop.run().train(changes={"data.train": shop.data("ids", [{"input_ids": [1, 331]}])})


@pytest.mark.parametrize(
    ("names", "reported"),
    [
        (["export/notes.txt"], "export"),
        (
            ["events.jsonl", "config.yaml", "checkpoints/step-00000100/model.pt"],
            "config.yaml, checkpoints, events.jsonl",
        ),
        (["checkpoints/step-00000001/w.pt", "checkpoints/step-00000002/manifest.json"], "checkpoints"),
        (["stop/notes.txt", "exports/step-00000006/notes.txt"], "exports, stop"),
        (["events/2026.jsonl"], "events/2026.jsonl"),
    ],
)
def test_someone_elses_files_are_not_overwritten(shop, names, reported):
    files = [Location.of(shop.folder / "run" / name) for name in names]
    for file in files:
        file.write_bytes(b'{"time": 1, "event": "start"}\n')
    with pytest.raises(UserError, match=f"is not a run, yet holds {reported}. Name another"):
        shop.run().train()
    assert {file: file.read_bytes() for file in Location.of(shop.folder / "run").files()} == dict.fromkeys(
        files, b'{"time": 1, "event": "start"}\n'
    )


def test_files_that_a_run_has_no_name_for_stay_beside_it(shop):
    files = [Location.of(shop.folder / "run" / name) for name in ("notes.txt", "claims/20260101.pdf")]
    for file in files:
        file.write_bytes(b"mine")
    run = shop.run().train(stop_at=2)
    files.append(run.dir.root / "stop/notes.txt")  # only a file is a request
    files[-1].write_bytes(b"mine")
    run.train()
    assert [file.read_bytes() for file in files] == [b"mine"] * 3


def _outlast_the_collective_timeout(world):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    world.store.set_timeout(timedelta(seconds=1))
    result = world.on_rank_zero(lambda: time.sleep(3) or "prepared")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
    return result


def _fail_while_preparing(error, world):
    def fail():
        raise error

    with pytest.raises(Exception, match="the cause") as caught:
        world.on_rank_zero(fail)
    return caught.type


def test_preparation_may_outlast_any_collective_and_its_failure_reaches_every_rank():
    assert on_ranks(3, _outlast_the_collective_timeout) == ["prepared"] * 3
    assert on_ranks(3, partial(_fail_while_preparing, UserError("the cause"))) == [UserError] * 3
    assert on_ranks(3, partial(_fail_while_preparing, KeyError("the cause"))) == [KeyError, RankError, RankError]
    assert on_ranks(3, partial(_fail_while_preparing, OSError("the cause"))) == [Outage] * 3


def test_the_leaders_result_may_be_larger_than_a_value_in_the_tcp_store():
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    result = os.urandom(9 << 20)
    assert replace(World.alone(), store=store).on_rank_zero(lambda: result) == result


def test_prepare_shows_counts_and_targets_and_leaves_markup_alone(shop):
    data = shop.data(
        "odd", [{"prompt": "[bold]the\x1b[2J", "completion": " [/red] bird"}, {"prompt": "a " * 99, "completion": "a"}]
    )
    result = call(*UNBROKEN, "prepare", shop.file, f"data.train={data}")
    assert "data.train: 1 example from 2 rows (prompt and completion)" in result.stdout
    assert "1 dropped with no target within data.max_length" in result.stdout
    assert "<s>[bold]the\\x1b[2J« [/red] bird</s>»" in result.stdout


def test_a_terminal_gets_a_progress_bar(shop):
    ours, theirs = pty.openpty()
    process = subprocess.Popen([*UNBROKEN, "train", shop.file], stdout=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # the terminal closes with the process
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait(60) == 0
    assert re.search(r"━.*6/6.*loss [\d.]+  lr \S+  [\d,]+ tokens/s  0:00:00 left", screen.decode())


def test_help_imports_no_torch():
    result = call(sys.executable, "-X", "importtime", "-m", "unbroken", "--help")
    assert "prepare" in result.stdout
    assert "torch" not in result.stderr


def test_a_script_can_train_again_after_a_crash(shop):
    script = """
import sys, unbroken
from unbroken.training.step import TrainStep
config, step = unbroken.load_config(sys.argv[1]), TrainStep.step
TrainStep.step = None
try:
    unbroken.train(config)
except TypeError:
    TrainStep.step = step
    print(unbroken.train(config))
"""
    assert call(sys.executable, "-c", script, shop.file).stdout.endswith("Outcome.FINISHED\n")


def test_ctrl_c_through_tee_saves(shop):
    command = ["bash", "-c", 'set -o pipefail; trap : INT; "$@" 2>&1 | cat', "bash", *UNBROKEN, "train", shop.file]
    with training(shop, command=[*command, *ENDLESS]) as (process, _):
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT  # cat's
    assert shop.run().checkpoints() == shop.run().curve("step")[-1:]
    assert shop.run().events("end")[0]["outcome"] == "interrupted"


def test_cleaning_the_temporary_folder_harms_no_save(shop, monkeypatch):
    (scratch := shop.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with training(shop, "--nproc=2") as (process, _):
        subprocess.run(["find", scratch, "-mindepth", "1", "-delete"], check=True)
        process.terminate()
        assert process.wait(60) == 75
    assert shop.run().checkpoints() == shop.run().curve("step")[-1:]
