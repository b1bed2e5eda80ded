"""Reads weights that are published as codes with scales, in FP8 or MXFP4, as their values.

The tensors say which weights those are, whatever the config does. A weight is its codes times a grid of scales, with
one scale for the whole tensor, for each channel or for each block. The formats differ only in their names for these.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unbroken.config.documents import read_document
from unbroken.errors import UserError
from unbroken.models.weights.tensor_files import TensorFiles, rows_covering
from unbroken.shards import WEIGHT

# ModelOpt keeps its settings in a file of its own.
MODELOPT_SETTINGS = "hf_quant_config.json"
_READABLE = "FP8, MXFP4 and bitsandbytes' nf4 can be read"

_FP8 = ("F8_E4M3", "F8_E5M2")
_BYTES = ("U8", "I8")
_POWERS_OF_TWO = ("U8", "F8_E8M0")
# The sixteen values of E2M1. A byte holds two, the first in its low bits.
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_MX_BLOCK = 32
_USUAL_BLOCK = 128
_ELEMENTS_AT_ONCE = 1 << 24
# What served models scale their activations and caches by. Training in 16 bits has no use for it.
_FOR_SERVING = re.compile(r"[._]((input|output|activation|[qkv]|kv|prob)_scale(_ub)?|weight_shape|input_zero_point)$")
_OTHER_FORMATS = {
    "qweight": "GPTQ or AWQ",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "pre_quant_scale": "ModelOpt's AWQ or SmoothQuant",
    "SCB": "bitsandbytes' 8-bit format",
    "bitsandbytes__fp4": "bitsandbytes' fp4",
}


def quantization_of(folder: Path) -> dict[str, Any]:
    """Return what a model's files say of its quantization, under the keys of transformers."""
    if not (folder / "config.json").is_file():
        return {}
    config = read_document(folder / "config.json")
    for part in (config, config.get("text_config") or {}):
        if settings := part.get("quantization_config") or part.get("compression_config"):
            return settings
    if (folder / MODELOPT_SETTINGS).is_file():
        return {"quant_method": "modelopt"} | read_document(folder / MODELOPT_SETTINGS).get("quantization", {})
    return {}


def unreadable_format(settings: dict[str, Any]) -> str | None:
    """Name the format of these settings, unless it can be read. This needs no weights, so it costs no download."""
    method = settings.get("quant_method", "an unnamed format")
    if settings.get("load_in_8bit"):
        return "bitsandbytes' 8-bit format"
    if settings.get("load_in_4bit"):
        return None if settings.get("bnb_4bit_quant_type") == "nf4" else "bitsandbytes' fp4"
    if method == "modelopt":
        algorithm = settings.get("quant_algo") or "FP8"  # without one, only the cache is quantized
        return None if algorithm.upper().startswith(("FP8", "MXFP8")) else f"ModelOpt's {algorithm}"
    if method == "compressed-tensors":
        return _unreadable_compression(settings)
    if not settings or method in ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4"):
        return None
    return method


def _unreadable_compression(settings: dict[str, Any]) -> str | None:
    if settings.get("transform_config"):
        return "compressed-tensors with rotations"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"compressed-tensors' {sparsity}"
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {"type": "float", "num_bits": 8}
        if weights.get("type") != "float" or weights.get("num_bits") not in (4, 8):
            return f"compressed-tensors' {weights.get('type', 'int')}{weights.get('num_bits')}"
        if weights.get("num_bits") == 4 and weights.get("group_size") != _MX_BLOCK:
            return "compressed-tensors' NVFP4"
    return None


def refusal(path: Path, name: str) -> str:
    return (
        f"{path} is quantized in {name}, and only {_READABLE}. "
        "Name its unquantized weights instead; model.quantize: nf4 holds them in 4 bits."
    )


@dataclass(frozen=True)
class _Scaled:
    """One weight, seen as a stack of matrices.

    Attributes:
        shape: [3] Of the codes, once unpacked.
        grid: [3] Of the scales.
        block: [3] The codes that share a scale.
        is_fp4: Whether each byte holds two codes.
        is_transposed: Whether the model holds each matrix the other way round, as gpt-oss does.
    """

    codes: str
    scales: str
    shape: tuple[int, ...]
    grid: tuple[int, ...]
    block: tuple[int, ...]
    is_fp4: bool
    is_transposed: bool


class ScaledFiles(TensorFiles):
    """A model's files, in which codes read as their values, and their scales are no tensors of their own.

    Attributes:
        scaled: Each such weight, by the key that it would have if it were not quantized.
    """

    def __init__(self, path: Path, model: nn.Module) -> None:
        super().__init__(path)
        self.scaled: dict[str, _Scaled] = {}
        self._settings = quantization_of(path if path.is_dir() else path.parent)
        # A model may have tensors of its own with such names, or of integers.
        self._own = {_ending(name) for name in model.state_dict()}
        for key in self.shapes:
            if name := _OTHER_FORMATS.get(key.rpartition(".")[2]):
                raise UserError(refusal(path, name))
        for key in list(self.shapes):
            if key in self.shapes:  # or else it has turned out to be a scale
                self._look_at(key)
        if self.scaled or self._settings:
            for key in [key for key in self.shapes if _FOR_SERVING.search(key) and _ending(key) not in self._own]:
                del self.shapes[key]
        for key, dtype in self.dtypes.items():
            if key in self.shapes and key not in self.scaled and self._is_codes(key, dtype):
                raise UserError(
                    f"{path} holds {key} as {dtype} codes without their scales, so its values are unknown. "
                    f"Only {_READABLE}."
                )

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        if name not in self.scaled:
            return self.read_stored(name, start, stop)
        weight = self.scaled[name]
        count, rows, width = weight.shape
        if weight.is_transposed:

            def matrices(first: int, last: int) -> torch.Tensor:
                return self._rows(weight, first * rows, last * rows).view(-1, rows, width).mT

            return rows_covering(matrices, (count, rows * width), start, stop)
        return rows_covering(lambda first, last: self._rows(weight, first, last), (count * rows, width), start, stop)

    def _rows(self, weight: _Scaled, first: int, last: int) -> torch.Tensor:
        """Return the values of these rows of the stack, in fp32."""
        _, rows, width = weight.shape
        values = torch.empty(last - first, width)
        at_once = max(1, _ELEMENTS_AT_ONCE // width)
        for low in range(first, last, at_once):
            high = min(last, low + at_once)
            numbers = torch.arange(low, high)
            grid_rows = numbers // rows // weight.block[0] * weight.grid[1] + numbers % rows // weight.block[1]
            scales = self._scales(weight, grid_rows).repeat_interleave(weight.block[2], dim=1)[:, :width]
            values[low - first : high - first] = self._codes(weight, low * width, high * width).view(-1, width) * scales
        return values

    def _codes(self, weight: _Scaled, start: int, stop: int) -> torch.Tensor:
        if not weight.is_fp4:
            return self.read_stored(weight.codes, start, stop).float()
        pairs = self.read_stored(weight.codes, start // 2, stop // 2).view(torch.uint8).int()
        return _FP4[torch.stack([pairs & 15, pairs >> 4], dim=1)]

    def _scales(self, weight: _Scaled, grid_rows: torch.Tensor) -> torch.Tensor:
        first = int(grid_rows.min())
        last = int(grid_rows.max()) + 1
        scales = self.read_stored(weight.scales, first * weight.grid[2], last * weight.grid[2])
        if self.dtypes[weight.scales] in _POWERS_OF_TWO:
            scales = torch.exp2(scales.view(torch.uint8).double() - 127)
        return scales.float().view(-1, weight.grid[2])[grid_rows - first]

    def _look_at(self, key: str) -> None:
        """Note the weight that these codes are of, if they have scales."""
        name = key.removesuffix("_blocks").removesuffix("_packed")
        is_a_float = self.dtypes[key] in ("F64", "F32", "BF16", "F16")
        spellings = [f"{name}_scale_inv", f"{name}_scale"]
        if not is_a_float:
            spellings += [f"{name}_scales", f"{name}_weight_scale", f"{name.removesuffix('.weight')}.scale"]
        scales = next((each for each in spellings if each in self.shapes and _ending(each) not in self._own), None)
        if scales is None or len(self.shapes[key]) < 2:
            return
        zero_point = f"{name}_zero_point"
        if is_a_float and self._settings.get("format") != "dense":  # under which the weights are their values
            raise UserError(
                f"{self.path} has scales for {key}, which is stored as {self.dtypes[key]}, so nothing shows whether "
                "they have been applied. Name the files that the model was published as, or delete the scales."
            )
        if not is_a_float:
            if zero_point in self.shapes and self.read_stored(zero_point).float().any():
                raise UserError(refusal(self.path, "a format with zero points"))
            weight = self.scaled[name] = self._describe(key, scales)
            stored = self.shapes.pop(key)
            matrix = weight.shape[:0:-1] if weight.is_transposed else weight.shape[1:]
            self.shapes[name] = (*stored[: -3 if weight.is_transposed else -2], *matrix)
        del self.shapes[scales]
        self.shapes.pop(zero_point, None)

    def _describe(self, codes: str, scales: str) -> _Scaled:
        shape = list(self.shapes[codes])
        grid = list(self.shapes[scales])
        is_fp4 = self.dtypes[codes] in _BYTES and self.dtypes[scales] in _POWERS_OF_TWO
        if not is_fp4 and self.dtypes[codes] not in _FP8:
            raise UserError(refusal(self.path, f"integers ({codes} is {self.dtypes[codes]})"))
        is_in_blocks = codes.endswith("_blocks")
        if is_in_blocks:
            shape[-2:] = [shape[-2] * shape[-1]]
        if is_fp4:
            shape[-1] *= 2
        if math.prod(grid) == 1:
            grid = []
        elif len(grid) == 4 and len(shape) == 2:  # ModelOpt's blocks
            grid = grid[::2]
        elif len(grid) == 1 and grid != shape[:1]:  # those of fused matrices, whose sizes no tensor gives
            grid = [0]
        grid += [1] * (len(shape) - len(grid))
        shape, grid = ([math.prod(sizes[:-2]), *sizes[-2:]] for sizes in (shape, grid))
        block = tuple(map(_block, shape, grid, [1, *_named_block(self._settings)]))
        if not all(block) or (is_fp4 and shape[2] != grid[2] * _MX_BLOCK):
            raise UserError(
                f"{self.path}: the scales {scales} {list(self.shapes[scales])} do not fit "
                f"{codes} {list(self.shapes[codes])}."
            )
        if is_fp4:
            block = (*block[:2], _MX_BLOCK)
        return _Scaled(codes, scales, tuple(shape), tuple(grid), block, is_fp4, is_in_blocks)

    def _is_codes(self, key: str, dtype: str) -> bool:
        if dtype in _FP8:
            return True
        has_a_state = f"{key}.absmax" in self.shapes  # bitsandbytes' 4 bits, for a subclass
        return dtype in (*_BYTES, "I32") and key.endswith((".weight", "_packed", "_blocks")) and not has_a_state


def _named_block(settings: dict[str, Any]) -> list[int]:
    """Return the rows and columns of a block. With a short last one, the shapes alone leave them open."""
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if weights.get("block_structure"):
            return weights["block_structure"]
        if weights.get("num_bits") == 8 and (weights.get("group_size") or 0) > 0:
            return [1, weights["group_size"]]
    return settings.get("weight_block_size") or [_USUAL_BLOCK, _USUAL_BLOCK]


def _block(size: int, scales: int, likely: int) -> int:
    """Return how many codes along an axis share a scale, or 0 if none fits. The last block may be a short one."""
    if scales > 1 and math.ceil(size / likely) == scales:
        return likely
    if scales and size % scales == 0:
        return size // scales
    return 0


def _ending(key: str) -> str:
    """Return a tensor's name with its module's, which is what files and models agree on."""
    return ".".join(key.split(".")[-2:])
