"""Changes another library's behaviour for the length of a block, where it has no switch for that."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def swapped(owner: object, **values: object) -> Iterator[None]:
    """Give a module or an object these attributes, and then its own again."""
    own = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in own.items():
            setattr(owner, name, value)
