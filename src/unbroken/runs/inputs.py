"""Fetches the model and prepares the data: the slow part of a first start."""

import logging
from dataclasses import dataclass

from unbroken.config import Config
from unbroken.config.data import EVAL, TRAIN
from unbroken.data import report
from unbroken.data.columns import check_mapping
from unbroken.data.corpus import Corpus, Holdout
from unbroken.data.dataset import MANIFEST, Dataset
from unbroken.data.prepare import PrepareOptions, Source, prepare
from unbroken.data.read.find import Pins, find_files
from unbroken.data.render import Rendering
from unbroken.errors import UserError
from unbroken.models.skeleton import position_limit
from unbroken.models.start import StartingModel
from unbroken.objectives import Job, Objective, objective_class
from unbroken.runs.chain import locate_model
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import Sources, locate_sources
from unbroken.storage import Location, writable_folder

log = logging.getLogger(__name__)

_ALONE = PrepareOptions()


class PartlyPrepared(Exception):
    """This task has done its share of the preparation, and others have not yet."""


@dataclass(frozen=True)
class Inputs:
    """Where everything lies, once it has been fetched and prepared. `data` has each source's folder, by config key."""

    sources: Sources
    data: dict[str, list[Location]]
    pins: Pins

    def corpora(self, config: Config) -> dict[str, Corpus]:
        """Open the data by config key: what to train on, and then each set to evaluate on."""
        if not (fraction := config.data.holdout):
            return {key: Corpus.at(folders) for key, folders in self.data.items()}
        return {key: Corpus.at(self.data[TRAIN], Holdout(fraction, config.seed, key == EVAL)) for key in (TRAIN, EVAL)}


def gather_inputs(
    config: Config, weights: bool, options: PrepareOptions = _ALONE, located: Sources | None = None
) -> Inputs:
    """Fetch the models and prepare the data. Cheap checks come first, so a misspelt name costs no download.

    `located` is for a caller that knows where the models are.
    """
    pins = RunDir.of(config.run_dir).pins()
    raw = _find_data(config, pins)
    conversations = any(source.holds_conversations() for source in raw[TRAIN])
    sources = located or locate_sources(config, locate_model, weights, conversations)
    start = sources.starting_model(config)
    objective = build_objective(config, start)
    longest_prompt = getattr(config.objective, "max_prompt_length", None)
    rendering = Rendering(objective.kind, config.data.max_length, longest_prompt, config.data.mask)
    for model in sources.models(config):
        _check_length(config, model)

    folders = {key: [prepare(source, start.tokenizer, rendering, options) for source in raw[key]] for key in raw}
    if not all(map(all, folders.values())):
        raise PartlyPrepared
    inputs = Inputs(sources, {key: list(filter(None, listed)) for key, listed in folders.items()}, pins)
    for key, corpus in inputs.corpora(config).items():
        for source, dataset in zip(raw.get(key, []), corpus.datasets, strict=False):
            _check_dataset(key, source, dataset, config, start)
        if not len(corpus):
            raise UserError("data.holdout: one example cannot be split. Set it to null.")
        objective.check(corpus, key)
    return inputs


def locate_models(config: Config, weights: bool) -> Inputs:
    """Find the models, and leave the data alone."""
    return Inputs(locate_sources(config, locate_model, weights, conversations=False), {}, {})


def follow_inputs(config: Config, leaders: Inputs, options: PrepareOptions) -> None:
    """Make the leader's inputs available on another node. If that sees the prepared data, it needs no raw data."""
    if all((folder / MANIFEST).exists() for folders in leaders.data.values() for folder in folders):
        locate_sources(config, locate_model, True, leaders.sources.conversations)
    else:
        gather_inputs(config, True, options)


def build_objective(config: Config, start: StartingModel) -> Objective:
    job = Job(
        config.objective, start.tokenizer, config.seed, config.data.max_length, config.data.attend_across_documents
    )
    return objective_class(config.objective.name)(job)


def labelled_datasets(config: Config, inputs: Inputs) -> list[tuple[str, Dataset]]:
    """Each source's dataset, under its config key and, if it shares that, its own name."""
    return [
        (f"{key}, {source}" if len(sources) > 1 else key, Dataset(folder))
        for key, sources in config.data.sources().items()
        for source, folder in zip(sources, inputs.data[key], strict=True)
    ]


def log_data(config: Config, inputs: Inputs, trains: bool = True) -> None:
    for label, dataset in labelled_datasets(config, inputs):
        if label.startswith(TRAIN) and not trains:
            continue
        log.info("%s: %s", label, report.summary(dataset))
        for warning in report.warnings(dataset.stats):
            log.warning("%s: %s", label, warning)


def _find_data(config: Config, pins: Pins) -> dict[str, list[Source]]:
    named = config.data.sources()
    for key, sources in named.items():
        for source in sources:
            check_mapping(source, key)
    files = {key: [find_files(source, key, pins) for source in sources] for key, sources in named.items()}
    cache = writable_folder(config.data.cache_url, "data.cache")
    kind = objective_class(config.objective.name).kind
    skips = config.data.bad_rows == "skip"
    return {
        key: [Source(*pair, cache, kind, skips) for pair in zip(named[key], files[key], strict=True)] for key in named
    }


def _check_length(config: Config, start: StartingModel) -> None:
    if (limit := position_limit(start.architecture.skeleton())) and config.data.max_length > limit:
        raise UserError(
            f"data.max_length: the model of {start.key} has only {limit} positions. Set it to {limit} or less."
        )


def _check_dataset(key: str, source: Source, dataset: Dataset, config: Config, start: StartingModel) -> None:
    stats = dataset.stats
    counts = dataset.stats.counts
    if not len(dataset):
        if counts["dropped_for_length"]:
            cause = f"no row has a target within data.max_length ({config.data.max_length} tokens). Raise it."
        elif counts["bad"]:
            cause = f"{counts['bad']:,} bad rows were skipped, of which the first is {stats.firsts['bad']}"
        elif counts["rows"] and counts["rows"] == counts["unselected"]:
            cause = "no row meets all the conditions of where."
        else:
            cause = f"none of its {counts['rows']} rows has a token to predict." if counts["rows"] else "it is empty."
        raise UserError(f"{key}: nothing to train on in {source.config}: {cause}")
    if stats.largest_id >= (size := start.architecture.config.get_text_config().vocab_size):
        raise UserError(f"{key} holds the token id {stats.largest_id}, but the model's vocabulary has only {size}.")
    if config.train.batch_tokens and key == TRAIN and not dataset.windows:
        raise UserError("train.batch_tokens is for plain text, and data.train holds rows. Use train.batch_size.")
