"""What an export takes over from its base beside the model's own tensors, so that it loads wherever the base does."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch

from unbroken.config.documents import read_document
from unbroken.models.tensor_files import TensorFiles
from unbroken.storage import Draft
from unbroken.tensorfile import encode_header, write_tensors

_NAMES = "tensor_names.json"
_UNUSED = "unused.safetensors"
_PROCESSOR_TEMPLATE = "chat_template.json"


@dataclass(frozen=True)
class Leftovers:
    """The names under which the base's files store the model, and the tensors that they hold besides.

    Attributes:
        names: The key of each tensor that the base stores just as the model holds it.
        unused: The keys in `files` that the model has no place for, such as a head that predicts several tokens.
    """

    names: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    files: TensorFiles | None = None

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / _NAMES).is_file():
            return cls()
        files = TensorFiles(folder / _UNUSED)
        return cls(read_document(folder / _NAMES), list(files.shapes), files)

    def save(self, folder: Draft) -> None:
        if self.names or self.unused:
            (folder.path / _NAMES).write_text(json.dumps(self.names))
            with folder.open(_UNUSED) as file:
                write_tensors(file, encode_header(dict(self.shapes()), {}), map(self.read, self.unused))

    def shapes(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each unused tensor without its values."""
        for key in self.unused:
            assert self.files
            yield key, torch.empty(self.files.shapes[key], dtype=self.files.read(key, 0, 1).dtype, device="meta")

    def read(self, key: str) -> torch.Tensor:
        assert self.files
        return self.files.whole(key)


def copy_processor(original: Path, folder: Path, chat_template: object) -> None:
    """Copy the settings for images, video and audio. A processor prefers its own template, so that is the run's."""
    for file in original.glob("*processor_config.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    if (original / _PROCESSOR_TEMPLATE).is_file() and isinstance(chat_template, str):
        (folder / _PROCESSOR_TEMPLATE).write_text(json.dumps({"chat_template": chat_template}))
