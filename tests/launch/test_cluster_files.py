"""What is handed to a cluster, checked without one. `make test-cluster` runs the real thing."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.runtime_env import RuntimeEnv

from unbroken import Outcome, RunFailed, UserError, load_config
from unbroken.cli.plan import init
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.launch.ray.reservation import worker_range
from unbroken.launch.restarts import FailureBudget
from unbroken.launch.slurm.script import batch_script, split_arguments
from unbroken.storage import Location
from unbroken.tracking.journal import FileJournal

ROOT = Path(__file__).parents[2]


def shipped(name):
    return yaml.safe_load((ROOT / "launchers" / name).read_text())


def test_the_autoscaler_file_fits_rays_schema():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(shipped("aws_spot.yaml"), schema)


def test_the_runtime_env_has_only_fields_that_ray_knows():
    assert RuntimeEnv(**shipped("runtime_env.yaml")).keys() <= RuntimeEnv.known_fields


def test_the_rayjob_has_valid_pods_that_rays_autoscaler_reads_and_time_to_drain():
    job = shipped("rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"]
        kubernetes_validate.validate(pod, "1.31", strict=True)
    derived = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    assert derived["available_node_types"]["spot-gpus"]["resources"]["GPU"] == 8
    drain = float(pod["spec"]["containers"][0]["env"][0]["value"])
    assert 30 < drain < pod["spec"]["terminationGracePeriodSeconds"]
    _, script, config, *rest = shlex.split(job["entrypoint"])
    assert (ROOT / script).exists()
    assert load_config(ROOT / config, [word for word in rest if "=" in word]).run_dir.startswith("s3://")


def test_the_rayjob_starts_on_the_least_workers_grows_to_the_most_and_is_tried_again():
    job = shipped("rayjob.yaml")["spec"]
    words = shlex.split(job["entrypoint"])
    least, most = worker_range(words[words.index("--workers") + 1])
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert group["replicas"] * gpus == group["minReplicas"] * gpus == least
    assert group["maxReplicas"] * gpus == most
    assert job["rayClusterSpec"]["enableInTreeAutoscaling"] is True
    assert job["backoffLimit"] > 0


def test_the_kubernetes_job_is_valid_and_retries_what_is_worth_it():
    job = shipped("kubernetes.yaml")
    kubernetes_validate.validate(job, "1.31", strict=True)
    rules = job["spec"]["podFailurePolicy"]["rules"]
    assert rules[0] == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    actions = {code: rule["action"] for rule in rules[1:] for code in rule["onExitCodes"]["values"]}
    assert actions == {Outcome.INTERRUPTED.exit_code: "Ignore", 2: "FailJob"}
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert NodeRange.parse(container["args"][-1].removeprefix("--nodes=")).most == job["spec"]["parallelism"]


def test_the_image_has_the_tested_torch_and_all_that_the_wheel_is_built_from():
    text = (ROOT / "launchers/Dockerfile").read_text()
    assert re.search(r"torch==\S+", text)[0] in (ROOT / "constraints.txt").read_text().split()
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", text, re.M) for name in line.split()}
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert copied >= {"src", *wheel["force-include"]}
    assert all((ROOT / name).exists() for name in copied)


@pytest.mark.parametrize("name", ["Dockerfile", "kubernetes.yaml", "skypilot.yaml", "runtime_env.yaml"])
def test_init_writes_a_launchers_file_and_replaces_none(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    init(name.lower().removesuffix(".yaml"))
    assert (tmp_path / name).read_bytes() == (ROOT / "launchers" / name).read_bytes()
    with pytest.raises(UserError, match="exists already"):
        init(name)


@pytest.mark.parametrize("count", ["0", "4:2", "2-4", "two", ":4"])
def test_a_wrong_worker_count_is_refused(count):
    with pytest.raises(UserError, match="MIN:MAX"):
        worker_range(count)


def test_failures_that_cannot_be_recorded_still_use_up_a_requeued_jobs_budget(shop, monkeypatch):
    run = shop.run().train(stop_at=1)
    FailureBudget.recalled(run.config(), "job", restarts=9, began=0).spend("A crash.")  # after nine preemptions
    monkeypatch.setattr(FileJournal, "_write", lambda self: os.write(-1, b""))
    monkeypatch.setattr(Location, "write_bytes", lambda self, data: os.write(-1, data))
    with pytest.raises(RunFailed, match="Giving up"):
        FailureBudget.recalled(run.config(), "job", restarts=10, began=0).spend("A full disk.")


def test_overrides_are_told_from_sbatchs_options():
    words = ["seed=1", "--exclusive", "optimizer.lr=1", "-p", "spot", "--export", "A=b", "--qos=low", "run_dir=a b"]
    assert split_arguments(words) == (
        ["seed=1", "optimizer.lr=1", "run_dir=a b"],
        [["--exclusive"], ["-p", "spot"], ["--export", "A=b"], ["--qos=low"]],
    )


def test_a_dry_run_prints_a_script_whose_shell_keeps_text_as_text(shop):
    override = """run_dir=a 'b' "c" $(touch x) $HOME\n#SBATCH --nodes=9"""
    command = [sys.executable, "-m", "unbroken", "slurm", shop.file, override, "--nodes=2-8", "-A", "lab", "--dry-run"]
    script = subprocess.run(command, capture_output=True, text=True, check=True, cwd=shop.folder).stdout
    assert "#SBATCH --nodes=2-8\n" in script
    assert "#SBATCH -A lab\n" in script
    frozen = subprocess.check_output(["bash", "-c", re.sub(r"\nexec .* <<", "\ncat <<", script)], text=True)
    assert load_config(yaml.safe_load(frozen)).model_dump() == load_config(shop.file, [override]).model_dump()
    assert "touch x" not in re.search(r"\nexec .*", script)[0]
    assert list(shop.folder.glob("*.sbatch")) == []


def test_a_containers_options_go_to_srun_and_its_paths_are_not_looked_for_here(shop):
    options = ["--container-image", "lab/train:1", "--container-mounts=/a b:/a b", "--no-container-mount-home"]
    options += ["--srun-options=--mpi=none", "--python=/opt/env/bin/python -u", "model.path=/in/the/image"]
    command = [sys.executable, "-m", "unbroken", "slurm", shop.file, *options, "--dry-run"]
    script = subprocess.check_output(command, text=True, timeout=120)
    assert not re.search("#SBATCH .*(container|srun|python)", script)
    words = shlex.split(re.search(r"\nexec .*", script)[0])
    srun, python = (word.partition("=")[2] for word in words[words.index("--min-nodes=1") + 1 : words.index("--")])
    assert shlex.split(srun) == ["--mpi=none", *options[:4]]
    assert python == "/opt/env/bin/python -u"


@pytest.mark.parametrize(
    ("arguments", "nodes", "limit", "message"),
    [
        (["optimizer.lrr=1"], "1", None, "Did you mean optimizer.lr"),
        (["--exclusive", "sed=3"], "1", None, "Did you mean seed"),
        (["data.train=gone.jsonl"], "1", None, "no such file"),
        (["optimizer.name=adamx"], "1", None, "optimizer.name"),
        (["optimizer.name=no.such:Optimizer"], "1", None, "optimizer.name"),
        (["objective.name=no.such:Objective"], "1", None, "objective.name"),
        (["model.chat_template=chatmll"], "1", None, "model.chat_template"),
        (["model.lora.rank=8"], "1", None, "model.lora"),
        (["--signal=USR1@60"], "1", None, "use --warning-seconds"),
        ([], "8-2", None, "--nodes"),
        ([], "2:4", None, "--nodes"),
        ([], "1", "5", "no time to train"),
        ([], "1", "4h", "HH:MM:SS"),
        (["--comment=a\n#SBATCH --nodes=9"], "1", None, "line break"),
    ],
)
def test_nothing_wrong_reaches_the_queue(shop, arguments, nodes, limit, message):
    with pytest.raises(UserError, match=message):
        batch_script(str(shop.file), arguments, nodes, None, limit, 300)
