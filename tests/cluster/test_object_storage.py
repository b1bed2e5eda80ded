import os
import signal
import subprocess
import threading

import pytest

from tests.cluster.ray import ray_cluster
from tests.cluster.slurm import slurm_cluster
from tests.support.bucket import SECRET
from tests.support.runs import assert_identical, assert_same_curve
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(600)


def test_a_kill_in_an_upload_and_an_outage_lose_nothing_committed(bucket, shop, clean):
    run = shop.run(bucket.url())
    uploading, killed = threading.Event(), threading.Event()

    def hold_the_upload(request):
        if b"step-00000008/rank-00001" in request and b"partNumber" in request and not uploading.is_set():
            uploading.set()
            killed.wait(60)

    bucket.on_request = hold_the_upload
    command = ["unbroken", "train", shop.file, "--nproc=2", f"run_dir={run.folder}", f"data.cache={bucket.url()}"]
    command.append("checkpoint.snapshot_every_steps=null")  # so that the restart has only the store to go by
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        assert uploading.wait(120)
        assert any("step-00000008/rank-00001" in key for key in bucket.unfinished_uploads(run.folder))
        os.kill(run.events("start")[-1]["processes"][1][1], signal.SIGKILL)
        killed.set()
        assert until(lambda: run.events("restore"))[0]["step"] == 4
        until(lambda: run.dir.status().step > 8)
        assert run.dir.status().state == "running"
        bucket.outage(10)
        (shop.folder / "hurry").touch()
        output = launcher.communicate(timeout=240)[0]
    finally:
        launcher.kill()
    assert launcher.returncode == 0, output
    assert bucket.refused
    assert len(run.events("start")) == 2, output  # the outage cost no restart
    assert bucket.unfinished_uploads(run.folder) == []
    assert run.checkpoints() == [92, 96, 100]
    assert_identical(run, clean)
    assert SECRET not in output
    assert not any(SECRET.encode() in file.read_bytes() for file in run.dir.root.files())


@pytest.mark.thorough
def test_a_run_begun_under_slurm_with_fsdp_finishes_under_ray_with_zero3(bucket, shop, clean, tmp_path_factory):
    run = shop.run(bucket.url())
    places = [f"run_dir={run.folder}", f"data.cache={bucket.url()}"]
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        job = slurm.submit(shop.folder, "--nodes=2", "slurm/pretrain.sbatch", shop.file, *places)
        job.until(lambda: run.dir.status().step > 5)
        assert slurm.call("unbroken", "stop", run.folder).startswith("Paused")
        assert job.end() == ("COMPLETED", 0)
        assert "paused" in slurm.call("unbroken", "status", run.folder)
    (shop.folder / "hurry").touch()
    with ray_cluster() as ray:
        job = ray.submit(shop.file, *places, "engine.name=deepspeed", "--workers=2")
        assert job.end() == "succeeded", job.log()
    assert [event["engine"] for event in run.events("start")] == ["fsdp", "deepspeed"]
    assert_same_curve(run.lines(), clean.lines())
    assert (run.dir.export / "model.safetensors").exists()
