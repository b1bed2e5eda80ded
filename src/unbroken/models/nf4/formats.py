"""Where 4-bit weights come from: bitsandbytes' files, or rounding as they are read."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from unbroken.errors import UserError
from unbroken.models import nf4
from unbroken.models.nf4.quantized import PACKED, Quantized
from unbroken.models.weights.scaled import ScaledFiles, quantization_of
from unbroken.models.weights.tensor_files import rows_covering
from unbroken.shards import WEIGHT, TensorSource

# Reads models that were saved in bitsandbytes' 4-bit format, and describes our own 4-bit base in its terms.


# In the export of an adapter that was trained over NF4: the arguments of transformers' `BitsAndBytesConfig`.
BASE_QUANTIZATION = "base_quantization.json"
# In a model whose weights are NF4's values with an adapter added.
MERGED_INTO_NF4 = "merged_into_nf4.txt"
_STATE = ".quant_state.bitsandbytes__nf4"
_NESTED_PARTS = (".nested_absmax", ".nested_quant_map")
_PARTS = (_STATE, ".absmax", ".quant_map", *_NESTED_PARTS)


def is_published_in_nf4(folder: Path) -> bool:
    settings = quantization_of(folder)
    return bool(settings.get("load_in_4bit")) and settings.get("bnb_4bit_quant_type") == "nf4"


def was_trained_over_nf4(adapter: Path) -> bool:
    return (adapter / BASE_QUANTIZATION).is_file()


def describe(model: nn.Module, quantized: Collection[str], dtype: torch.dtype) -> dict[str, Any]:
    """Return the settings under which transformers quantizes just the named weights of a model."""
    linear = (path for path, module in model.named_modules() if type(module) in (nn.Linear, Conv1D))
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "llm_int8_skip_modules": [path for path in linear if f"{path}.weight" not in quantized],
    }


class SavedModelFiles(ScaledFiles):
    """A model's files, in which a weight in NF4 reads as its values too, in the shape that `model` has for it.

    Attributes:
        states: For each such weight, what bitsandbytes has recorded of it.
    """

    def __init__(self, path: Path, model: nn.Module) -> None:
        super().__init__(path, model)
        self._transposed = any(isinstance(module, Conv1D) for module in model.modules())
        self.states = {key.removesuffix(_STATE): self._state(key) for key in self.shapes if key.endswith(_STATE)}
        for key, state in self.states.items():
            parts = [key, key + ".absmax"]
            if "nested_offset" in state:
                parts += [key + part for part in _NESTED_PARTS]
            if missing := [part for part in parts if part not in self.shapes]:
                raise UserError(f"{path} lacks {missing[0]}, which its 4-bit weights need.")
            self.shapes[key] = tuple(state["shape"][::-1] if self._transposed else state["shape"])
            for part in _PARTS:
                self.shapes.pop(key + part, None)

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        if name not in self.states:
            return super().read(name, start, stop)
        shape = self.states[name]["shape"]
        count = math.ceil(math.prod(shape) / nf4.BLOCK)
        if self._transposed:
            return self._values(name, 0, count)[: math.prod(shape)].view(shape).mT.flatten()[start:stop]
        return rows_covering(lambda first, last: self._values(name, first, last), (count, nf4.BLOCK), start, stop)

    def _state(self, key: str) -> dict[str, Any]:
        state = json.loads(self.read_stored(key).numpy().tobytes())
        if state["blocksize"] != nf4.BLOCK:
            raise UserError(f"{self.path} has 4-bit blocks of {state['blocksize']} values. Only 64 can be read.")
        return state

    def _values(self, key: str, first: int, last: int) -> torch.Tensor:
        """Return the values of these blocks. The codes may be stored as any dtype, as they are for FSDP."""
        in_a_block = nf4.BLOCK // 2 // self.read_stored(key, 0, 1).element_size()
        codes = self.read_stored(key, first * in_a_block, last * in_a_block).view(torch.uint8)
        return nf4.dequantize(nf4.join(codes, self._absmax(key, first, last)), (last - first) * nf4.BLOCK)

    def _absmax(self, key: str, first: int, last: int) -> torch.Tensor:
        scales = self.read_stored(f"{key}.absmax", first, last)
        state = self.states[key]
        if "nested_offset" not in state:
            return scales.float()
        # Double quantization stores the scales in 8 bits, around their mean and in blocks with scales of their own.
        levels = self.read_stored(f"{key}.nested_quant_map")[scales.long()]
        outer = self.read_stored(f"{key}.nested_absmax")[torch.arange(first, last) // state["nested_blocksize"]]
        return levels * outer + state["nested_offset"]


# Rounds a base's weights to NF4 as they are read, a range at a time.


_BLOCKS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class RoundedWeights:
    """A `TensorSource` that has each of `weights` both as its words and as the values that those stand for.

    Attributes:
        rounded: Those that the base has in NF4 already.
    """

    base: TensorSource
    weights: dict[str, Quantized]
    rounded: Collection[str] = ()

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        plain = name.removesuffix(PACKED)
        if plain not in self.weights:
            return self.base.read(name, start, stop)
        each = self.weights[plain]
        count = nf4.words_for(each.size) // nf4.WORDS

        def words(first: int, last: int) -> torch.Tensor:
            starts = range(first, last, _BLOCKS_AT_ONCE)
            return torch.cat([self._words(plain, at, min(last, at + _BLOCKS_AT_ONCE)) for at in starts])

        def values(first: int, last: int) -> torch.Tensor:
            return nf4.dequantize(words(first, last), (last - first) * nf4.BLOCK)

        if name != plain:
            return rows_covering(words, (count, nf4.WORDS), start, stop)
        if each.transposed:
            return values(0, count)[: each.size].view(each.stored_shape).mT.flatten()[start:stop]
        return rows_covering(values, (count, nf4.BLOCK), start, stop)

    def _words(self, name: str, first_block: int, last_block: int) -> torch.Tensor:
        each = self.weights[name]
        start = first_block * nf4.BLOCK
        stop = min(each.size, last_block * nf4.BLOCK)
        if each.transposed:
            values = self.base.read(name, 0, each.size).view(each.shape).mT.flatten()[start:stop]
        else:
            values = self.base.read(name, start, stop)
        if torch.cuda.is_initialized():  # a rank's GPU does it many times faster, and to the same bits
            values = values.cuda()
        return (nf4.requantize if name in self.rounded else nf4.quantize)(values).cpu()
