"""The run's settings: their schema, and how a file and overrides become a validated `Config`."""

from unbroken.config.load import dump_config, load_config
from unbroken.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
