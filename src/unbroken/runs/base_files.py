"""The little of its base that a full fine-tune still needs once it has a checkpoint, kept in the run directory.

That is the config, the tokenizer, any code of the model's own, and its stored buffers. With them the run resumes,
exports and starts another stage even if the base has changed or gone, and a new node downloads no weights.
"""

import hashlib
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save

from unbroken.models.files import ModelFiles, is_small_file, on_this_node
from unbroken.models.skeleton import stored_buffers
from unbroken.models.start import BUFFERS, StartingModel
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import BASE_KEYS, KeptBase, Sources
from unbroken.storage import Location, read_sealed, seal, writing_folder

log = logging.getLogger(__name__)

_RECORD = "manifest.json"
# Anything larger with such an ending is data that happens to lie beside the model.
_LARGEST_FILE = 128 << 20


@dataclass(frozen=True)
class BaseFiles:
    run_dir: RunDir

    def keep(self, sources: Sources, start: StartingModel, identity: dict[str, Any]) -> None:
        """Store the files if the run trains every weight, unless they are there already."""
        model = start.skeleton()
        if start.adaptation or not all(parameter.requires_grad for parameter in model.parameters()):
            return
        if self.find(identity):
            return
        weights = start.weights()
        buffers = {n: weights.read(n, 0, b.numel()).view(b.shape).clone() for n, b in stored_buffers(model).items()}
        with writing_folder(self._folder) as draft:
            _copy_small_files(start.folder, draft.path / "model")
            (draft.path / "model" / BUFFERS).write_bytes(save(buffers))
            if start.tokenizer_folder != start.folder:
                _copy_small_files(start.tokenizer_folder, draft.path / "tokenizer")
            files = {f"{file.parent.name}/{file.name}": _digest(file) for file in draft.path.glob("*/*")}
            record = {"identity": _of_the_base(identity), "revision": sources.model.revision, "files": files}
            (draft.path / _RECORD).write_bytes(seal(record))

    def find(self, identity: dict[str, Any]) -> KeptBase | None:
        """Return the files on this node, if they are intact and those of the base with this identity."""
        record = read_sealed(self._folder / _RECORD)
        if not record or record["identity"] != _of_the_base(identity):
            return None
        parts = {name.partition("/")[0] for name in record["files"]}
        folders = {part: on_this_node(self._folder / part, weights=True) for part in parts}
        for name, digest in record["files"].items():
            part, _, file = name.partition("/")
            if not (folders[part] / file).is_file() or _digest(folders[part] / file) != digest:
                log.warning("Going back to model.path, because %s is damaged.", self._folder / name)
                return None
        model = ModelFiles(folders["model"], record["revision"])
        return KeptBase(model, folders.get("tokenizer", model.folder), record["identity"])

    @property
    def _folder(self) -> Location:
        return self.run_dir.root / "base_files"


def _of_the_base(identity: dict[str, Any]) -> dict[str, Any]:
    return {key: identity.get(key) for key in BASE_KEYS}


def _copy_small_files(source: Path, target: Path) -> None:
    target.mkdir()
    for file in source.iterdir():
        if is_small_file(file.name) and file.is_file() and file.stat().st_size <= _LARGEST_FILE:
            shutil.copyfile(file, target / file.name)


def _digest(file: Path) -> str:
    return hashlib.sha256(Location.of(file).read_bytes()).hexdigest()
