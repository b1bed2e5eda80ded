"""The Python API, called as a script or a notebook would call it."""

import datetime
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, LlamaForSequenceClassification

import unbroken
from tests.support import tiny
from tests.support.ranks import FORKS, TIMEOUT
from tests.support.runs import ENGINES, as_saved, assert_identical, assert_same_curve
from tests.support.waiting import free_port
from unbroken import Outcome, UserError
from unbroken.launch.agent import StepQueue, append


def without_inputs(shop, name, overrides=()):
    settings = json.loads(shop.file.read_text())
    del settings["model"], settings["data"]["train"]
    return unbroken.load_config(settings | {"run_dir": shop.folder / name}, overrides)


def in_memory(shop):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(shop.model), AutoTokenizer.from_pretrained(shop.model)
    return {"model": model, "tokenizer": tokenizer, "train_data": as_saved(shop.rows)}


def _on_one_thread(function, *arguments):
    torch.set_num_threads(1)  # as the ranks that it is compared with, since sums depend on the number of threads
    function(*arguments)


def in_a_process(function, *arguments):
    """As a notebook's kernel: one process, with no process group to begin with."""
    process = FORKS.Process(target=_on_one_thread, args=(function, *arguments))
    process.start()
    process.join(TIMEOUT)
    process.kill()
    return process.exitcode


@pytest.fixture(scope="module")
def from_files(module_shop):
    return module_shop.run("files", {"data.eval": module_shop.data("eval", module_shop.held_out)}).train()


def _sweep(shop):
    given = in_memory(shop)
    before = {name: tensor.clone() for name, tensor in given["model"].state_dict().items()}
    fields, random_state = given["model"].config.to_dict(), torch.get_rng_state()
    for number, engine in enumerate(["zero3", "fsdp", "zero3", "zero2", "fsdp"]):
        config, seen = without_inputs(shop, f"sweep-{number}", ENGINES[engine]), []
        assert (
            unbroken.train(config, **given, eval_data=as_saved(shop.held_out), on_step=seen.append) is Outcome.FINISHED
        )
        assert seen == unbroken.read_metrics(config.run_dir)
        given["tokenizer"]("the hill", truncation=True, max_length=2)
        given["train_data"] = Dataset.from_list(
            [row | {"day": datetime.date(2026, 1, 1)} for row in as_saved(shop.rows)]
        )
    torch.testing.assert_close(given["model"].state_dict(), before, rtol=0, atol=0)
    assert (given["model"].config.to_dict(), torch.equal(torch.get_rng_state(), random_state)) == (fields, True)
    assert len({path.name for path in shop.folder.glob("sweep-*/inputs/model-*")}) == 1

    last = unbroken.read_metrics(config.run_dir)[-1]["eval_loss"]
    exported = unbroken.export(config.run_dir, 6, output=shop.folder / "exported")
    for model, data in ((config.run_dir, None), (exported, as_saved(shop.held_out))):
        assert unbroken.evaluate(model, data, {"data.max_length": 64})["eval_loss"] == pytest.approx(last, rel=1e-5)
    with pytest.raises(UserError, match="a run's model is what it is"):
        unbroken.evaluate(config.run_dir, overrides={"model": {"overrides": {"rms_norm_eps": 1.0}}})
    moved = Path(config.run_dir).rename(shop.folder / "moved")
    assert Path(unbroken.export(moved), "model.safetensors").exists()
    moved.rename(config.run_dir)


@pytest.mark.slow
def test_one_process_trains_a_model_in_memory_again_and_again_as_its_folder_trains(module_shop, from_files):
    assert in_a_process(_sweep, module_shop) == 0
    assert_identical(module_shop.run("sweep-1"), from_files)
    for number in range(5):
        assert_same_curve(module_shop.run(f"sweep-{number}").lines(), from_files.lines(), ["eval_loss"])


def _killed_at(step, shop):
    def on_step(metrics):
        if metrics["step"] == step:
            os.kill(os.getpid(), signal.SIGKILL)
        metrics.clear()
        torch.manual_seed(7)
        raise ValueError("a mistake in a plot")

    config = without_inputs(shop, "killed", ["checkpoint.every_steps=1"])
    unbroken.train(config, model=in_memory(shop)["model"], train_data=as_saved(shop.rows), on_step=on_step)


def test_it_resumes_after_a_kill_and_on_step_cannot_change_it(module_shop, from_files):
    assert in_a_process(_killed_at, 4, module_shop) == -signal.SIGKILL
    stored = {path: path.stat().st_mtime_ns for path in (module_shop.folder / "killed/inputs").rglob("*")}
    assert in_a_process(_killed_at, None, module_shop) == 0
    assert module_shop.run("killed").events("restore")[0]["step"] in (2, 3)
    assert_identical(module_shop.run("killed"), from_files)
    assert stored == {path: path.stat().st_mtime_ns for path in (module_shop.folder / "killed/inputs").rglob("*")}


NOTEBOOK = """
import json, sys, unbroken
from transformers import AutoModelForCausalLM, AutoTokenizer
settings, folder, rows = json.loads(sys.argv[1])
seen = []
outcome = unbroken.train(
    unbroken.load_config(settings), 2, model=AutoModelForCausalLM.from_pretrained(folder),
    tokenizer=AutoTokenizer.from_pretrained(folder), train_data=rows, on_step=lambda m: seen.append(m["loss"]),
)
print(json.dumps([outcome.value, seen]))
"""


@pytest.mark.slow
def test_several_ranks_start_from_code_with_no_file_and_report_to_a_lambda(module_shop, from_files):
    given = [without_inputs(module_shop, "ranks").public(), str(module_shop.model), as_saved(module_shop.rows)]
    printed = subprocess.check_output([sys.executable, "-c", NOTEBOOK, json.dumps(given)], text=True, timeout=200)
    run = module_shop.run("ranks")
    assert json.loads(printed.splitlines()[-1]) == ["finished", run.curve("loss")]
    assert run.events("start")[0]["ranks"] == 2
    assert_same_curve(run.lines(), from_files.lines())


class Subclassed(LlamaForCausalLM):
    pass


def _altered():
    model = tiny.model("llama")
    model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    return model


def _frozen():
    model = tiny.model("llama")
    model.model.norm.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, r"model\.path: this key is required\. Set it, or pass model="),
        ({"train_data": None}, r"data\.train: this key is required"),
        ({"model": "gpt2"}, "model: got a str"),
        ({"model": _frozen}, r"model\.norm\.weight does not require a gradient.*model\.trainable"),
        ({"model": lambda: tiny.model("llama"), "tokenizer": None}, "came from no folder"),
        ({"model": _altered}, r"its model\.layers\.1\.mlp\.act_fn is not what its config builds"),
        ({"model": lambda: Subclassed(tiny.config("llama"))}, "Subclassed is a class of your own"),
        ({"model": lambda: LlamaForSequenceClassification(tiny.config("llama"))}, "this run would drop that head"),
        ({"on_step": [print]}, "on_step: got a list"),
        ({"nproc": "2"}, "nproc: got '2'"),
        ({"eval_data": {}}, "eval_data: got a mapping of nothing"),
        ({"tokenizer": "gpt2"}, "tokenizer: got a str"),
        ({"train_data": "rows.jsonl"}, "train_data: got a str"),
        ({"train_data": ["some text"]}, "train_data, row 1: got a str"),
        ({"train_data": [{"text": "a"}, {"text": b"b"}]}, "train_data, row 2: it holds a bytes"),
        ({"train_data": DatasetDict(train=Dataset.from_list([]))}, "got a mapping of train. Pass one split"),
    ],
)
def test_a_mistake_in_an_argument_is_named(module_shop, changes, message):
    changes = {name: value() if callable(value) else value for name, value in changes.items()}
    with pytest.raises(UserError, match=message):
        unbroken.train(without_inputs(module_shop, "mistaken"), **in_memory(module_shop) | changes)


def test_other_mistakes_have_the_command_lines_words(module_shop, from_files):
    with pytest.raises(UserError, match=r"train\.max_step: unknown key\. Did you mean train\.max_steps"):
        unbroken.load_config({"run_dir": "a", "train": {"max_step": 1}})
    with pytest.raises(UserError, match="run_dir: this key is required"):
        unbroken.load_config({})
    with pytest.raises(UserError, match="is not a run directory"):
        unbroken.read_metrics(module_shop.model)
    with pytest.raises(UserError, match="one of the steps kept: 6"):
        unbroken.export(from_files.folder, 5)


def test_a_mapping_reads_as_its_file_does(shop):
    assert unbroken.load_config(json.loads(shop.file.read_text())) == unbroken.load_config(shop.file)
    extended = unbroken.load_config({"extends": shop.file, "optimizer.lr": 0.5, "run_dir": Path("b")}, ["seed=3"])
    assert extended == unbroken.load_config(shop.file, ["optimizer.lr=0.5", "run_dir=b", "seed=3"])
    assert unbroken.load_config({"run_dir": "a", "checkpoint": {"keep_best": "eval_loss"}}).data.evaluates


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_the_example_runs(tmp_path):
    example = Path(__file__).parents[1] / "examples/in_memory.py"
    printed = subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
    losses = [line["loss"] for line in unbroken.read_metrics(tmp_path / "runs/in-memory")]
    assert (len(losses), losses[-1] < losses[0]) == (5, True)
    assert Path(printed.split()[-1], "model.safetensors").exists()


TWICE = """
import sys, unbroken
unbroken.train(unbroken.load_config(sys.argv[1], {"data.eval": sys.argv[2]}))
print("scored", unbroken.evaluate(sys.argv[3])["eval_loss"])
"""


@pytest.mark.slow
def test_under_torchrun_a_script_can_train_and_then_evaluate(shop):
    (shop.folder / "twice.py").write_text(TWICE)
    port = free_port()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    arguments = [shop.folder / "twice.py", shop.file, shop.data("eval", shop.held_out), shop.folder / "run"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([*launcher, *arguments], text=True, timeout=200, env=environment)
    scores = [float(score) for score in re.findall(r"scored (\d+\.\d+)", printed)]
    assert scores == pytest.approx(shop.run().curve("eval_loss")[-1:] * 2, rel=1e-5)


def test_a_slow_on_step_leaves_the_launcher_free_between_calls(tmp_path):
    seen = []
    feed = StepQueue(tmp_path / "feed", lambda metrics: (seen.append(metrics["step"]), time.sleep(0.2)))
    for step in (1, 2, 3):
        append(feed.file, {"step": step})
    feed.deliver(0.1)
    assert len(seen) <= 1
    feed.deliver()
    assert seen == [1, 2, 3]
