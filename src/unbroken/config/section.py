"""What all sections of the config have in common."""

import math
from enum import Enum
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Name | Annotated[list[Name], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError(f"got {str(value).lower()}, but this key is not a switch")
        return value

    @model_validator(mode="after")
    def _can_be_saved(self) -> Self:
        """Refuse NaN and infinity in keys of no fixed type, since a checkpoint's JSON would hold null instead."""
        untyped = {**(self.model_extra or {}), "overrides": getattr(self, "overrides", None)}
        for name, value in untyped.items():
            if not _is_finite(value):
                raise ValueError(f"{name} holds a number that is not finite")
        return self


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


class OnResume(Enum):
    """What it means for a key to differ from the checkpoint's. Each field declares one: `lr: Recorded[float]`."""

    FREE = "free"
    RECORDED = "recorded"
    REFUSED = "refused"
    BY_CONTENT = "by content"


T = TypeVar("T")
Free = Annotated[T, OnResume.FREE]
Recorded = Annotated[T, OnResume.RECORDED]
Refused = Annotated[T, OnResume.REFUSED]
# The key may change if what it leads to does not: a path's files, or the examples that a way of reading gives.
ByContent = Annotated[T, OnResume.BY_CONTENT]


def declared(field: FieldInfo) -> OnResume | None:
    return next((entry for entry in field.metadata if isinstance(entry, OnResume)), None)
