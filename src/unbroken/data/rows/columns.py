"""The columns that rows are recognised by, under any of their names."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

from unbroken.config.data import Reading, Shape
from unbroken.errors import UserError, did_you_mean, some_of

# What a column holds, as far as its name says. Letter case and separators do not count.


Meaning = Literal[
    "answer",
    "chosen",
    "rejected",
    "reasoning",
    "rationale",
    "context",
    "source",
    "choices",
    "choice",
    "history",
    "system",
    "weight",
    "turn_weights",
    "switch",
    "media",
    "tools",
    "calls",
    "verdict",
]

_WHOSE = "(expected|reference|gold|golden|correct|final|ideal|target|model|assistant|ai|bot|desired|true|best)?"
_REPLY = "(answer|response|output|completion|reply|solution)"
_THINKER = "(complex|long|model|teacher|assistant|internal|deepseek|r1)?"
_OF_THOUGHT = "(content|traces?|steps|process|text|chain|trajectory|trajectories)?"
_FOUND = "(retrieved|supporting|source|reference|relevant|sql|input|background|additional|gold)?"

_PATTERNS: dict[Meaning, str] = {
    "answer": f"{_WHOSE}{_REPLY}s?(text)?|expected|ideal|gold|groundtruth|assistant|target(text)?|(last|next)reply",
    "chosen": f"chosen{_REPLY}|{_REPLY}chosen",
    "rejected": f"rejected{_REPLY}|{_REPLY}rejected",
    "reasoning": f"{_THINKER}(think|thinking|thoughts?|cot|chainofthoughts?|scratchpad){_OF_THOUGHT}"
    f"|{_THINKER}reasoning(content|traces?|steps|process|text|chain)",
    # Beside an answer this leads up to it. Beside a preference it is more often the judge's.
    "rationale": f"{_THINKER}(reasoning|rationale)",
    "context": f"{_FOUND}(contexts?|passages?)(text)?|inputs?|inputtext",
    # These are a context if they hold prose, and otherwise only name one.
    "source": f"{_FOUND}(paragraphs?|articles?|evidences?|background|documents?|docs|chunks?|story|tables?"
    "|schema|excerpt|transcript|facts)(text)?|sourcetext",
    "choices": "(answer|multiple)?(choices|options)|endings|candidates",
    "choice": r"(option|choice|answer|op)?[a-j]|(option|choice)\d",
    "history": "(chat|conversation|dialog|dialogue|message)?history|previous(turns|messages)",
    "system": "system|sys(tem)?(prompt|message|instructions?)",
    "weight": "(sample|example|row|loss)?weight|lossscale",
    "switch": "(is|do|should)?(train|trainable)|loss",
    "turn_weights": "(loss|label|train|message|turn)(masks?|weights|flags)|weights",
    "media": r"(input|decoded)?(image|img|picture|photo|screenshot|audio|speech|video)s?\d*"
    "(urls?|paths?|files?|data|bytes|base64)?",
    "tools": "(available|provided)?(tools|functions)|(tool|function)s?(definitions?|specs?|schemas?|list)",
    "calls": "(tool|function)calls?",
    "verdict": r"\w*(score|rating|verdict|grade|judge|judgement|judgment)s?",
}
_COMPILED = {meaning: re.compile(pattern) for meaning, pattern in _PATTERNS.items()}


@lru_cache(4096)
def squeezed(name: str) -> str:
    """Return the last part of a name such as `input.Chain-of-Thought`, in lower case and without separators."""
    return re.sub(r"[\W_]", "", name.rpartition(".")[2].lower())


@lru_cache(4096)
def meaning_of(name: str) -> Meaning | None:
    return next((meaning for meaning, pattern in _COMPILED.items() if pattern.fullmatch(squeezed(name))), None)


# Columns that datasets call a question and its answer.


QUESTIONS = ("instruction", "question", "query", "problem", "prompt", "request", "user", "human", "inputs", "input")
ANSWERS = (
    "output",
    "answer",
    "response",
    "completion",
    "solution",
    "reply",
    "assistant",
    "target",
    "targets",
    "outputs",
)
CONTEXTS = ("context", "passage", "input")
SYSTEMS = ("system_prompt", "system_message")
SYNONYMS = {*QUESTIONS, *ANSWERS, *CONTEXTS, *SYSTEMS}


def has_question_and_answer(names: set[str]) -> bool:
    return not names.isdisjoint(QUESTIONS) and not names.isdisjoint(ANSWERS)


def as_alpaca(row: dict[str, Any]) -> dict[str, Any]:
    """Rename a row's question, context, answer and system prompt to Alpaca's columns. It never guesses between two."""
    questions = [name for name in QUESTIONS if name in row]
    if len(questions) > 1 and "input" in questions:  # beside a question it is the context
        questions.remove("input")
    question = _the_one(questions, "instruction")
    answer = _the_one([name for name in ANSWERS if name in row], "output")
    contexts = [name for name in CONTEXTS if name != question and row.get(name)]
    rest = {name: cell for name, cell in row.items() if name not in SYNONYMS}
    renamed = {"instruction": row[question], "output": row[answer]}
    if contexts:
        renamed["input"] = row[_the_one(contexts, "input")]
    if system := next((row[name] for name in SYSTEMS if row.get(name)), None):
        renamed["system"] = system
    return renamed | rest


def _the_one(names: list[str], ours: str) -> str:
    if len(names) > 1:
        names = sorted(names, key=lambda name: name != "solution")
        raise UserError(
            f"both {names[0]} and {names[1]} could be the {ours}. Choose, as in data.columns.{ours}={names[0]}."
        )
    return names[0]


# The columns that rows are recognised by, and a source's column mapping and filter.


ALIASES = {"conversations": "messages", "conversation": "messages", "kto_tag": "label", "functions": "tools"}
ALIASES |= {"chosen_messages": "chosen", "rejected_messages": "rejected"}
ALIASES |= {"preferred_output": "chosen", "non_preferred_output": "rejected"}
ALIASES |= {
    "contents": "messages",
    "systeminstruction": "system",
    "system_instruction": "system",
    "toolconfig": "tools",
}
KNOWN = {"text", "prompt", "completion", "instruction", "input", "output", "system", "history", "chat_template_kwargs"}
KNOWN |= {"documents", "enable_thinking"}
KNOWN |= {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", *ALIASES, *ALIASES.values()}
SHAPES: dict[Shape, set[str]] = {
    "text": {"text"},
    "completion": {"prompt", "completion"},
    "alpaca": {"instruction", "output"},
    "messages": {"messages"},
    "pairs": {"chosen", "rejected"},
    "unpaired": {"label"},
    "token_ids": {"input_ids"},
}

Columns = dict[str, Any]


class Tracked(Columns):
    """A row that notes which of its columns have been read, so that no other is left out in silence."""

    def __init__(self, row: Columns) -> None:
        super().__init__(row)
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return dict.get(self, name, default)

    def peek(self, name: str) -> Any:
        return dict.get(self, name)

    def unread(self) -> Columns:
        return {name: cell for name, cell in self.items() if name not in self._read}


def normal(name: object) -> str:
    return str(name).strip().strip("\ufeff").lower()


# Every row has the same few names.
_normal_name = lru_cache(4096)(normal)


def is_complete(names: list[str], reading: Reading) -> bool:
    """Whether these columns are enough to train on."""
    theirs = {normal(name): normal(ours) for ours, name in reading.columns.items()}
    ours = {ALIASES.get(name, name) for name in (theirs.get(name, name) for name in names)}
    if has_question_and_answer(ours):
        return True
    return any(columns <= ours for shape, columns in SHAPES.items() if shape != "unpaired")


def check_mapping(reading: Reading, key: str, asked_for: Iterable[str] = ()) -> None:
    for ours, theirs in reading.columns.items():
        if normal(ours) not in {*KNOWN, *map(normal, asked_for)}:
            hint = f" Did you mean {theirs}: {ours}?" if normal(theirs) in KNOWN else did_you_mean(ours, KNOWN)
            raise UserError(f"{key}: columns maps our names to yours, and {ours} is none of ours.{hint}")


def without_ignored(row: Columns, reading: Reading) -> tuple[Columns, Columns]:
    """Divide a row into the columns to read and those that lose to another which differs only in its letter case.

    The one that the mapping names wins. Of two that mean nothing to us, the first does.
    """
    if float in map(type, row.values()):  # pandas writes NaN for a missing cell
        row = {name: cell for name, cell in row.items() if not (isinstance(cell, float) and math.isnan(cell))}
    if reading.ignore_columns:
        ignored = set(map(normal, reading.ignore_columns))
        row = {name: cell for name, cell in row.items() if normal(name) not in ignored}
    if len(set(map(_normal_name, row))) == len(row):
        return row, {}
    row = {name: cell for name, cell in row.items() if cell is not None}
    named = {theirs.partition(".")[0] for theirs in reading.columns.values()} | reading.where.keys()
    winners = {normal(name): name for name in reversed(row) if not _has_a_meaning(normal(name), named)}
    winners |= {normal(name): name for name in row if name in named}
    losers = {name: cell for name, cell in row.items() if winners.get(normal(name), name) != name}
    return {name: cell for name, cell in row.items() if name not in losers}, losers


def _has_a_meaning(name: str, named: set[str]) -> bool:
    return name in KNOWN or name in SYNONYMS or name in map(normal, named) or bool(meaning_of(name))


def mapped(row: Columns, reading: Reading) -> Columns:
    """Return the row under our column names, in lower case and without nulls."""
    found = {_normal_name(name): cell for name, cell in row.items() if cell is not None}
    if len(found) < len(row) and len(found) < sum(cell is not None for cell in row.values()):
        raise UserError(
            f"two columns differ only in their letter case: {some_of(row, 20)}. Name the one to use in data.columns."
        )
    if "contents" in found and not _holds_messages(found["contents"]):  # outside Gemini's format it is any text
        del found["contents"]
    if "tools" in found:  # beside them, Gemini's `toolConfig` is only a mode
        found.pop("toolconfig", None)
    if not reading.columns and found.keys().isdisjoint(ALIASES):
        return found
    taken = {normal(theirs) for theirs in reading.columns.values()}
    # The longer spelling wins: beside `chosen_messages`, `chosen` is the same answer as bare text.
    columns = {name: cell for name, cell in found.items() if name not in taken and name not in ALIASES}
    columns |= {ALIASES[name]: cell for name, cell in found.items() if name not in taken and name in ALIASES}
    for ours, theirs in reading.columns.items():
        if (cell := look_up(row, theirs)) is not None:
            columns[ALIASES.get(normal(ours), normal(ours))] = cell
        elif normal(ours) not in ("system", "input", "history", "tools"):
            raise UserError(f"columns names {theirs}, which this row lacks. Columns found: {some_of(row, 20)}.")
    return columns


def _holds_messages(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("[{") and "parts" in cell)


def look_up(row: Any, path: str) -> Any:
    """A column in any letter case, or a value nested in one, such as `answers.0.text`. None if there is none."""
    if isinstance(row, dict):
        if row.get(path) is not None:
            return row[path]
        row = {normal(name): cell for name, cell in row.items()}
        if normal(path) in row:
            return row[normal(path)]
    first, _, rest = path.partition(".")
    if isinstance(row, list) and first.isdecimal() and int(first) < len(row):
        if rest:
            return look_up(row[int(first)], rest)
        return row[int(first)]
    if isinstance(row, dict) and rest:
        return look_up(row.get(normal(first)), rest)
    return None


def wanted_values(reading: Reading) -> dict[str, list[str]]:
    """Return the values that `where` keeps, as text, so that a filter means the same for a table as for JSON."""
    listed = {column: values if isinstance(values, list) else [values] for column, values in reading.where.items()}
    return {column: [normal(value) for value in values] for column, values in listed.items()}
