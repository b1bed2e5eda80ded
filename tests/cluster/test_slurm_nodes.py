"""The loss of a node, and what the job does with the rest of its allocation."""

import os
import signal

import psutil
import pytest

from tests.cluster.conftest import ONLY_SNAPSHOTS
from tests.cluster.slurm import RECENT, Job, slurm_cluster, training
from tests.support.runs import assert_identical, assert_same_curve

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm"), RECENT) as started:
        yield started


def start(slurm, shop, *options):
    """A job with one rank on each node, once a snapshot has been copied."""
    arguments = [shop.file, "--gpus-per-node=1", *options, *ONLY_SNAPSHOTS]
    number = slurm.call("unbroken", "slurm", *arguments, cwd=shop.folder).split()[-1]
    job = Job(slurm, number, shop.folder / f"slurm-{number}.out")
    job.until(lambda: shop.run().events("ready") and shop.run().dir.status().step >= 3)
    return job


def test_a_spare_takes_a_lost_nodes_place_and_the_run_is_the_same_bit_for_bit(slurm, shop, clean):
    run, job = shop.run(), start(slurm, shop, "--partition=wide", "--nodes=2", "--spares=1")
    slurm.lose_node(job, "n2")
    (shop.folder / "hurry").touch()
    assert job.end() == ("COMPLETED", 0), job.log()
    assert [event["ranks"] for event in run.events("start")] == [2, 2]
    (restore,) = run.events("restore")
    assert restore["source"] == "peer"
    assert restore["lost_steps"] <= 1
    assert "Going on with 2 ranks on n1, n3" in job.log()
    assert "n2" in run.dir.status().left_out
    assert_identical(run, clean)


def test_a_run_goes_on_without_a_node_that_falls_silent(slurm, shop, clean):
    run, job = shop.run(), start(slurm, shop, "--nodes=1-2")
    rank = psutil.Process(run.events("start")[0]["processes"][1][1])
    frozen = [rank.parent(), rank]
    for process in frozen:
        process.suspend()
    (shop.folder / "hurry").touch()
    job.until(lambda: len(run.events("ready")) == 2)
    for process in frozen:
        process.resume()
    assert job.end() == ("COMPLETED", 0), job.log()
    assert [event["ranks"] for event in run.events("start")] == [2, 1]
    assert [event["source"] for event in run.events("restore")] == ["peer"]
    assert_same_curve(run.lines(), clean.lines())


@pytest.mark.thorough
def test_below_its_minimum_the_job_saves_the_snapshot_and_is_requeued(slurm, shop, clean):
    run, job = shop.run(), start(slurm, shop, "--partition=wide", "--nodes=2")
    slurm.lose_node(job, "n2")
    (shop.folder / "hurry").touch()
    assert job.end() == ("COMPLETED", 1), job.log()
    assert run.events("save")[0]["source"] == "peer"
    (restore,) = run.events("restore")
    assert restore["lost_steps"] <= 1
    assert_identical(run, clean)


def test_a_job_that_loses_the_node_of_its_script_is_requeued(slurm, shop, clean):
    run, job = shop.run(), start(slurm, shop, "--partition=wide", "--nodes=2", "--spares=1")
    slurm.lose_node(job, job["BatchHost"])
    job.until(lambda: job["Restarts"] == "1")
    slurm.restore_node("n1")
    (shop.folder / "hurry").touch()
    assert job.end() == ("COMPLETED", 1), job.log()
    assert_identical(run, clean)


@pytest.mark.thorough
def test_a_job_that_has_shrunk_is_requeued_to_grow_once_a_node_is_idle(slurm, shop):
    job = start(slurm, shop, "--nodes=1-2", "--export=ALL,UNBROKEN_GROW_AFTER=1", "train.max_steps=100000")
    run = shop.run()
    slurm.lose_node(job, "n2")
    training(job, run, 2)
    assert job["Restarts"] == "0"
    slurm.restore_node("n2")
    training(job, run, 3)
    assert [event["ranks"] for event in run.events("start")] == [2, 1, 2]
    assert run.events("restore")[-1]["lost_steps"] == 0


@pytest.mark.thorough
def test_a_node_behind_repeated_crashes_is_left_out(slurm, shop, clean):
    run, job = shop.run(), start(slurm, shop, "--partition=wide", "--nodes=2", "--spares=1")
    for attempt in (1, 2, 3):
        training(job, run, attempt)
        os.kill(run.events("start")[-1]["processes"][0][1], signal.SIGKILL)
    (shop.folder / "hurry").touch()
    assert job.end() == ("COMPLETED", 0), job.log()
    assert "Node n1 is left out: 3 crashes within an hour began there." in job.log()
    assert "Going on with 2 ranks on n2, n3" in job.log()
    assert_identical(run, clean)


@pytest.mark.thorough
def test_a_requeued_job_does_not_get_its_faulty_node_back(slurm, shop):
    run, job = shop.run(), start(slurm, shop, "--partition=wide", "--nodes=1", "--spares=1")
    for attempt in (1, 2, 3):
        training(job, run, attempt)
        os.kill(run.events("start")[-1]["processes"][0][1], signal.SIGKILL)
    training(job, run, 4)
    os.kill(run.events("start")[-1]["processes"][0][1], signal.SIGTERM)
    training(job, run, 5)
    assert (job["Restarts"], job["ExcNodeList"], job["NodeList"]) == ("1", "n1", "n[2-3]")
