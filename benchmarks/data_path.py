"""Preparation beside `datasets.map`, its memory as the text grows, and seeking in a trillion tokens.

The documents are made of the text's paragraphs. Memory is the largest process's peak. The seeks are those of one rank
of 8, for a batch of 1,024, at the start, in mid-epoch and at the end of the third epoch.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import in_process, table

TRILLION, SHARD_TOKENS, ROW_TOKENS = 10**12, 1 << 24, 512


def write_text(text: str, file: Path, megabytes: int) -> None:
    """Documents of real paragraphs, drawn at random."""
    paragraphs, rng = [line for line in text.splitlines() if len(line) > 80], random.Random(0)
    with file.open("w") as output:
        while output.tell() < megabytes * 10**6:
            print(json.dumps({"text": "\n".join(rng.choices(paragraphs, k=rng.randint(1, 8)))}), file=output)


def ours(file: str, tokenizer_folder: str) -> dict:
    from transformers import AutoTokenizer

    from unbroken.config.data import SourceConfig
    from unbroken.data.load.dataset import Dataset
    from unbroken.data.prepare.render import Rendering
    from unbroken.data.prepare.source import Source
    from unbroken.data.prepare.write import PrepareOptions, prepare
    from unbroken.data.read.files import find_files
    from unbroken.storage import Location

    tokenizer, config = AutoTokenizer.from_pretrained(tokenizer_folder), SourceConfig(path=file)
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        source = Source(config, find_files(config, "data.train", {}), Location.of(cache), "causal")
        folder = prepare(source, tokenizer, Rendering("causal", 2048), PrepareOptions())
        seconds, counts = time.perf_counter() - began, Dataset(folder).stats.counts
    return {"seconds": seconds, "tokens": counts["tokens"] - counts["rows"]}  # less each document's EOS


def mapped(file: str, tokenizer_folder: str, processes: int | None) -> dict:
    import datasets
    import pyarrow.compute
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=cache).map(
            lambda batch: {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]},
            batched=True,
            num_proc=processes,
            remove_columns=["text"],
        )
        seconds = time.perf_counter() - began
        return {
            "seconds": seconds,
            "tokens": sum(pyarrow.compute.list_value_length(rows.data["input_ids"]).to_pylist()),
        }


def synthesise(folder: Path, windows: bool) -> None:
    """A real table and manifest, over shards that are all links to one."""
    import numpy as np

    from unbroken.data.example import INDEX, STORED, TARGET
    from unbroken.data.load.dataset import FORMAT_VERSION, MANIFEST, SHARDS, TABLE, of_blocks
    from unbroken.data.stats import DatasetStats
    from unbroken.storage import checksummed_json

    shards, entries = -(-TRILLION // SHARD_TOKENS), SHARD_TOKENS // ROW_TOKENS
    folder.mkdir()
    (np.arange(SHARD_TOKENS, dtype=STORED) % 8192 | TARGET).tofile(folder / "tokens")
    np.array([(n * ROW_TOKENS, ROW_TOKENS, ROW_TOKENS, 0, n) for n in range(entries)], INDEX).tofile(folder / "index")
    np.concatenate([of_blocks((folder / name).read_bytes()) for name in ("tokens", "index")]).tofile(folder / "crc32")
    np.array([(0, number, SHARD_TOKENS, entries) for number in range(shards)], TABLE).tofile(folder / SHARDS)
    for number in range(shards):
        for ending in ("tokens", "index", "crc32"):
            os.symlink(ending, folder / f"shard-00000-{number:05d}.{ending}")
    stats = DatasetStats()
    stats.counts.update(tokens=shards * SHARD_TOKENS, entries=shards * entries)
    fields = {"windows": windows, "max_length": 4096, "opening": [], "closing": [], "digest": 0}
    (folder / MANIFEST).write_bytes(checksummed_json({"version": FORMAT_VERSION, "census": vars(stats), **fields}))


def first_batch(folder: str, share: float) -> dict:
    """One rank of 8, which deals a global batch of 1,024 examples and reads and packs its own."""
    from unbroken.data.load.batches import Batches
    from unbroken.data.load.corpus import Corpus
    from unbroken.data.load.dataset import Dataset
    from unbroken.data.load.dealing import Budget
    from unbroken.data.load.order import Order
    from unbroken.data.load.pack import next_tokens
    from unbroken.storage import Location

    def views(example, previous):
        return {"main": [next_tokens(example.tokens, example.targets)]}

    began = time.perf_counter()
    corpus = Corpus([Dataset(Location.of(folder))])
    start = int(share * len(corpus))
    Batches(corpus, Order(len(corpus), 0, True), views, False, Budget(16384, False), 3, 8, True).at(start, start + 1024)
    return {"seconds": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file, such as WikiText-2's validation set")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    from jobs import VOCABULARY, train_tokenizer

    with tempfile.TemporaryDirectory() as name:
        folder, text, cores = Path(name), arguments.text.read_text(), len(os.sched_getaffinity(0))
        train_tokenizer([text], VOCABULARY).save_pretrained(folder)
        for megabytes in (50, 500):
            write_text(text, folder / f"{megabytes}.jsonl", megabytes)
        small = f"{folder}/50.jsonl"
        sides = {
            "unbroken, 50 MB": (ours, small, name),
            f"`datasets.map`, {cores} processes, 50 MB": (mapped, small, name, cores),
            f"`datasets.map`, {cores} tokenizer threads, 50 MB": (mapped, small, name, None),
        }
        turns = {side: [] for side in sides}
        for _ in range(arguments.rounds):
            for side, call in sides.items():
                turns[side].append(in_process(*call))
        turns["unbroken, 500 MB"] = [in_process(ours, f"{folder}/500.jsonl", name)]
        rates = {side: median(r["tokens"] / r["seconds"] for r in results) for side, results in turns.items()}
        table(
            ["Side", "Tokens", "Tokens/s", "Relative time", "Peak MiB"],
            (
                [
                    side,
                    f"{r[0]['tokens']:,}",
                    f"{rates[side]:,.0f}",
                    f"{rates['unbroken, 50 MB'] / rates[side]:.2f}",
                    f"{r[0]['peak_mib']:,.0f}",
                ]
                for side, r in turns.items()
            ),
        )

        rows = []
        for kind in ("windows", "rows"):
            synthesise(folder / kind, kind == "windows")
            results = [in_process(first_batch, str(folder / kind), share) for share in (0, 0.5, 2.999)]
            rows.append([kind, *(f"{max(r[figure] for r in results):.2f}" for figure in ("seconds", "peak_mib"))])
        table(["A trillion tokens as", "Slowest first batch, seconds", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
