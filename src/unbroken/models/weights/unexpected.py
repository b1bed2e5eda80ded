"""What an export takes over from its base beside the model's own tensors, so that it loads wherever the base does."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedConfig

from unbroken.config.documents import read_document
from unbroken.models.build.vocabulary import ResizedWeights
from unbroken.models.weights.tensor_files import TensorFiles
from unbroken.storage import StagingFolder
from unbroken.tensorfile import encode_header, write_tensors

_NAMES = "tensor_names.json"
_UNUSED = "unused.safetensors"
_LAYER = re.compile(r"^((?:model\.)?(?:language_model\.)?layers\.)(\d+)")
_FOR_EACH_TOKEN = re.compile(r"(embed_tokens|embeddings|head|decoder|predictions)\.(weight|bias)$")


@dataclass(frozen=True)
class UnexpectedKeys:
    """The names under which the base's files store the model, and the tensors that they hold besides.

    Attributes:
        names: The key of each tensor that the base stores just as the model holds it.
        unused: The key in `files` of each tensor that the model has no place for, such as those of a head that predicts
            several tokens, by its key in the export.
        resized: The keys in `files` of those whose rows follow the run's vocabulary, as `origins` says.
    """

    names: dict[str, str] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    files: TensorFiles | None = None
    resized: frozenset[str] = frozenset()
    origins: torch.Tensor | None = None

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / _NAMES).is_file():
            return cls()
        files = TensorFiles(folder / _UNUSED)
        return cls(read_document(folder / _NAMES), {key: key for key in files.shapes}, files)

    def save(self, folder: StagingFolder) -> None:
        if self.names or self.unused:
            (folder.path / _NAMES).write_text(json.dumps(self.names))
            with folder.open(_UNUSED) as file:
                write_tensors(file, encode_header(dict(self.shapes()), {}), map(self.read, self.unused))

    def fitted(self, base: PreTrainedConfig, run: PreTrainedConfig, origins: torch.Tensor | None) -> Self:
        """Return them for a run whose language model differs from the base's in its layers or its tokens."""
        if self.files is None:
            return self
        if getattr(base, "hidden_size", None) != getattr(run, "hidden_size", None):
            return replace(self, unused={})
        layers = getattr(base, "num_hidden_layers", 0)
        more = getattr(run, "num_hidden_layers", 0) - layers

        def after_the_last_layer(match: re.Match[str]) -> str:
            number = int(match[2])
            return f"{match[1]}{number + more if number >= layers else number}"

        unused = {_LAYER.sub(after_the_last_layer, key): key for key in self.unused}
        tables = (key for key in self.unused if _FOR_EACH_TOKEN.search(key) and origins is not None)
        resized = frozenset(key for key in tables if self.files.shapes[key][:1] == (base.vocab_size,))
        return replace(self, unused=unused, resized=resized, origins=origins)

    def shapes(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each unused tensor without its values."""
        for name, key in self.unused.items():
            assert self.files
            yield name, torch.empty(self._shape(key), dtype=self.files.read(key, 0, 1).dtype, device="meta")

    def read(self, name: str) -> torch.Tensor:
        assert self.files
        key = self.unused[name]
        if self.origins is None or key not in self.resized:
            return self.files.whole(key)
        shape = self._shape(key)
        values = ResizedWeights(self.files, self.files.shapes, self.origins).read(key, 0, math.prod(shape))
        return values.view(shape).to(self.files.read(key, 0, 1).dtype)

    def _shape(self, key: str) -> tuple[int, ...]:
        assert self.files
        shape = self.files.shapes[key]
        if self.origins is None or key not in self.resized:
            return shape
        return (len(self.origins), *shape[1:])
