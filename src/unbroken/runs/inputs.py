"""Fetches the model and prepares the data: the slow part of a first start."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import EVAL, TRAIN, SourceConfig
from unbroken.data import report
from unbroken.data.columns import check_mapping
from unbroken.data.corpus import Corpus, Exclusions, Holdout
from unbroken.data.dataset import DamagedData, Dataset, shard_file
from unbroken.data.origins import Origins, RowRange
from unbroken.data.prepare import CHATS_VERSION, PrepareOptions, address, is_prepared, prepare, prepare_again
from unbroken.data.read.find import Pins
from unbroken.data.render import ChatRendering, Rendering
from unbroken.data.source import Source
from unbroken.errors import UserError, some_of
from unbroken.models.skeleton import position_limit
from unbroken.models.start import StartingModel
from unbroken.objectives import Job, Objective, objective_class
from unbroken.runs.base_files import BaseFiles
from unbroken.runs.chain import ModelFinder
from unbroken.runs.layout import check_layout, divides_model
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import CONVERSATIONS, Sources, locate_sources
from unbroken.storage import Location, writable_folder
from unbroken.tracking.console import warn

log = logging.getLogger(__name__)

_ALONE = PrepareOptions()


class PartlyPrepared(Exception):
    """This task has done its share of the preparation, and others have not yet."""


@dataclass(frozen=True)
class Inputs:
    """Where everything lies, once it has been fetched and prepared.

    Attributes:
        data: Each source's folder, by config key.
        saved_batch_size: The rows that `train.batch_tokens` stood for in the latest checkpoint, unless it has changed.
    """

    sources: Sources
    data: dict[str, list[Location]]
    pins: Pins
    rendering: int = CHATS_VERSION
    excluded: Exclusions = field(default_factory=dict)
    saved_batch_size: int | None = None

    def corpora(self, config: Config) -> dict[str, Corpus]:
        """Open the data by config key: what to train on, and then each set to evaluate on."""
        datasets = {
            key: [Dataset(folder, partial(self._repair, config, key, number)) for number, folder in enumerate(folders)]
            for key, folders in self.data.items()
        }
        if not (fraction := config.data.holdout):
            return {key: Corpus(each, None, self.excluded if key == TRAIN else None) for key, each in datasets.items()}
        return {
            TRAIN: Corpus(datasets[TRAIN], Holdout(fraction, config.seed, False), self.excluded),
            EVAL: Corpus(datasets[TRAIN], Holdout(fraction, config.seed, True)),
        }

    def origins(self, config: Config, key: str) -> list[Origins]:
        """Return what leads back to the raw rows, for each source of a config key."""
        decode = self.sources.starting_model(config).tokenizer.decode
        origins = []
        for number, dataset in enumerate(self.corpora(config)[key].datasets):
            source = self._raw(config, key, number)
            origins.append(Origins(source, dataset, partial(self._prepare_again, config, key, number, source), decode))
        return origins

    def with_exclusions(self, config: Config) -> "Inputs":
        """Find what `data.exclude` names."""
        excluded: Exclusions = {}
        origins = self.origins(config, TRAIN) if config.data.exclude else []
        for text in config.data.exclude:
            rows = RowRange.parse(text)
            files = [(number, file) for number, each in enumerate(origins) for file in each.files_named(rows)]
            if len({str(origins[number].source.files[file]) for number, file in files}) != 1:
                known = some_of(str(file) for each in origins for file in each.source.files)
                raise UserError(f"data.exclude: {rows.file} must name just one of the training files: {known}.")
            ranges = {number: list(origins[number].made_of(file, rows)) for number, file in files}
            if not any(ranges.values()):
                raise UserError(f"data.exclude: no example comes from {text}. `unbroken batch` names a step's rows.")
            for number, found in ranges.items():
                excluded.setdefault(number, []).extend(found)
        inputs = replace(self, excluded=excluded)
        if excluded:
            corpus = inputs.corpora(config)[TRAIN]
            if all(map(corpus.excludes, range(len(corpus)))):
                raise UserError("data.exclude: it leaves nothing to train on.")
        return inputs

    def _raw(self, config: Config, key: str, source_number: int) -> Source:
        cache = self.data[key][source_number].parent.parent
        return _find_source(config, key, config.data.sources()[key][source_number], dict(self.pins), cache)

    def _prepare_again(
        self, config: Config, key: str, source_number: int, source: Source, unit: int, number: int
    ) -> None:
        start = self.sources.starting_model(config)
        rendering = _rendering(config, start)
        if key == TRAIN and self.rendering < CHATS_VERSION and source.first_rows != "other":
            raise UserError("An earlier release chose its targets. Delete it, and start again.")
        if address(source, start.tokenizer, rendering) != self.data[key][source_number]:
            raise UserError("The raw data or the tokenizer has changed since it was first prepared.")
        prepare_again(source, start.tokenizer, rendering, unit, number)

    def _repair(self, config: Config, key: str, source_number: int, unit: int, number: int) -> None:
        """Prepare a damaged shard again, on the rank that has found it, while the others wait for that rank."""
        folder = self.data[key][source_number]
        warn(f"{key}: {shard_file(folder, unit, number, '*')} is missing or damaged, so it is being prepared again.")
        try:
            self._prepare_again(config, key, source_number, self._raw(config, key, source_number), unit, number)
        except UserError as error:  # the other ranks do not share it, so it must end this one as a crash does
            raise DamagedData(f"{key}: cannot prepare the damaged {folder} again. {error}") from error


def gather_inputs(
    config: Config,
    weights: bool,
    options: PrepareOptions = _ALONE,
    located: Sources | None = None,
    run_dir: RunDir | None = None,
    pins: Pins | None = None,
) -> Inputs:
    """Fetch the models and prepare the data. Cheap checks come first, so a misspelt name costs no download.

    Args:
        located: Where the models are, if the caller knows.
        run_dir: The run directory, if the caller holds its claim.
        pins: What to take from the Hub, if not what the run has recorded.
    """
    run_dir = run_dir or RunDir.of(config.run_dir)
    if pins is None:
        pins = run_dir.pins()
    raw = _find_data(config, pins)
    first_rows = {source.first_rows for source in raw[TRAIN]}
    has_chats = conversations = "chats" in first_rows
    checkpoint = run_dir.latest()
    if checkpoint and has_chats:
        # The first release did not see chats that follow other rows, and a run keeps its tokenizer.
        conversations = checkpoint.manifest.identity[CONVERSATIONS]
    finder = ModelFinder(config, run_dir, pins)

    def find_models(with_weights: bool) -> Sources:
        found = located or locate_sources(config, finder, finder.pins, with_weights, conversations)
        if checkpoint and not located:
            found = found.as_in(checkpoint.manifest)
        if "questions" in first_rows and found.starting_model(config).tokenizer.chat_template:
            found = replace(found, conversations=True)
        return found

    # A layout that is refused at the first start should cost no download of weights.
    defers_weights = weights and divides_model(config.engine) and not (located or checkpoint)
    sources = find_models(weights and not defers_weights)
    objective = build_objective(config, sources.starting_model(config))
    for model in sources.models(config):
        _check_length(config, model)
    check_layout(config, sources.models(config))
    if defers_weights:
        sources = find_models(with_weights=True)
    start = sources.starting_model(config)
    rendering = _rendering(config, start)

    earlier = _as_first_prepared(config, raw[TRAIN], start, rendering, checkpoint) if checkpoint and has_chats else None
    folders: dict[str, Sequence[Location | None]] = {}
    for key, listed in raw.items():
        if key == TRAIN and earlier:
            folders[key] = earlier
        else:
            folders[key] = [prepare(source, start.tokenizer, rendering, options) for source in listed]
    if not all(map(all, folders.values())):
        raise PartlyPrepared
    if late := [source for key in raw for source in _with_late_chats(raw[key], folders[key])]:
        for source in late:
            source.count_as_chats()
        return gather_inputs(config, weights, options, located, run_dir, pins)
    inputs = Inputs(sources, {key: list(filter(None, listed)) for key, listed in folders.items()}, pins)
    if earlier:
        inputs = replace(inputs, rendering=1)
    if checkpoint and checkpoint.manifest.config["train"].get("batch_tokens") == config.train.batch_tokens:
        inputs = replace(inputs, saved_batch_size=checkpoint.manifest.batch_size)
    for key, corpus in inputs.corpora(config).items():
        for source, dataset in zip(raw.get(key, []), corpus.datasets, strict=False):
            _check_dataset(key, source, dataset, config, start)
        if not len(corpus):
            raise UserError("data.holdout: one example cannot be split. Set it to null.")
        objective.check(corpus, key)
    return inputs.with_exclusions(config)


def with_batch_size(config: Config, inputs: Inputs) -> Config:
    """Settle how many rows `train.batch_tokens` stands for. A run keeps that for as long as the key stays."""
    if not (tokens := config.train.batch_tokens):
        return config
    if inputs.saved_batch_size:
        return config.with_rows_in_a_batch(inputs.saved_batch_size)
    corpus = inputs.corpora(config)[TRAIN]
    if not all(dataset.windows for dataset in corpus.datasets):
        return config.with_rows_in_a_batch(max(1, round(tokens / corpus.mean_length(config.data.weights))))
    if tokens % config.data.max_length:
        raise UserError(f"train.batch_tokens must be a multiple of data.max_length ({config.data.max_length}).")
    return config


def locate_models(config: Config, weights: bool) -> Inputs:
    """Find the models, and leave the data alone."""
    run_dir = RunDir.of(config.run_dir)
    pins = run_dir.pins()
    return Inputs(
        locate_sources(config, ModelFinder(config, run_dir, pins), pins, weights, conversations=False), {}, {}
    )


def follow_inputs(config: Config, leaders: Inputs, identity: dict[str, Any], options: PrepareOptions) -> None:
    """Make the leader's inputs available on another node. If that sees the prepared data, it needs no raw data."""
    run_dir = RunDir.of(config.run_dir)
    pins = dict(leaders.pins)
    kept = BaseFiles(run_dir).find(identity) if leaders.sources.kept else None
    finder = ModelFinder(config, run_dir, pins, follows=True)
    sources = locate_sources(config, finder, pins, True, leaders.sources.conversations, kept)
    if not all(is_prepared(folder) for folders in leaders.data.values() for folder in folders):
        gather_inputs(config, True, options, sources, pins=pins)


def build_objective(config: Config, start: StartingModel) -> Objective:
    job = Job(
        config.objective, start.tokenizer, config.seed, config.data.max_length, config.data.attend_across_documents
    )
    return objective_class(config.objective.name)(job)


def labelled_datasets(config: Config, inputs: Inputs) -> list[tuple[str, Dataset]]:
    """Each source's dataset, under its config key and, if it shares that, its own name."""
    corpora = inputs.corpora(config)
    return [
        (f"{key}, {source}" if len(sources) > 1 else key, dataset)
        for key, sources in config.data.sources().items()
        for source, dataset in zip(sources, corpora[key].datasets, strict=True)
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
    cache = writable_folder(config.data.cache_url, "data.cache")
    return {key: [_find_source(config, key, source, pins, cache) for source in named[key]] for key in named}


def _find_source(config: Config, key: str, source: SourceConfig, pins: Pins, cache: Location) -> Source:
    kind = objective_class(config.objective.name).kind
    return Source.find(source, key, pins, cache, kind, config.data.bad_rows == "skip")


def _with_late_chats(sources: list[Source], folders: Sequence[Location | None]) -> list[Source]:
    """Return the sources that hold chats but begin with other rows, and so were prepared without regard to chats."""
    unsure = [(s, f) for s, f in zip(sources, folders, strict=True) if f and s.files and s.first_rows != "chats"]
    return [source for source, folder in unsure if Dataset(folder).stats.has_chats]


def _as_first_prepared(
    config: Config, sources: list[Source], start: StartingModel, rendering: Rendering, checkpoint: Checkpoint
) -> list[Location] | None:
    """Return the folders that a run began on, if the first release prepared its chats and the cache still has them."""
    if checkpoint.manifest.rendering >= CHATS_VERSION:
        return None
    folders = [address(source, start.tokenizer, rendering, version=1) for source in sources]
    if not all(map(is_prepared, folders)):
        return None
    log.warning(
        "%s: going on with the targets that an earlier release chose, which were wrong under some chat templates "
        "and may not teach the model to stop. For right ones, start a new run from these weights: "
        "run_dir=NEW model.path=%s",
        TRAIN,
        checkpoint.folder,
    )
    return folders


def _rendering(config: Config, start: StartingModel) -> Rendering:
    kind = objective_class(config.objective.name).kind
    longest_prompt = getattr(config.objective, "max_prompt_length", None)
    chats = ChatRendering(
        config.data.split_turns, config.data.chat_template_kwargs, start.saved_stops, start.final_token
    )
    return Rendering(kind, config.data.max_length, longest_prompt, config.data.mask, chats)


def _check_length(config: Config, start: StartingModel) -> None:
    if (limit := position_limit(start.architecture.skeleton())) and config.data.max_length > limit:
        raise UserError(
            f"data.max_length: the model of {start.key} has only {limit} positions. Set it to {limit} or less."
        )


def _check_dataset(key: str, source: Source, dataset: Dataset, config: Config, start: StartingModel) -> None:
    stats = dataset.stats
    counts = stats.counts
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
    for media in ("images", "video", "audio") if start.architecture.is_wrapped else ():
        if rows := stats.notes[f"lose their {media}"]:
            raise UserError(
                f"{key}: {rows:,} rows hold {media}, the first at {stats.firsts[f'lose their {media}']}. Only this "
                f"model's text trains, so it would learn to answer without the {media}. Leave those rows out."
            )
    if stats.largest_id >= (size := start.architecture.config.get_text_config().vocab_size):
        raise UserError(f"{key} holds the token id {stats.largest_id}, but the model's vocabulary has only {size}.")
