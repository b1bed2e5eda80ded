"""Rows through the prepared format and back."""

from tests.support import tiny
from unbroken.data.dataset import Dataset
from unbroken.data.prepare import prepare
from unbroken.data.render import Rendering
from unbroken.storage import Location


def prepared(file, tokenizer, kind="causal", max_length=256, **options):
    rendering = Rendering(kind, max_length, **options)
    return Dataset(prepare([file], tokenizer, rendering, Location.of(file.parent / "cache")))


def prepared_rows(folder, rows, tokenizer, *arguments, **options):
    tiny.write_rows(folder / "rows.jsonl", rows)
    return prepared(folder / "rows.jsonl", tokenizer, *arguments, **options)


def all_tokens(dataset):
    return [dataset.read(index).tokens.tolist() for index in range(len(dataset))]


def target_text(example, tokenizer):
    return tokenizer.decode(example.tokens[example.targets])


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]
