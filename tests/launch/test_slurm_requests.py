"""What a batch script asks Slurm for, and what it hands to its agents."""

import os
import re
from types import SimpleNamespace

import pytest

from unbroken import UserError
from unbroken.launch.slurm import growth, handover, script
from unbroken.launch.slurm.control import Node
from unbroken.launch.slurm.step import StepOptions
from unbroken.runs import probe

LARGE = Node("a", "idle", 96, 800_000, "gpu:h100:8(S:0-1),nvme:1")
SMALL = Node("b", "idle", 32, 200_000, "gpu:l4:4")
PLAIN = Node("c", "idle", 4, 8_000, "(null)")


@pytest.mark.parametrize(
    ("gpus", "nodes", "arguments", "partition", "expected"),
    [
        ("8", "4", [], [LARGE, SMALL, PLAIN], "--exclusive --mem=0"),
        ("2", "1", [], [LARGE], "--ntasks-per-node=2 --cpus-per-task=12 --mem=200000M"),
        ("2", "1", [], [LARGE, SMALL, PLAIN], "--ntasks-per-node=2 --cpus-per-task=8 --mem=100000M"),
        ("h100:2", "1", [], [LARGE, SMALL], "--ntasks-per-node=2 --cpus-per-task=12 --mem=200000M"),
        ("8", "2", [], [], "--ntasks-per-node=8 --cpus-per-task=4 --mem=262144M"),
        ("8", "2", ["-c", "6"], [LARGE], "--ntasks-per-node=8 --mem=0 -c"),
        ("2", "2", ["--mem", "9G"], [LARGE], "--ntasks-per-node=2 --cpus-per-task=12 --mem"),
        ("2", "2-4", [], [LARGE], "--exclusive --mem=0"),
        ("2", "2-4", ["--exclusive", "--mem-per-cpu=1G"], [LARGE], "--exclusive --mem-per-cpu=1G"),
        ("4", "2", ["--ntasks-per-node=2"], [LARGE], "--cpus-per-gpu=12 --mem=400000M --ntasks-per-node=2"),
        (None, "1", ["--gres", "nvme:1,gpu:h100:4"], [LARGE], "--ntasks-per-node=4 --cpus-per-task=12 --mem=400000M"),
        (None, "1", ["--gres=nvme:1"], [PLAIN], "--exclusive --mem=0"),
        (None, "1", ["--cpus-per-task=2"], [PLAIN], "--cpus-per-task=2"),
    ],
)
def test_a_job_gets_its_gpus_share_of_a_node(shop, monkeypatch, gpus, nodes, arguments, partition, expected):
    monkeypatch.setattr(script, "nodes_in", lambda _: partition)
    text = script.batch_script(str(shop.file), arguments, nodes, gpus, None, 300, StepOptions(python=("python",)))
    assert " ".join(re.findall(r"#SBATCH (--ntasks\S*|--exclusive|--cpus\S*|--mem\S*|-c)", text)) == expected


def test_growth_counts_only_nodes_that_the_job_could_get(shop, monkeypatch):
    asleep, faulty, barred = LARGE._replace(state="idle~"), LARGE._replace(name="d"), LARGE._replace(name="e")
    monkeypatch.setattr(growth, "nodes_in", lambda _: [LARGE, SMALL, PLAIN, asleep, faulty, barred])
    job = SimpleNamespace(request={"Partition": "p", "TresPerNode": "gres/gpu:h100:4"}, barred_nodes=lambda: ["e"])
    assert growth.Growth(job, shop.run().config(), 4, 0)._idle_nodes({"d"}) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--container-image=a", "--container-image=a --container-mounts=/s/me:/s/me --container-workdir=/s/me"),
        (
            "--container-mounts /d:/d:ro --container-image a",
            "--container-image a --container-mounts=/d:/d:ro,/s/me:/s/me --container-workdir=/s/me",
        ),
        (
            "--container-image=a --container-mounts=/s:/s",
            "--container-image=a --container-mounts=/s:/s --container-workdir=/s/me",
        ),
        ("--container-image=a --container-workdir=/w", "--container-image=a --container-workdir=/w"),
        ("--mpi=none", "--mpi=none"),
    ],
)
def test_a_container_starts_where_the_job_was_submitted(options, expected):
    assert " ".join(StepOptions.parse(options, "").srun_from("/s/me")) == expected


def test_an_agent_gets_the_config_and_refuses_a_run_directory_that_is_not_the_scripts(shop, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(probe, "SECONDS_TO_APPEAR", 0)
    monkeypatch.chdir(shop.folder)
    config = shop.run().config({"run_dir": "relative"})
    with probe.planted(config.run_dir) as name:
        handover.hand_over(config, name)
        assert handover.take_over().model_dump() == config.model_dump()
        handover.hand_over(config, name)
        (tmp_path / "container").mkdir()
        with monkeypatch.context() as inside:
            inside.chdir(tmp_path / "container")
            with pytest.raises(UserError, match="cannot see what the batch script writes"):
                handover.take_over()
    assert not (shop.folder / "relative").exists()
