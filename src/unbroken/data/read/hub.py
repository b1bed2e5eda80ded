"""Finds a Hub dataset's files through `datasets`. Reading them is left to us, so they read like any others."""

import re
from pathlib import Path
from typing import Any
from unittest.mock import patch

from unbroken.config.data import TRAIN, SourceConfig
from unbroken.data.read.files import format_of, split_needed
from unbroken.storage import from_the_hub, is_url

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SECONDS_TO_ANSWER = 10


def names_a_dataset(name: str, source: SourceConfig) -> bool:
    """Return whether a name is a Hub id, or a folder in the Hub's layout of which a config or split is picked."""
    if is_url(name):
        return False
    path = Path(name).expanduser()
    if path.exists():
        picks = bool(source.config or source.split)
        return picks and path.is_dir() and not (path / "dataset_dict.json").exists()
    if not HUB_ID.fullmatch(name) or format_of(name):
        return False
    return bool(source.config or source.split or source.revision) or not path.parent.exists()


def dataset_files(name: str, source: SourceConfig, key: str) -> list[str]:
    """List the files of a dataset's split. On the Hub each is a URL that names the commit, so it cannot change."""
    import datasets
    from huggingface_hub import HfApi

    def builder_at_a_commit() -> Any:
        path = Path(name).expanduser()
        revision = source.revision
        if not path.exists():  # `datasets` would hide why the Hub did not answer
            revision = HfApi().dataset_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER).sha
        # Nothing is downloaded here, so nothing is reported as a download.
        with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
            return datasets.load_dataset_builder(str(path), source.config, revision=revision)

    datasets.disable_progress_bars()
    refusal = f"{key}: {name} is no file here, and cannot be read as a Hub dataset."
    builder = from_the_hub(builder_at_a_commit, name, refusal)
    splits = {str(split): files for split, files in builder.config.data_files.items()}
    split = source.split
    if not split and key == TRAIN:
        split = "train"
    elif not split and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise split_needed(name, splits, key)
    return [str(file) for file in splits[split]]
