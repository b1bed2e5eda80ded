"""Exports that are the mean of several checkpoints."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import unbroken
from tests.support import families, shipped
from unbroken import UserError
from unbroken.cli.app import app

STEPS = [1, 2, 3]
EVERY_STEP = {"train.max_steps": 3, "checkpoint.every_steps": 1, "optimizer.lr": 0.05}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def run_of(family, folder, lora=None):
    base = families.save(family, folder / "base")
    return shipped.train(base, folder, EVERY_STEP | {"model.lora": lora}).parent


def mean_of(states):
    return {key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]}


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def merged_by_peft(family, run, adapter):
    base = families.load(family, run.parent / "base")
    return peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return run_of("qwen3_moe", tmp_path_factory.mktemp("full"))


def test_the_command_and_the_function_write_the_mean_of_the_weights(full):
    each = [tensors_of(unbroken.export(full, step)) for step in STEPS]
    assert not torch.allclose(each[0]["lm_head.weight"], each[2]["lm_head.weight"], atol=1e-3)
    result = CliRunner().invoke(app, ["export", str(full), "--checkpoint", "2,1,latest"])
    assert result.exit_code == 0, result.output
    torch.testing.assert_close(tensors_of(full / "exports/mean-1-2-3"), mean_of(each))
    assert "steps 1, 2, 3" in (full / "exports/mean-1-2-3/README.md").read_text()
    torch.testing.assert_close(tensors_of(unbroken.export(full, [1, 3])), mean_of(each[::2]))


@pytest.mark.parametrize(
    ("steps", "message"),
    [("1,7", "7"), ("3,latest", "names a step twice"), ("1,,2", "latest"), ("1,two", "two"), ([], "latest")],
)
def test_steps_that_cannot_be_averaged_are_refused(full, steps, message):
    with pytest.raises(UserError, match=f"--checkpoint.*{message}"):
        unbroken.export(full, steps)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
        ("qwen3", {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {"v_proj": 7}}),
        ("qwen3", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
        ("qwen3", {"rank_pattern": {"q_proj": 5}}),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    ],
)
@pytest.mark.sample(3)
@pytest.mark.slow
def test_an_adapters_mean_is_that_of_its_products_under_plain_peft(tmp_path, family, lora):
    run = run_of(family, tmp_path, lora | {"r": 3})
    expected = mean_of([merged_by_peft(family, run, unbroken.export(run, step)) for step in STEPS])
    torch.testing.assert_close(merged_by_peft(family, run, unbroken.export(run, STEPS)), expected)
    torch.testing.assert_close(families.load(family, unbroken.export(run, STEPS, merge=True)).state_dict(), expected)


def test_dora_is_averaged_only_when_it_is_merged(tmp_path):
    run = run_of("qwen3", tmp_path, {"r": 3, "use_dora": True})
    with pytest.raises(UserError, match="Add --merge"):
        unbroken.export(run, STEPS)
    expected = mean_of([merged_by_peft("qwen3", run, unbroken.export(run, step)) for step in STEPS])
    torch.testing.assert_close(tensors_of(unbroken.export(run, STEPS, merge=True)), expected)
