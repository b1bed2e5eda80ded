"""Rewrites the tables of docs/config.md from the schema, and those of the families and of other trainers' keys."""

import re
from pathlib import Path

from tests.support import families
from unbroken.config import explain
from unbroken.config.describe import tables

MANUAL = Path(__file__).parents[2] / "docs/config.md"
MODELS = MANUAL.with_name("models.md")
PEERS = MANUAL.with_name("from-trl.md")


def up_to_date(text):
    made = {name or "top": table for name, table in tables().items()}
    assert set(re.findall(r"<!-- (\w+) -->", text)) == made.keys()
    return re.sub(r"(<!-- (\w+) -->\n)(\|.*\n)+", lambda match: f"{match[1]}{made[match[2]]}\n", text)


def with_families(text):
    return re.sub(r"(<!-- families -->\n)(\|.*\n)+", lambda match: match[1] + families.table(), text)


def with_peer_keys(text):
    return re.sub(r"(<!-- peers -->\n)(\|.*\n)+", lambda match: f"{match[1]}{explain.table()}\n", text)


if __name__ == "__main__":
    PEERS.write_text(with_peer_keys(PEERS.read_text()))
    MODELS.write_text(with_families(MODELS.read_text()))
    MANUAL.write_text(up_to_date(MANUAL.read_text()))
