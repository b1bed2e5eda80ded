"""What `unbroken prepare` does: prepare the data, describe it, and decode a little of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.data.load.order import Blend, Skips
from unbroken.data.prepare import report
from unbroken.data.prepare.write import PrepareOptions
from unbroken.exporting.registry import with_parent
from unbroken.planning.batch import decoded
from unbroken.runs.inputs import (
    Inputs,
    PartlyPrepared,
    gather_inputs,
    locate_models,
    with_batch_size,
)
from unbroken.runs.progress import Progress
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.console import show_log
from unbroken.training.announce import chosen_length, described
from unbroken.training.run import check_settings
from unbroken.training.schedule import Plan, passes


@dataclass(frozen=True)
class Preview:
    """One source. Each example is a list of parts, and each part stretches of text that are or are not targets."""

    summary: str
    folder: str
    notes: list[str]
    warnings: list[str]
    histogram: list[str]
    examples: list[list[list[tuple[str, bool]]]]


def prepare_share(config: Config, task: int = 0, tasks: int = 1) -> Inputs | None:
    """Prepare this task's share of the data. Return None if other tasks have yet to do theirs."""
    show_log(is_rank_zero=True)
    config = _as_a_start_finds_it(config)
    try:
        inputs = gather_inputs(config, False, PrepareOptions(task, tasks, config.data.workers))
    except PartlyPrepared:
        return None
    config = inputs.settled(config)
    check_settings(config, inputs.sources.starting_model(config))
    return inputs


def fetch_weights(config: Config) -> None:
    """Download the weights of every model that the config names, so that nodes with no network can start."""
    locate_models(_as_a_start_finds_it(config), weights=True)


def _as_a_start_finds_it(config: Config) -> Config:
    return with_parent(RunDir.of(config.run_dir).pinned(config))


def previews(config: Config, inputs: Inputs, examples: int) -> Iterator[Preview]:
    tokenizer = inputs.sources.starting_model(config).tokenizer
    for source in described(config, inputs):
        dataset = source.dataset
        first = map(dataset.read, range(min(examples, len(dataset))))
        yield Preview(
            f"{source.label}: {source.summary}",
            str(dataset.folder),
            source.notes,
            source.warnings,
            report.histogram(dataset.stats),
            [decoded(example, example.targets, tokenizer) for example in first],
        )


def outlook(config: Config, inputs: Inputs) -> Iterator[str]:
    """What a run from the beginning would make of the data."""
    corpora = inputs.corpora(config)
    skips = Skips(config.data.skip)
    if length := chosen_length(config, inputs):
        yield f"{length}."
    config = with_batch_size(inputs.settled(config), replace(inputs, saved_batch_size=None))
    blend = Blend.of(config.data.weights, 0, None) if config.data.weights else None
    plan = Plan.of(config.train, config.batch_size, len(corpora[TRAIN]), Progress(), skips)
    covered = passes(config, corpora[TRAIN], blend, plan)
    yield f"A run to step {plan.steps:,}, at {config.batch_size:,} examples a step, makes {covered}."
