"""Fetches the model and prepares the data: the slow part of a first start, done once on each node."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unbroken.config import Config
from unbroken.data.dataset import MANIFEST, Dataset
from unbroken.data.prepare import holds_conversations, prepare
from unbroken.data.read import find_files
from unbroken.data.render import Rendering
from unbroken.errors import UserError, some_of
from unbroken.models.skeleton import position_limit
from unbroken.models.start import StartingModel
from unbroken.objectives import Job, Objective, objective_class
from unbroken.storage import Location, writable_folder
from unbroken.training.chain import locate_model
from unbroken.training.sources import Sources, locate_sources


@dataclass(frozen=True)
class Inputs:
    """Where everything lies, once it has been fetched and prepared. `data` is by config key."""

    sources: Sources
    data: dict[str, Location]


def gather_inputs(config: Config, weights: bool, interrupted: Callable[[], bool] = lambda: False) -> Inputs:
    """Cheap checks come first, so that a misspelt file name is not found after a download."""
    named = {"data.train": config.data.train, "data.eval": config.data.eval}
    files = {key: find_files(source, key) for key, source in named.items() if source}
    cache = writable_folder(config.data.cache_url, "data.cache")
    sources = locate_sources(config, locate_model, weights, holds_conversations(files["data.train"]))
    start = sources.starting_model(config)
    objective = build_objective(config, start)
    rendering = Rendering(objective.kind, config.data.max_length, getattr(config.objective, "max_prompt_length", None))
    for model in filter(None, (start, sources.named_reference(config))):
        _check_length(config, model)
    data = {}
    for key, paths in files.items():
        data[key] = prepare(paths, start.tokenizer, rendering, cache, interrupted)
        dataset = Dataset(data[key])
        _check_dataset(key, paths, dataset, config, start)
        objective.check(dataset, key)
    return Inputs(sources, data)


def follow_inputs(config: Config, leaders: Inputs, interrupted: Callable[[], bool]) -> None:
    """Make the leader's inputs available on another node. If that sees the prepared data, it needs no raw data."""
    if all((folder / MANIFEST).exists() for folder in leaders.data.values()):
        locate_sources(config, locate_model, True, leaders.sources.conversations)
    else:
        gather_inputs(config, weights=True, interrupted=interrupted)


def build_objective(config: Config, start: StartingModel) -> Objective:
    job = Job(
        config.objective, start.tokenizer, config.seed, config.data.max_length, config.data.attend_across_documents
    )
    return objective_class(config.objective.name)(job)


def _check_length(config: Config, start: StartingModel) -> None:
    if (limit := position_limit(start.architecture.skeleton())) and config.data.max_length > limit:
        raise UserError(
            f"data.max_length: the model of {start.key} has only {limit} positions. Set it to {limit} or less."
        )


def _check_dataset(key: str, paths: list[Path], dataset: Dataset, config: Config, start: StartingModel) -> None:
    counts = dataset.counts
    if not len(dataset):
        if counts["dropped_for_length"]:
            cause = f"no row has a target within data.max_length ({config.data.max_length} tokens). Raise it"
        else:
            cause = f"none of its {counts['rows']} rows has a token to predict" if counts["rows"] else "it is empty"
        raise UserError(f"{key}: nothing to train on in {some_of(map(str, paths))}: {cause}.")
    if dataset.largest_id >= (size := start.architecture.config.get_text_config().vocab_size):
        raise UserError(f"{key} holds the token id {dataset.largest_id}, but the model's vocabulary has only {size}.")
    if config.train.batch_tokens and key == "data.train" and not dataset.windows:
        raise UserError("train.batch_tokens is for plain text, and data.train holds rows. Use train.batch_size.")


def describe(key: str, dataset: Dataset) -> str:
    """One line on what a dataset holds and what was lost on the way."""
    counts = dataset.counts
    unit, origin = ("windows", "documents") if dataset.windows else ("examples", "rows")
    losses = {
        "truncated": counts["truncated"],
        "dropped with no target within data.max_length": counts["dropped_for_length"],
        "dropped with nothing to predict": counts["dropped_empty"],
    }
    return "; ".join(
        [
            f"{key}: {len(dataset):,} {unit} from {counts['rows']:,} {origin}, "
            f"{counts['tokens']:,} tokens, {counts['targets']:,} targets",
            *([f"{counts['desirable']:,} desirable"] if counts["desirable"] else []),
            *(f"{number:,} {what}" for what, number in losses.items() if number),
        ]
    )
