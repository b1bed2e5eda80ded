"""What `unbroken eval` does: score a run, a checkpoint or any model, with the code that evaluates during training."""

from functools import partial
from typing import Any

from unbroken.config import Config
from unbroken.config.data import Reading
from unbroken.config.load import config_from
from unbroken.distributed import World
from unbroken.engines import Setup
from unbroken.errors import UserError
from unbroken.models.files import adapters_base
from unbroken.storage import Location
from unbroken.tracking.console import warn
from unbroken.training.device import kernel_settings, precision
from unbroken.training.feeds import Feeds
from unbroken.training.kernels import choose_kernels
from unbroken.training.placement import Placement
from unbroken.training.planning.auto import preferred_tokens
from unbroken.training.planning.footprint import Size
from unbroken.training.reference import Reference, no_reference, score_sequences
from unbroken.training.shipping.export import TrainedWeights
from unbroken.training.startup.chain import checkpoint_at, rebuild
from unbroken.training.startup.inputs import build_objective, gather_inputs, log_data
from unbroken.training.startup.preflight import plain_path_reason
from unbroken.training.step import Evaluator


def assess(target: str, data: str | None, overrides: list[str], world: World) -> dict[str, float]:
    checkpoint = checkpoint_at(Location.of(target), "MODEL")
    settings = checkpoint.manifest.config if checkpoint else _settings_for(target, data)
    config = _for_evaluation(settings, data, overrides, target)
    if checkpoint and (fixed := [o for o in overrides if o.startswith("model.") and "trust_remote_code" not in o]):
        raise UserError(f"{fixed[0]}: a run's model is what it is. Export it, and score the export.")
    # A run's own starting model is what its frozen weights, and its reference, come from.
    sources = rebuild(checkpoint, config.model.trust_remote_code, "MODEL", reference=True)[1] if checkpoint else None
    try:
        inputs = world.lead(lambda: gather_inputs(config, weights=True, located=sources))
    except UserError as error:
        inherited = [f"data.{key}=null" for key in Reading.model_fields if checkpoint and getattr(config.data, key)]
        hint = f" The run's own ways of reading apply, unless you add {' '.join(inherited)}." if inherited else ""
        raise UserError(f"{error}{hint}") from error
    log_data(config, inputs, trains=False)
    start, named = inputs.sources.starting_model(config), inputs.sources.named_reference(config)
    start.check()
    objective, fast = build_objective(config, start), not plain_path_reason(config, [start, *filter(None, [named])])
    if objective.uses_reference and not (checkpoint or named):
        raise UserError("objective.reference: name the model to compare with, or this one is compared with itself.")

    setup = Setup(config.engine, config.optimizer, precision(config.train, world.device), config.batch_size, world)
    tokens = preferred_tokens(config.train, Size.of(start.skeleton()), fast, world.device.type)
    model = start.architecture.config.get_text_config()
    feeds = Feeds(config, inputs.corpora(config), objective, model, fast, tokens, world)
    with kernel_settings(config.train):
        # One pass over the data seldom repays a compilation.
        kernels = choose_kernels(config, [start, *filter(None, [named])], setup, fast, compiled=False, report=warn)
        placement = Placement(setup, fast, kernels)
        policy = placement.frozen(start, TrainedWeights(checkpoint, start.weights()) if checkpoint else None)
        reference: Reference = no_reference
        if objective.uses_reference:
            reference = partial(score_sequences, placement.frozen(named or start))
        evaluator = Evaluator(policy, objective, reference, world, lambda: None, lambda *_: None)
        return evaluator.evaluate(feeds.evaluations(), config.batch_size, lambda: False) or {}


def _settings_for(target: str, data: str | None) -> dict[str, Any]:
    base = adapters_base(target)
    model = {"path": base[0], "revision": base[1], "adapter": target} if base else {"path": target}
    return {"run_dir": "memory://evaluation", "model": model, "data": {"train": data or "unused"}}


def _for_evaluation(settings: dict[str, Any], data: str | None, overrides: list[str], where: str) -> Config:
    """The data that it was trained on is not needed, unless some of that was held out."""
    settings = settings | {"model": settings["model"] | {"trust_remote_code": False}}
    if data or any(override.startswith("data.eval") for override in overrides):
        settings["data"] = settings["data"] | {"eval": data, "holdout": None}
    config = config_from(settings, overrides, where)
    if not config.data.evaluates:
        raise UserError("There is nothing to score on. Add --data FILE.")
    if config.data.holdout:
        return config
    first = list(config.data.sources().values())[1]
    train = config.train.model_copy(update={"batch_size": config.batch_size, "batch_tokens": None})
    return config.model_copy(update={"data": config.data.model_copy(update={"train": first}), "train": train})
