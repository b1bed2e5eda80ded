"""The names that earlier releases used. They all keep working, and this is the only file that knows them."""

from operator import attrgetter
from typing import Any, Self, TypeVar

T = TypeVar("T")

# Values of `data.shape` and `Objective.kind`, by their earlier names.
_RENAMED_VALUES = {"votes": "unpaired"}


def current_name(value: Any) -> Any:
    if isinstance(value, str):
        return _RENAMED_VALUES.get(value, value)
    return value


def stored_name(value: str | None) -> str | None:
    """The name under which prepared data is addressed, so that data prepared by any release is found."""
    return next((old for old, new in _RENAMED_VALUES.items() if new == value), value)


class TermsAliases:
    """`Terms.metrics` was `Terms.figures`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if "figures" in kwargs:
            kwargs["metrics"] = kwargs.pop("figures")
        return super().__new__(cls, *args, **kwargs)

    @property
    def figures(self) -> Any:
        return self.metrics  # type: ignore[attr-defined]

    def _replace(self, **changes: Any) -> Self:
        if "figures" in changes:
            changes["metrics"] = changes.pop("figures")
        return super()._replace(**changes)  # type: ignore[misc]


def with_survey(context: type[T]) -> type[T]:
    """Give `Context` the name `survey` for its `prepass`, as an attribute and as an argument."""
    initialise = context.__init__

    def __init__(self: T, *args: Any, **kwargs: Any) -> None:
        if "survey" in kwargs:
            kwargs["prepass"] = kwargs.pop("survey")
        initialise(self, *args, **kwargs)

    context.__init__ = __init__  # type: ignore[assignment, method-assign]
    context.survey = property(attrgetter("prepass"))  # type: ignore[attr-defined]
    return context


class ObjectiveAliases:
    """`Objective.prepass` was `Objective.survey`. A class that defines one gets the other, so `super()` works too."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        names = {"prepass", "survey"}
        owner = next(each for each in cls.__mro__ if names & vars(each).keys())
        if len(defined := names & vars(owner).keys()) == 1:
            cls.prepass = cls.survey = vars(owner)[defined.pop()]  # type: ignore[attr-defined]
        if hasattr(cls, "kind"):
            cls.kind = current_name(cls.kind)
