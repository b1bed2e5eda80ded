"""Mangled configs, rows and manifests end in a clear error or a result, and never in a traceback."""

import copy
import json
import random
import time
from contextlib import suppress

import pytest

from tests.data.test_file_kinds import PROVIDERS
from tests.data.test_shapes import ALPACA, SHARED, TALK, calling, in_parts
from tests.support.prepared import chat
from unbroken import UserError, load_config
from unbroken.checkpoint import format as checkpoint_format
from unbroken.checkpoint.read import verify
from unbroken.config import dump_config
from unbroken.config.data import Reading
from unbroken.config.documents import bundled_configs, read_document
from unbroken.data.prepare.render import Renderer, Rendering
from unbroken.data.prepare.source import RowReader, tokenise
from unbroken.data.read.records import Record
from unbroken.runs.progress import Progress
from unbroken.storage import checksummed_json

SECONDS = 4
ODD = [None, True, 0, -1, 1.5, 2**70, float("nan"), float("inf"), "", " ", "a", "\0", "\ud83d", "(", "../x", "[{", "{}"]
ODD += [[], {}, [None], [[]], [0, 0], [1, "a"], {"a": None}, {"path": 1}, {"role": "user"}, {"type": "text"}, [{}]]


def mutations(originals):
    """Each with a value or two replaced, dropped or moved. They are seeded, so a failure comes again."""
    rng, deadline = random.Random(0), time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        document = copy.deepcopy(rng.choice(originals))
        for _ in range(rng.randint(1, 2)):
            if places := list(_places(document)):
                (owner, key), (other, its_key) = rng.choice(places), rng.choice(places)
                owner[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.8 else other[its_key])
                if rng.random() < 0.15:
                    del owner[key]
        yield document


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@pytest.mark.slow
def test_configs(tmp_path):
    recipes = list(bundled_configs().glob("*.yaml"))
    originals = [*map(read_document, recipes), *(load_config(file).model_dump(mode="json") for file in recipes[:4])]
    refused = 0
    for document in mutations(originals):
        (tmp_path / "job.json").write_text(json.dumps(document))
        try:
            config = load_config(tmp_path / "job.json")
        except UserError:
            refused += 1
        else:
            (tmp_path / "saved.yaml").write_text(dump_config(config))
            saved = load_config(tmp_path / "saved.yaml")
            assert saved.model_dump_json() == config.model_dump_json()  # NaN is not equal to itself
    assert refused > 20


def test_configs_as_text(tmp_path):
    rng, texts = random.Random(0), [file.read_bytes() for file in bundled_configs().glob("*.yaml")]
    bits = [
        b"&a ",
        b"*a",
        b"!!binary ",
        b"!!set ",
        b"!!timestamp ",
        b"!!int ",
        b"!!bool ",
        b"? ",
        b"<<: ",
        b"[",
        b"\xff",
        b"\n",
    ]
    refused = 0
    for _ in range(1500):
        text = bytearray(rng.choice(texts))
        for _ in range(2):
            place = text.find(b" ", rng.randrange(len(text))) + 1
            text[place:place] = rng.choice(bits)
        (tmp_path / "job.yaml").write_bytes(text)
        try:
            load_config(tmp_path / "job.yaml")
        except UserError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("kind", ["causal", "masked", "pairs", "unpaired"])
@pytest.mark.slow
def test_rows(tokenizer, kind):
    originals = [ALPACA | {"kto_tag": True}, ALPACA, {"conversations": SHARED}, calling("fly", "height"), {"text": "a"}]
    originals += [
        {"messages": in_parts("text")},
        {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1] * 3},
    ]
    originals += [
        {"chosen": TALK, "rejected": TALK[:-1] + chat("", "a")[1:]},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
    ]
    originals += [{"input": {"messages": TALK[:2]}, "preferred_output": TALK[2:3], "non_preferred_output": TALK[4:]}]
    originals += [{"prompt": chat("a"), "completion": "b", "label": 1, "chat_template_kwargs": {"a": 1}}]
    originals += [*PROVIDERS.values(), {"question": "a", "answer": "b", "documents": [{"text": "c"}]}]
    rows, renderer = RowReader(Reading(), kind, skips_bad_rows=True), Renderer(tokenizer, Rendering(kind, 64))
    counts = [tokenise([Record("here", row, 1)], rows, renderer).stats.counts for row in mutations(originals)]
    assert sum(count["bad"] for count in counts) > 20
    assert sum(count["entries"] for count in counts) > 0


@pytest.mark.slow
def test_manifests_whose_checksum_has_been_made_to_fit(shop):
    folder = shop.run().train(ranks=2).dir.latest().folder
    original, damaged = (folder / "manifest.json").read_json(), 0
    del original["crc32"]
    original["tensors"] = dict(list(original["tensors"].items())[:2])

    def is_damaged(document):
        text = checksummed_json(document).decode()
        with open((folder / "manifest.json").path, "w") as file:
            file.write(text)
        with suppress(UserError):
            if not next(verify(folder))[2]:
                Progress.read(checkpoint_format.read_manifest(folder).progress)
                return False
        return True

    assert not is_damaged(original)
    for name in ("../rank.safetensors", "/etc/rank.safetensors", "rank.safetensors\n"):
        assert is_damaged(original | {"files": [file | {"name": name} for file in original["files"]]})
    for document in mutations([original | {"config": {}, "identity": {}}]):
        damaged += is_damaged(document)
    assert damaged > 20
