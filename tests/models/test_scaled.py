"""Bases that are published in FP8 or MXFP4."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import unbroken
from tests.support import families, scaled, tiny
from tests.support.runs import assert_identical
from unbroken import UserError
from unbroken.models.build.files import read_config
from unbroken.models.build.meta_model import Architecture
from unbroken.models.nf4.formats import SavedModelFiles
from unbroken.models.weights.pretrained import PretrainedWeights

WIDE = {"hidden_size": 192, "intermediate_size": 192, "head_dim": 48}
IN_32S = {"hidden_size": 64, "intermediate_size": 96}


def weights_in(folder):
    model = Architecture(read_config(folder, "model.path", {}, False)).meta_model()
    files = SavedModelFiles(folder, model)
    return PretrainedWeights(model, files), files


@pytest.mark.parametrize(
    ("family", "layout", "sizes"),
    [
        ("llama", scaled.own_tensor, {}),
        ("llama", scaled.own_powers_of_two, {}),
        ("deepseek_v3", scaled.own_short_block, {}),  # its experts are stored one by one
        ("mixtral", scaled.own_block, {}),
        ("gpt_oss", scaled.own_short_block, {}),  # and these stacked
        ("mistral3", scaled.own_tensor, {}),
        ("llama", scaled.compressed_tensor, {}),
        ("qwen3_moe", scaled.compressed_channel, {}),
        ("llama", scaled.compressed_short_block, {}),
        ("llama", scaled.compressed_group, WIDE),
        ("llama", scaled.compressed_mxfp4, IN_32S),
        ("llama4", scaled.modelopt_tensor, {}),
        ("llama", scaled.modelopt_channel, {}),
        ("llama", scaled.modelopt_block, WIDE),
        ("gpt_oss", scaled.mxfp4, IN_32S),
    ],
)
def test_any_range_has_the_values_that_the_formats_own_library_gives(tmp_path, family, layout, sizes):
    published, twin = scaled.publish(family, layout, tmp_path, **sizes)
    weights, files = weights_in(published)
    assert files.scaled
    assert weights.mismatches() == weights_in(twin)[0].mismatches()
    for name, expected in families.load(family, twin).named_parameters():
        size = expected.numel()
        for start, stop in ((0, size), (size // 3 + 1, size // 2 + 1), (size - 1, size)):
            assert torch.equal(weights.read(name, start, stop), expected.flatten()[start:stop]), name


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", scaled.own_block), ("gpt_oss", scaled.mxfp4)])
def test_the_model_is_the_one_that_transformers_loads_from_the_same_files(tmp_path, family, layout):
    published, _ = scaled.publish(family, layout, tmp_path, **IN_32S)
    weights, _ = weights_in(published)
    settings = json.loads((published / "config.json").read_text())["quantization_config"]
    scaled.edit(published / "config.json", quantization_config=settings | {"dequantize": True})
    for name, expected in families.load(family, published).named_parameters():
        assert torch.equal(weights.read(name, 0, expected.numel()), expected.flatten().float()), name


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", scaled.own_block), ("gpt_oss", scaled.mxfp4)])
def test_a_range_of_experts_reads_no_other_experts_codes(tmp_path, monkeypatch, family, layout):
    weights, files = weights_in(scaled.publish(family, layout, tmp_path, **IN_32S)[0])
    name = "model.layers.0.mlp.experts.down_proj"
    size = torch.Size(weights.shapes[name]).numel()
    read_stored, sizes = files.read_stored, []

    def counting(*arguments):
        sizes.append((values := read_stored(*arguments)).nbytes)
        return values

    monkeypatch.setattr(files, "read_stored", counting)
    weights.read(name, size // 3, 2 * size // 3)
    a_third = sum(sizes)
    weights.read(name, 0, size)
    assert sum(sizes) == 4 * a_third > 0


def test_scales_are_applied_though_no_config_tells_of_them(tmp_path):
    published, twin = scaled.publish("llama", scaled.compressed_channel, tmp_path)
    scaled.edit(published / "config.json", ["quantization_config"])
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(weights_in(published)[1].whole(name), load_file(twin / "model.safetensors")[name])


LORA = {"model.lora": {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}}


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("deepseek_v3", scaled.own_short_block, {}),
        ("gpt_oss", scaled.mxfp4, {}),
        ("gpt_oss", scaled.mxfp4, LORA | {"model.quantize": "nf4"}),
        ("qwen3_moe", scaled.compressed_channel, LORA),
        ("llama4", scaled.modelopt_tensor, {}),
    ],
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_two_ranks_train_and_export_it_as_they_do_its_values(shop, family, layout, settings):
    bases = scaled.publish(family, layout, shop.folder, **IN_32S)
    settings = settings | {"train.max_steps": 2, "export.merge": "model.lora" in settings}
    ours, twin = (shop.run(f"on-{base.name}", settings | {"model.path": base}).train(ranks=2) for base in bases)
    assert_identical(ours, twin)
    export, expected = ours.folder / "export", twin.folder / "export"
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (export, expected)), rtol=0, atol=0)
    assert (export / "config.json").read_text() == (expected / "config.json").read_text()
    assert "quant" not in (export / "config.json").read_text()
    assert not (export / "hf_quant_config.json").exists()
    assert "Quantization" in (export / "README.md").read_text()


def test_an_export_still_holds_values_and_says_so_once_the_base_has_gone(shop):
    published, twin = scaled.publish("deepseek_v3", scaled.modelopt_channel, shop.folder)
    run = shop.run(settings={"model.path": published, "train.max_steps": 1}).train()
    shutil.rmtree(published)
    unbroken.export(run.folder, dtype="bf16", output=shop.folder / "out")
    exported, values = (load_file(folder / "model.safetensors") for folder in (shop.folder / "out", twin))
    unused = "model.layers.2.eh_proj.weight"
    assert exported.keys() == values.keys()
    assert torch.equal(exported[unused], values[unused].bfloat16())
    assert "stored as their values" in (shop.folder / "out/README.md").read_text()


@pytest.mark.thorough
def test_it_serves_as_a_reference_and_under_an_adapter_that_is_scored(shop):
    published, twin = scaled.publish("llama", scaled.compressed_short_block, shop.folder)
    pairs = {"objective.name": "dpo", "data.train": shop.data("pairs", tiny.pair_rows(14)), "train.max_steps": 2}
    runs = [
        shop.run(f"on-{base.name}", pairs | {"model.path": base, "objective.reference": base, "model.lora.r": 2})
        for base in (published, twin)
    ]
    assert_identical(*(run.train() for run in runs))
    scores = [unbroken.evaluate(run.folder / "export", shop.held_out)["eval_loss"] for run in runs]
    assert scores[0] == scores[1]


def _group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        (_group(type="int", num_bits=4), "compressed-tensors' int4"),
        (_group(type="float", num_bits=4, group_size=16), "compressed-tensors' NVFP4"),
        (_group(type="float", num_bits=6, group_size=32), "compressed-tensors' float6"),
        (_group(type="codebook", num_bits=3), "compressed-tensors' codebook3"),
        (_group(type="float", num_bits=8) | {"transform_config": {"config_groups": {}}}, "with rotations"),
    ],
)
def test_another_format_is_refused_by_name_from_the_config_alone(tmp_path, settings, name):
    tiny.config("llama").save_pretrained(tmp_path)
    scaled.edit(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(UserError, match=f"model.path: .* is quantized in .*{name}, and only FP8"):
        read_config(tmp_path, "model.path", {}, False)


CODES = torch.ones(37, 32).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": CODES}, "F8_E4M3 codes without their scales"),
        ({"weight": CODES.to(torch.int8)}, "I8 codes without their scales"),
        ({"weight": CODES.to(torch.int8), "weight_scale": torch.ones(37, 1)}, "quantized in integers"),
        ({"weight": CODES, "weight_scale": torch.ones(5, 3)}, "do not fit"),
        ({"weight": CODES, "weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)}, "zero points"),
        ({"weight": CODES.float(), "weight_scale": torch.ones(1)}, "whether they have been applied"),
        ({"weight_scale_2": torch.ones(1)}, "NVFP4"),
        ({"qweight": torch.ones(4, 37, dtype=torch.int32)}, "GPTQ or AWQ"),
    ],
)
def test_tensors_whose_values_are_unknown_are_refused_whatever_the_config_says(tmp_path, llama, tensors, message):
    folder = shutil.copytree(llama, tmp_path / "model")
    changed = {f"model.layers.0.mlp.up_proj.{name}": tensor for name, tensor in tensors.items()}
    save_file(load_file(llama / "model.safetensors") | changed, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        weights_in(folder)
