"""Reads weights as they lie on disk, a few rows at a time."""

import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from unbroken.errors import UserError, summarise
from unbroken.shards import WEIGHT
from unbroken.storage import Location
from unbroken.storage.retries import is_a_failed_transfer
from unbroken.tensorfile import DTYPE_NAMES

_NAMES = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")
# An open file keeps the pages that were read in memory, but a cluster's file system is slow to open one again.
_BYTES_PER_OPENING = 32 << 20


def weight_files(path: Path) -> list[Path]:
    """The weight files that a folder, an index or a single file stands for."""
    if path.is_dir():
        candidates = (path / f"{name}{ending}" for name in _NAMES for ending in ("", ".index.json"))
        advice = "To train an architecture from nothing, set model.init: scratch."
        if (path / "events.jsonl").exists():
            advice = "It is a run: name it in model.path, or name its export folder."
        if not (found := next((file for file in candidates if file.is_file()), None)):
            raise UserError(f"{path} holds no weights. {advice}")
        path = found
    files = [path]
    if path.name.endswith(".index.json"):
        try:
            files = [path.parent / name for name in sorted(set(Location.of(path).read_json()["weight_map"].values()))]
        except (PermissionError, FileNotFoundError, ValueError, KeyError) as error:
            raise UserError(f"Cannot read the list of weight files in {path}: {summarise(error)}.") from error
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"No such weight file: {missing[0]}.")
    return files


class TensorFiles:
    """Tensors by their names on disk, with `dtypes` as safetensors names them. It is for one thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._homes: dict[str, tuple[Path, tuple[int, ...]]] = {}
        self._opened: dict[Path, Any] = {}
        self._bytes_since_opening = 0
        for file in weight_files(path):
            try:
                listed = _list(file)
            except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                if is_a_failed_transfer(error):
                    raise
                raise UserError(f"{file} is not a readable file of plain tensors: {summarise(error)}") from error
            for key, (shape, dtype) in listed.items():
                self.shapes[key] = shape
                self.dtypes[key] = dtype
                self._homes[key] = (file, shape)

    def whole(self, key: str) -> torch.Tensor:
        return self.read(key, 0, math.prod(self.shapes[key])).view(self.shapes[key])

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        """Return elements `start` to `stop` of the flattened tensor."""
        return self.read_stored(name, start, stop)

    def read_stored(self, name: str, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Return those elements just as they are stored, up to the tensor's end."""
        file, shape = self._homes[name]
        stop = math.prod(shape) if stop is None else min(stop, math.prod(shape))
        is_pickled = file.suffix != ".safetensors"
        if file not in self._opened:
            self._opened = {}  # a file that cannot be mapped is in memory whole, so it goes before the next comes
            self._opened[file] = _state_dict(file) if is_pickled else safe_open(file, "pt")
            self._bytes_since_opening = 0
        tensors = self._opened[file]
        if is_pickled:
            values = tensors[name].flatten()[start:stop].clone()
        elif shape:
            values = rows_covering(lambda first, last: tensors.get_slice(name)[first:last], shape, start, stop).clone()
        else:
            values = tensors.get_tensor(name).view(1).clone()
        self._bytes_since_opening += values.nbytes
        if self._bytes_since_opening > _BYTES_PER_OPENING:
            self._opened = {}
        return values


def rows_covering(
    read_rows: Callable[[int, int], torch.Tensor], shape: tuple[int, ...], start: int, stop: int
) -> torch.Tensor:
    """A flat range of a tensor, taken from just the rows that it touches."""
    width = math.prod(shape[1:])
    first = start // width
    return read_rows(first, -(-stop // width)).flatten()[start - first * width : stop - first * width]


def _list(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    if file.suffix != ".safetensors":
        return {key: (tuple(each.shape), DTYPE_NAMES.get(each.dtype, "")) for key, each in _state_dict(file).items()}
    with safe_open(file, "pt") as tensors:
        slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
        return {key: (tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}


def _state_dict(file: Path) -> dict[str, torch.Tensor]:
    with file.open("rb") as raw:
        zipped = raw.read(2) == b"PK"  # only torch's zip format can be mapped
    content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    for wrapper in ("state_dict", "model_state_dict", "model", "module"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict):
        raise UserError(f"{file} holds a {type(content).__name__}, not a state dict.")
    return {key: value for key, value in content.items() if isinstance(value, torch.Tensor)}
