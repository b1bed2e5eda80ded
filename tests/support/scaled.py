"""Models as they are published in FP8 and MXFP4, each beside a twin that holds what the format's own library reads."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import families

BLOCK = [8, 16]
SHORT = [12, 20]  # which divides no side of any matrix
_MATRICES = re.compile(r"layers\.\d\..*(_proj|_proj_with_mqa|\.w[123])(\.weight)?$")


def _codes(*shape):
    return (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)


def _scales(*shape):
    return (torch.rand(shape) + 0.5) / 1000


def _bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _exponents(*shape):
    return _bytes(*shape, low=120, high=124)


def _grid(shape, block):
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def _by_transformers(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def _by_compressed_tensors(codes, scales, **arguments):
    return dequantize(codes, scales, args=QuantizationArgs(num_bits=8, type="float", **arguments))


def _compressed(format_name="float-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


# Each takes a weight's shape, and returns its tensors by the endings of their keys, its values, and the settings.


def own_tensor(shape):
    codes, scales = _codes(*shape), _scales()
    return {"": codes, "_scale_inv": scales}, _by_transformers(codes, scales), {"quant_method": "fp8"}


def own_block(shape, block=BLOCK):
    codes, scales = _codes(*shape), _scales(*_grid(shape, block))
    whole_blocks = pad(codes.float(), (0, -shape[-1] % block[1], 0, -shape[-2] % block[0]))  # it takes no others
    values = _by_transformers(whole_blocks, scales)[..., : shape[-2], : shape[-1]]
    return {"": codes, "_scale_inv": scales}, values, {"quant_method": "fp8", "weight_block_size": block}


def own_short_block(shape):
    return own_block(shape, SHORT)


def own_powers_of_two(shape):
    codes, scales = _codes(*shape), _bytes(*_grid(shape, [1, 16]), low=115, high=119)
    return {"": codes, "_scale_inv": scales}, _by_transformers(codes, scales), {"quant_method": "mxfp8"}


def compressed_tensor(shape):
    codes, scales = _codes(*shape), _scales(1)
    values = _by_compressed_tensors(codes, scales, strategy="tensor")
    return {"": codes, "_scale": scales}, values, _compressed(strategy="tensor")


def compressed_channel(shape):
    codes, scales = _codes(*shape), _scales(shape[0], 1)
    values = _by_compressed_tensors(codes, scales, strategy="channel")
    return {"": codes, "_scale": scales}, values, _compressed(strategy="channel")


def compressed_short_block(shape):
    codes, scales = _codes(*shape), _scales(*_grid(shape, SHORT))
    arguments = {"strategy": "block", "block_structure": SHORT}
    return {"": codes, "_scale": scales}, _by_compressed_tensors(codes, scales, **arguments), _compressed(**arguments)


def compressed_group(shape):
    codes, scales = _codes(*shape), _scales(shape[0], shape[1] // 96)
    arguments = {"strategy": "group", "group_size": 96}
    return {"": codes, "_scale": scales}, _by_compressed_tensors(codes, scales, **arguments), _compressed(**arguments)


def compressed_mxfp4(shape):
    parts = {"_packed": _bytes(shape[0], shape[1] // 2), "_scale": _exponents(shape[0], shape[1] // 32)}
    stored = {f"weight{ending}": tensor for ending, tensor in parts.items()}
    values = MXFP4PackedCompressor.decompress(stored, preset_name_to_scheme("MXFP4A16", ["Linear"]))["weight"]
    return parts, values, _compressed("mxfp4-pack-quantized", num_bits=4, strategy="group", group_size=32)


# ModelOpt is not installed. Its scales mean what those of compressed-tensors do, in other shapes.


def modelopt_tensor(shape):
    codes, scales = _codes(*shape), _scales()
    values = _by_compressed_tensors(codes, scales, strategy="tensor")
    ending = "_weight_scale" if len(shape) == 3 else "_scale"
    return {"": codes, ending: scales}, values, {"quant_algo": "FP8"}


def modelopt_channel(shape):
    parts, values, _ = compressed_channel(shape)
    return parts | {"_scale": parts["_scale"].flatten()}, values, {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}


def modelopt_block(shape):
    codes, scales = _codes(*shape), _scales(*_grid(shape, [128, 128]))
    values = _by_compressed_tensors(codes, scales, strategy="block", block_structure=[128, 128])
    return {"": codes, "_scale": scales[:, None, :, None]}, values, {"quant_algo": "fp8_pb_wo"}


def mxfp4(shape):
    """Only gpt-oss's experts are quantized."""
    if len(shape) < 3:
        return None
    experts, inputs, outputs = shape
    blocks, scales = _bytes(experts, outputs, inputs // 32, 16), _exponents(experts, outputs, inputs // 32)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, values, {"quant_method": "mxfp4"}


def publish(family, layout, folder, **changes):
    """Return the folders of the quantized model and of its twin."""
    twin = families.save(family, folder / "twin", **changes)
    published = shutil.copytree(twin, folder / "published")
    values = load_file(twin / "model.safetensors")
    stored = dict(values)
    for key in filter(_MATRICES.search, sorted(values)):
        if not families.is_beside_the_text(key.replace("eh_proj", "")) and (made := layout(values[key].shape)):
            parts, dequantized, settings = made
            values[key] = dequantized.float().contiguous()
            del stored[key]
            stored |= {key + ending: tensor.contiguous() for ending, tensor in parts.items()}
            if key.endswith(".weight"):
                stored[key.replace(".weight", ".input_scale")] = _scales()
    save_file(values, twin / "model.safetensors", {"format": "pt"})
    save_file(stored, published / "model.safetensors", {"format": "pt"})
    if "quant_algo" in settings:
        (published / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        edit(published / "config.json", quantization_config=settings)
    return published, twin


def edit(file, without=(), **fields):
    kept = {name: value for name, value in json.loads(file.read_text()).items() if name not in without}
    file.write_text(json.dumps(kept | fields))
