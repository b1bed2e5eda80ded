import pytest

from unbroken import UserError
from unbroken.launch import allocation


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
    for name in allocation._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(allocation, "_DRIVER", tmp_path if driver else tmp_path / "absent")
    monkeypatch.setattr(allocation.torch.cuda, "is_available", lambda: False)
    if outcome == "refused":
        with pytest.raises(UserError, match=r"gives this job GPUs.*CUDA_VISIBLE_DEVICES"):
            allocation.check_gpus_usable(is_rank_zero=True)
    else:
        allocation.check_gpus_usable(is_rank_zero=True)
    assert ("Training on CPUs" in capsys.readouterr().err) == (outcome == "warned")
