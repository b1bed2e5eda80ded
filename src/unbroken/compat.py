"""The names that earlier releases used. They all keep working, and this is the only file that knows them."""

from typing import Any, Self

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


class ContextAliases:
    """`Context.prepass` was `Context.survey`."""

    @property
    def survey(self) -> dict[str, float]:
        return self.prepass  # type: ignore[attr-defined]


class ObjectiveAliases:
    """`Objective.prepass` was `Objective.survey`. A class that defines one gets the other, so `super()` works too."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for owner in cls.__mro__:
            if method := vars(owner).get("prepass") or vars(owner).get("survey"):
                cls.prepass = cls.survey = method  # type: ignore[attr-defined]
                break
        if hasattr(cls, "kind"):
            cls.kind = current_name(cls.kind)
