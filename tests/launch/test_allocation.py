import pytest
import torch

from unbroken import UserError, load_config
from unbroken.launch import gpus
from unbroken.launch.entry import count_gpus, run_rank
from unbroken.launch.rendezvous import world_here
from unbroken.resilience.notices import Notices


@pytest.mark.parametrize(
    ("variables", "driver", "outcome"),
    [
        ({"SLURM_JOB_GPUS": "0,1"}, True, "refused"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, True, "refused"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, True, "refused"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, False, "warned"),
        ({}, True, "warned"),
        ({"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": ""}, True, "silent"),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, False, "silent"),
        ({}, False, "silent"),
    ],
    ids=str,
)
def test_a_job_with_gpus_never_trains_on_cpus_in_silence(monkeypatch, tmp_path, capsys, variables, driver, outcome):
    for name in gpus._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(gpus, "_DRIVER", tmp_path if driver else tmp_path / "absent")
    monkeypatch.setattr(gpus.torch.cuda, "is_available", lambda: False)
    if outcome == "refused":
        with pytest.raises(UserError, match=r"gives this job GPUs.*CUDA_VISIBLE_DEVICES"):
            gpus.check_gpus_usable(is_rank_zero=True)
    else:
        gpus.check_gpus_usable(is_rank_zero=True)
    assert ("Training on CPUs" in capsys.readouterr().err) == (outcome == "warned")


def test_a_rank_is_refused_gpus_that_the_driver_lists_but_cuda_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(gpus, "_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    config = load_config({"run_dir": str(tmp_path / "run"), "model": {"path": "a/b"}, "data": {"train": "rows.jsonl"}})
    assert count_gpus() == 1
    with pytest.raises(UserError, match="gives this job GPUs"):
        run_rank(config, Notices(), world_here(launched=False))
