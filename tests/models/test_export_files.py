"""An export's config, and the tensors of its base that did not train."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForPreTraining, AutoTokenizer

import unbroken
from tests.support import families, shipped, tiny
from tests.support.scaled import edit
from unbroken import UserError
from unbroken.models.build.files import read_config, saved_settings
from unbroken.models.build.meta_model import Architecture
from unbroken.models.weights.write_config import write_config

FIXTURES = Path(__file__).parents[1] / "fixtures"
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
FOR_AN_ENCODER = partial(shipped.bpe, wrap="<s> $A </s>")


def written(base, overrides, dtype=torch.float32):
    """Put the config of an export in the place of the base's, and return it."""
    settings = saved_settings(base, read_config(base, "model.path", {}, False), overrides, joins_rope=True)
    model = Architecture(read_config(base, "model.path", overrides, False)).meta_model()
    write_config(model, settings, base, base, dtype)
    return json.loads((base / "config.json").read_text())


@pytest.mark.parametrize(
    ("overrides", "theta", "scaling"),
    [
        ({}, 5e5, LINEAR),
        ({"rope_theta": 1e6}, 1e6, LINEAR),
        ({"rope_scaling": YARN}, 5e5, YARN),
        ({"rope_parameters": {"factor": 8.0}}, 5e5, LINEAR | {"factor": 8.0}),
        ({"rope_scaling": None}, 5e5, {}),
    ],
)
@pytest.mark.parametrize("spelling", ["old", "new", "both"])
def test_rope_is_spelt_for_old_and_new_readers(tmp_path, spelling, overrides, theta, scaling):
    tiny.config("llama", rope_parameters=LINEAR | {"rope_theta": 5e5}).save_pretrained(tmp_path)
    if spelling != "new":
        edit(tmp_path / "config.json", ["rope_parameters"] * (spelling == "old"), rope_theta=5e5, rope_scaling=LINEAR)
    settings = written(tmp_path, overrides)
    assert settings["rope_theta"] == theta
    assert {name: value for name, value in settings.get("rope_scaling", {}).items() if name != "type"} == scaling
    read = AutoConfig.from_pretrained(tmp_path).rope_parameters
    assert read.items() >= ((scaling or {"rope_type": "default"}) | {"rope_theta": theta}).items()


@pytest.mark.parametrize("family", families.TEXTS)
def test_each_familys_config_keeps_its_keys_and_has_ropes_base_where_old_readers_look(tmp_path, family):
    families.config(family).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", torch_dtype="float32", a_servers_own=[1, 2])
    before = AutoConfig.from_pretrained(tmp_path).get_text_config()
    settings = written(tmp_path, {}, torch.bfloat16)
    assert (settings["torch_dtype"], settings["dtype"], settings["a_servers_own"]) == ("bfloat16", "bfloat16", [1, 2])
    rope = getattr(before, "rope_parameters", None) or {}
    after = getattr(AutoConfig.from_pretrained(tmp_path).get_text_config(), "rope_parameters", None) or {}
    assert {name: value for name, value in after.items() if name != "type"} == rope
    if family != "gemma4":  # which no old reader has
        theta = rope.get("full_attention", rope).get("rope_theta")
        assert settings.get("text_config", settings).get("rope_theta") == theta


@pytest.mark.parametrize("limit", [float("inf"), {"__float__": "Infinity"}])
def test_infinity_is_spelt_as_the_base_spells_it(tmp_path, limit):
    families.config("falcon_h1").save_pretrained(tmp_path)
    edit(tmp_path / "config.json", time_step_limit=[0.0, limit])
    assert written(tmp_path, {})["time_step_limit"] == [0.0, limit]


def test_an_encoders_other_heads_are_carried_over(tmp_path):
    base = shipped.save(AutoModelForPreTraining.from_config(tiny.config("bert")), FOR_AN_ENCODER, tmp_path / "base")
    export = shipped.train(base, tmp_path, {"objective.name": "mlm"})
    before, after = (load_file(folder / "model.safetensors") for folder in (base, export))
    assert after.keys() == before.keys()
    for key in ("bert.pooler.dense.weight", "cls.seq_relationship.weight"):
        assert torch.equal(after[key], before[key])


def test_a_further_layers_embeddings_grow_and_stay_after_the_last_layer(tmp_path):
    base = shipped.save(tiny.model("llama"), shipped.bpe, tmp_path / "base")
    table = torch.randn(tiny.VOCABULARY, 32)
    tensors = load_file(base / "model.safetensors") | {"model.layers.2.embed_tokens.weight": table}
    save_file(tensors, base / "model.safetensors")
    export = shipped.train(base, tmp_path, {"model.special_tokens": ["<new>"], "model.overrides.num_hidden_layers": 1})
    after = load_file(export / "model.safetensors")
    expected = torch.cat([table, table.mean(0, keepdim=True)])
    torch.testing.assert_close(after["model.layers.1.embed_tokens.weight"], expected)
    assert not any(key.startswith(("model.layers.2.", "model.layers.1.mlp")) for key in after)


def test_the_hint_for_deberta_leads_to_its_trained_head(tmp_path):
    config = tiny.config("deberta-v2", legacy=False, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = AutoModelForMaskedLM.from_config(config).eval()
    for parameter in model.lm_predictions.parameters():
        torch.nn.init.normal_(parameter)
    base = shipped.save(model, FOR_AN_ENCODER, tmp_path / "base")
    edit(base / "config.json", ["legacy"])
    with pytest.raises(UserError, match=r"Set model\.overrides\.legacy: false"):
        shipped.train(base, tmp_path / "refused", {"objective.name": "mlm"})
    export = shipped.train(
        base, tmp_path, {"objective.name": "mlm", "model.overrides.legacy": False, "optimizer.lr": 1e-9}
    )
    ids = torch.tensor([[1, 40, 5, 300, 2]])
    torch.testing.assert_close(AutoModelForMaskedLM.from_pretrained(export)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("fixture", "run", "base"),
    [
        ("format-1", "run", "model"),
        ("format-2", "muon", "model"),
        ("format-2", "qlora", "model"),
        ("rendering-3", "masked", "bert"),
        ("rendering-3", "chats", "llama"),
    ],
)
def test_a_run_of_an_earlier_release_exports_as_its_base(tmp_path, monkeypatch, fixture, run, base):
    monkeypatch.chdir(shutil.copytree(FIXTURES / fixture, tmp_path / "old"))
    export = Path(unbroken.export(run, merge=True))
    folders = (export, Path(base))
    ours, theirs = ({key: t.shape for key, t in load_file(each / "model.safetensors").items()} for each in folders)
    assert ours == theirs
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in folders)
    assert ours.keys() >= theirs.keys()
    assert (export / "tokenizer.json").read_bytes() == Path(base, "tokenizer.json").read_bytes()
    assert len({AutoTokenizer.from_pretrained(each).chat_template for each in folders}) == 1
