"""What `unbroken prepare` does: prepare the data, and decode a little of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from unbroken.config import Config
from unbroken.data.dataset import Dataset
from unbroken.data.example import Example
from unbroken.tracking.console import show_log
from unbroken.training.inputs import describe, gather_inputs
from unbroken.training.run_dir import RunDir


@dataclass(frozen=True)
class Preview:
    """A dataset's counts, and its first examples as stretches of text that are or are not targets."""

    summary: str
    folder: str
    examples: list[list[tuple[str, bool]]]


def preview(config: Config, examples: int) -> list[Preview]:
    show_log(speaks=True)
    inputs = gather_inputs(RunDir.of(config.run_dir).pinned(config), weights=False)
    tokenizer = inputs.sources.starting_model(config).tokenizer
    previews = []
    for key, folder in inputs.data.items():
        dataset = Dataset(folder)
        shown = [list(_stretches(dataset.read(index), tokenizer)) for index in range(min(examples, len(dataset)))]
        previews.append(Preview(describe(key, dataset), str(folder), shown))
    return previews


def _stretches(example: Example, tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, bool]]:
    for part in example.parts:
        flagged = zip(example.tokens[part].tolist(), example.targets[part].tolist(), strict=True)
        for is_target, stretch in groupby(flagged, key=lambda pair: pair[1]):
            yield tokenizer.decode([token for token, _ in stretch]), is_target
