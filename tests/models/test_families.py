"""Every current family trains on the fast path as under plain transformers, and is exported whole."""

import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.config import manual
from tests.models.test_scorer import gradients, own_logprobs, sequences
from tests.support import families
from tests.support.oracles import in_batches, labelled, padded, plain_loop
from tests.support.runs import assert_same_curve
from unbroken.data.load.pack import pack
from unbroken.models.build.meta_model import Architecture
from unbroken.models.scorer import Scorer
from unbroken.models.self_check import why_not_fast
from unbroken.models.transforms import Recipe

EVERY = pytest.mark.parametrize("family", families.TEXTS)
# One of each way in which a family is more than a dense model.
_KINDS = [
    "qwen3_moe",
    "qwen3_5",
    "qwen4",
    "gemma4",
    "mistral3",
    "llama4",
    "gpt_oss",
    "deepseek_v3",
    "lfm2",
    "nemotron_h",
]
UNUSUAL = pytest.mark.parametrize("family", _KINDS)
SHORT = {"train.max_steps": 3, "data.shuffle": False, "train.micro_batch_tokens": 96}


@EVERY
def test_a_pack_with_a_shared_prompt_gives_the_models_own_values_and_gradients(family):
    model, batch = families.model(family), sequences()
    expected = own_logprobs(model, batch)
    weights = torch.rand(expected.shape) - 2
    expected_gradients = gradients((expected * weights).sum(), model)
    scorer = Scorer(families.model(family), Recipe(fast=True, recomputed_blocks=2))
    logprobs = scorer(pack(batch, padded=False)).logprobs
    torch.testing.assert_close(logprobs, expected, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(gradients((logprobs * weights).sum(), scorer), expected_gradients, rtol=1e-3, atol=1e-3)


@EVERY
@pytest.mark.slow
def test_a_run_follows_plain_transformers_and_loses_no_tensor(shop, tokenizer, family):
    base = families.save(family, shop.folder / "base")
    run = shop.run(settings=SHORT | {"model.path": base}).train()
    assert run.events("start")[0]["fast_path"]

    model = families.load(family, base)
    batches = in_batches([labelled(tokenizer, row) for row in shop.rows], 7)[:3]
    assert_same_curve(run.lines(), plain_loop(model, batches))

    export = run.folder / "export"
    before, after = (load_file(folder / "model.safetensors") for folder in (base, export))
    assert {key: tensor.shape for key, tensor in after.items()} == {key: tensor.shape for key, tensor in before.items()}
    assert json.loads((export / "config.json").read_text())["architectures"] == [type(model).__name__]
    assert (export / families.PROCESSOR).exists() == (family in families.WRAPPERS)
    for key in filter(families.is_beside_the_text, before):
        assert torch.equal(after[key], before[key]), key
    inputs = padded(batches[0])
    torch.testing.assert_close(families.load(family, export)(**inputs).loss, model(**inputs).loss, rtol=1e-4, atol=0)


@UNUSUAL
@pytest.mark.sample(3)
@pytest.mark.slow
def test_an_adapter_loads_in_peft_on_the_declared_class_and_merges(shop, tokenizer, family):
    base = families.save(family, shop.folder / "base")
    run = shop.run(settings=SHORT | {"model.path": base, "model.lora.r": 3, "optimizer.lr": 2e-2}).train()
    assert run.events("start")[0]["fast_path"]
    adapter = run.folder / "export"
    assert not any(map(families.is_beside_the_text, load_file(adapter / "adapter_model.safetensors")))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, attn_implementation="eager")
    assert type(adapted.get_base_model()) is type(families.load(family, base))

    run.train(changes={"train.max_steps": 4, "optimizer.lr": 0, "export.merge": True})
    inputs = padded([labelled(tokenizer, row) for row in shop.rows[:7]])
    logits = adapted(**inputs).logits
    torch.testing.assert_close(families.load(family, adapter)(**inputs).logits, logits, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(families.load(family, base)(**inputs).logits, logits, atol=1e-2)
    last = [labelled(tokenizer, row) for row in [*shop.rows[21:], *shop.rows[:5]]]
    assert run.curve("loss")[-1] == pytest.approx(adapted(**padded(last)).loss.item(), rel=1e-4)


@pytest.mark.slow
@UNUSUAL
@pytest.mark.sample(3)
def test_the_start_up_check_admits_it_at_full_size(family):
    assert why_not_fast(Architecture(AutoConfig.for_model(family)), 4096) is None


def test_the_manual_lists_these_families():
    text = manual.MODELS.read_text()
    assert text == manual.with_families(text), "run make docs"
