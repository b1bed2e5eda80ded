"""What a checkpoint's folder holds, and which folders are kept. docs/formats.md describes it for readers."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from unbroken.errors import RunFailed, UserError, summarise
from unbroken.migrations import with_current_names
from unbroken.storage import Location, checksummed_json, in_parallel, move_folder, parse_checksummed, run_failure

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_FOLDER = re.compile(r"step-(\d{8,})")


class DamagedCheckpoint(UserError):
    """A checkpoint's files are not what its manifest says."""

    @classmethod
    def at(cls, file: Location, problem: str) -> Self:
        return cls(f"{file} is damaged: {problem}.")


def unreadable(file: Location, error: OSError) -> RunFailed:
    """Return the error for a file that cannot be read.

    Unlike damage this may pass, so the checkpoint is not given up for an older one.
    """
    advice = "Try again once the storage works, or move its folder away to use the checkpoint before it."
    return run_failure(error, f"Cannot read {file}: {error.strerror or summarise(error)}. {advice}")


class ShardFile(BaseModel):
    """One rank's file. Its header lists its pieces with their checksums, and is itself checked from here."""

    name: Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")]
    header_bytes: Annotated[int, Field(gt=0, lt=2**31)]
    header_crc32: int


class StoredTensor(BaseModel):
    """The files that hold a parameter and its optimizer state.

    Each run is (first file, files, elements in each), and the runs follow each other through the flattened tensor.
    Evenly cut tensors take one or two runs, so the manifest does not grow with tensors times ranks.
    """

    shape: tuple[NonNegativeInt, ...]
    runs: list[tuple[NonNegativeInt, PositiveInt, PositiveInt]]

    def ranges(self) -> Iterator[tuple[int, int, int]]:
        """Yield each file with the start and the stop of the elements that it holds."""
        offset = 0
        for first, files, length in self.runs:
            for file in range(first, first + files):
                yield file, offset, offset + length
                offset += length

    def overlapping(self, start: int, stop: int) -> Iterator[int]:
        """The files that hold any of elements `start` to `stop`."""
        offset = 0
        for first, files, length in self.runs:
            low = max(0, (start - offset) // length)
            high = min(files, (stop - offset + length - 1) // length)
            yield from range(first + low, first + high)
            offset += files * length


class Receipt(BaseModel):
    """A rank's word that its file is whole, with the (offset, elements) that it holds of each parameter."""

    file: ShardFile
    ranges: dict[str, tuple[int, int]]


class RunState(BaseModel):
    """Everything in a checkpoint that is not a tensor. The training loop owns what these hold.

    Attributes:
        pins: The commit of each Hub repository, and the files of each Hub dataset, that the run first found.
        chat_template: The text of the template that the config gives, whose file may change.
        rendering: The version of the rendering that the training data was prepared with.
        automatic_limit: Where rows are cut in a run that began with `data.max_length: auto`.
        left_out: For each source, the ranges of entries, or of tokens for plain text, that `data.eval` also held.
        excluded_rows: For each entry of `data.exclude`, a fingerprint of the examples that it named.
        extends_template: Whether the chat template was given a place for more than it had.
        trains_vocabulary: Whether the embeddings and the head train beside an adapter, so that it learns to stop.
        classes: The classes of each column that the objective asks for, in order.
        head: The `labels` and the `problem_type` of the head that scores whole sequences.
        building: The version of the rules by which the config became a model.
        batch_size: The examples in a step, which `train.batch_tokens` alone does not say for rows.
        useful_seconds: The time spent in the steps up to this one.
        precision: What its last step was computed in, which `train.precision: auto` leaves to the device.
    """

    step: int
    progress: dict[str, Any]
    config: dict[str, Any]
    identity: dict[str, Any]
    pins: dict[str, list[str]] = {}
    chat_template: str | None = None
    rendering: int = 1
    automatic_limit: int | None = None
    left_out: list[list[list[int]]] = []
    excluded_rows: dict[str, str] = {}
    extends_template: bool = False
    trains_vocabulary: bool = False
    classes: dict[str, list[str]] = {}
    head: dict[str, Any] | None = None
    building: int = 1
    batch_size: int | None = None
    useful_seconds: float | None = None
    precision: str | None = None

    @field_validator("config")
    @classmethod
    def _migrated(cls, config: dict[str, Any]) -> dict[str, Any]:
        return with_current_names(config)


class Manifest(RunState):
    version: int = FORMAT_VERSION
    files: list[ShardFile]
    tensors: dict[str, StoredTensor]

    @model_validator(mode="after")
    def _runs_fit(self) -> Self:
        for name, tensor in self.tensors.items():
            covered = sum(files * length for _, files, length in tensor.runs)
            files_needed = max((first + files for first, files, _ in tensor.runs), default=0)
            if covered != math.prod(tensor.shape) or files_needed > len(self.files):
                raise ValueError(f"the runs of {name} do not fit its shape and the files")
        return self


def piece_key(kind: str, name: str, offset: int) -> str:
    return f"{kind}/{name}@{offset}"


def folder_of(root: Location, step: int) -> Location:
    return root / f"step-{step:08d}"


def step_of(folder: Location) -> int:
    return int(folder.name.removeprefix("step-"))


def folders(root: Location) -> dict[int, Location]:
    """Every checkpoint folder, finished or not, by ascending step."""
    matches = ((_FOLDER.fullmatch(child.name), child) for child in root.children())
    return dict(sorted(((int(match[1]), child) for match, child in matches if match), key=lambda item: item[0]))


def committed(root: Location) -> list[Location]:
    """The checkpoints that exist, which are those with a manifest, oldest first."""
    return [folder for folder in folders(root).values() if (folder / MANIFEST).exists()]


def newest_first(root: Location) -> Iterator[Location]:
    """Yield the checkpoints that exist from the newest back, looking at no more of them than are asked for."""
    return (folder for folder in reversed(folders(root).values()) if (folder / MANIFEST).exists())


def encode_manifest(manifest: Manifest) -> bytes:
    return checksummed_json(manifest.model_dump())


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    try:
        data = file.read_bytes()
        version = dict(json.loads(data)).get("version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}. Upgrade unbroken to open it.")
        return Manifest.model_validate(parse_checksummed(data))
    except (ValueError, TypeError, RecursionError, FileNotFoundError) as error:
        raise DamagedCheckpoint.at(file, summarise(error)) from error
    except OSError as error:
        raise unreadable(file, error) from error


# Deletes what a new checkpoint has made unnecessary, and what dead attempts have left. Only the run's owner does.


def prune(root: Location, newest: Manifest, keep: int, pinned: set[int]) -> None:
    """Delete old checkpoints after a commit. Later steps stay: they could only be a newer owner's."""
    earlier = {step: folder for step, folder in folders(root).items() if step < newest.step}
    complete = (step for step in reversed(earlier) if (earlier[step] / MANIFEST).exists())
    for step in sorted(earlier.keys() - {*islice(complete, keep - 1), *pinned}):
        (earlier[step] / MANIFEST).remove()  # first, so that a kill cannot leave a manifest without its shards
        earlier[step].remove()
    # Receipts have done their job, and a stale rank may have written here.
    listed = {file.name for file in newest.files}
    files = folder_of(root, newest.step).children()
    ours = [file for file in files if file.name.lstrip(".").startswith(("rank-", "receipt-"))]
    in_parallel(Location.remove, [file for file in ours if file.name not in listed], not root.is_local)


def set_aside(folder: Location, why: str) -> Location:
    """Take a checkpoint out of use without deleting it."""
    aside = folder.parent / f"{folder.name}.{why}"
    while aside.exists():
        aside = folder.parent / f"{aside.name}-again"
    move_folder(folder, aside)
    return aside
