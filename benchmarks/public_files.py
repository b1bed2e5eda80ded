"""Downloads the public files that the benchmarks read into a folder, unless they are there already."""

import argparse
import sys
from pathlib import Path
from urllib.request import urlopen

GITHUB = "https://raw.githubusercontent.com"
TEXT = "wikitext2_valid.txt"
PAIRS = "openai_dpo.jsonl"
UNPAIRED = "kto_messages_label.json"
# Each file's repository, commit and path, and how many of its lines are used.
SOURCES = {
    # The validation set of WikiText-2 (Merity et al., CC BY-SA).
    TEXT: (
        "pytorch/examples/37ce9402ff0cae48d764d7788810fd2ed8238b25/word_language_model/data/wikitext-2/valid.txt",
        None,
    ),
    # Intel's orca_dpo_pairs, in OpenAI's preference format.
    PAIRS: (
        "microsoft-foundry/fine-tuning/df34343a37760fe205527ab9b17ff8526bd17ccb/"
        "Sample_Datasets/Direct_Preference_Optimization/orca_dpo_pairs/validation.jsonl",
        200,
    ),
    # LLaMA-Factory's sample of conversations that are labelled good or bad.
    UNPAIRED: ("hiyouga/LLaMA-Factory/aca29cb6be138e94387c246f0b2a21579de50133/data/kto_en_demo.json", None),
}


def fetch(name: str, folder: Path) -> Path:
    file = folder / name
    if file.exists():
        return file
    path, lines = SOURCES[name]
    url = f"{GITHUB}/{path}"
    print(f"Downloading {file}", file=sys.stderr)
    try:
        with urlopen(url, timeout=60) as answer:
            content = answer.read()
    except OSError as error:
        sys.exit(f"Cannot download {url} ({error}). Save it as {file}, or name a folder that has it.")
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{name}.partial"
    partial.write_bytes(b"".join(content.splitlines(keepends=True)[:lines]))
    return partial.replace(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name in SOURCES:
        fetch(name, folder)
