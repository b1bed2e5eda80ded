"""What `unbroken eval` does: score a run, a checkpoint or any model, with the code that evaluates during training."""

from functools import partial
from typing import Any

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import Reading
from unbroken.config.load import config_from, parse_override
from unbroken.data.prepare.write import PrepareOptions
from unbroken.distributed import World
from unbroken.errors import UserError
from unbroken.models.build.files import adapters_base, head_of, locate
from unbroken.models.nf4.formats import was_trained_over_nf4
from unbroken.objectives import objective_class
from unbroken.runs.chain import ModelFinder, checkpoint_at, rebuild, refuse_stored_code
from unbroken.runs.inputs import Inputs, follow_data
from unbroken.runs.progress import Progress
from unbroken.runs.recovery import StartingPoint
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import locate_sources
from unbroken.storage import Location
from unbroken.training.announce import log_data
from unbroken.training.hardware import torch_settings
from unbroken.training.monitor import Monitor
from unbroken.training.run import build, from_rank_zero, resolve
from unbroken.training.step import Evaluator


def evaluate_model(target: str, data: str | None, overrides: list[str], world: World) -> dict[str, float]:
    checkpoint = checkpoint_at(Location.of(target), "MODEL")
    settings = checkpoint.manifest.config if checkpoint else _settings_for(target, data)
    config = _for_evaluation(settings, data, overrides, target)
    for override in overrides:
        changes_model = override.startswith(("model.", "model=")) and not override.startswith("model.trust_remote_code")
        if checkpoint and changes_model:
            raise UserError(f"{override}: a run's model is what it is. Export it, and score the export.")
    # A run's own starting model is what its frozen weights, and its reference, come from.
    sources = None
    if checkpoint:
        if not config.model.trust_remote_code:
            refuse_stored_code(config, "add model.trust_remote_code=true", dict(map(parse_override, overrides)))
        rebuilt, sources = rebuild(checkpoint, config.model.trust_remote_code, "MODEL", scored_under=config)
        config = config.model_copy(update={"model": rebuilt.model})
    try:
        spec = from_rank_zero(
            world,
            config,
            partial(resolve, config, PrepareOptions(), True, sources, checkpoint=checkpoint, trains=False),
        )
    except UserError as error:
        inherited = [f"data.{key}=null" for key in Reading.model_fields if checkpoint and getattr(config.data, key)]
        hint = f" The run's own ways of reading apply, unless you add {' '.join(inherited)}." if inherited else ""
        raise UserError(f"{error}{hint}") from error
    config = spec.config
    world.on_each_node(partial(_follow, config, spec.inputs, checkpoint))
    log_data(config, spec.inputs, trains=False)
    if objective_class(config.objective.name).uses_reference and not (checkpoint or spec.inputs.sources.reference):
        raise UserError("objective.reference: name the model to compare with, or this one is compared with itself.")

    point = StartingPoint(checkpoint.folder if checkpoint else None, Progress(), [])
    with torch_settings(), build(spec, world, point, Monitor(world), trains=False) as run:
        evaluator = Evaluator(run.model, run.objective, run.reference, world)
        return evaluator.evaluate(run.eval_batches, config.batch_size, lambda: False) or {}


def _follow(config: Config, on_rank_zero: Inputs, checkpoint: Checkpoint | None) -> None:
    """Fetch the models and prepare the data on another node, as rank 0 has on its own."""
    if checkpoint:
        rebuild(checkpoint, config.model.trust_remote_code, "MODEL", scored_under=config)
    else:
        finder = ModelFinder(config, RunDir.of(config.run_dir), dict(on_rank_zero.pins), follows=True)
        locate_sources(config, finder, finder.pins, weights=True, conversations=False)
    follow_data(config, on_rank_zero, on_rank_zero.sources, PrepareOptions(), checkpoint, trains=False)


def _settings_for(target: str, data: str | None) -> dict[str, Any]:
    base = adapters_base(target)
    model: dict[str, Any] = {"path": target}
    if base:
        quantize = "nf4" if was_trained_over_nf4(locate(target, "MODEL").folder) else None
        model = {"path": base[0], "revision": base[1], "adapter": target, "quantize": quantize}
    settings = {"run_dir": "memory://evaluation", "model": model, "data": {"train": data or "unused"}}
    if head := head_of(locate(base[0] if base else target, "MODEL", base[1] if base else None).folder):
        settings["objective"] = {"name": "classify" if len(head.labels) > 1 or head.problem_type else "reward"}
    return settings


def _for_evaluation(settings: dict[str, Any], data: str | None, overrides: list[str], where: str) -> Config:
    """Return the config to evaluate with. It needs no training data, unless some of that was held out."""
    settings = settings | {"model": settings["model"] | {"trust_remote_code": False}}
    if data or any(override.startswith("data.eval") for override in overrides):
        settings["data"] = settings["data"] | {"eval": data, "holdout": None}
    settings["data"] = settings["data"] | {"exclude": []}
    settings["eval"] = settings.get("eval", {}) | {"patience": None}
    settings |= {"export": {}, "history": []}
    config = config_from(settings, overrides, where)
    fixed: dict[str, Any] = {"train.compile": False}  # one pass seldom repays a compilation, or stored scores
    if hasattr(config.objective, "reference_mode"):
        fixed["objective.reference_mode"] = "copy"
    config = config_from(config.model_dump(mode="json"), fixed, where)
    if not config.data.evaluates:
        raise UserError("There is nothing to score on. Add --data FILE.")
    if config.data.holdout:
        return config
    first = list(config.data.sources().values())[1]
    train = config.train.model_copy(update={"batch_size": config.batch_size, "batch_tokens": None})
    return config.model_copy(update={"data": config.data.model_copy(update={"train": first}), "train": train})
