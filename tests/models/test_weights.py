"""Weights come in and go out one range at a time, and equal what transformers itself would load."""

import json
import os
from unittest.mock import Mock

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import oracles, tiny
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, assert_same_curve
from unbroken import UserError
from unbroken.data.load.pack import next_tokens, pack
from unbroken.engines import Setup
from unbroken.models.build import save
from unbroken.models.build.meta_model import Architecture
from unbroken.models.weights import write
from unbroken.models.weights.base import ScratchWeights
from unbroken.models.weights.pretrained import PretrainedWeights
from unbroken.models.weights.tensor_files import TensorFiles
from unbroken.models.weights.write_config import write_config
from unbroken.runs.inputs import gather_inputs
from unbroken.storage import StagingFolder
from unbroken.training.placement import Placement


def in_thirds(source, name, like):
    edges = [like.numel() * part // 3 for part in range(4)]
    return torch.cat([source.read(name, edges[part], edges[part + 1]) for part in range(3)]).view(like.shape)


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, *tiny.MASKED])
def test_saved_weights_are_read_by_range_and_written_back_alike(kind, tmp_path, monkeypatch):
    model = tiny.model(kind)
    model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    meta_model = Architecture(model.config, kind in tiny.MASKED).meta_model()
    source = PretrainedWeights(meta_model, TensorFiles(tmp_path / "saved"))
    assert not str(source.mismatches())
    for name, parameter in model.named_parameters():
        assert torch.equal(in_thirds(source, name, parameter), parameter), name

    monkeypatch.setattr(write, "MAX_FILE_BYTES", 50_000)
    write.write_model(meta_model, source, StagingFolder(tmp_path), torch.float32)
    write_config(meta_model, {}, tmp_path / "saved", tmp_path, torch.float32)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert TensorFiles(tmp_path).shapes == TensorFiles(tmp_path / "saved").shapes


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_load_too_and_are_not_unpickled_for_each_read(tmp_path, monkeypatch, zipped):
    model = tiny.model("llama")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    files = TensorFiles(tmp_path)
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    source = PretrainedWeights(Architecture(model.config).meta_model(), files)
    assert all(torch.equal(in_thirds(source, name, p), p) for name, p in model.named_parameters())
    assert load.call_count == 1


def test_weights_that_the_config_wrongly_ties_are_refused(tmp_path):
    tiny.model("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        PretrainedWeights(Architecture(tiny.config("llama")).meta_model(), TensorFiles(tmp_path))


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, *tiny.MASKED, "mamba"])
def test_fresh_weights_follow_the_architectures_own_initialisation(kind):
    own = tiny.model(kind, hidden_size=64)
    architecture = Architecture(own.config, kind in tiny.MASKED)
    source, again, other = (ScratchWeights(architecture, seed) for seed in (1, 1, 2))
    for name, theirs in reversed(list(own.named_parameters())):
        ours = in_thirds(source, name, theirs)
        if theirs.min() == theirs.max() or name.endswith("A_log"):
            assert torch.equal(ours, theirs), name
            continue
        noise = 5 / theirs.numel() ** 0.5
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=noise), name
        assert (ours.mean() - theirs.mean()).abs() < 1.5 * noise * theirs.std(), name
        assert torch.equal(ours == 0, theirs == 0), name  # such as the padding token's row
        assert not torch.equal(ours, in_thirds(other, name, theirs))
    for name, like in own.named_parameters():  # whatever the order in which they are asked for
        assert torch.equal(again.read(name, 0, like.numel()), in_thirds(source, name, like).flatten())


def _first_logprobs(world, config, tokens):
    start = world.on_rank_zero(lambda: gather_inputs(config, weights=True)).sources.starting_model(config)
    placement = Placement(Setup(config.engine, config.optimizer, torch.float32, 1, world), fast=True)
    engine = placement.policy(start)
    placement.restore(engine, start, None, 0)
    with torch.no_grad():
        return engine(pack([next_tokens(tokens, tokens > 0)], padded=False)).logprobs


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
@pytest.mark.slow
def test_the_first_scores_equal_from_pretrained_on_every_rank(shop, kind, engine):
    folder, tokens = tiny.save_model(kind, shop.folder / kind), torch.arange(10, 40)
    logits = AutoModelForCausalLM.from_pretrained(folder)(tokens[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    config = shop.run().config(ENGINES[engine] | {"model.path": folder})
    torch.testing.assert_close(on_ranks(3, _first_logprobs, config, tokens.numpy()), [expected] * 3)


@pytest.mark.parametrize(("precision", "dtype", "stored"), [("fp32", "float32", "F32"), ("bf16", "bfloat16", "BF16")])
def test_the_export_has_the_dtype_that_its_config_names_and_a_tokenizer(shop, precision, dtype, stored):
    run = shop.run(settings={"train.precision": precision, "train.max_steps": 1}).train()
    export = run.folder / "export"
    assert json.loads((export / "config.json").read_text())["dtype"] == dtype
    with safe_open(export / "model.safetensors", "pt") as tensors:
        assert {tensors.get_slice(key).get_dtype() for key in tensors.keys()} == {stored}  # noqa: SIM118
    assert AutoTokenizer.from_pretrained(export).chat_template == tiny.CHATML


def _die_while_exporting(world):
    save.write_config = lambda *_: os._exit(9)


def test_a_kill_while_exporting_leaves_no_export_and_the_same_command_finishes_it(shop):
    run = shop.run()
    with pytest.raises(ChildProcessError):
        run.train(patch=_die_while_exporting)
    assert not (run.folder / "export").exists()
    AutoModelForCausalLM.from_pretrained(run.train().folder / "export")
    assert not list(run.folder.glob(".*"))


@pytest.mark.parametrize("kind", ["mamba", "bloom"])
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.slow
def test_other_architectures_train_on_the_plain_path(shop, tokenizer, kind, engine):
    folder = tiny.save_model(kind, shop.folder / kind)
    run = shop.run(settings={"model.path": folder, "data.shuffle": False, "train.max_steps": 2}).train(engine, 2)
    assert run.lines("events.jsonl")[0]["fast_path"] is False
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in shop.rows[:14]], 7)
    assert_same_curve(run.lines(), oracles.plain_loop(AutoModelForCausalLM.from_pretrained(folder), batches))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("gemma4_text", {"global_head_dim": 16}), ("gemma3n_text", {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]})],
)
@pytest.mark.slow
def test_architectures_whose_layers_differ_in_size_train(shop, tokenizer, kind, changes):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    inputs = {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
    folder = tiny.save_model(kind, shop.folder / kind, num_kv_shared_layers=2, **layers, **inputs, **changes)
    run = shop.run(settings={"model.path": folder, "data.shuffle": False, "train.max_steps": 2}).train(ranks=2)
    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in shop.rows[:14]], 7)
    assert_same_curve(run.lines(), oracles.plain_loop(AutoModelForCausalLM.from_pretrained(folder), batches))


def test_a_block_that_runs_twice_is_recomputed_selectively_under_autocast(shop, tokenizer):
    tiny.config("albert").save_pretrained(folder := shop.folder / "albert")
    tokenizer.save_pretrained(folder)
    settings = {"model.path": folder, "model.init": "scratch", "objective.name": "mlm", "train.precision": "bf16"}
    settings |= {"data.train": shop.data("text", tiny.text_rows(20)), "train.max_steps": 2}
    kept, recomputed = (
        shop.run(str(how), settings | {"train.activation_checkpointing": how}).train("ddp")
        for how in (False, "selective")
    )
    assert_same_curve(recomputed.lines(), kept.lines())
