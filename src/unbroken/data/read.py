"""Finds the files that a source names and reads their rows, as people really save them."""

import codecs
import glob
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbroken.errors import UserError, did_you_mean, json_problem

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json")
_PIECE_CHARACTERS = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Tokenizers split before a space between two letters anyway, so a cut there changes no token.
_LAST_WORD_GAP = re.compile(r".*[^\W\d_](?= [^\W\d_])", re.DOTALL)


@dataclass(frozen=True)
class Document:
    """Plain text. A long document comes as several pieces: the first opens it and the last closes it."""

    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Record:
    """One row of a file, or one piece of a text file, and where to find it."""

    where: str
    value: Any


def find_files(source: str | list[str], key: str) -> list[Path]:
    """The files that paths, folders and globs name, in a fixed order. `key` is the config key, for errors."""
    files: list[Path] = []
    for name in [source] if isinstance(source, str) else source:
        path = Path(name).expanduser()
        if path.is_dir():
            visible = (f for f in path.rglob("*") if not any(p.startswith(".") for p in f.relative_to(path).parts))
            found = sorted(file for file in visible if file.is_file() and file.suffix.lower() in SUFFIXES)
            if not found:
                raise UserError(f"{key}: the folder {name} holds no file ending in {', '.join(SUFFIXES)}.")
        else:
            matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
            found = sorted(file for file in matches if file.is_file())
            if not found:
                neighbours = map(str, path.parent.glob("*"))
                raise UserError(f"{key}: no such file: {name} (from {Path.cwd()}).{did_you_mean(name, neighbours)}")
        files += found
    for file in files:
        if file.suffix.lower() not in SUFFIXES:
            raise UserError(f"{key}: cannot read {file}: the supported endings are {', '.join(SUFFIXES)}.")
    return files


def read_records(path: Path) -> Iterator[Record]:
    try:
        with _open_text(path) as file:
            if path.suffix.lower() == ".txt":
                yield from _read_text(file, path)
            else:
                yield from _read_json(file, path)
    except UnicodeError:
        raise UserError(f"{path}{_first_undecodable_line(path)}: not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _open_text(path: Path) -> io.TextIOWrapper:
    with path.open("rb") as file:
        start = file.read(4)
    encoding = next((name for mark, name in _ENCODINGS.items() if start.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in start:  # UTF-16 without its mark would pass for UTF-8
        raise UnicodeError
    return path.open(encoding=encoding)


def _first_undecodable_line(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return next((f", line {number}" for number, line in enumerate(file, 1) if "\ufffd" in line), "")


def _read_text(file: io.TextIOWrapper, path: Path) -> Iterator[Record]:
    """A text file is one document."""
    text, opens = file.read(_PIECE_CHARACTERS), True
    while more := file.read(_PIECE_CHARACTERS):
        gap = _LAST_WORD_GAP.match(text)
        cut = gap.end() if gap else text.rfind("\n") + 1 or len(text)
        yield Record(str(path), Document(text[:cut], opens, closes=False))
        text, opens = text[cut:] + more, False
    if text:
        yield Record(str(path), Document(text, opens))


def _read_json(file: io.TextIOWrapper, path: Path) -> Iterator[Record]:
    """One value on each line, or one array or object over the whole file, whichever ending the file has."""
    first = next((line.strip() for line in file if line.strip()), "")
    file.seek(0)
    if first.startswith("[") or first == "{" or (path.suffix.lower() == ".json" and not first.endswith("}")):
        content = _parse(file.read(), path, 1) if first else []
        for number, row in enumerate(content if isinstance(content, list) else [content], 1):
            yield Record(f"{path}, row {number}", row)
        return
    for number, line in enumerate(file, 1):
        if line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their byte-order marks
            yield Record(f"{path}, line {number}", _parse(line, path, number))


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise UserError(f"{where}: {json_problem(error)}.") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: the JSON is nested too deeply or holds a huge number.") from error
