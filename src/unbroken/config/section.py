"""What all sections of the config have in common."""

import os
import sys
from enum import Enum
from importlib import import_module
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from unbroken.errors import UserError, summarise

# Counts meet floats and 64-bit arrays, which hold them exactly up to here.
_LARGEST = 2**53

Count = Annotated[int, Field(gt=0, le=_LARGEST)]
Natural = Annotated[int, Field(ge=0, le=_LARGEST)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Name | Annotated[list[Name], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, ser_json_inf_nan="constants"
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError(f"got {str(value).lower()}, but this key is not a switch")
        return value


class OnResume(Enum):
    """What it means for a key to differ from the checkpoint's. Each field declares one: `lr: Recorded[float]`."""

    FREE = "free"
    RECORDED = "recorded"
    REFUSED = "refused"
    BY_CONTENT = "by content"
    FOR_BITS = "bits"


T = TypeVar("T")
Free = Annotated[T, OnResume.FREE]
Recorded = Annotated[T, OnResume.RECORDED]
Refused = Annotated[T, OnResume.REFUSED]
# The key may change if what it leads to does not: a path's files, or the examples that a way of reading gives.
ByContent = Annotated[T, OnResume.BY_CONTENT]
# The key changes only how results are rounded. So it is recorded in a deterministic run, and free in any other.
ForBits = Annotated[T, OnResume.FOR_BITS]


def declared(field: FieldInfo) -> OnResume | None:
    return next((entry for entry in field.metadata if isinstance(entry, OnResume)), None)


# Imports the classes that a config names.


def import_class(name: str, key: str) -> Any:
    """Return what `package.module:Class` names. The module may lie in the working directory."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"{key}: cannot import {name}: {summarise(error)}.") from error
