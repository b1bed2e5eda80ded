"""The tutorial's commands, as a reader pastes them into a shell."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def follow(folder, replacements):
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    script = re.sub(r"(?m)^curl .*", "", script)
    script = re.sub(r"(?m)^timeout .*", r"\g<0> || test $? = 137", script)
    for old, new in replacements.items():
        assert old in script
        script = script.replace(old, new)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "match the record in every bit" in result.stdout
    return result.stdout


def held_out_loss(run):
    return json.loads((run / "eval_results.json").read_text())["eval_loss"]


def by_plain_transformers(export, text):
    """As nanoGPT scores it: each character once, after up to 64 others."""
    model = AutoModelForCausalLM.from_pretrained(export)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(export)(text)["input_ids"])
    assert len(tokens) == len(text)
    windows = tokens.unfold(0, 65, 64)
    with torch.no_grad():
        logits = torch.cat([model(batch[:, :-1]).logits for batch in windows.split(100)])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_its_commands_work_on_a_few_steps_of_made_up_text(tmp_path, llama):
    speeches = (f"BIRD:\n{row['text'][:40]}\n\n" for row in tiny.text_rows(100))
    (tmp_path / "input.txt").write_text("".join(speeches))
    smaller = {"1003854": "3000", "1003855": "3001", "HuggingFaceTB/SmolLM2-135M-Instruct": str(llama)}
    smaller["60 unbroken train characters.yaml"] = "300 unbroken train characters.yaml train.max_steps=2"
    follow(tmp_path, smaller | {"--nproc 2": "--nproc 2 train.max_steps=4"})
    assert (tmp_path / "runs/replies/export/model.safetensors").exists()


@pytest.mark.thorough
@pytest.mark.timeout(2400)
def test_it_gives_the_figures_that_it_shows(tmp_path):
    shutil.copy(tiny.public_data("tinyshakespeare.txt"), tmp_path / "input.txt")
    assert "steps will be replayed" in follow(tmp_path, {})
    loss = held_out_loss(tmp_path / "characters/run")
    assert loss == pytest.approx(float(re.search(r"ends at \*\*([\d.]+)", PAGE)[1]), abs=0.02)
    text = (tmp_path / "held_out.txt").read_text()
    assert loss == pytest.approx(by_plain_transformers(tmp_path / "characters/run/export", text), abs=0.002)
    tuned = float(re.search(r"falls from [\d.]+ to (\d\.\d+)", PAGE)[1])
    assert held_out_loss(tmp_path / "runs/replies") == pytest.approx(tuned, abs=0.02)
