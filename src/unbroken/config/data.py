"""The `data` section, and the sources that it names."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from unbroken.config.section import (
    ByContent,
    Count,
    Free,
    Name,
    Names,
    Natural,
    NonNegative,
    Recorded,
    Refused,
    Section,
)
from unbroken.errors import without_secrets

TRAIN = "data.train"
EVAL = "data.eval"
ROWS = re.compile(r"(.+):(\d+)(?:-(\d+))?")

Format = Literal["txt", "json", "csv", "xlsx", "parquet", "arrow", "uint16", "uint32", "megatron"]
Shape = Literal["text", "completion", "alpaca", "messages", "pairs", "unpaired", "token_ids"]
Mask = Literal["replies", "last_reply", "all"]
NOT_FOR_THE_TEMPLATE = {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message"}
NOT_FOR_THE_TEMPLATE |= {"conversation", "conversations", "messages", "return_assistant_tokens_mask"}
Cell = bool | int | float | str
Length = Annotated[int, Field(ge=2, le=2**28)]
# The tokens in a window of plain text under `max_length: auto`.
WINDOW = 1024


def local_cache() -> Path:
    """This user's cache folder, on this node."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unbroken")


class Reading(Section):
    """How to read rows. Under `data` these apply to every source that does not set its own."""

    format: ByContent[Format | None] = None
    """For a file whose ending does not tell: `txt`, `json`, `csv`, `xlsx`, `parquet` or `arrow`; for token ids
    `uint16`, `uint32` or `megatron`.
    """
    encoding: ByContent[Name | None] = None
    """For text that is not Unicode, such as `cp1252`."""
    shape: ByContent[Shape | None] = None
    """Settles a row that has [two shapes](data.md#rows)."""
    columns: ByContent[dict[Name, Name]] = Field(default_factory=dict)
    """Our name for a column, and yours: `{prompt: question}`."""
    ignore_columns: ByContent[list[Name]] = Field(default_factory=list)
    """Columns that [no answer depends on](data.md#other-columns)."""
    numbered_answers: ByContent[Literal["from_0", "from_1", "text"] | None] = None
    """What an answer such as 2 means beside a list of choices: a place `from_0` or `from_1`, or a choice's `text`."""
    where: ByContent[dict[Name, Cell | Annotated[list[Cell], Field(min_length=1)]]] = Field(default_factory=dict)
    """Keep the rows whose column has this value, or one of these: `{language: fr}`."""
    limit: ByContent[Count | None] = None
    """Read only this many selected rows of a source."""

    @field_validator("columns", "where", mode="before")
    @classmethod
    def _null_clears(cls, mapping: Any) -> Any:
        if mapping is None:
            return {}
        return mapping

    @field_validator("ignore_columns", mode="before")
    @classmethod
    def _one_is_a_list(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names or []

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is not an encoding; Windows-1252 is written cp1252") from None
        return encoding


class SourceConfig(Reading):
    path: ByContent[Names]
    """A file, folder, glob, URL or Hub dataset, or a list."""
    weight: Recorded[NonNegative | None] = None
    """Its share of a mixture."""
    config: ByContent[Name | None] = None
    """A Hub dataset's config."""
    split: ByContent[Name | None] = None
    """Of a Hub dataset or a `save_to_disk` folder, where training takes `train` by default; or a workbook's sheet."""
    revision: ByContent[Name | None] = None
    """A Hub branch, tag or commit. The first start pins the commit."""

    @property
    def paths(self) -> list[str]:
        if isinstance(self.path, str):
            return [self.path]
        return self.path

    def __str__(self) -> str:
        chosen = [*filter(None, (self.config, self.split)), *(f"{name}={v}" for name, v in self.where.items())]
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return without_secrets(self.paths[0]) + more + (f" ({', '.join(chosen)})" if chosen else "")


def _are_named(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and "path" not in value


_One = Annotated[
    Annotated[Name, Tag("name")] | Annotated[SourceConfig, Tag("source")],
    Discriminator(lambda value: "source" if isinstance(value, dict | SourceConfig) else "name"),
]
Sources = Annotated[
    Annotated[_One, Tag("one")] | Annotated[list[_One], Field(min_length=1), Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list) else "one"),
]
_Evaluations = Annotated[
    Annotated[Sources, Tag("unnamed")]
    | Annotated[dict[Annotated[str, Field(pattern=r"^[\w-]+$")], Sources], Tag("named")],
    Discriminator(lambda value: "named" if _are_named(value) else "unnamed"),
]


class DataConfig(Reading):
    train: ByContent[Sources]
    """One [source](data.md#sources) or a list."""
    eval: Recorded[_Evaluations | None] = None
    """As `data.train`, or several by name."""
    holdout: Refused[Annotated[float, Field(gt=0, le=0.5)] | None] = None
    """Instead of `data.eval`: the share of the examples to evaluate on, up to 0.5."""
    cache: Free[Name | None] = None
    """A folder or URL for prepared data. Defaults to `$XDG_CACHE_HOME/unbroken` or `~/.cache/unbroken`."""
    max_length: Refused[Length | Literal["auto"]] = "auto"
    """The [most tokens](data.md#length) in an example."""
    window: ByContent[Length | None] = None
    """Tokens in a window of plain text, if fewer than `max_length`."""
    mask: Refused[Mask] = "replies"
    """Or `last_reply`, or `all`."""
    split_turns: Refused[bool | Literal["auto"]] = "auto"
    """`true` trains each reply [as inference sees it](data.md#chat-templates). `auto` does so where one example would
    lose part of a reply, and `false` accepts that loss."""
    chat_template_kwargs: Refused[dict[str, Any]] = Field(default_factory=dict)
    """Arguments for the chat template, such as `enable_thinking`. A row's own come first."""
    bad_rows: ByContent[Literal["error", "skip"]] = "error"
    """Or `skip`."""
    workers: Free[Count | None] = None
    """Processes that prepare the data; by default one for each core."""
    shuffle: Refused[bool] = True
    """A new order for each epoch."""
    attend_across_documents: Refused[bool] = False
    """Treat a window of plain text as one sequence."""
    skip: Recorded[list[tuple[Natural, Natural]]] = Field(default_factory=list)
    """[Ranges of positions](fault-tolerance.md#divergence) to pass over."""
    exclude: Recorded[list[Name]] = Field(default_factory=list)
    """[Rows to leave out](second-day.md#leave-rows-out), as `FILE:ROW` or `FILE:FIRST-LAST`."""
    add_sources: Free[bool] = False
    """Let a resume [add sources](second-day.md#change-the-data) to the end of `data.train`."""

    @field_validator("exclude", mode="before")
    @classmethod
    def _name_rows(cls, rows: Any) -> Any:
        listed = [rows] if isinstance(rows, str) else rows
        for each in listed if isinstance(listed, list) else ():
            match = ROWS.fullmatch(str(each))
            if not match or not 1 <= int(match[2]) <= int(match[3] or match[2]):
                raise ValueError(f"got {each!r}, but rows are named as train.jsonl:17 or train.jsonl:17-20, from 1")
        return listed

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_the_templates(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if own := arguments.keys() & NOT_FOR_THE_TEMPLATE:
            raise ValueError(f"it cannot set {min(own)}")
        return arguments

    @field_validator("skip")
    @classmethod
    def _ascending(cls, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
        if any(stop <= start for start, stop in ranges):
            raise ValueError("each range is [first position, position past the last], so its second number is larger")
        return ranges

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        if self.eval and self.holdout:
            raise ValueError("eval and holdout are both set; set one of them to null")
        for key, sources in self.sources().items():
            weights = [source.weight for source in sources if source.weight is not None]
            if weights and key != TRAIN:
                raise ValueError("only the sources of train take a weight")
            if weights and (len(weights) < len(sources) or not any(weights)):
                raise ValueError("give every source of train a weight, of which one at least is above 0, or none")
        return self

    @property
    def length(self) -> int:
        """`max_length` as a number. Until the data has settled `auto`, a window stands in for it."""
        if self.max_length == "auto":
            return self.window or WINDOW
        return self.max_length

    @property
    def window_length(self) -> int:
        return self.window or self.length

    @property
    def cache_url(self) -> str:
        return self.cache or str(local_cache())

    @property
    def evaluates(self) -> bool:
        return bool(self.eval or self.holdout)

    @property
    def weights(self) -> list[float] | None:
        return [source.weight for source in self.sources()[TRAIN] if source.weight is not None] or None

    def sources(self) -> dict[str, list[SourceConfig]]:
        """Return the sources by config key, each spelled out. A list of plain paths is one source."""
        sets: dict[str, Any] = {TRAIN: self.train}
        if isinstance(self.eval, dict):
            sets |= {f"{EVAL}.{name}": named for name, named in self.eval.items()}
        elif self.eval:
            sets[EVAL] = self.eval
        return {key: self._spelled_out(named) for key, named in sets.items()}

    def _spelled_out(self, named: Any) -> list[SourceConfig]:
        listed = named if isinstance(named, list) else [named]
        if all(isinstance(source, str) for source in listed):
            listed = [SourceConfig(path=listed)]
        sources = [SourceConfig(path=source) if isinstance(source, str) else source for source in listed]
        return [
            source.model_copy(update={key: getattr(source, key) or getattr(self, key) for key in Reading.model_fields})
            for source in sources
        ]
