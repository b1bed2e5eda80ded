"""A run goes on without whatever it no longer needs, and never with a wrong copy of what it does."""

import errno
import json
import os
import re
import shutil
import string
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import unbroken
from tests.support import tiny
from tests.support.faults import before
from tests.support.prepared import chat
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical
from unbroken import RunFailed, UserError
from unbroken.data.prepare import write as preparing
from unbroken.models.weights import write
from unbroken.planning.preview import prepare_share
from unbroken.training.step import TrainStep


def exported(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("fate", ["gone", "replaced"])
@pytest.mark.slow
def test_a_full_fine_tune_resumes_exports_and_chains_without_its_base(shop, fate):
    base = shutil.copytree(shop.model, shop.folder / "base")
    run = shop.run(settings={"model.path": base}).train(stop_at=2)
    shutil.rmtree(base)
    if fate == "replaced":
        tiny.save_model("gpt2", base)
    clean = shop.run("clean").train()
    assert_identical(run.train(), clean)
    for folder in (run.folder / "export", unbroken.export(run.folder)):
        torch.testing.assert_close(exported(folder), exported(clean.folder / "export"), rtol=0, atol=0)
        assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML
    second = shop.run("second", {"model.path": run.folder}).train()
    assert_identical(second, shop.run("clean second", {"model.path": clean.folder}).train())


def test_damage_to_the_kept_files_falls_back_on_the_base_and_is_mended(shop):
    run = shop.run().train(stop_at=2)
    file = run.folder / "base_files/model/config.json"
    intact = file.read_text()
    file.write_text(intact.replace('"silu"', '"relu"'))
    assert_identical(run.train(), shop.run("clean").train())
    assert file.read_text() == intact


def _refuse_the_first_step(world):
    def refuse(*_):
        raise UserError("a false start")

    before(TrainStep, "step", refuse)


@pytest.mark.parametrize("adapter", [{}, {"model.lora.r": 2}])
@pytest.mark.slow
def test_files_that_a_false_start_has_kept_give_way(shop, adapter):
    with pytest.raises(UserError, match="a false start"):
        shop.run().train(patch=_refuse_the_first_step)
    assert (shop.run().folder / "base_files/manifest.json").exists()
    other = shutil.copytree(shop.model, shop.folder / "other")
    (other / "chat_template.jinja").write_text(tiny.CHATML + "{# another #}")
    run = shop.run(settings={"model.tokenizer": other} | adapter).train(stop_at=2).train()
    assert (run.folder / "export/chat_template.jinja").read_text() == tiny.CHATML + "{# another #}"


def test_all_of_a_tokenizers_files_are_kept(shop):
    folder = shop.folder / "tokenizer"
    (folder / "additional_chat_templates").mkdir(parents=True)
    (folder / "vocab.txt").write_text("".join(f"{letter}@@ 1\n{letter} 1\n" for letter in string.ascii_lowercase))
    (folder / "bpe.codes").write_text("t h 1\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PhobertTokenizer"}')
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (folder / name).write_text(tiny.CHATML)
    run = shop.run(settings={"model.tokenizer": folder}).train(stop_at=2)
    shutil.rmtree(folder)
    tokenizer = AutoTokenizer.from_pretrained(run.train().folder / "export")
    assert (type(tokenizer).__name__, set(tokenizer.chat_template)) == ("PhobertTokenizer", {"default", "tool_use"})


def _replace_the_base(base, other, world):
    def replace(self, batches, step, *rest):
        if step == 3:
            os.replace(shutil.copy(other / "model.safetensors", base / "new"), base / "model.safetensors")

    before(TrainStep, "step", replace)


def test_a_base_that_is_replaced_under_an_adapter_is_never_merged(shop):
    base = shutil.copytree(shop.model, shop.folder / "base")
    run = shop.run(settings={"model.path": base, "model.lora.r": 2, "export.merge": True})
    with pytest.raises(UserError, match=r"model\.path no longer holds what it did"):
        run.train(patch=partial(_replace_the_base, base, tiny.save_model("llama", shop.folder / "other", seed=1)))
    assert not (run.folder / "export").exists()
    shutil.copy(shop.model / "model.safetensors", base)
    assert run.train().events("restore")[0]["lost_steps"] == 0


@pytest.mark.parametrize("as_a_file", [False, True])
def test_an_export_has_the_very_template_that_was_trained_with(shop, as_a_file):
    template = "See https://example.com/help?lang=en\n" + tiny.CHATML
    file = shop.folder / "template.jinja"
    file.write_text(template)
    settings = {"data.train": shop.data("chats", [{"messages": chat("the hill", "a bird")}] * 7), "train.max_steps": 1}
    run = shop.run(settings=settings | {"model.chat_template": file if as_a_file else template}).train()
    file.write_text("{{ 'another' }}")
    assert AutoTokenizer.from_pretrained(unbroken.export(run.folder)).chat_template == template
    assert unbroken.load_config(run.folder / "config.yaml").model.chat_template in (template, str(file))
    assert "lang=en" not in (run.folder / "export/README.md").read_text()


@pytest.mark.slow
def test_no_side_file_blocks_a_resume_a_status_or_a_report(shop):
    from unbroken.tracking.report import page

    first, clean = shop.run("first").train(stop_at=3), shop.run("clean").train()
    sides = ["config.yaml", "datasets.json", "rollbacks.json", "events.summary.json", "claims/00000001-a.json"]

    def rename_keys(keys, file):
        if file.suffix == ".jsonl":
            file.write_text(re.sub(f'"({keys})"', r'"renamed_\1"', file.read_text()))

    harms = [lambda file: file.write_bytes(b""), lambda file: file.write_text('{"step": "a", "event": []}\n')]
    harms += [partial(rename_keys, "step|event"), partial(rename_keys, "step_seconds|loss|seconds|began|layout")]
    for number, harm in enumerate(harms):
        run = shop.run(f"harmed {number}")
        shutil.copytree(first.folder, run.folder)
        for name in (*sides, "metrics.jsonl", "events.jsonl"):
            harm(run.folder / name)
        assert run.dir.status().checkpoint_step == 3
        torch.testing.assert_close(run.train().state(), clean.state(), rtol=0, atol=0)
        assert run.dir.status().state == "finished"
        assert "Loss" in page([run.dir.record("run")])


def _have_no_home(folder, world):
    (folder / "home").touch()  # as root may write anywhere, it is a file
    os.environ["HOME"] = str(folder / "home")
    os.environ.pop("XDG_CACHE_HOME", None)


def test_a_home_that_cannot_be_written_to_does_not_matter_when_the_cache_is_elsewhere(shop):
    assert shop.run().train(patch=partial(_have_no_home, shop.folder)).checkpoints() == [6]


def _fill_the_disk_in(phase, world):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before(write, "write_tensors", fail) if phase == "export" else before(preparing, "sequence_hash", fail)


@pytest.mark.parametrize("phase", ["prepare", "export"])
@pytest.mark.slow
def test_a_full_disk_is_one_message_and_leaves_no_debris(shop, phase):
    with pytest.raises(RunFailed, match=r"Cannot use \S+: No space left on device\. Once that is mended"):
        shop.run().train(ranks=2, patch=partial(_fill_the_disk_in, phase))
    assert not list(shop.folder.rglob("*.partial"))
    assert_identical(shop.run().train(ranks=2), shop.run("clean").train(ranks=2))


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 1), ("fsdp", 2), ("zero2", 2)])
def test_weight_decay_leaves_alone_a_parameter_that_is_never_used(shop, engine, ranks):
    base = tiny.save_model("gpt2", shop.folder / "base", add_cross_attention=True)
    trained = exported(shop.run(settings={"model.path": base}).train(engine, ranks).folder / "export")
    for name, weight in exported(base).items():
        assert torch.equal(trained[name], weight) == ("cross" in name), name


def _serve_from(url, home, function, *arguments):
    from huggingface_hub import constants

    os.environ.update(HF_ENDPOINT=url, HF_HOME=str(home), HF_HUB_DISABLE_XET="1")
    constants.ENDPOINT, constants.HF_HUB_CACHE = url, str(home / "hub")
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    return function(*arguments)


def _connect(url, home, world):
    _serve_from(url, home, lambda: None)


def _command(world, url, home, *arguments):
    from unbroken.cli import main

    with pytest.raises(SystemExit, match="0"):
        _serve_from(url, home, main, [*map(str, arguments)])


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name[0] != "."}


@pytest.fixture
def hub(shop):
    from tests.support.hub import Hub, serving

    with serving(Hub()) as server:
        server.commit("lab/model", files_of(shop.model))
        server.commit("lab/rows", {"train.jsonl": (shop.folder / "train.jsonl").read_bytes()})
        server.commit("lab/held-out", {"eval.jsonl": Path(shop.data("eval", shop.held_out)).read_bytes()})
        server.connect = partial(_connect, server.url, shop.folder / "hf")
        yield server


FROM_THE_HUB = {"model.path": "lab/model", "data.train": "lab/rows"}


@pytest.mark.slow
@pytest.mark.parametrize("repository", ["lab/model", "lab/rows"])
def test_an_outage_of_the_hub_is_waited_out_and_a_wrong_name_is_not(shop, hub, repository):
    hub.troubles = {repository: [503, 429]}
    assert_identical(shop.run(settings=FROM_THE_HUB).train(patch=hub.connect), shop.run("clean").train())
    assert hub.troubles == {repository: []}
    wrong = {key: value + "s" * (value == repository) for key, value in FROM_THE_HUB.items()}
    with pytest.raises(UserError, match="Check the spelling"):
        shop.run("wrong", wrong).train(patch=hub.connect)


def _fetch_weights_in_an_outage(world, url, home):
    from unbroken.models.build import files

    _connect(url, home, world)
    folder = files.locate("lab/model", "model.path").folder
    files._snapshot = lambda *_: folder  # as huggingface_hub does with any error, once it has some of the files
    return (files.locate("lab/model", "model.path", weights=True).folder / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_an_outage_does_not_pass_for_a_model_without_weights(shop, hub):
    weights = (shop.model / "model.safetensors").read_bytes()
    assert on_ranks(1, _fetch_weights_in_an_outage, hub.url, shop.folder / "hf") == [weights]


@pytest.mark.slow
def test_a_busy_server_does_not_bring_back_outdated_data(shop, hub):
    settings = {"data.train": f"{hub.url}/datasets/lab/rows/resolve/main/train.jsonl"}
    rows = (shop.folder / "train.jsonl").read_bytes()
    hub.commit("lab/rows", {"train.jsonl": b"".join(rows.splitlines(keepends=True)[:8])})
    shop.run("earlier", settings).train(stop_at=1)
    hub.commit("lab/rows", {"train.jsonl": rows})
    hub.troubles = {"lab/rows": [503] * 3}
    assert_identical(shop.run(settings=settings).train(), shop.run("clean").train())


@pytest.mark.slow
def test_after_prepare_a_node_with_no_network_starts(shop, hub):
    link = f"{hub.url}/datasets/lab/held-out/resolve/main/eval.jsonl"
    settings = FROM_THE_HUB | {"data.eval": link}
    on_ranks(1, _command, hub.url, shop.folder / "hf", "prepare", shop.file, *map("=".join, settings.items()))
    hub.shutdown()
    hub.server_close()
    run = shop.run(settings=settings).train(patch=hub.connect)
    assert_identical(run, shop.run("clean").train())
    assert "lab/rows@" in json.dumps(run.json("datasets.json"))


@pytest.mark.slow
def test_a_commit_upstream_to_an_adapter_a_reference_or_a_tokenizer_changes_nothing(shop, hub):
    adapter = shop.run("adapter", {"model.lora.r": 2}).train().folder / "export"
    hub.commit("lab/adapter", files_of(adapter))
    hub.commit("lab/tokenizer", files_of(shop.model))
    settings = {"model.adapter": "lab/adapter", "model.tokenizer": "lab/tokenizer"}
    settings |= {"objective": {"name": "dpo", "reference": "lab/model"}}
    settings |= {"data.train": shop.data("pairs", tiny.pair_rows(50))}
    clean = shop.run("clean", settings).train(patch=hub.connect)
    run = shop.run(settings=settings).train(stop_at=2, patch=hub.connect)
    for repository in ("lab/adapter", "lab/tokenizer", "lab/model"):
        hub.commit(repository, {"config.json": b"{}"})
    assert_identical(run.train(patch=hub.connect), clean)


def _read_from_the_hub(world, url, home, cache):
    from tests.support.prepared import source_of
    from unbroken.storage import location

    def read():
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = True
        datasets.load.increase_load_count = lambda name: (
            os._exit(1) if datasets.config.HF_UPDATE_DOWNLOAD_COUNTS else None
        )
        location._BYTES_PER_READ = 1 << 18
        source = source_of("lab/large", cache)
        return sum(1 for _ in source.records(source.files))

    return _serve_from(url, home, read)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_a_hub_dataset_costs_its_size_a_few_api_calls_and_no_download_count(shop, hub, ending):
    import pyarrow as pa
    from pyarrow import parquet

    rows = [{name: os.urandom(500).hex() for name in ("prompt", "completion", "id")} for _ in range(6000)]
    file = shop.folder / f"train.{ending}"
    if ending == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), file, data_page_size=1 << 16, use_dictionary=False)
    else:
        tiny.write_rows(file, rows)
    hub.commit("lab/large", {file.name: file.read_bytes()})
    assert on_ranks(1, _read_from_the_hub, hub.url, shop.folder / "hf", shop.folder / "cache") == [len(rows)]
    assert hub.bytes_sent < 1.2 * file.stat().st_size
    assert sum(path.startswith("/api/") for _, path in hub.requests) < 15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.name": "adamw_8bit"}, "Did you mean adamw"),
        ({"model.lora.lora_alpha": 16}, "Did you mean alpha"),
        ({"model.freeze_layers": 3}, "only 2 layers"),
        ({"optimizer.groups": [{"match": "nothing", "weight_decay": 0}]}, "matches none of the parameters"),
    ],
)
def test_prepare_refuses_the_settings_that_train_refuses(shop, changes, message):
    with pytest.raises(UserError, match=message):
        shop.run(settings=changes).train()
    with pytest.raises(UserError, match=message):
        prepare_share(shop.run(settings=changes).config())
