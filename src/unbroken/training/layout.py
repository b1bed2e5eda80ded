"""Refuses a layout that a model cannot take on any number of ranks."""

from unbroken.config.schema import EngineConfig
from unbroken.errors import UserError, some_of
from unbroken.models.expert_parallel import indivisible_reason
from unbroken.models.mixers import mixers
from unbroken.models.skeleton import expert_layers
from unbroken.models.start import StartingModel


def check_layout(config: EngineConfig, models: list[StartingModel], plain_path_reason: str | None) -> None:
    if config.context_parallel > 1 and (reason := why_no_context_parallel(models, plain_path_reason)):
        raise UserError(f"engine.context_parallel: this model's tokens cannot be divided, because {reason}.")
    divides_experts = config.name == "fsdp" and config.expert_parallel > 1
    if divides_experts and (reason := why_no_expert_parallel(models, config.expert_parallel)):
        raise UserError(f"engine.expert_parallel: {config.expert_parallel} ranks cannot divide the experts: {reason}.")


def why_no_context_parallel(models: list[StartingModel], plain_path_reason: str | None) -> str | None:
    if plain_path_reason:
        return f"it takes the plain path: {plain_path_reason}"
    for model in models:
        if kinds := sorted({type(mixer).__name__ for mixer in mixers(model.skeleton())}):
            return f"its {some_of(kinds)} layers need whole sequences"
    return None


def why_no_expert_parallel(models: list[StartingModel], ranks: int) -> str | None:
    skeletons = [model.skeleton() for model in models]
    if not expert_layers(skeletons[0]):
        return "the model has no stacked experts"
    return next(filter(None, (indivisible_reason(skeleton, ranks) for skeleton in skeletons)), None)
