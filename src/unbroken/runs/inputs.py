"""Fetches the model and prepares the data: the slow part of a first start."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unbroken.checkpoint.format import RunState
from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import EVAL, TRAIN, SourceConfig
from unbroken.data.chat import EXTENDED, ChatRendering
from unbroken.data.example import RENDERING
from unbroken.data.fingerprint import fingerprint
from unbroken.data.load.corpus import Corpus, Exclusions, Holdout, Separation
from unbroken.data.load.dataset import DamagedData, Dataset, shard_file
from unbroken.data.prepare.origins import Origins, RowRange
from unbroken.data.prepare.render import Rendering
from unbroken.data.prepare.source import Source
from unbroken.data.prepare.write import CHATS_VERSION, PrepareOptions, address, is_prepared, prepare, prepare_again
from unbroken.data.read.files import Pins
from unbroken.data.rows.columns import check_mapping
from unbroken.data.stats import DatasetStats
from unbroken.data.values import Columns
from unbroken.errors import UserError, some_of
from unbroken.models.build.start import StartingModel
from unbroken.objectives import Job, Objective, objective_class
from unbroken.runs.base_files import BaseFiles
from unbroken.runs.chain import ModelFinder
from unbroken.runs.classes import asked_columns, check_classes, columns_to_prepare, settled_columns, with_classes
from unbroken.runs.data_settings import (
    as_begun,
    as_saved,
    automatic_limit,
    check_length,
    separation_of,
    settled_lengths,
    window_of,
    with_data,
)
from unbroken.runs.run_dir import RunDir
from unbroken.runs.sources import CONVERSATIONS, Sources, check_layout, divides_model, locate_sources, with_a_first_head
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
        renderings: How each was prepared.
        rendering: The version that a checkpoint records for the training data.
        automatic_limit: Where rows are cut under `data.max_length: auto`; None if the user gave a number.
        data_settings: The values of the keys of `data` that may be `auto`.
        separation: What keeps evaluation apart from training. Earlier renderings have none.
        excluded_rows: For each entry of `data.exclude`, a fingerprint of what it names.
        saved_batch_size: The rows that `train.batch_tokens` stood for in the latest checkpoint, unless it has changed.
    """

    sources: Sources
    data: dict[str, list[Location]]
    pins: Pins
    renderings: dict[str, list[Rendering]] = field(default_factory=dict)
    rendering: int = RENDERING
    automatic_limit: int | None = None
    data_settings: dict[str, Any] = field(default_factory=dict)
    separation: Separation | None = None
    excluded: Exclusions = field(default_factory=dict)
    excluded_rows: dict[str, str] = field(default_factory=dict)
    saved_batch_size: int | None = None

    def settled(self, config: Config) -> Config:
        """Return the config with the values that the data has given to its `auto` keys."""
        return with_data(config, self.data_settings)

    def whole_datasets(self, config: Config) -> dict[str, list[Dataset]]:
        columns = settled_columns(config, self.sources)
        return {
            key: [
                Dataset(folder, partial(self._repair, config, key, number), columns)
                for number, folder in enumerate(folders)
            ]
            for key, folders in self.data.items()
        }

    def corpora(self, config: Config) -> dict[str, Corpus]:
        """Open the data by config key: what to train on, and then each set to evaluate on."""
        datasets = self.whole_datasets(config)
        training = datasets.pop(TRAIN)
        holdout = None
        if config.data.holdout:
            datasets = {EVAL: training}
        if self.separation:
            taken = iter(self.separation.evaluated)
            datasets = {key: [dataset.only(next(taken)) for dataset in each] for key, each in datasets.items()}
            training = [dataset.without(gone) for dataset, gone in zip(training, self.separation.left_out, strict=True)]
        elif config.data.holdout:
            holdout = Holdout(config.data.holdout, config.seed, held=False)
        evaluation = {key: Corpus(each, holdout and replace(holdout, held=True)) for key, each in datasets.items()}
        return {TRAIN: Corpus(training, holdout, self.excluded), **evaluation}

    def left_out(self, config: Config) -> list[list[list[int]]]:
        """Return what a checkpoint must record of the separation. A holdout follows from the config."""
        return as_saved(self.separation) if self.separation and not config.data.holdout else []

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
        named = {}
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
            named[text] = fingerprint(ranges)[:8]
        inputs = replace(self, excluded=excluded, excluded_rows=named)
        if excluded:
            corpus = inputs.corpora(config)[TRAIN]
            if all(map(corpus.excludes, range(len(corpus)))):
                raise UserError("data.exclude: it leaves nothing to train on.")
        return inputs

    def _raw(self, config: Config, key: str, source_number: int) -> Source:
        cache = self.data[key][source_number].parent.parent
        rendering = self.renderings[key][source_number]
        named = config.data.sources()[key][source_number]
        return _with_columns(
            _find_source(config, key, named, dict(self.pins), cache, rendering.version), rendering.columns
        )

    def _prepare_again(
        self, config: Config, key: str, source_number: int, source: Source, unit: int, number: int
    ) -> None:
        start = self.sources.starting_model(config)
        rendering = self.renderings[key][source_number]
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
    checkpoint: Checkpoint | None = None,
    trains: bool = True,
) -> Inputs:
    """Fetch the models and prepare the data. Cheap checks come first, so a misspelt name costs no download.

    Args:
        located: Where the models are, if the caller knows.
        run_dir: The run directory, if the caller holds its lease.
        pins: What to take from the Hub, if not what the run has recorded.
        checkpoint: Whose choices to keep, if not those of the run's latest.
        trains: Whether `data.train` is what the run trains on, and not just a stand-in.
    """
    run_dir = run_dir or RunDir.of(config.run_dir)
    if pins is None:
        pins = run_dir.pins()
    checkpoint = checkpoint or run_dir.latest()
    state = checkpoint.manifest if checkpoint else None
    config = as_begun(config, state)
    version = max(CHATS_VERSION, state.rendering) if state else RENDERING
    raw = _find_data(config, pins, version)
    sources = _find_models(config, raw[TRAIN], weights, located, ModelFinder(config, run_dir, pins), state)
    start = sources.starting_model(config)

    limit = automatic_limit(config, state, sources.models(config))
    window = window_of(config, state, limit)
    renderings: dict[str, list[Rendering]] = {}
    folders: dict[str, Sequence[Location | None]] = {}
    earlier = None
    # The training data comes first, since it settles the classes that the other sets may have.
    columns = columns_to_prepare(config, start)
    if state and not (trains or config.data.holdout):
        columns = settled_columns(config, sources)
    for key in raw:
        raw[key] = [_with_columns(source, columns) for source in raw[key]]
        renderings[key] = [_rendering(config, start, source, window, limit) for source in raw[key]]
        if key == TRAIN and checkpoint:
            earlier = _as_first_prepared(raw[TRAIN], start, renderings[TRAIN], checkpoint)
        if key == TRAIN and earlier:
            folders[key] = earlier
        else:
            each = zip(raw[key], renderings[key], strict=True)
            folders[key] = [prepare(source, start.tokenizer, rendering, options) for source, rendering in each]
        if key == TRAIN and columns:
            stats = _stats_of(folders[TRAIN])
            sources = sources if state else with_classes(config, sources, columns, stats)
            columns = settled_columns(config, sources)
            check_classes(columns, stats)
    if not all(map(all, folders.values())):
        raise PartlyPrepared
    start = sources.starting_model(config)
    data = {key: list(filter(None, listed)) for key, listed in folders.items()}
    inputs = Inputs(sources, data, pins, renderings, 1 if earlier else version, limit)
    datasets = inputs.whole_datasets(config)
    corrected = [_corrects_first_rows(*pair) for key in raw for pair in zip(raw[key], datasets[key], strict=True)]
    if any(corrected):
        return gather_inputs(config, weights, options, located, run_dir, pins, checkpoint, trains)

    settings = settled_lengths(config, window, limit, [dataset for listed in datasets.values() for dataset in listed])
    inputs = replace(inputs, data_settings=settings | {"split_turns": config.data.split_turns})
    config = inputs.settled(config)
    for key, listed in raw.items():
        for source, dataset, rendering in zip(listed, datasets[key], renderings[key], strict=True):
            _check_dataset(key, source, dataset, rendering, start)
    if version >= 4 and (trains or config.data.holdout):
        inputs = replace(inputs, separation=separation_of(config, datasets, state))
    if version >= 4 and (trains or not state):  # a run keeps its tokens, whatever it is scored on
        inputs = replace(inputs, sources=_with_the_datas_template(sources, datasets[TRAIN]))
    if state and state.config["train"].get("batch_tokens") == config.train.batch_tokens:
        inputs = replace(inputs, saved_batch_size=state.batch_size)
    objective = build_objective(config, start)
    for key, corpus in inputs.corpora(config).items():
        _check_what_is_left(key, corpus, config)
        objective.check(corpus, key)
    inputs = inputs.with_exclusions(config)
    for text, named in inputs.excluded_rows.items():
        if state and state.excluded_rows.get(text, named) != named:
            raise UserError(
                f"data.exclude: {text} now names other rows than it did, because the files have been divided "
                "otherwise. Name the same rows as they lie now."
            )
    return inputs


def _with_columns(source: Source, columns: Columns) -> Source:
    return source if source.columns == columns else replace(source, columns=columns)


def _stats_of(folders: Sequence[Location | None]) -> DatasetStats:
    stats = DatasetStats()
    for folder in folders:
        if folder is None:
            raise PartlyPrepared
        stats.add(Dataset(folder).stats, {})
    return stats


def _find_models(
    config: Config,
    training: list[Source],
    weights: bool,
    located: Sources | None,
    finder: ModelFinder,
    state: RunState | None,
) -> Sources:
    """Find the models, with a chat template if the data needs one, and check them before any weights are fetched."""
    first_rows = {source.first_rows for source in training}
    conversations = "chats" in first_rows
    if state and conversations:
        # The first release did not see chats that follow other rows, and a run keeps its tokenizer.
        conversations = state.identity[CONVERSATIONS]

    def find(with_weights: bool) -> Sources:
        found = located or locate_sources(config, finder, finder.pins, with_weights, conversations)
        if state and not located:
            found = found.as_in(state)
        if "questions" in first_rows and found.starting_model(config).tokenizer.chat_template:
            found = replace(found, conversations=True)
        return with_a_first_head(config, found)

    # A layout that is refused at the first start should cost no download of weights.
    defers_weights = weights and divides_model(config.engine) and not (located or state)
    sources = find(weights and not defers_weights)
    if not state:  # a run that has begun goes on as it began
        sources.starting_model(config).check_tokenizer()
    _check_objective(config, sources)
    build_objective(config, sources.starting_model(config))
    for model in sources.models(config):
        check_length(config, model)
    check_layout(config, sources.models(config))
    return find(with_weights=True) if defers_weights else sources


def _check_objective(config: Config, sources: Sources) -> None:
    name = config.objective.name
    if objective_class(name).uses_teacher:
        if not getattr(config.objective, "teacher", None):
            raise UserError(f"objective.teacher: {name} needs one. Name anything that model.path takes.")
        if teacher := sources.named_reference(config):
            teacher.check_can_teach()
    if sources.head and (config.eval.prompts or config.tracking.inspect_every_steps):
        key = "eval.prompts" if config.eval.prompts else "tracking.inspect_every_steps"
        raise UserError(f"{key}: it shows predicted tokens, and a model that is trained by {name} predicts none.")


def with_batch_size(config: Config, inputs: Inputs) -> Config:
    """Settle how many rows `train.batch_tokens` stands for. A run keeps that for as long as the key stays."""
    if not (tokens := config.train.batch_tokens):
        return config
    if inputs.saved_batch_size:
        return config.with_rows_in_a_batch(inputs.saved_batch_size)
    corpus = inputs.corpora(config)[TRAIN]
    if not all(dataset.windows for dataset in corpus.datasets):
        return config.with_rows_in_a_batch(max(1, round(tokens / corpus.mean_length(config.data.weights))))
    if tokens % config.data.window_length:
        raise UserError(f"train.batch_tokens must be a multiple of data.max_length ({config.data.window_length}).")
    return config


def locate_models(config: Config, weights: bool) -> Inputs:
    """Find the models, and leave the data alone."""
    run_dir = RunDir.of(config.run_dir)
    pins = run_dir.pins()
    sources = locate_sources(config, ModelFinder(config, run_dir, pins), pins, weights, conversations=False)
    return Inputs(with_a_first_head(config, sources), {}, {})


def follow_inputs(config: Config, on_rank_zero: Inputs, identity: dict[str, Any], options: PrepareOptions) -> None:
    """Make rank 0's inputs available on another node. If that sees the prepared data, it needs no raw data."""
    run_dir = RunDir.of(config.run_dir)
    pins = dict(on_rank_zero.pins)
    kept = BaseFiles(run_dir).find(identity) if on_rank_zero.sources.kept else None
    finder = ModelFinder(config, run_dir, pins, follows=True)
    sources = locate_sources(config, finder, pins, True, on_rank_zero.sources.conversations, kept)
    follow_data(config, on_rank_zero, sources, options)


def follow_data(
    config: Config,
    on_rank_zero: Inputs,
    sources: Sources,
    options: PrepareOptions,
    checkpoint: Checkpoint | None = None,
    trains: bool = True,
) -> None:
    if all(is_prepared(folder) for folders in on_rank_zero.data.values() for folder in folders):
        return
    if on_rank_zero.automatic_limit:  # or it would prepare for the length that rank 0 has since settled on
        config = with_data(config, {"max_length": "auto"})
    gather_inputs(config, True, options, sources, pins=dict(on_rank_zero.pins), checkpoint=checkpoint, trains=trains)


def build_objective(config: Config, start: StartingModel) -> Objective:
    data = config.data
    job = Job(config.objective, start.tokenizer, config.seed, data.length, data.attend_across_documents, start.pooling)
    return objective_class(config.objective.name)(job)


def _find_data(config: Config, pins: Pins, version: int) -> dict[str, list[Source]]:
    named = config.data.sources()
    asked = [*asked_columns(config), *["text_pair"] * (objective_class(config.objective.name).kind == "texts")]
    for key, sources in named.items():
        for source in sources:
            check_mapping(source, key, asked)
    cache = writable_folder(config.data.cache_url, "data.cache")
    return {key: [_find_source(config, key, source, pins, cache, version) for source in named[key]] for key in named}


def _find_source(config: Config, key: str, source: SourceConfig, pins: Pins, cache: Location, version: int) -> Source:
    kind = objective_class(config.objective.name).kind
    return Source.find(source, key, pins, cache, kind, config.data.bad_rows == "skip", version, asked_columns(config))


def _corrects_first_rows(source: Source, dataset: Dataset) -> bool:
    """Return whether a source was prepared without regard to the chats or the text that its later rows hold."""
    if source.files and dataset.stats.has_chats and source.first_rows != "chats":
        source.count_as("chats")
    elif source.files and dataset.windows and source.first_rows != "text" and source.version >= 4:
        source.count_as("text")
    else:
        return False
    return True


def _as_first_prepared(
    sources: list[Source], start: StartingModel, renderings: list[Rendering], checkpoint: Checkpoint
) -> list[Location] | None:
    """Return the folders that a run began on, if the first release prepared its chats and the cache still has them."""
    if checkpoint.manifest.rendering >= CHATS_VERSION or not any(each.first_rows == "chats" for each in sources):
        return None
    each = zip(sources, renderings, strict=True)
    folders = [address(source, start.tokenizer, rendering, version=1) for source, rendering in each]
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


def _rendering(config: Config, start: StartingModel, source: Source, window: int, limit: int | None) -> Rendering:
    length = window if source.first_rows == "text" else limit or config.data.length
    longest_prompt = getattr(config.objective, "max_prompt_length", None)
    chats = ChatRendering(
        config.data.split_turns, config.data.chat_template_kwargs, start.saved_stops, start.final_token
    )
    rendering = Rendering(
        source.kind, length, longest_prompt, config.data.mask, chats, start.tokens_in_text, source.version
    )
    return replace(rendering, is_whole=bool(start.head), columns=source.columns)


def _with_the_datas_template(sources: Sources, training: list[Dataset]) -> Sources:
    """Only the prepared rows show whether they extend the template, or have markers of their own and never use it."""
    if any(dataset.stats.notes[EXTENDED] for dataset in training) and not sources.extends_template:
        return replace(sources, extends_template=True)
    uses_it = any(dataset.stats.counts["templated"] or dataset.stats.has_chats for dataset in training)
    if sources.conversations and not uses_it:
        return replace(sources, conversations=False)
    return sources


def _check_what_is_left(key: str, corpus: Corpus, config: Config) -> None:
    is_short_of_a_source = key == TRAIN and config.data.weights and not all(corpus.sizes)
    if len(corpus) and not is_short_of_a_source:
        return
    if config.data.holdout:
        raise UserError("data.holdout: one example cannot be split, nor can several of one prompt. Set it to null.")
    if key == TRAIN:
        raise UserError(
            f"{TRAIN}: {EVAL} has all the rows of one of its sources, and those are never trained on. Evaluate on "
            "other rows, or set data.holdout instead."
        )
    raise UserError(f"{key}: the run trains on all of its rows, so they cannot show whether it helps. Name others.")


def _check_dataset(key: str, source: Source, dataset: Dataset, rendering: Rendering, start: StartingModel) -> None:
    stats = dataset.stats
    counts = stats.counts
    if not len(dataset):
        if counts["dropped_for_length"]:
            cause = f"no row has a target within data.max_length ({rendering.max_length} tokens). Raise it."
        elif counts["identical"]:
            cause = (
                f"the two answers of {counts['identical']:,} pairs are identical within {rendering.max_length} tokens."
            )
        elif counts["bad"]:
            cause = f"{counts['bad']:,} bad rows were skipped, of which the first is {stats.firsts['bad']}"
        elif counts["rows"] and counts["rows"] == counts["unselected"]:
            cause = "no row meets all the conditions of where."
        else:
            cause = f"none of its {counts['rows']} rows has a token to predict." if counts["rows"] else "it is empty."
        raise UserError(f"{key}: nothing to train on in {source.config}: {cause}")
    if stats.largest_id >= (size := start.architecture.config.get_text_config().vocab_size):
        raise UserError(f"{key} holds the token id {stats.largest_id}, but the model's vocabulary has only {size}.")
