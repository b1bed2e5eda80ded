"""Small files that would unpack to gigabytes, and rows at the limit, under a cap on memory and time."""

import json
import resource
import signal

import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support import tiny
from tests.support.prepared import chat, prepared, prepared_rows
from tests.support.ranks import on_ranks
from unbroken import UserError, load_config
from unbroken.config.data import Reading
from unbroken.data.read import read_records
from unbroken.data.read.files import File
from unbroken.storage import Location


def _under_a_cap(world, function, *arguments):
    """With 40 seconds of CPU time, and 2 GiB more of data than the process has now. Arrow reserves half of that."""
    limit = psutil.Process().memory_info().data + (2 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    signal.setitimer(signal.ITIMER_VIRTUAL, 40)
    return function(*arguments)


def capped(function, *arguments):
    return on_ranks(1, _under_a_cap, function, *arguments)[0]


def _sizes(path):
    return [record.size for record in read_records(File(Location.of(path), "parquet"), Reading())]


def test_a_parquet_file_that_repeats_one_long_cell_is_read_a_few_rows_at_a_time(tmp_path):
    column = pa.DictionaryArray.from_arrays([0] * 200, ["a " * 4_000_000])
    parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    assert (tmp_path / "a.parquet").stat().st_size < 2000
    assert capped(_sizes, tmp_path / "a.parquet") == [8_000_001] * 200


@pytest.mark.slow
@pytest.mark.parametrize("small_rows", [0, 500])
def test_a_parquet_cell_past_the_limit_is_refused_unread(tmp_path, small_rows):
    table = pa.table({"text": ["a"] * small_rows + ["a" * 600_000_000]})
    parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", write_statistics=False)
    with pytest.raises(UserError, match=r"row group 1: .*(over 33,554,432 characters|unpacks to)"):
        capped(_sizes, tmp_path / "a.parquet")


def _first_example(path, kind):
    return prepared(path, tiny.tokenizer(), kind, max_prompt_length=100).read(0).stored.tolist()


def _long_row(shape, length):
    text = " ".join(tiny.WORDS * (length // len(" ".join(tiny.WORDS))))
    if shape == "turns":
        return {"messages": chat(*[text[:300]] * (2 * (length // 600)))}
    if shape == "pair":
        return {"prompt": chat(f"first {text} last"), "chosen": "yes", "rejected": "no"}
    return {"messages": chat("the hill", text)}


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "kind"), [("reply", "causal"), ("turns", "causal"), ("pair", "pairs")])
def test_a_chat_row_of_30_million_characters_gives_the_tokens_of_a_shorter_one(tmp_path, tokenizer, shape, kind):
    (tmp_path / "long.jsonl").write_text(json.dumps(_long_row(shape, 27_000_000 if shape == "turns" else 30_000_000)))
    expected = prepared_rows(tmp_path, [_long_row(shape, 6000)], tokenizer, kind, max_prompt_length=100).read(0)
    assert capped(_first_example, tmp_path / "long.jsonl", kind) == expected.stored.tolist()


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_a_config_of_nested_aliases_is_refused(tmp_path, form):
    levels = [f"    l{n}: &l{n} " + form.format(", ".join([f"*l{n - 1}"] * 9)) for n in range(1, 12)]
    head = "run_dir: a\ndata: {train: a}\nmodel:\n  path: a\n  overrides:\n    l0: &l0 {a: 1}\n"
    (tmp_path / "job.yaml").write_text(head + "\n".join(levels))
    assert (tmp_path / "job.yaml").stat().st_size < 1000
    with pytest.raises(UserError, match="aliases expand to more than"):
        capped(load_config, tmp_path / "job.yaml")
