"""What users' programs name: the Python interface, the commands and the config's keys. interface.txt pins it."""

import dataclasses
import enum
import inspect
from pathlib import Path
from unittest.mock import Mock

import typer

import unbroken
from unbroken import objectives
from unbroken.cli.app import app
from unbroken.config.explain import keys_of
from unbroken.data.load.pack import Pack
from unbroken.models.scorer import Scores
from unbroken.objectives.base import Policy
from unbroken.objectives.causal import Causal

PINNED = Path(__file__).with_name("interface.txt")


def signature(function):
    """Without the annotations, which no caller depends on."""
    whole = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return str(whole.replace(parameters=parameters, return_annotation=whole.empty))


def members(owner):
    if issubclass(owner, enum.Enum):
        yield from owner.__members__
    if dataclasses.is_dataclass(owner):
        yield from (field.name for field in dataclasses.fields(owner))
    if hasattr(owner, "_fields"):  # whose order counts too
        yield "new" + signature(owner)
    yield from inspect.get_annotations(owner)
    for name in vars(owner):
        value = getattr(owner, name, None)
        if isinstance(value, property):
            yield name
        elif inspect.isfunction(value) or inspect.ismethod(value):
            yield name + signature(value)


def python_names():
    for module in (unbroken, objectives):
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            yield path + signature(value) if inspect.isfunction(value) else path
            if inspect.isclass(value) and value is not unbroken.Config:  # whose fields are the keys
                yield from (f"{path}.{member}" for member in members(value) if not member.startswith("_"))


def what_an_objective_is_handed():
    yield from (f"Objective.{name}" for name in vars(Causal(Mock())))
    yield "Pack.per_sequence" + signature(Pack.per_sequence)
    yield "Policy.__call__" + signature(Policy.__call__)
    yield from (f"Scores.{name}" for name in Scores._fields)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        options = [option for each in command.params for option in (*each.opts, *each.secondary_opts)]
        yield " ".join(["unbroken", name, *options])


def test_it_changes_only_on_purpose():
    present = {*python_names(), *what_an_objective_is_handed(), *commands()}
    present |= {f"key {key}" for key in keys_of(unbroken.Config)}
    pinned = set(PINNED.read_text().splitlines())
    assert pinned - present == set(), "a program that uses these breaks: give its upgrade step in CHANGELOG.md"
    assert present - pinned == set(), f"add these to {PINNED.name}"
