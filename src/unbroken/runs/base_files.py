"""The little of its base that a full fine-tune still needs once it has a checkpoint, kept in the run directory.

That is the config, the tokenizer, any code of the model's own, and the tensors that never train: stored buffers,
a multimodal model's towers, and those that the model has no place for. With them the run resumes, exports and starts
another stage even if the base has changed or gone.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.utils import CHAT_TEMPLATE_DIR

from unbroken.data.fingerprint import fingerprint
from unbroken.models.build.files import ModelFiles, download_folder, is_small_file
from unbroken.models.build.head import head_modules, output_layer
from unbroken.models.build.meta_model import language_model, stored_buffers
from unbroken.models.build.start import BUFFERS, StartingModel
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import BASE_KEYS, KeptBase, Sources
from unbroken.storage import (
    Location,
    StagingFolder,
    checksummed_json,
    download,
    read_checksummed,
    with_retries,
    writing_folder,
)
from unbroken.tensorfile import encode_header, write_tensors

log = logging.getLogger(__name__)

_RECORD = "manifest.json"
# Anything larger with such an ending is data that happens to lie beside the model.
_LARGEST_FILE = 128 << 20


@dataclass(frozen=True)
class BaseFiles:
    run_dir: RunDir

    def keep(self, sources: Sources, start: StartingModel, identity: dict[str, Any], check: Callable[[], None]) -> None:
        """Store the files if the run trains every weight, unless `check` raises once they have been read.

        Whatever an earlier start has stored gives way, since it may have had other settings and no checkpoint.
        """
        if start.adaptation or any(not p.requires_grad for p in _own_parameters(start)):
            (self._folder / _RECORD).remove()
            return
        with writing_folder(self._folder) as staging:
            vocabularies = set(start.tokenizer.vocab_files_names.values())
            model = StagingFolder(
                staging.subfolder("model").path
            )  # nothing streams to a store, since every file is hashed here
            _copy_small_files(start.folder, model.path, vocabularies)
            _write_what_does_not_train(start, model)
            if start.tokenizer_folder != start.folder:
                _copy_small_files(start.tokenizer_folder, staging.path / "tokenizer", vocabularies)
            copies = sorted(file for file in staging.path.rglob("*") if file.is_file())
            files = {str(file.relative_to(staging.path)): _digest(file) for file in copies}
            record = {"identity": _of_the_base(identity), "revision": sources.model.revision, "files": files}
            (staging.path / _RECORD).write_bytes(checksummed_json(record))
            check()

    def find(self, identity: dict[str, Any]) -> KeptBase | None:
        """Return the files on this node, if they are intact and those of the base with this identity."""
        record = read_checksummed(self._folder / _RECORD)
        if not record or record["identity"] != _of_the_base(identity):
            return None
        here = Path(self._folder.path) if self._folder.is_local else download_folder() / fingerprint(record["files"])
        for name, digest in record["files"].items():
            if not self._folder.is_local and _digest(here / name) != digest and (self._folder / name).exists():
                download(self._folder / name, Location.of(here / name))
            if _digest(here / name) != digest:
                log.warning("Going back to model.path, because %s is damaged.", self._folder / name)
                return None
        has_own_tokenizer = any(name.startswith("tokenizer/") for name in record["files"])
        tokenizer = here / ("tokenizer" if has_own_tokenizer else "model")
        return KeptBase(ModelFiles(here / "model", record["revision"]), tokenizer, record["identity"])

    @property
    def _folder(self) -> Location:
        return self.run_dir.root / "base_files"


def _own_parameters(start: StartingModel) -> list[torch.nn.Parameter]:
    """The language model's parameters, without a wrapper's."""
    model = start.meta_model()
    head = (parameter for module in head_modules(model).values() for parameter in module.parameters())
    return [*language_model(model).parameters(), *output_layer(model).parameters(), *head]


def _write_what_does_not_train(start: StartingModel, folder: StagingFolder) -> None:
    """Write the stored buffers, any towers, and the tensors that the model has no place for."""
    whole = start.architecture.meta_model()
    trained = {name for name, parameter in start.meta_model().named_parameters() if parameter.requires_grad}
    kept = {name: tensor for name, tensor in whole.named_parameters() if name not in trained} | stored_buffers(whole)
    weights = start.weights()
    shapes = {name: torch.empty_like(like, dtype=weights.read(name, 0, 1).dtype) for name, like in kept.items()}
    with folder.open(BUFFERS) as file:
        values = (weights.read(name, 0, like.numel()) for name, like in kept.items())
        write_tensors(file, encode_header(shapes, {}), values)
    start.leftovers().save(folder)


def _of_the_base(identity: dict[str, Any]) -> dict[str, Any]:
    return {key: identity.get(key) for key in BASE_KEYS}


def _copy_small_files(source: Path, target: Path, vocabularies: set[str]) -> None:
    for file in (*source.iterdir(), *source.glob(f"{CHAT_TEMPLATE_DIR}/*")):
        is_small = is_small_file(file.name) and file.is_file() and file.stat().st_size <= _LARGEST_FILE
        if is_small or file.name in vocabularies:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _digest(file: Path) -> str | None:
    if not file.is_file():
        return None

    def read() -> str:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return with_retries(read, file)
