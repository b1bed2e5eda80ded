"""How a config gets from the batch script to the agents. Others may read a process's arguments, so it is in none."""

import base64
import json
import os
import sys
import zlib

from unbroken.config import Config, load_config
from unbroken.config.documents import parse_yaml
from unbroken.runs.probe import look_for

_CONFIG = "UNBROKEN_CONFIG"
_PROBE = "UNBROKEN_PROBE"


def frozen_config(overrides: list[str]) -> Config:
    """Read the config that `unbroken slurm` has written into the batch script."""
    return load_config(parse_yaml(sys.stdin.buffer.read(), "the batch script's config"), overrides)


def hand_over(config: Config, probe: str) -> None:
    """Leave the config in the environment, with the name of any file that an agent must find in `run_dir`."""
    # Linux takes no variable over 128 KiB, and a config may list thousands of files.
    packed = zlib.compress(json.dumps(config.model_dump(mode="json")).encode())
    os.environ.update({_CONFIG: base64.b64encode(packed).decode(), _PROBE: probe})


def take_over() -> Config:
    config = load_config(json.loads(zlib.decompress(base64.b64decode(os.environ.pop(_CONFIG)))))
    if probe := os.environ.pop(_PROBE, ""):
        look_for(config.run_dir, probe, "the batch script")
    return config
