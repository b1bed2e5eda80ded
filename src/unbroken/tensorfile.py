"""Writes safetensors as a stream, and locates tensors in such a file by byte range.

The safetensors library needs every tensor in memory at once and a local path; shards and exports can afford neither.
"""

import json
import struct
from collections.abc import Iterable, Mapping
from typing import IO

import torch

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_LENGTH = struct.Struct("<Q")


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes, without a copy if it is contiguous and on the host."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def encode_header(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], size: int = 0) -> bytes:
    """The start of a file that holds these tensors in this order, padded to `size`. Their values are not read."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name, tensor in tensors.items():
        start = end
        end += tensor.numel() * tensor.element_size()
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(size - _LENGTH.size)
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def decode_header(header: bytes) -> tuple[dict[str, tuple[int, int]], dict[str, str]]:
    """Each tensor's byte range within the file, and the file's metadata."""
    entries = json.loads(header[_LENGTH.size :])
    metadata = entries.pop("__metadata__", {})
    base = len(header)
    return {name: (base + e["data_offsets"][0], base + e["data_offsets"][1]) for name, e in entries.items()}, metadata


def write_tensors(file: IO[bytes], header: bytes, tensors: Iterable[torch.Tensor]) -> None:
    """Write a whole file; `tensors` follows the header's order and is consumed one at a time."""
    file.write(header)
    for tensor in tensors:
        file.write(raw_bytes(tensor))
