"""Finds the files that a source names, wherever they lie, and opens them."""

import glob
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

import pyarrow as pa

from unbroken.config.data import TRAIN, Format, SourceConfig
from unbroken.data.example import RENDERING
from unbroken.errors import UserError, did_you_mean, some_of, without_secrets
from unbroken.storage import Location, from_the_hub, is_url
from unbroken.swapping import swapped

log = logging.getLogger(__name__)


# Finds the files that a source names, and opens them.


_FORMATS: dict[str, Format] = {".txt": "txt", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv"}
_FORMATS |= {".tsv": "csv", ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
# In a folder, these count from rendering 4 on.
_LATER_FORMATS: dict[str, Format] = {".md": "txt", ".markdown": "txt", ".xlsx": "xlsx"}
_FORMATS |= _LATER_FORMATS
_ENDING = re.compile(r"(\.\w+?)?(?:\.(?:gz|gzip|zst|zstd))?$")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_BYTES_TO_PEEK = 1 << 18
# What lies beside the data in a dataset's folder.
_NOT_DATA = re.compile(
    r"(dataset_infos?|state|dataset_dict)\.json|(readme|licen[cs]e)(\.\w+)?|_success|_(common_)?metadata", re.IGNORECASE
)
_FOR_TRAINING = re.compile(r"[/_.-]train(ing)?[/_.-]", re.IGNORECASE)
_HELD_OUT = re.compile(r"[/_.-](test|val|valid|validation|eval|dev)[/_.-]", re.IGNORECASE)
_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")


@dataclass(frozen=True)
class File:
    """`version` is that of the rendering by whose rules it is read."""

    place: Location
    format: Format
    version: int = RENDERING

    @classmethod
    def at(cls, place: Location, source: SourceConfig, key: str) -> Self:
        if not source.format and place.name.lower().endswith((".bin", ".idx")):
            place = place.parent / f"{place.name[:-4]}.bin" if place.name.endswith(".idx") else place
            if megatron_index(place).exists():
                return cls(place, "megatron")
            raise UserError(
                f"{key}: {place} has no .idx beside it to say how wide its token ids are. Set data.format=uint16, "
                "as nanoGPT writes them, or data.format=uint32."
            )
        if not (found := source.format or format_of(place.name)):
            raise UserError(
                f"{key}: cannot read {place}: the known endings are {', '.join(_FORMATS)}, also with .gz or .zst. "
                "For any other, set data.format."
            )
        return cls(place, found)

    def __str__(self) -> str:
        return without_secrets(str(self.place))

    @contextmanager
    def bytes(self) -> Iterator[IO[bytes]]:
        """Open the file for bytes. It is decompressed by what it begins with, and not by its name."""
        with self.place.reading() as raw:
            stream: Any = io.BufferedReader(pa.PythonFile(raw, "r"), _BYTES_TO_PEEK)
            start = stream.peek(4)
            if start.startswith((b"BZh9", b"\xfd7zX", b"PK\x03\x04")):
                raise UserError(f"{self}: it is packed with bzip2, xz or zip. Only gzip and zstd can be read.")
            if codec := next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None):
                stream = io.BufferedReader(pa.CompressedInputStream(stream, codec), _BYTES_TO_PEEK)
            yield stream

    @contextmanager
    def text(self, encoding: str | None) -> Iterator[IO[str]]:
        """Open the file as text, with every kind of line ending as \\n. A byte-order mark names its own encoding."""
        with self.bytes() as stream:
            assert isinstance(stream, io.BufferedReader)
            unicode = json.detect_encoding(stream.peek(4)[:4])
            if not encoding or unicode in _WITH_A_MARK:
                encoding = unicode
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def megatron_index(tokens: Location) -> Location:
    return tokens.parent / f"{tokens.name.rpartition('.')[0]}.idx"


def format_of(name: str) -> Format | None:
    return _FORMATS.get(_ending(name))


def _ending(name: str) -> str:
    ending = _ENDING.search(name.partition("?")[0].lower())
    return (ending[1] if ending else None) or ""


def files_named(name: str, source: SourceConfig, key: str, version: int = RENDERING) -> list[Location]:
    """What a path, a folder, a glob or a URL stands for, in a fixed order, under this version of the rendering."""
    place = Location.of(name)
    if not place.exists():
        if matches := _matching(place):
            return matches
        if is_url(name):
            raise UserError(f"{key}: no such file, or no leave to read it: {name}")
        neighbours = map(str, Path(name).expanduser().parent.glob("*"))
        raise UserError(f"{key}: no such file: {name} (from {Path.cwd()}).{did_you_mean(name, neighbours)}")
    if place.is_folder() and (place / "dataset_dict.json").exists():
        splits = (place / "dataset_dict.json").read_json()["splits"]
        split = source.split or "train"
        if split not in splits or (key != TRAIN and not source.split):
            raise split_needed(name, splits, key)
        place /= split
    elif source.revision or (source.split and (source.format or format_of(place.name)) != "xlsx"):
        raise UserError(
            f"{key}: {name} has no splits or revisions; those are for Hub datasets, save_to_disk folders and sheets."
        )
    if not place.is_folder():
        return [place]
    if (place / "state.json").exists() and (place / "dataset_info.json").exists():  # from save_to_disk
        return [place / entry["filename"] for entry in (place / "state.json").read_json()["_data_files"]]
    return _data_in(place, name, source, key, version)


def _data_in(folder: Location, name: str, source: SourceConfig, key: str, version: int) -> list[Location]:
    visible = [file for file in folder.files() if "/." not in file.path.removeprefix(folder.path)]
    others = [file for file in visible if not _NOT_DATA.fullmatch(file.name) and not file.name.startswith("~$")]
    indexed = {file.path.removesuffix(".idx") + ".bin" for file in others if file.name.endswith(".idx")}
    others = [file for file in others if not file.name.endswith(".idx")]
    known = [file for file in others if source.format or format_of(file.name) or file.path in indexed]
    if not source.format and version < 4:
        known = [file for file in known if _ending(file.name) not in _LATER_FORMATS]
    elif not source.format and any(format_of(file.name) != "txt" for file in known):
        # Beside rows, Markdown describes them.
        known = [file for file in known if _LATER_FORMATS.get(_ending(file.name)) != "txt"]
    if not known:
        raise UserError(f"{key}: the folder {name} holds no file ending in {', '.join(_FORMATS)}.")
    if passed_over := [file.name for file in sorted(set(others) - set(known), key=str)]:
        log.warning("%s: passing over %s in %s, for their endings.", key, some_of(passed_over), name)
    paths = {
        file: file.path.removeprefix(folder.path) for file in known if _LATER_FORMATS.get(_ending(file.name)) != "txt"
    }
    held_out = {file for file, path in paths.items() if _HELD_OUT.search(path) and not _FOR_TRAINING.search(path)}
    if held_out and key == TRAIN and version >= 4 and any(map(_FOR_TRAINING.search, paths.values())):
        names = some_of(sorted(paths[file].lstrip("/") for file in held_out))
        log.info("%s: %s is divided into splits, so %s is not trained on. A glob takes any file.", key, name, names)
        return [file for file in known if file not in held_out]
    return known


def split_needed(name: str, splits: Iterable[str], key: str) -> UserError:
    return UserError(f"{key}: name a split of {name} out of {some_of(splits, 20)}, as in {{path: ..., split: ...}}.")


def _matching(pattern: Location) -> list[Location]:
    if not glob.has_magic(pattern.path):
        return []
    return pattern.glob()


# Finds a Hub dataset's files through `datasets`. Reading them is left to us, so they read like any others.


HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SECONDS_TO_ANSWER = 10


def names_a_dataset(name: str, source: SourceConfig) -> bool:
    """Return whether a name is a Hub id, or a folder in the Hub's layout of which a config or split is picked."""
    if is_url(name):
        return False
    path = Path(name).expanduser()
    if path.exists():
        picks = bool(source.config or source.split)
        return picks and path.is_dir() and not (path / "dataset_dict.json").exists()
    if not HUB_ID.fullmatch(name) or format_of(name):
        return False
    return bool(source.config or source.split or source.revision) or not path.parent.exists()


def dataset_files(name: str, source: SourceConfig, key: str) -> list[str]:
    """List the files of a dataset's split. On the Hub each is a URL that names the commit, so it cannot change."""
    import datasets
    from huggingface_hub import HfApi

    def builder_at_a_commit() -> Any:
        path = Path(name).expanduser()
        revision = source.revision
        if not path.exists():  # `datasets` would hide why the Hub did not answer
            revision = HfApi().dataset_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER).sha
        # Nothing is downloaded here, so nothing is reported as a download.
        with swapped(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False):
            return datasets.load_dataset_builder(str(path), source.config, revision=revision)

    datasets.disable_progress_bars()
    refusal = f"{key}: {name} is no file here, and cannot be read as a Hub dataset."
    builder = from_the_hub(builder_at_a_commit, name, refusal)
    splits = {str(split): files for split, files in builder.config.data_files.items()}
    split = source.split
    if not split and key == TRAIN:
        split = "train"
    elif not split and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise split_needed(name, splits, key)
    return [str(file) for file in splits[split]]


# The files of a source, wherever they lie.


# What a run's first start found on the Hub: each dataset's files, and each model's commit.
Pins = dict[str, list[str]]


def pin_name(key: str, name: str, *choices: str | None) -> str:
    return " ".join(filter(None, (key, name, *choices)))


def is_remote(source: SourceConfig) -> bool:
    """Return whether it takes a network to find any of the source's files."""
    elsewhere = (name for name in source.paths if is_url(name) or not Path(name).expanduser().exists())
    return any(is_url(name) or names_a_dataset(name, source) for name in elsewhere)


def find_files(source: SourceConfig, key: str, pins: Pins, version: int = RENDERING) -> list[File]:
    """List a source's files. `key` is the config key, for errors. `pins` is consulted and added to."""
    places: list[Location] = []
    for name in source.paths:
        if names_a_dataset(name, source):
            pin = pin_name(key, name, source.config, source.split, source.revision)
            urls = pins.get(pin) or dataset_files(name, source, key)
            if urls[0].startswith("hf://"):
                pins[pin] = urls
            places += map(Location.of, urls)
        else:
            try:
                places += files_named(name, source, key, version)
            except PermissionError as error:
                raise UserError(f"{key}: cannot read {name}: {error.strerror}") from error
    # A Megatron index stands for its tokens, so a glob that matches both would read them twice.
    indexes = {megatron_index(place) for place in places if place.name.endswith(".bin")}
    return [replace(File.at(place, source, key), version=version) for place in places if place not in indexes]
