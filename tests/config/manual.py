"""Rewrites the tables of docs/config.md from the schema."""

import re
from pathlib import Path

from unbroken.config.describe import tables

MANUAL = Path(__file__).parents[2] / "docs/config.md"


def up_to_date(text):
    made = {name or "top": table for name, table in tables().items()}
    assert set(re.findall(r"<!-- keys: (\w+) -->", text)) == made.keys()
    return re.sub(r"(<!-- keys: (\w+) -->\n)(\|.*\n)+", lambda match: f"{match[1]}{made[match[2]]}\n", text)


if __name__ == "__main__":
    MANUAL.write_text(up_to_date(MANUAL.read_text()))
