"""The 4-bit format against bitsandbytes, and the layers that hold it against plain ones with rounded weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.test_scorer import own_logprobs, sequences
from tests.support import families, four_bits, tiny
from tests.support.four_bits import bnb
from unbroken import UserError
from unbroken.config.schema import LoraConfig, ModelConfig
from unbroken.data.load.pack import pack
from unbroken.models import nf4
from unbroken.models.build.files import read_config
from unbroken.models.build.meta_model import materialise, stored_buffers
from unbroken.models.build.start import StartingModel
from unbroken.models.nf4.formats import RoundedWeights
from unbroken.models.nf4.quantized import PACKED, Quantized, quantized_weights
from unbroken.models.scorer import Scorer
from unbroken.models.transforms import Recipe


class Whole:
    def __init__(self, tensor):
        self.tensor, self.reads = tensor, []

    def read(self, name, start, stop):
        self.reads.append((start, stop))
        return self.tensor.flatten()[start:stop]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(512, 1024), (37, 32), (3, 5)], ids=str)
def test_codes_and_scales_are_bitsandbytes_bit_for_bit(shape, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * torch.logspace(-4, 1, shape[0])[:, None]).to(dtype)
    weight[1] = 0
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    words = nf4.quantize(weight.flatten())
    blocks = words.view(-1, nf4.WORDS)
    assert torch.equal(blocks[:, :8].view(torch.uint8).flatten()[: len(codes)], codes.flatten())
    assert torch.equal(blocks[:, 8].view(torch.float32), state.absmax)
    state.dtype = torch.float32
    expected = bnb.dequantize_4bit(codes, state).flatten().to(dtype)
    assert torch.equal(nf4.dequantize(words, weight.numel(), dtype), expected)
    assert torch.equal(nf4._decode(words, nf4._levels(words.device), dtype).flatten()[: weight.numel()], expected)


def test_a_range_is_quantized_from_its_own_blocks_alone_a_piece_at_a_time(monkeypatch):
    monkeypatch.setattr("unbroken.models.nf4.formats._BLOCKS_AT_ONCE", 4)
    base = Whole(torch.randn(37, 33))
    source = RoundedWeights(base, {"w": Quantized((37, 33), False)})
    assert torch.equal(source.read(f"w{PACKED}", 100, 180), nf4.quantize(base.tensor.flatten())[100:180])
    assert base.reads == [(704, 960), (960, 1216), (1216, 1221)]
    assert torch.equal(source.read("w", 70, 1221), four_bits.rounded(base.tensor).flatten()[70:])


def test_requantizing_keeps_a_negative_scale():
    codes = nf4.quantize(torch.randn(192)).view(-1, nf4.WORDS)[:, :8].view(torch.uint8)
    words = nf4.join(codes, torch.tensor([0.3, -0.002, 7.0]))
    assert torch.equal(nf4.requantize(nf4.dequantize(words, 192)), words)


def starting(folder, quantize="nf4", **lora):
    config = ModelConfig(path=str(folder), lora=LoraConfig(r=2, **lora), quantize=quantize)
    return StartingModel(config, folder, folder, None, False, False, 0)


@torch.no_grad()
def filled(start, fast=True, **options):
    scorer = Scorer(start.meta_model(), Recipe(fast, **options))
    weights = start.weights()
    for parameter in scorer.parameters():
        materialise(parameter, torch.device("cpu"))
    for name, tensor in (dict(scorer.model.named_parameters()) | stored_buffers(scorer.model)).items():
        tensor.copy_(weights.read(name, 0, tensor.numel()).view(tensor.shape))
    return scorer


def adapters_gradients(scorer, logprobs):
    trained = {name: p for name, p in scorer.named_parameters() if p.requires_grad}
    total = (logprobs * torch.linspace(0.5, 1.5, len(logprobs))).sum()
    return dict(zip(trained, torch.autograd.grad(total, list(trained.values()), allow_unused=True), strict=True))


@pytest.mark.parametrize("family", families.TEXTS)
@pytest.mark.slow
def test_every_family_computes_as_with_rounded_weights(tmp_path, family):
    base = families.save(family, tmp_path / "base")
    plain = four_bits.round_blocks(families.load(family, base))
    batch = sequences()
    scorer = filled(starting(base), recomputed_blocks=1)
    logprobs = scorer(pack(batch, padded=False)).logprobs
    torch.testing.assert_close(logprobs, own_logprobs(plain, batch), rtol=1e-5, atol=1e-4)

    plain.save_pretrained(base)
    dense = filled(starting(base, quantize=None))
    expected = adapters_gradients(dense, dense(pack(batch, padded=False)).logprobs)
    torch.testing.assert_close(adapters_gradients(scorer, logprobs), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", {}), ("llama", {"use_dora": True, "dropout": 0.1}), ("mixtral", {}), ("gpt2", {})]
)
def test_no_dequantized_weight_is_kept_for_backward(tmp_path, monkeypatch, kind, lora, fast):
    scorer = filled(starting(tiny.save_model(kind, tmp_path), **lora), fast).train()
    made, kept = [], []
    dequantize = nf4.dequantize
    monkeypatch.setattr(nf4, "dequantize", lambda *arguments: made.append(dequantize(*arguments)) or made[-1])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        scorer(pack(sequences(), padded=not fast))
    assert len(made) >= len(quantized_weights(scorer)) > 0
    assert lora or len(made) == len(quantized_weights(scorer))
    assert not {t.untyped_storage().data_ptr() for t in made} & {t.untyped_storage().data_ptr() for t in kept}


def test_what_trains_is_not_quantized(llama):
    marked = quantized_weights(starting(llama, target_modules=["q_proj"], modules_to_save=["down_proj"]).meta_model())
    assert {name.split(".")[4] for name in marked} == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}),
        ("llama", {"bnb_4bit_quant_storage": "bfloat16"}),
        ("gpt2", {"bnb_4bit_use_double_quant": True}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_published_base_computes_as_under_bitsandbytes(tmp_path, kind, settings):
    base = tiny.save_model(kind, tmp_path / "base", hidden_size=160)
    start = starting(four_bits.publish(base, tmp_path / "published", **settings), quantize=None)
    start.check()
    theirs = four_bits.load(base, **settings)
    in_four_bits = {f"{path}.weight" for path, module in theirs.named_modules() if hasattr(module, "quant_state")}
    assert {name.replace(".base_layer", "") for name in quantized_weights(start.meta_model())} == in_four_bits
    for name in in_four_bits:
        codes = theirs.get_parameter(name).data.view(torch.uint8).flatten()
        words = start.weights().read(name + PACKED, 0, len(codes) // 32 * 9).view(-1, 9)
        assert torch.equal(words[:, :8].view(torch.uint8).flatten(), codes[: len(words) * 32])
    logprobs = filled(start)(pack(sequences(), padded=False)).logprobs
    torch.testing.assert_close(logprobs, own_logprobs(theirs, sequences()), rtol=1e-5, atol=1e-4)


def test_experts_that_were_published_one_by_one_are_stacked(tmp_path):
    base = tiny.save_model("mixtral", tmp_path)
    expected = filled(starting(base))(pack(sequences(), padded=False)).logprobs
    tensors = load_file(base / "model.safetensors")
    for key in [key for key in tensors if ".experts." in key or "_proj." in key]:
        tensors[key], state = bnb.quantize_4bit(tensors[key], blocksize=64, quant_type="nf4")
        tensors |= {f"{key}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}
    save_file(tensors, base / "model.safetensors")
    declare(base, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    scorer = filled(starting(base, quantize=None))
    assert len(quantized_weights(scorer)) == 12
    assert torch.equal(scorer(pack(sequences(), padded=False)).logprobs, expected)


def test_stacked_experts_that_bitsandbytes_has_left_are_quantized_too(tmp_path):
    base = tiny.save_model("mixtral", tmp_path / "base")
    scorers = [filled(starting(base)), filled(starting(four_bits.publish(base, tmp_path / "published"), None))]
    torch.testing.assert_close(*(scorer.state_dict() for scorer in scorers), rtol=0, atol=0)


def declare(folder, settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' 8-bit format"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "bitsandbytes' fp4"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, name):
    declare(tiny.save_model("llama", tmp_path), settings)
    with pytest.raises(UserError, match=f"model.path: .* is quantized in {name}, and only FP8, MXFP4 and"):
        read_config(tmp_path, "model.path", {}, False)
