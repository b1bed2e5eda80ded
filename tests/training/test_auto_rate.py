"""The rate and the warm-up of a run that names neither."""

import shutil
from pathlib import Path

import pytest

from tests.support.runs import Run, assert_identical
from tests.test_compatibility import SECOND
from unbroken import UserError, load_config
from unbroken.training import auto_rate

OPEN = {"optimizer.lr": "auto", "optimizer.warmup_steps": None, "train.max_steps": 40}
LORA = {"model.lora": {}}
SCRATCH = {"model.init": "scratch"}


def settled(parameters, changes):
    config = load_config({"run_dir": "run", "model": {"path": "model"}, "data": {"train": "rows"}}, changes)
    return auto_rate.with_a_rate(config, parameters).optimizer


@pytest.mark.parametrize(
    ("changes", "parameters", "published"),
    [
        ({}, 135e6, 2e-5),  # TRL's SFTConfig
        ({"objective.name": "dpo"}, 135e6, 1e-6),  # its DPOConfig
        ({"objective.name": "kto"}, 1e9, 1e-6),  # its KTOConfig
        ({"objective.name": "mlm"}, 110e6, 5e-5),  # the Trainer
        ({"objective.name": "dpo"}, 8e9, 5e-7),  # Tulu 3
        ({"objective.name": "dpo"}, 70e9, 2e-7),
        (LORA, 7e9, 2e-4),  # QLoRA
        (SCRATCH, 125e6, 6e-4),  # GPT-3
        (SCRATCH, 6.7e9, 1.2e-4),
        (SCRATCH, 175e9, 0.6e-4),
        (SCRATCH | {"objective.name": "mlm"}, 110e6, 1e-4),  # BERT
    ],
    ids=str,
)
def test_it_is_near_the_published_rate(changes, parameters, published):
    assert 1 / 1.5 < settled(parameters, changes).lr / published < 1.5


@pytest.mark.parametrize(
    ("changes", "warmup"),
    [
        ({}, (0, 0.05)),
        ({"optimizer.lr": 1e-4}, (0, 0)),
        ({"optimizer.warmup_steps": 7}, (7, 0)),
        ({"optimizer.warmup_steps": 0}, (0, 0)),
        ({"optimizer.warmup_ratio": 0}, (0, 0)),
    ],
    ids=str,
)
def test_only_auto_brings_a_warm_up_and_only_if_none_is_named(changes, warmup):
    optimizer = settled(1e6, changes)
    assert (optimizer.warmup_steps, optimizer.warmup_ratio) == warmup


def test_an_optimizer_on_another_scale_needs_a_number():
    assert settled(1e6, {"optimizer.name": "torch.optim:NAdam"}).lr == 2e-5
    with pytest.raises(UserError, match=r"not of torch\.optim:SGD\. Give a number"):
        settled(1e6, {"optimizer.name": "torch.optim:SGD"})


def _with_other_defaults(world):
    auto_rate._FINE_TUNING["causal"] = 1.0
    auto_rate.WARMUP_RATIO = 0.5


def test_it_is_settled_at_the_first_start_and_stored(shop):
    run = shop.run(settings=OPEN).train(stop_at=1).train(patch=_with_other_defaults)
    assert run.curve("lr")[:3] == [0, 1e-5, 2e-5]
    assert (run.dir.saved_config().optimizer.lr, run.events("change")) == (2e-5, [])
    assert_identical(run, shop.run("named", OPEN | {"optimizer.lr": 2e-5, "optimizer.warmup_steps": 2}).train())


def test_a_released_run_whose_file_names_no_rate_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "old"))
    unset = {"optimizer.lr": "auto", "optimizer.warmup_steps": None, "optimizer.warmup_ratio": None}
    run = Run(Path("qlora/config.yaml"), Path("qlora"), unset)
    had = run.dir.saved_config().optimizer
    changes = run.events("change")
    run.train(stop_at=5)
    assert (run.dir.saved_config().optimizer, run.events("change")) == (had, changes)
