"""Finds the files that a source names, and opens them."""

import codecs
import glob
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import pyarrow as pa

from unbroken.config.data import TRAIN, Format, SourceConfig
from unbroken.errors import UserError, did_you_mean, some_of, without_secrets
from unbroken.storage import Location, is_url

_FORMATS: dict[str, Format] = {".txt": "txt", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv"}
_FORMATS |= {".tsv": "csv", ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_ENDING = re.compile(r"(\.\w+?)?(?:\.(?:gz|gzip|zst|zstd))?$")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
# What lies beside the data in a dataset's folder.
_NOT_DATA = re.compile(r"(dataset_infos?|state|dataset_dict)\.json|(readme|licen[cs]e)\.txt", re.IGNORECASE)
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class File:
    place: Location
    format: Format

    @classmethod
    def at(cls, place: Location, source: SourceConfig, key: str) -> Self:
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
        """Decompressed, by what the file begins with rather than by its name."""
        with self.place.reading() as raw:
            stream: Any = io.BufferedReader(pa.PythonFile(raw, "r"))
            start = stream.peek(4)
            if codec := next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None):
                stream = io.BufferedReader(pa.CompressedInputStream(stream, codec))
            yield stream

    @contextmanager
    def text(self, encoding: str | None) -> Iterator[IO[str]]:
        """With every kind of line ending as \\n. A byte-order mark beats `encoding`."""
        with self.bytes() as stream:
            assert isinstance(stream, io.BufferedReader)
            start = stream.peek(64)[:64]
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding)
            if not encoding and 0 in start:  # UTF-16 without its mark would pass for UTF-8
                raise UserError(
                    f"{self}: not UTF-8 text, since it holds zero bytes. If it is UTF-16, set data.encoding=utf-16-le."
                )
            yield io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")


def format_of(name: str) -> Format | None:
    ending = _ENDING.search(name.partition("?")[0].lower())
    return _FORMATS.get(ending[1]) if ending else None


def files_named(name: str, source: SourceConfig, key: str) -> list[Location]:
    """What a path, a folder, a glob or a URL stands for, in a fixed order."""
    place = Location.of(name)
    if not place.exists():
        if matches := _matching(place):
            return matches
        if is_url(name):
            raise UserError(f"{key}: no such file: {name}")
        neighbours = map(str, Path(name).expanduser().parent.glob("*"))
        raise UserError(f"{key}: no such file: {name} (from {Path.cwd()}).{did_you_mean(name, neighbours)}")
    if place.is_folder() and (place / "dataset_dict.json").exists():
        splits, split = (place / "dataset_dict.json").read_json()["splits"], source.split or "train"
        if split not in splits or (key != TRAIN and not source.split):
            raise UserError(
                f"{key}: name a split of {name} out of {some_of(splits, 20)}, as in {{path: ..., split: ...}}."
            )
        place /= split
    elif source.split or source.revision:
        raise UserError(
            f"{key}: {name} has no splits or revisions; those are for Hub datasets and save_to_disk folders."
        )
    if not place.is_folder():
        return [place]
    if (place / "state.json").exists() and (place / "dataset_info.json").exists():  # from save_to_disk
        return [place / entry["filename"] for entry in (place / "state.json").read_json()["_data_files"]]
    visible = [file for file in place.files() if not re.search(r"/[._]", file.path.removeprefix(place.path))]
    known = [file for file in visible if (source.format or format_of(file.name)) and not _NOT_DATA.fullmatch(file.name)]
    if not known:
        raise UserError(f"{key}: the folder {name} holds no file ending in {', '.join(_FORMATS)}.")
    return known


def _matching(pattern: Location) -> list[Location]:
    if not glob.has_magic(pattern.path):
        return []
    if not pattern.is_local:
        return pattern.glob()
    return [Location.of(path) for path in sorted(glob.glob(pattern.path, recursive=True)) if Path(path).is_file()]
