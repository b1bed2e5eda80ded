"""Preemption, the time limit and a job's surroundings, on a Slurm from after their rules changed in 24.05."""

import os
import re
import shutil
import signal
import sys
import time

import psutil
import pytest

from tests.cluster.slurm import RECENT, Job, slurm_cluster, training
from tests.support.runs import assert_identical

pytestmark = pytest.mark.timeout(600)

# A rank that ignores all warnings until a file appears, and then exits with the code in it.
STUBBORN = """\
#!/bin/bash
trap '' TERM USR1
touch {folder}/started-${{SLURM_RESTART_COUNT:-0}}
until [ -s {folder}/exit ]; do sleep 0.1; done
exit $(cat {folder}/exit)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm"), RECENT) as started:
        yield started


def executable(file, text):
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)
    return file


def stubborn_job(slurm, shop, *options, overrides=()):
    """A job that is in the middle of its work, and whose save takes as long as the test wants."""
    rank = executable(shop.folder / "rank", STUBBORN.format(folder=shop.folder))
    # Whatever srun is asked to start, it starts that rank.
    srun = shutil.which("srun", path=slurm.environment["PATH"])
    executable(shop.folder / "bin/srun", f"#!/bin/bash\nexec {srun} --ntasks=1 {rank}\n")
    path = f"--export=ALL,PATH={shop.folder}/bin:{slurm.environment['PATH']}"
    job = slurm.submit(shop.folder, path, *options, "slurm/pretrain.sbatch", shop.file, *overrides)
    job.until((shop.folder / "started-0").exists)
    return job


def preempt(slurm, shop):
    return slurm.sbatch(shop.folder, "--partition=high", "--nodes=2", "--exclusive", "--wrap=true")


def test_a_run_that_is_stopped_after_a_preemption_stays_stopped(slurm, shop):
    run = shop.run()
    job = slurm.submit(shop.folder, "slurm/pretrain.sbatch", shop.file)
    training(job, run, 1)
    preempt(slurm, shop)
    training(job, run, 2)
    slurm.call("unbroken", "stop", run.folder)
    job.until(lambda: job["JobState"] not in ("RUNNING", "COMPLETING"))
    assert (job["JobState"], job["Restarts"]) == (slurm.state_after_grace, "1")
    assert run.dir.status().state == "paused"


@pytest.mark.thorough
@pytest.mark.parametrize(("code", "overrides"), [(0, []), (2, []), (1, ["resilience.max_restarts=0"])])
def test_a_run_that_ends_during_grace_time_is_not_requeued(slurm, shop, code, overrides):
    job = stubborn_job(slurm, shop, overrides=overrides)
    preempt(slurm, shop)
    job.until(lambda: job["PreemptTime"] != "None")
    (shop.folder / "exit").write_text(str(code))
    assert job.end()[1] == 0


@pytest.mark.thorough
def test_scancel_during_grace_time_is_not_taken_for_the_preemption(slurm, shop):
    job = stubborn_job(slurm, shop)
    preempt(slurm, shop)
    job.until(lambda: job["PreemptTime"] != "None")
    time.sleep(1)  # Slurm's times are in whole seconds
    slurm.call("scancel", job.number)
    (shop.folder / "exit").write_text("75")
    assert job.end() == ("CANCELLED", 0)


@pytest.mark.thorough
def test_a_preemption_that_cancels_without_grace_requeues_unless_the_run_then_ends(slurm, shop):
    job = stubborn_job(slurm, shop, "--partition=cancel")
    preempt(slurm, shop)
    job.until(lambda: job["Restarts"] == "1" or job["JobState"] == "PREEMPTED")
    assert job["Restarts"] == "1", job.log()
    (shop.folder / "exit").write_text("0")
    assert job.end() == ("CANCELLED", 1)
    assert not (shop.folder / "started-1").exists()


@pytest.mark.thorough
def test_a_save_that_outlasts_the_time_limit_is_requeued_within_the_budget(slurm, shop):
    run = shop.run().train(stop_at=1)
    job = stubborn_job(slurm, shop)
    slurm.call("scancel", "--batch", "--signal=USR1", job.number)
    slurm.call("scontrol", "update", f"JobId={job.number}", "EndTime=now+2")
    job.until(lambda: (shop.folder / "started-1").exists() or job["JobState"] == "TIMEOUT")
    assert job["JobState"] == "RUNNING", job.log()
    assert [event["message"][:33] for event in run.events("failure")] == ["The time limit came before a save"]
    (shop.folder / "exit").write_text("0")
    assert job.end() == ("COMPLETED", 1)


def test_gres_alone_starts_a_rank_for_each_gpu_where_nodes_are_private(slurm, shop, clean):
    # PrivateData does not bind root, so the job looks nodes up as another user, who can still read the test's files.
    scontrol = shutil.which("scontrol", path=slurm.environment["PATH"])
    nobody = "setpriv --reuid=nobody --inh-caps=+dac_override --ambient-caps=+dac_override"
    script = f'#!/bin/bash\n[ "$2" = node ] && exec {nobody} {scontrol} "$@"\nexec {scontrol} "$@"\n'
    executable(shop.folder / "bin/scontrol", script)
    (shop.folder / "hurry").touch()
    body = f"export PATH={shop.folder}/bin:$PATH; ! scontrol show node n1 && exec unbroken slurm-job {shop.file}"
    job = slurm.sbatch(shop.folder, "--gres=gpu:2", "--no-requeue", f"--wrap={body}")
    assert job.end() == ("COMPLETED", 0), job.log()
    assert "permission denied" in job.log()
    assert_identical(shop.run(), clean)


@pytest.mark.thorough
@pytest.mark.parametrize(("options", "gpus"), [([], "0,1"), (["--gres=gpu:1"], "0"), (["--gpus=1"], "0")], ids=str)
def test_an_exclusive_job_starts_a_rank_for_each_gpu_that_its_step_has(slurm, shop, options, gpus):
    job = slurm.sbatch(shop.folder, *options, "slurm/finetune.sbatch", shop.file)
    job.until(lambda: shop.run().events("start"))
    ranks = [psutil.Process(pid) for _, pid in shop.run().events("start")[0]["processes"]]
    assert [rank.environ()["SLURM_STEP_GPUS"] for rank in ranks] == [gpus] * len(gpus.split(","))


@pytest.mark.thorough
def test_a_job_that_a_rank_of_another_job_submits_starts_and_requeues_as_itself(slurm, shop):
    child = executable(shop.folder / "child.sbatch", f"#!/bin/bash\nexec unbroken slurm-job {shop.file}\n")
    rank = "env RANK=1 WORLD_SIZE=2 MASTER_ADDR=10.77.0.9 SLURM_RESTART_COUNT=3"
    submit = f"sbatch --parsable --gres=gpu:1 --mem=1 --output={shop.folder}/child.out {child}"
    options = ["--array=1-1", "--ntasks-per-node=2", "--gpus-per-node=2", "--mem-per-cpu=1"]
    body = f"srun --ntasks=1 --ntasks-per-node=1 {rank} {submit} >{shop.folder}/number"
    slurm.call("sbatch", "--wait", *options, f"--output={shop.folder}/parent.out", f"--wrap={body}")
    job = Job(slurm, (shop.folder / "number").read_text().strip(), shop.folder / "child.out")
    run = shop.run()
    job.until(lambda: run.events("ready") or job["JobState"] == "FAILED")
    assert [event["ranks"] for event in run.events("start")] == [1], job.log()
    os.kill(run.events("start")[0]["processes"][0][1], signal.SIGTERM)
    job.until(lambda: job["JobState"] != "RUNNING")
    assert job["Restarts"] == "1", job.log()


def test_the_ranks_start_with_the_users_srun_options_and_interpreter_where_there_is_no_slurm(slurm, shop, clean):
    (shop.folder / "hurry").touch()
    # Like a container's, this Python cannot reach Slurm's commands.
    report = "echo step $(squeue --noheader --steps --format=%j)"
    python = executable(shop.folder / "my python", f'#!/bin/bash\n{report}\nPATH=/none exec {sys.executable} "$@"\n')
    options = ["--ntasks=2", "--gpus-per-task=1", "--srun-options=--job-name='the ranks'", f"--python='{python}'"]
    number = slurm.call("unbroken", "slurm", shop.file, *options, cwd=shop.folder).split()[-1]
    job = Job(slurm, number, shop.folder / f"slurm-{number}.out")
    assert job.end() == ("COMPLETED", 0), job.log()
    assert len(re.findall(r"^\d: step .*the ranks", job.log(), re.M)) == 2, job.log()
    assert_identical(shop.run(), clean)
