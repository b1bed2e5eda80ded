"""Writes a model for plain `from_pretrained`, holding one block of it at a time."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from unbroken.models.build.files import LICENCES
from unbroken.models.build.meta_model import aliases, blocks
from unbroken.models.weights.unexpected import UnexpectedKeys
from unbroken.shards import TensorSource
from unbroken.storage import StagingFolder
from unbroken.tensorfile import encode_header, write_tensors

MAX_FILE_BYTES = 5 * 10**9

Tensors = dict[str, torch.Tensor]

_NONE = UnexpectedKeys()


def write_model(
    model: PreTrainedModel,
    source: TensorSource,
    folder: StagingFolder,
    dtype: torch.dtype,
    rank: int = 0,
    ranks: int = 1,
    leftovers: UnexpectedKeys = _NONE,
) -> None:
    """Write the weights of the meta `model`. Several ranks take the files in turn."""
    parameters = dict(model.named_parameters())
    unused = dict(leftovers.shapes())
    # Dequantized matrices are in fp32, and the export is to hold what its config says.
    unused |= {key: like.to(dtype) for key, like in unused.items() if like.dtype == torch.float32 and like.ndim > 1}
    unconverted = {*leftovers.names, *unused}

    def on_disk(group: Tensors, value_of: Callable[[str, torch.Tensor], torch.Tensor]) -> Tensors:
        in_memory = {name: value_of(name, t).to(dtype if name in parameters else t.dtype) for name, t in group.items()}
        as_they_are = {leftovers.names.get(name, name): in_memory.pop(name) for name in group if name in unconverted}
        return as_they_are | revert_weight_conversion(model, in_memory)

    def read(name: str, like: torch.Tensor) -> torch.Tensor:
        if name in unused:
            return leftovers.read(name)
        return source.read(name, 0, like.numel()).view(like.shape)

    # A pass without values gives every file's header before any tensor is read.
    groups = [(group, on_disk(group, lambda _, like: like.to("meta"))) for group in _groups(model)]
    taken = {key for _, planned in groups for key in planned}
    groups += [({key: like}, {key: like}) for key, like in unused.items() if key not in taken]
    files = _split_into_files(groups)
    homes: dict[str, str] = {}
    for number, members in enumerate(files, 1):
        name = "model.safetensors" if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        listed = {key: like for _, planned in members for key, like in planned.items()}
        homes |= dict.fromkeys(listed, name)
        if (number - 1) % ranks == rank and not folder.has(name):
            with folder.open(name) as file:
                values = (tensor for group, _ in members for tensor in on_disk(group, read).values())
                write_tensors(file, encode_header(listed, {"format": "pt"}), values)
    if rank:
        return
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(_bytes(planned) for _, planned in groups)}, "weight_map": homes}
        (folder.path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _groups(model: PreTrainedModel) -> Iterator[Tensors]:
    """The tensors that a converter may need together: each block's, and each other module's."""
    tied = aliases(model)
    is_block = set(blocks(model))
    block_names = [name for name, module in model.named_modules() if module in is_block]
    groups: dict[str, Tensors] = {}
    for name, tensor in model.state_dict().items():
        if name not in tied:
            owner = next((block for block in block_names if name.startswith(f"{block}.")), name.rpartition(".")[0])
            groups.setdefault(owner, {})[name] = tensor
    return iter(groups.values())


def _split_into_files(groups: list[tuple[Tensors, Tensors]]) -> list[list[tuple[Tensors, Tensors]]]:
    files: list[list[tuple[Tensors, Tensors]]] = []
    size = math.inf
    for group, planned in groups:
        if size + _bytes(planned) > MAX_FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append((group, planned))
        size += _bytes(planned)
    return files


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def copy_code_and_licences(model: PreTrainedModel, original: Path, folder: Path) -> None:
    code = ["*.py"] if hasattr(model.config, "auto_map") else []
    for pattern in (*code, *LICENCES):
        for file in filter(Path.is_file, original.glob(pattern)):
            shutil.copyfile(file, folder / file.name)


def write_generation_config(model: PreTrainedModel, original: Path, folder: Path, token_ids: dict[str, Any]) -> None:
    """Write the original's generation settings, with `token_ids` in place of its own."""
    if model.can_generate():
        # As plain JSON: transformers refuses to save settings that many published models have.
        file = original / "generation_config.json"
        if file.exists():
            settings = file.read_text()
        else:
            settings = GenerationConfig.from_model_config(model.config).to_json_string()
        (folder / file.name).write_text(json.dumps(json.loads(settings) | token_ids, indent=2))
