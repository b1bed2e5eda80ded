"""Finds a Hub dataset's files through `datasets`. Reading them is left to us, so they read like any others."""

import re
from pathlib import Path

from unbroken.config.data import TRAIN, SourceConfig
from unbroken.data.read.files import format_of, split_needed
from unbroken.errors import UserError, summarise

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def names_a_dataset(name: str, source: SourceConfig) -> bool:
    """A Hub id; or a folder laid out as the Hub's are, if the source picks a config or a split from it."""
    path = Path(name).expanduser()
    if path.exists():
        picks = bool(source.config or source.split)
        return picks and path.is_dir() and not (path / "dataset_dict.json").exists()
    if not HUB_ID.fullmatch(name) or format_of(name):
        return False
    return bool(source.config or source.split or source.revision) or not path.parent.exists()


def dataset_files(name: str, source: SourceConfig, key: str) -> list[str]:
    """Each as a URL that names the commit, so that they stay what they are."""
    from datasets import disable_progress_bars, load_dataset_builder

    disable_progress_bars()
    try:
        builder = load_dataset_builder(str(Path(name).expanduser()), source.config, revision=source.revision)
    except Exception as error:  # the Hub's client, its transport and `datasets` each raise their own
        raise UserError(
            f"{key}: {name} is no file here, and cannot be read as a Hub dataset. Check the spelling, and for a "
            f"private or gated one run `hf auth login`. ({summarise(error)})"
        ) from error
    splits = {str(split): files for split, files in builder.config.data_files.items()}
    split = source.split
    if not split and key == TRAIN:
        split = "train"
    elif not split and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise split_needed(name, splits, key)
    return [str(file) for file in splits[split]]
