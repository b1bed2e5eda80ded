"""Finds what a config key's field declares about a change on resume."""

from pydantic import BaseModel

from unbroken.config import Config
from unbroken.config.explain import sections_in
from unbroken.config.section import OnResume, declared


def on_resume(key: str) -> OnResume:
    """Return the policy that a dotted key's field declares. Keys with no field, as peft's, are refused."""
    sections: list[type[BaseModel]] = [Config]
    for name in key.split("."):
        fields = [section.model_fields[name] for section in sections if name in section.model_fields]
        if not fields:
            return OnResume.REFUSED
        if policy := declared(fields[0]):
            return policy
        sections = list(sections_in(fields[0].annotation))
    # A whole section is null, as model.lora can be. It goes with its first key.
    return on_resume(f"{key}.{next(iter(sections[0].model_fields))}")
