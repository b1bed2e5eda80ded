"""The settings that a run had at each of its steps.

A config's own keys are the latest. Each entry of its `history` has the values that differed from the next entry's, up
to some step. A run writes an entry whenever it resumes with other settings, and follows those that lie ahead of it.
"""

from typing import Any

from pydantic import BaseModel

from unbroken.config import Config
from unbroken.config.data import EVAL, TRAIN
from unbroken.config.documents import flatten
from unbroken.config.explain import sections_in
from unbroken.config.load import config_from
from unbroken.config.schema import Earlier
from unbroken.config.section import OnResume, declared
from unbroken.errors import UserError

# Finds what a config key's field declares about a change on resume.


def on_resume(key: str, deterministic: bool = False) -> OnResume:
    """Return the policy that a dotted key's field declares. Keys with no field, as peft's, are refused."""
    sections: list[type[BaseModel]] = [Config]
    for name in key.split("."):
        fields = [section.model_fields[name] for section in sections if name in section.model_fields]
        if not fields:
            return OnResume.REFUSED
        policy = declared(fields[0])
        if policy is OnResume.FOR_BITS:
            return OnResume.RECORDED if deterministic else OnResume.FREE
        if policy:
            return policy
        sections = list(sections_in(fields[0].annotation))
    # A whole section is null, as model.lora can be. It goes with its first key.
    return on_resume(f"{key}.{next(iter(sections[0].model_fields))}")


# The config at each step.


def after(config: Config, step: int) -> Config:
    """Return the config of the steps that follow `step`, with only the history that leads up to it."""
    if not config.history:
        return config
    for key in (key for entry in config.history for key in entry.settings):
        if key != TRAIN and on_resume(key, deterministic=True) is not OnResume.RECORDED:
            raise UserError(f"history: {key} is not a key that can change during a run.")
    settings = config.model_dump(mode="json")
    for entry in reversed(config.history):
        for key, value in entry.settings.items() if entry.until_step > step else ():
            section, _, name = key.partition(".")
            settings[section][name] = value
    settings["history"] = [entry for entry in settings["history"] if entry["until_step"] <= step]
    return config_from(settings, (), "history")


def next_change(config: Config, step: int) -> int | None:
    """Return the step after which the config's history changes the settings next."""
    return next((entry.until_step for entry in config.history if entry.until_step > step), None)


def continuing(config: Config, saved: Config, step: int) -> Config:
    """Return a config with the history of a run that goes on with it from `step`, where it had `saved`."""
    history = list(saved.history)
    if step and (settings := _differences(saved, config)):
        history.append(Earlier(until_step=step, settings=settings))
    return config.model_copy(update={"history": history})


def with_future(now: Config, whole: Config, step: int) -> Config:
    """Return the config that describes all of a run: its past from `now`, and what follows `step` from `whole`."""
    if not (ahead := [entry for entry in whole.history if entry.until_step > step]):
        return now
    return whole.model_copy(update={"model": now.model, "history": [*now.history, *ahead]})


def _differences(old: Config, new: Config) -> dict[str, Any]:
    """Return the old value of each recorded key that has changed, and the old sources if they have."""
    before = dict(flatten(old.public()))
    now = dict(flatten(new.public()))
    deterministic = True in (old.train.deterministic, new.train.deterministic)
    changed = (key for key in before if not key.startswith((TRAIN, EVAL)) and before[key] != now.get(key))
    settings = {key: before[key] for key in changed if on_resume(key, deterministic) is OnResume.RECORDED}
    if (evaluated := old.public()["data"]["eval"]) != new.public()["data"]["eval"]:
        settings[EVAL] = evaluated
    old_sources = old.data.sources()[TRAIN]
    new_sources = new.data.sources()[TRAIN]
    if [source.weight for source in old_sources] != [source.weight for source in new_sources]:
        # They are the first of the new ones, whose paths may be newer.
        pairs = zip(old_sources, new_sources, strict=False)
        reweighted = (kept.model_copy(update={"weight": source.weight}) for source, kept in pairs)
        settings[TRAIN] = [source.model_dump(mode="json", exclude_defaults=True) for source in reweighted]
    return settings
