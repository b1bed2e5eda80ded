"""Settles what the training data decides of an objective: each column's classes, and the size of a head."""

import logging
from collections import Counter
from dataclasses import replace

from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.data.stats import FRACTIONS, MOST_CLASSES, SCORES, DatasetStats, first_of_a_class
from unbroken.data.values import Class, Column, Columns, Number, encode, value_of
from unbroken.errors import UserError
from unbroken.models.build.head import CLASSIFICATION, MULTI_LABEL, REGRESSION, Head
from unbroken.models.build.start import StartingModel
from unbroken.objectives import objective_class
from unbroken.runs.sources import Sources

log = logging.getLogger(__name__)


def asked_columns(config: Config) -> dict[str, Column]:
    return dict(objective_class(config.objective.name).columns_for(config.objective))


def columns_to_prepare(config: Config, start: StartingModel) -> Columns:
    """Return the columns as the training data is read, at every start. A model that has a head keeps its classes."""
    columns = asked_columns(config)
    name = objective_class(config.objective.name).head
    saved = None if config.model.allow_mismatch else start.saved_head
    if not (saved and isinstance(name, str) and isinstance(column := columns[name], Class)):
        return columns
    advice = "For a new head, set model.allow_mismatch: true."
    if saved.problem_type == MULTI_LABEL:
        raise UserError(f"model.path has a head for several labels to a row, and this run takes one. {advice}")
    if column.names is None:
        columns[name] = Number() if len(saved.labels) == 1 and column.may_be_a_number else Class(saved.labels)
    elif not saved.can_be_called(column.names):
        raise UserError(f"objective.labels: the model's head has {', '.join(saved.labels)}, in that order. {advice}")
    return columns


def settled_columns(config: Config, sources: Sources) -> Columns:
    columns = asked_columns(config)
    for name, column in columns.items():
        if isinstance(column, Class):
            columns[name] = Class(tuple(sources.classes[name])) if name in sources.classes else Number()
    return columns


def with_classes(config: Config, sources: Sources, columns: Columns, stats: DatasetStats) -> Sources:
    """Settle them for a new run. `stats` are those of all its training data, which was read with these `columns`."""
    classes = {}
    for name, column in columns.items():
        if isinstance(column, Class) and (names := column.names or _names(name, column, stats)):
            classes[name] = list(names)
    head = sources.head
    if isinstance(predicted := objective_class(config.objective.name).head, str):
        labels = classes.get(predicted)
        if labels and len(labels) < 2:
            raise UserError(f"{TRAIN}: every row's {predicted} is {labels[0]}, so there is nothing to tell apart.")
        head = Head(tuple(labels), CLASSIFICATION) if labels else Head((predicted,), REGRESSION)
        if not labels:
            log.info("The head regresses on %s, as one number. Set objective.regression: false for classes", predicted)
    return replace(sources, classes=classes, head=head) if columns else sources


def check_classes(columns: Columns, stats: DatasetStats) -> None:
    """Refuse training data that does not fit the settled columns, as a source that is added later may not."""
    for name, column in columns.items():
        for each in stats.classes.get(name, ()):
            try:
                column.checked(name, value_of(each, name))
            except UserError as error:
                raise UserError(f"{stats.firsts[first_of_a_class(name, each)]}: {error}") from None
        if isinstance(column, Class) and (where := stats.firsts.get(f"{FRACTIONS} {name}")):
            raise UserError(f"{where}: {name} has a fraction, so it is no class. Name its classes, or regress on it.")


def _names(name: str, column: Class, stats: DatasetStats) -> list[str] | None:
    """Return a column's classes in order, or None if it is a number."""
    if column.may_be_a_number and stats.firsts.keys() & {f"{FRACTIONS} {name}", f"{SCORES} {name}"}:
        return None
    seen = stats.classes.get(name, Counter())
    if len(seen) >= MOST_CLASSES:
        raise UserError(f"{TRAIN}: {name} has {MOST_CLASSES:,} values or more, which are too many to be classes.")
    if seen.keys() >= {"-1", "0", "1", "2"} and "-2" not in seen:  # as in SNLI
        raise UserError(
            f"{stats.firsts[first_of_a_class(name, '-1')]}: {name} is -1, which beside 0, 1 and 2 often means that "
            "it is missing. List the classes in objective.labels, and set data.bad_rows=skip if that is not one."
        )
    # Of spellings that differ in their letter case, the commonest names the class.
    rarest_first = sorted(seen, key=lambda each: (seen[each], each))
    names = {encode(value_of(each, name) or 0.0): each for each in rarest_first}
    return sorted(names.values(), key=_numbers_first) or None


def _numbers_first(name: str) -> tuple[float, str]:
    value = value_of(name, name)
    return (value, "") if isinstance(value, float) else (float("inf"), name.casefold())
