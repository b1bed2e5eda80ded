"""The files of a source, wherever they lie."""

from unbroken.config.data import SourceConfig
from unbroken.data.read.files import File, files_named
from unbroken.data.read.hub import dataset_files, names_a_dataset
from unbroken.errors import UserError
from unbroken.storage import Location

# For each Hub dataset that a run reads, the files that its first start found.
Pins = dict[str, list[str]]


def find_files(source: SourceConfig, key: str, pins: Pins) -> list[File]:
    """List a source's files. `key` is the config key, for errors. `pins` is consulted and added to."""
    places: list[Location] = []
    for name in source.paths:
        if names_a_dataset(name, source):
            pin = " ".join(filter(None, (key, name, source.config, source.split, source.revision)))
            urls = pins.get(pin) or dataset_files(name, source, key)
            if urls[0].startswith("hf://"):
                pins[pin] = urls
            places += map(Location.of, urls)
        else:
            try:
                places += files_named(name, source, key)
            except PermissionError as error:
                raise UserError(f"{key}: cannot read {name}: {error}") from error
    return [File.at(place, source, key) for place in places]
