"""The count of operations, against torch's count of those that it runs and against the pairs that a mask leaves."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from tests.support import tiny
from unbroken.data.pack import next_tokens, pack
from unbroken.models.flops import Flops
from unbroken.models.scorer import Scorer
from unbroken.models.skeleton import Architecture

WIDE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8, "num_attention_heads": 4}


def llama_with_two_layers_to_train():
    model = tiny.model("llama", tie_word_embeddings=False, **WIDE)
    for module in (model.model.embed_tokens, model.model.layers[:6]):
        module.requires_grad_(False)
    return model


def albert():
    return Architecture(AutoConfig.for_model("albert", vocab_size=tiny.VOCABULARY, **WIDE), masked=True).build()


def gemma_with_a_vision_tower():
    text = WIDE | {"vocab_size": tiny.VOCABULARY, "num_key_value_heads": 2, "head_dim": 32}
    return Architecture(AutoConfig.for_model("gemma3", text_config=text, vision_config=WIDE)).build()


@pytest.mark.parametrize("build", [llama_with_two_layers_to_train, albert, gemma_with_a_vision_tower])
def test_only_what_runs_is_counted(build):
    model, packed = build(), pack([next_tokens(np.arange(5, 13), np.arange(8) > 3)], padded=False)
    flops = Flops(model, causal=build is not albert).of_pack(packed, backward=True)
    with FlopCounterMode(display=False) as counter:
        Scorer(model, fast=True)(packed, summed=True).logprobs.backward()
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_attention_is_counted_within_each_layers_window():
    config = tiny.config("gemma2", sliding_window=100)
    flops = Flops(Architecture(config).skeleton(), causal=True)
    distance = torch.arange(1000)[:, None] - torch.arange(1000)
    pairs = sum(((distance >= 0) & (distance < window)).sum().item() for window in (100, 1000))
    attention = flops.of_spans([(0, 1000)], 0, False) - flops.of_spans([(0, 1)] * 1000, 0, False)
    assert attention == pytest.approx(4 * config.num_attention_heads * config.head_dim * pairs, rel=0.01)
