"""Exports, the Hub, the adapter library, and the commands that use a trained model."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from tests.support import oracles, tiny
from tests.support.faults import before, signal_in
from tests.support.hub import Hub, serving
from tests.support.prepared import chat
from tests.support.ranks import on_ranks
from unbroken import RunFailed, UserError
from unbroken.cli.app import app
from unbroken.data.load.pack import Sequence
from unbroken.exporting.hub import push
from unbroken.training.evaluate import evaluate_model
from unbroken.training.placement import Placement
from unbroken.training.trainer import Trainer

ROWS = {"causal": tiny.completion_rows, "mlm": tiny.text_rows, "dpo": tiny.pair_rows, "kto": tiny.vote_rows}
PROBE = [1, 40, 41, 5, 300, 77, 12, 2]
CLEAN_PROCESS = f"""
import json, sys, torch, peft, transformers
found = {{}}
for folder in sys.argv[1:]:
    family = transformers.AutoModelForMaskedLM if "mlm-" in folder else transformers.AutoModelForCausalLM
    if "lora/exports" in folder and "merged" not in folder:
        base = family.from_pretrained(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
        model = peft.PeftModel.from_pretrained(base, folder)
    else:
        model = family.from_pretrained(folder)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    logprobs = model(input_ids=torch.tensor([{PROBE}])).logits[0].log_softmax(-1)
    found[folder] = logprobs[range(8), {PROBE[::-1]}].tolist()
assert "unbroken" not in sys.modules
print(json.dumps(found))
"""


def call(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def _probe_the_live_model(file, world):
    def probe(loop, *_):
        if loop.progress.step == 4:
            scores = loop.sampler._score([Sequence(*(torch.tensor(row).numpy() for row in (PROBE, PROBE[::-1])))])
            if world.is_rank_zero:
                file.write_text(json.dumps(scores.logprobs.tolist()))

    before(Trainer, "_act", probe)


@pytest.mark.slow
def test_exports_of_each_objective_give_the_trained_models_logits_in_a_clean_process(shop):
    bert, expected = tiny.save_model("bert", shop.folder / "bert"), {}
    for objective, rows in ROWS.items():
        for form, lora in (("full", None), ("lora", {"r": 4})):
            settings = {"objective.name": objective, "data.train": shop.data(objective, rows(42)), "model.lora": lora}
            settings |= {"model.path": bert if objective == "mlm" else shop.model, "checkpoint.every_steps": 4}
            run = shop.run(f"{objective}-{form}", settings)
            run.train(ranks=2, patch=partial(_probe_the_live_model, shop.folder / "probe"))
            for options in [[], ["--merge"]] if lora else [[]]:
                folder = call("export", run.folder, "--checkpoint", 4, *options).split()[-1]
                expected[folder] = json.loads((shop.folder / "probe").read_text())
    result = subprocess.run(
        [sys.executable, "-c", CLEAN_PROCESS, *expected], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    assert len(expected) == 12
    torch.testing.assert_close(json.loads(result.stdout), expected, rtol=1e-4, atol=1e-4)


def test_an_export_needs_no_event_log(shop):
    run = shop.run(settings={"train.precision": "bf16"}).train(stop_at=2)
    (run.folder / "abort").touch()
    run.train(patch=bool)
    (run.folder / "events.jsonl").unlink()
    call("export", run.folder, "--output", shop.folder / "out")
    assert "aborted at step 2" in (shop.folder / "out/README.md").read_text()
    assert {tensor.dtype for tensor in load_file(shop.folder / "out/model.safetensors").values()} == {torch.bfloat16}


def test_the_best_checkpoint_a_dtype_and_the_card(shop):
    settings = {"data.holdout": 0.2, "eval.every_steps": 1, "checkpoint.keep_best": "eval_loss", "optimizer.lr": 0.2}
    run = shop.run("a `run`", settings).train(stop_at=5)
    (run.folder / "abort").touch()
    run.train(patch=bool)
    card = ModelCard.load(run.folder / "export/README.md")
    assert card.data.library_name == "transformers"
    for text in ("aborted at step 5", f"`{shop.model}`", "train.jsonl", "`causal`", "lr: 0.2", "# `` a `run` ``"):
        assert text in card.text
    best = run.json("train_results.json")["best_step"]
    call("export", run.folder, "--checkpoint=best", "--dtype=bf16", "--output", shop.folder / "out")
    assert f"`eval_loss`: {min(run.curve('eval_loss')):.5g}\n" in (shop.folder / "out/README.md").read_text()
    assert f"`step`: {best}\n" in (shop.folder / "out/README.md").read_text()
    assert {tensor.dtype for tensor in load_file(shop.folder / "out/model.safetensors").values()} == {torch.bfloat16}
    (shop.folder / "out/notes.txt").touch()
    call("export", run.folder, "--checkpoint=best", "--dtype=bf16", "--output", shop.folder / "out")
    for folder in (shop.model, shop.folder / "out"):
        with pytest.raises(UserError, match="holds something other than this export"):
            call("export", run.folder, "--output", folder)
    assert (shop.folder / "out/notes.txt").exists()
    with pytest.raises(UserError, match="one of the steps kept"):
        call("export", run.folder, "--checkpoint=77")


def test_an_export_keeps_what_the_user_has_done_to_it(shop):
    run = shop.run().train()
    folders = [run.folder / "export", Path(call("export", run.folder).split()[-1])]
    for folder in folders:
        (folder / "README.md").write_text("Edited.")
    run.train()
    call("export", run.folder)
    assert [(folder / "README.md").read_text() for folder in folders] == ["Edited."] * 2

    run.train(changes={"export.dtype": "bf16"})
    call("export", run.folder, "--dtype=bf16")
    for folder in folders:
        assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
        assert Path(f"{folder}.earlier/README.md").read_text() == "Edited."


def test_a_finished_run_does_not_claim_a_rate_that_it_never_trained_with(shop):
    run = shop.run().train()
    shutil.rmtree(run.folder / "export")
    run.train(changes={"optimizer.lr": 0.5})
    assert "lr: 0.003\n" in (run.folder / "export/README.md").read_text()
    assert run.events("change") == []


def test_a_run_with_relative_paths_can_be_used_from_another_folder(shop, monkeypatch):
    shutil.copytree(shop.model, shop.folder / "base")
    monkeypatch.chdir(shop.folder)
    run = shop.run(settings={"model.path": "base", "model.tokenizer": "base", "model.lora.r": 2}).train()
    expected = call("generate", run.folder, "the bird", "--max-new-tokens=4")
    monkeypatch.chdir(run.folder)
    assert call("generate", ".", "the bird", "--max-new-tokens=4") == expected
    cut_off = CliRunner().invoke(app, ["generate", ".", "the bird", "--max-new-tokens=4"])
    assert "cut off at --max-new-tokens 4" in cut_off.stderr


def _use_hub(url, token, world=None, set_value=setattr):
    os.environ["HF_TOKEN"] = token
    set_value(constants, "ENDPOINT", url)
    set_value(constants, "HF_HUB_DISABLE_XET", True)


def test_a_push_is_private_checked_before_training_and_can_be_repeated(shop, monkeypatch):
    run = shop.run(settings={"export.push_to": "me/birds"})
    with serving(Hub()) as hub:
        with pytest.raises(UserError, match="does not accept the token"):
            run.train(patch=partial(_use_hub, hub.url, "hf_wrong"))
        hub.role, connect = "read", partial(_use_hub, hub.url, hub.token)
        with pytest.raises(UserError, match="may only read"):
            run.train(patch=connect)
        assert not run.folder.exists()
        hub.role, hub.refuses_commits = "write", True
        with pytest.raises(RunFailed, match="Nothing is lost"):
            run.train(patch=connect)
        hub.refuses_commits = False
        run.train(patch=connect)
        files = {file.name: file.read_bytes() for file in (run.folder / "export").glob("[!.]*")}
        assert (hub.repos["me/birds"][-1], hub.private["me/birds"]) == (files, True)

        monkeypatch.setenv("HF_TOKEN", "")
        _use_hub(hub.url, hub.token, set_value=monkeypatch.setattr)
        call("export", run.folder, "--push", "open", "--public", "--dtype=fp16")
        assert not hub.private["me/open"]
        (run.folder / "export/README.md").write_text("Edited.")
        call("export", run.folder, "--output", run.folder / "export", "--push", "me/birds")
        assert hub.repos["me/birds"][-1]["README.md"] == b"Edited."
        assert {t.dtype for t in load(hub.repos["me/open"][-1]["model.safetensors"]).values()} == {torch.float16}


def test_a_push_deletes_only_what_an_earlier_one_left_and_is_public_only_when_asked(shop, monkeypatch):
    theirs = dict.fromkeys(("onnx/model.safetensors", "base/config.json", "vae.safetensors"), b"theirs")
    earlier = dict.fromkeys(["model-00001-of-00002.safetensors", "model.safetensors.index.json"], b"earlier")
    run = shop.run().train()
    with serving(Hub()) as hub:
        hub.commit("me/birds", theirs | earlier)
        hub.private["me/birds"] = False
        monkeypatch.setenv("HF_TOKEN", "")
        _use_hub(hub.url, hub.token, set_value=monkeypatch.setattr)
        with pytest.raises(UserError, match="me/birds is public"):
            shop.run("new", {"export.push_to": "birds"}).train(patch=partial(_use_hub, hub.url, hub.token))
        assert not (shop.folder / "new").exists()
        with pytest.raises(UserError, match="me/birds is public"):  # it may have become so while the run trained
            push(run.dir.export, "me/birds", private=True, step=6)
        assert len(hub.repos["me/birds"]) == 1
        call("export", run.folder, "--push", "me/birds", "--public")
    assert hub.repos["me/birds"][-1].items() >= theirs.items()
    assert not hub.repos["me/birds"][-1].keys() & earlier.keys()


@pytest.mark.slow
def test_two_rounds_of_the_per_language_recipe_leave_two_versions_and_the_second_continues_the_first(shop):
    from unbroken.config.documents import bundled_configs

    votes = [row | {"language": ("fr", "en")[number % 2]} for number, row in enumerate(tiny.vote_rows(40))]
    shop.file = bundled_configs() / "kto_per_language.yaml"
    settings = {"model.path": shop.model, "data.train": shop.data("votes", votes), "data.cache": shop.folder / "cache"}
    settings |= {"library.root": shop.folder / "adapters", "data.where.language": "fr", "train.batch_size": 5}
    settings |= {"optimizer.lr": 1e-2, "optimizer.warmup_ratio": 0}
    shelf = shop.folder / "adapters" / shop.model.name / "fr"
    (shelf / "version_20990101_000000").mkdir(parents=True)  # unfinished, so it does not count

    def versions():
        return {file.parent: json.loads(file.read_text()) for file in sorted(shelf.glob("*/metadata.json"))}

    early = shop.run("early", settings).train(stop_at=1)
    first = shop.run("first", settings).train().train()
    ((folder, metadata),) = versions().items()
    assert (metadata["name"], metadata["parent_version"], metadata["figures"]["examples"]) == ("fr", None, 20)
    assert metadata["base_model"] == str(shop.model)

    second = shop.run("second", settings | {"optimizer.lr": 0}).train(stop_at=1).train(ranks=2)
    assert [each["parent_version"] for each in versions().values()] == [None, folder.name]
    torch.testing.assert_close(*(load_file(each / "adapter_model.safetensors") for each in versions()), rtol=0, atol=0)
    assert second.curve("logps/chosen")[0] != first.curve("logps/chosen")[0]
    # A run keeps the choice of its first start, whatever has been filed since.
    assert early.train().curve("loss") == first.curve("loss")
    assert [each["parent_version"] for each in versions().values()] == [None, folder.name, None]


@pytest.mark.slow
def test_a_library_never_continues_the_adapter_of_another_base_or_forgets_a_names_history(shop):
    settings = {
        "model.lora.r": 2,
        "library": {"root": str(shop.folder / "adapters"), "name": "fr"},
        "train.max_steps": 1,
    }
    bases = [tiny.save_model("llama", shop.folder / side / "model", seed=seed) for seed, side in enumerate("ab")]
    shop.run("first", settings | {"model.path": bases[0]}).train()
    with pytest.raises(UserError, match="was trained on another base"):
        shop.run("other", settings | {"model.path": bases[1]}).train()
    reused = shop.run("reused", settings | {"model.path": bases[0]})
    reused.train(changes={"library.name": "en"}, patch=partial(signal_in, Placement, "restore")).train()
    files = sorted(shop.folder.glob("adapters/model/fr/*/metadata.json"))
    assert json.loads(files[1].read_text())["parent_version"] == files[0].parent.name


def _assess(target, data, overrides, world):
    return evaluate_model(str(target), data, overrides, world)


@pytest.mark.slow
def test_eval_scores_a_run_a_checkpoint_an_adapter_and_a_plain_model(shop, tokenizer):
    held = shop.data("held", tiny.pair_rows(5, seed=1))
    settings = {"objective.name": "dpo", "data.train": shop.data("pairs", tiny.pair_rows(42)), "data.eval": held}
    run = shop.run(settings=settings | {"eval.every_steps": 3, "checkpoint.every_steps": 3, "model.lora.r": 4}).train()
    (shop.folder / "pairs.jsonl").unlink()
    last = {name: value for name, value in run.json("eval_results.json").items() if name != "step"}
    assert on_ranks(2, partial(_assess, run.folder, None, []))[0] == pytest.approx(last, rel=1e-4, abs=1e-5)
    earlier = on_ranks(1, partial(_assess, run.folder / "checkpoints/step-00000003", held, []))[0]
    assert earlier["eval_loss"] == pytest.approx(run.curve("eval_loss")[0], rel=1e-4)
    as_dpo = ["objective.name=dpo", f"objective.reference={shop.model}", f"data.cache={shop.folder}/cache"]
    assert on_ranks(1, partial(_assess, run.folder / "export", held, as_dpo))[0] == pytest.approx(
        last, rel=1e-4, abs=1e-5
    )

    batch = oracles.padded([oracles.labelled(tokenizer, row) for row in shop.rows])
    command = [sys.executable, "-m", "unbroken", "eval", shop.model, "--data", shop.folder / "train.jsonl", "--json"]
    metrics = json.loads(subprocess.check_output([*command, "data.max_length=64", as_dpo[-1]], timeout=200))
    assert metrics["eval_loss"] == pytest.approx(
        AutoModelForCausalLM.from_pretrained(shop.model)(**batch).loss.item(), rel=1e-5
    )


def test_generate_takes_a_run_or_an_adapter_as_a_chat_or_raw_and_fills_masks(shop, tokenizer):
    chats = shop.data("chats", [{"messages": chat(row["prompt"], row["completion"])} for row in shop.rows])
    run = shop.run(settings={"data.train": chats, "model.lora.r": 4, "optimizer.lr": 3e-2}).train()
    model = AutoModelForCausalLM.from_pretrained(run.folder / "export")

    def greedy(ids):
        new = model.generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False)[0, len(ids) :]
        return tokenizer.decode(new, skip_special_tokens=True)

    def generated(name, *options):
        from unbroken.exporting.generate import GenerateOptions, generate

        return generate(str(name), GenerateOptions("the bird", max_new_tokens=9, **dict(options)))

    as_chat = greedy(tokenizer.apply_chat_template(chat("the bird"), add_generation_prompt=True)["input_ids"])
    assert generated(run.folder) == generated(run.folder / "export") == as_chat
    assert generated(run.folder, ("chat", False)) == greedy(tokenizer("the bird")["input_ids"])
    sampled = [generated(shop.model, ("temperature", 1.0), ("seed", seed)) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]

    bert = tiny.save_model("bert", shop.folder / "bert")
    assert call("generate", bert, "the[MASK] flies").count("%") >= 5
    with pytest.raises(UserError, match=r"has no \[MASK"):
        call("generate", bert, "the bird")
