import os
import re
import signal

import pytest

from tests.cluster.slurm import Job, slurm_cluster, training
from tests.support import tiny
from tests.support.prepared import prepared_bytes
from tests.support.runs import assert_identical, assert_same_curve

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as started:
        yield started


def test_a_preempted_run_comes_back_on_one_node_and_finishes(slurm, shop, clean):
    run, job = shop.run(), slurm.submit(shop.folder, "--nodes=1-2", "slurm/pretrain.sbatch", shop.file)
    training(job, run, 1)
    slurm.submit(shop.folder, "--partition=high", "--exclusive", "--wrap=sleep 600")
    training(job, run, 2)
    (shop.folder / "hurry").touch()
    assert job.end() == (slurm.state_after_grace, 1)
    assert [event["ranks"] for event in run.events("start")] == [2, 1]
    assert [event["lost_steps"] for event in run.events("restore")] == [0]
    assert run.events("failure") == []
    assert re.findall(r"^Start \d: \d ranks", job.log(), re.M) == ["Start 1: 2 ranks", "Start 2: 1 ranks"]
    assert_same_curve(run.lines(), clean.lines())


def test_the_time_limits_warning_requeues_and_a_killed_rank_is_replaced_in_the_allocation(slurm, shop, clean):
    options = ["--nodes=2", "--time=2", "--signal=B:USR1@60"]
    run, job = shop.run(), slurm.submit(shop.folder, *options, "slurm/finetune.sbatch", shop.file)
    job.until(lambda: job["Restarts"] == "1")
    slurm.call("scontrol", "update", f"JobId={job.number}", "TimeLimit=30")
    training(job, run, 2)
    assert [event["reasons"] for event in run.events("notice")] == [["SIGUSR1"]]
    assert run.events("restore")[0]["lost_steps"] == 0
    os.kill(run.events("start")[-1]["processes"][1][1], signal.SIGKILL)
    (shop.folder / "hurry").touch()
    assert job.end() == ("COMPLETED", 1)
    assert [event["message"] for event in run.events("failure")] == ["Rank 1 was killed by SIGKILL."]
    assert_identical(run, clean)


def test_scancel_saves_and_stays_cancelled_and_stop_and_abort_end_the_job(slurm, shop, clean):
    run = shop.run()
    endings = [("scancel", "CANCELLED"), ("stop", "COMPLETED"), ("abort", "COMPLETED")]
    for attempt, (command, state) in enumerate(endings, 1):
        job = slurm.submit(shop.folder, "--nodes=2", "slurm/pretrain.sbatch", shop.file, "checkpoint.every_steps=null")
        training(job, run, attempt)
        slurm.call(*(["scancel", job.number] if command == "scancel" else ["unbroken", command, run.folder]))
        assert job.end() == (state, 0)
        assert run.checkpoints()[-1] == run.curve("step")[-1], job.log()
    assert run.curve("loss") == clean.curve("loss")[: run.checkpoints()[-1]]


def test_a_wrong_config_is_never_requeued_and_crashes_are_within_the_budget(slurm, shop):
    for override in ("train.batchsize=2", "data.train=gone.jsonl"):
        job = slurm.submit(shop.folder, "--nodes=2", "slurm/pretrain.sbatch", shop.file, override)
        assert job.end() == ("FAILED", 0)
        assert job["ExitCode"] == "2:0"
        assert job.log().count("error: " + ("data.train" if "gone" in override else str(shop.file))) == 1

    (shop.folder / "crash").touch()
    job = slurm.submit(shop.folder, "slurm/pretrain.sbatch", shop.file, "resilience.max_restarts=1")
    assert job.end() == ("FAILED", 0)
    assert len(re.findall(r"^0: .*RuntimeError: a rank's own trouble", job.log(), re.M)) == 2, job.log()
    assert "Giving up" in job.log()
    assert (shop.run().dir.status().state, shop.run().dir.status().reason) == ("failed", "a rank's own trouble")


def test_the_slurm_command_starts_a_rank_for_each_gpu_and_text_stays_text(slurm, shop, clean):
    odd = """a b 'c' "d" $HOME `id` \\n #e"""
    (home := shop.folder / odd.replace("\\", "")).mkdir()
    (shop.folder / "hurry").touch()
    options = ["--gpus-per-node", "2", "--time", "30", "--comment", odd, "-p", "low"]
    answer = slurm.call("unbroken", "slurm", shop.file, *options, f"run_dir=run {odd}", cwd=home)
    number = answer.split()[-1]
    job = Job(slurm, number, home / f"slurm-{number}.out")
    shop.file.write_text("edited: for the next experiment")
    assert job.end() == ("COMPLETED", 0), job.log()
    assert job["Comment"].rstrip() == odd
    assert (job["NumCPUs"], job["MinMemoryNode"]) == ("2", "0")
    assert_identical(shop.run(f"{home.name}/run {odd}"), clean)


def test_half_of_a_nodes_gpus_get_half_of_its_memory(slurm, shop):
    script = slurm.call("unbroken", "slurm", shop.file, "--gpus-per-node=1", "--hold", "--dry-run")
    (shop.folder / "job.sbatch").write_text(script)
    job = slurm.sbatch(shop.folder, shop.folder / "job.sbatch")
    assert (job["NumCPUs"], job["MinMemoryNode"]) == ("1", "4M")


def test_a_job_array_prepares_the_bytes_that_one_process_does(slurm, shop):
    data = f"data.train={tiny.write_rows(shop.folder / 'many.jsonl', tiny.completion_rows(9000))}"
    slurm.call(
        "sbatch", "--wait", "--array=1-2", f"--output={shop.folder}/%a.out", "slurm/prepare.sbatch", shop.file, data
    )
    slurm.call("unbroken", "prepare", shop.file, data, f"data.cache={shop.folder}/alone")
    assert prepared_bytes(shop.folder / "cache") == prepared_bytes(shop.folder / "alone") != {}


@pytest.mark.thorough
def test_a_task_of_an_array_requeues_itself_alone_and_may_ask_for_tasks_by_gpu(slurm, shop, clean):
    script = shop.folder / "sweep.sbatch"
    script.write_text(
        "#!/bin/bash\n"
        '[ "$SLURM_JOB_ID" = "$SLURM_ARRAY_JOB_ID" ] || exec sleep 600\n'
        f"exec unbroken slurm-job {shop.file}\n"
    )
    options = ["--parsable", "--array=1-2", "--gres=gpu:2", "--ntasks-per-gpu=1", f"--output={shop.folder}/%a.out"]
    number = slurm.call("sbatch", *options, script).strip()
    run, (other, job) = shop.run(), (Job(slurm, f"{number}_{n}", shop.folder / f"{n}.out") for n in (1, 2))
    training(job, run, 1)
    os.kill(run.events("start")[-1]["processes"][0][1], signal.SIGTERM)
    training(job, run, 2)
    (shop.folder / "hurry").touch()
    assert job.end() == ("COMPLETED", 1)
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0")
    assert_identical(run, clean)


def test_plain_srun_starts_the_ranks_too(slurm, shop, clean):
    (shop.folder / "hurry").touch()
    slurm.call("srun", "--nodes=2", "--ntasks=2", "unbroken", "train", shop.file)
    assert_identical(shop.run(), clean)
