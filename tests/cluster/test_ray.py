import json
import re
import subprocess

import pytest

from tests.cluster.conftest import ONLY_SNAPSHOTS, SETTINGS
from tests.cluster.ray import ray_cluster
from tests.support.prepared import prepared_bytes
from tests.support.runs import assert_identical, assert_same_curve

pytestmark = [pytest.mark.timeout(900), pytest.mark.sample(1)]


@pytest.fixture(scope="module")
def ray(bucket):
    with ray_cluster() as started:
        yield started


def training(job, run, ranks, after=0):
    """Wait until an attempt later than the first `after` has taken a step on that many ranks. Returns its number."""

    def ready():
        starts, attempts = run.events("start"), {event["attempt"] for event in run.events("ready")}
        return len(starts) > after and starts[-1]["ranks"] == ranks and starts[-1]["attempt"] in attempts

    job.until(ready)
    step = run.dir.status().step
    job.until(lambda: run.dir.status().step > step)
    return len(run.events("start"))


def test_a_run_outlives_a_killed_worker_a_drained_node_a_resize_and_a_stop(ray, shop, clean):
    run, job = shop.run(), ray.submit(shop.file, "--workers=1:2", "--grow-after=1", "checkpoint.every_steps=50")
    attempt = training(job, run, ranks=2)

    ray.workers(2)[0].kill()
    attempt = training(job, run, ranks=2, after=attempt)
    assert len(run.events("failure")) == 1
    assert run.events("restore")[-1]["lost_steps"] == 0  # its rank lived, and saved

    ray.drain(2, seconds=15)
    attempt = training(job, run, ranks=1, after=attempt)
    notice = run.events("notice")[1]
    assert "draining" in notice["reasons"][0]
    assert notice["step"] in [event["step"] for event in run.events("save")]
    assert run.events("restore")[-1]["step"] > notice["step"]  # it trained on until it was taken down
    assert run.events("failure")[-1]["failures"] == 0, job.log()  # of the budget

    ray.start_node(2)
    training(job, run, ranks=2, after=attempt)
    assert run.events("restore")[-1]["lost_steps"] == 0
    assert run.events("notice")[-1]["reasons"] == ["room for more workers"]

    job.stop()
    assert job.end() == "was stopped"
    assert run.events("notice")[-1]["reasons"] == ["SIGTERM"]
    assert run.checkpoints()[-1] == run.curve("step")[-1]

    (shop.folder / "hurry").touch()
    job = ray.submit(shop.file, "--workers=2", "engine.name=deepspeed", entry=("python", "launchers/ray_train.py"))
    assert job.end() == "succeeded", job.log()
    assert_same_curve(run.lines(), clean.lines())
    logs = "".join(file.read_text() for file in ray.folder.glob("ray/session_latest/logs/train/*worker*"))
    assert f"'loss': {json.dumps(run.curve('loss')[-1])}" in logs  # as Ray Train got it


def test_a_killed_rank_is_replaced_on_the_same_workers_and_a_killed_or_signalled_agent_by_a_new_one(ray, shop, clean):
    run, job = shop.run(), ray.submit(shop.file, "--workers=2", *ONLY_SNAPSHOTS)
    attempt = training(job, run, ranks=2)
    job.until(lambda: run.dir.status().step >= 3)
    survivors = [*ray.workers(1), *ray.workers(2), ray.agent(1), ray.agent(2)]

    ray.ranks(2)[0].kill()
    attempt = training(job, run, ranks=2, after=attempt)
    assert [*ray.workers(1), *ray.workers(2), ray.agent(1), ray.agent(2)] == survivors

    job.until(lambda: run.dir.status().step >= run.events("restore")[-1]["step"] + 3)
    ray.agent(2).kill()
    attempt = training(job, run, ranks=2, after=attempt)
    assert [event["source"] for event in run.events("restore")] == ["memory", "peer"]

    ray.agent(2).terminate()
    training(job, run, ranks=2, after=attempt)
    (shop.folder / "hurry").touch()
    assert job.end() == "succeeded", job.log()
    assert max(event["lost_steps"] for event in run.events("restore")) <= 1
    assert_identical(run, clean)


def test_an_agent_runs_all_the_ranks_of_its_node_however_many_that_is(ray, shop, clean):
    run, job = shop.run(), ray.submit(shop.file, "--workers=3", "--cpus-per-worker=0.5", *ONLY_SNAPSHOTS)
    training(job, run, ranks=3)
    job.until(lambda: run.dir.status().step >= 3)
    assert sorted(len(ray.ranks(node)) for node in (1, 2)) == [1, 2]
    ray.ranks(1)[-1].kill()
    (shop.folder / "hurry").touch()
    assert job.end() == "succeeded", job.log()
    assert [event["source"] for event in run.events("restore")] == ["memory"]
    assert_same_curve(run.lines(), clean.lines())


@pytest.mark.always
def test_a_lost_node_restarts_the_run_on_the_other_from_the_copy_that_it_holds(ray, shop, clean):
    run, job = shop.run(), ray.submit(shop.file, "--workers=1:2", *ONLY_SNAPSHOTS)
    training(job, run, ranks=2)
    job.until(lambda: run.dir.status().step >= 3)
    ray.kill_node(2)
    (shop.folder / "hurry").touch()
    assert job.end() == "succeeded", job.log()
    ray.start_node(2)
    assert [event["ranks"] for event in run.events("start")] == [2, 1]
    (restore,) = run.events("restore")
    assert restore["source"] == "peer"
    assert restore["lost_steps"] <= 1
    assert [event["failures"] for event in run.events("failure")] == [0], job.log()
    assert_same_curve(run.lines(), clean.lines())


def test_a_snapshot_is_saved_when_a_bad_node_is_left_with_it(ray, shop, clean):
    run, job = shop.run(), ray.submit(shop.file, "--workers=1", *ONLY_SNAPSHOTS)
    attempt = training(job, run, ranks=1)
    bad, other = (1, 2) if ray.workers(1) else (2, 1)
    for _ in range(3):
        step = run.dir.status().step
        job.until(lambda step=step: run.dir.status().step >= step + 3)
        ray.ranks(bad)[0].kill()
        attempt = training(job, run, ranks=1, after=attempt)
    assert ray.ranks(other)
    (shop.folder / "hurry").touch()
    assert job.end() == "succeeded", job.log()
    assert len(run.events("left_out")) == 1
    assert [event["source"] for event in run.events("restore")] == ["memory", "memory", "storage"]
    assert run.events("restore")[-1]["lost_steps"] <= 1
    assert_same_curve(run.lines(), clean.lines())


def test_a_run_with_too_few_nodes_saves_its_snapshot_and_waits(ray, shop, clean):
    run, job = shop.run(), ray.submit(shop.file, "--workers=2", *ONLY_SNAPSHOTS)
    training(job, run, ranks=2)
    job.until(lambda: run.dir.status().step >= 3)
    ray.kill_node(2)
    job.until(lambda: run.events("save"))
    assert run.events("save")[0]["source"] == "peer"
    (shop.folder / "hurry").touch()
    ray.start_node(2)
    assert job.end() == "succeeded", job.log()
    assert_identical(run, clean)


def test_the_driver_saves_the_nodes_snapshot_when_it_is_stopped_and_the_ranks_are_stuck(ray, shop, clean):
    run, job = shop.run(), ray.submit(shop.file, "--workers=2", *ONLY_SNAPSHOTS)
    training(job, run, ranks=2)
    job.until(lambda: run.dir.status().step >= 3)
    ray.ranks(2)[0].suspend()
    job.stop()
    assert job.end() == "was stopped"
    (save,) = run.events("save")
    assert save["source"] == "memory", job.log()
    assert save["step"] >= run.curve("step")[-1] - 1
    assert_identical(shop.run(settings=SETTINGS).train(ranks=2), clean)


def test_ray_tasks_prepare_the_bytes_that_one_process_does(ray, shop):
    job = ray.submit(shop.file, "--ray=2", entry=("unbroken", "prepare"))
    assert job.end() == "succeeded", job.log()
    assert not re.search("^Preparing", job.log(), re.M)  # the tasks' lines begin with their names
    subprocess.run(["unbroken", "prepare", shop.file, f"data.cache={shop.folder}/alone"], check=True)
    assert prepared_bytes(shop.folder / "cache") == prepared_bytes(shop.folder / "alone") != {}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=gone.jsonl", "data.train: no such file"),
        ("run_dir=runs/here", "lies in Ray's temporary working directory"),
        ("run_dir={private}/run", "cannot see what rank 0 writes"),
    ],
)
def test_a_wrong_config_fails_once_with_advice(ray, shop, override, message):
    job = ray.submit(shop.file, "--workers=2", override.format(private=ray.private))
    assert job.end() == "failed"
    assert job.log().count(message) == 1, job.log()
    assert "Restarting" not in job.log()
