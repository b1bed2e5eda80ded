"""What `unbroken batch` does: find the examples that a run took at a step, and score each by itself."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from unbroken.checkpoint.format import committed, step_of
from unbroken.checkpoint.read import Checkpoint
from unbroken.config import Config
from unbroken.config.data import TRAIN
from unbroken.config.load import config_from
from unbroken.data.example import Example
from unbroken.data.load.batches import Draw
from unbroken.data.load.order import Skips
from unbroken.data.load.pack import IGNORE
from unbroken.data.prepare.origins import Origin, RowRange
from unbroken.data.prepare.write import PrepareOptions
from unbroken.distributed import World
from unbroken.errors import UserError
from unbroken.objectives import MAIN
from unbroken.runs import history
from unbroken.runs.chain import rebuild, refuse_stored_code
from unbroken.runs.inputs import build_objective, gather_inputs
from unbroken.runs.ordering import continued, order_of
from unbroken.runs.progress import Progress
from unbroken.runs.recovery import StartingPoint
from unbroken.runs.resume import refuse_other_examples
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.metrics import Metrics
from unbroken.training.hardware import torch_settings
from unbroken.training.monitor import Monitor
from unbroken.training.run import build, from_rank_zero, resolve
from unbroken.training.step import Evaluator

_MOST_POSITIONS = 100_000


@dataclass(frozen=True)
class Shown:
    """One example of a batch.

    Attributes:
        documents: Every file and row that it holds part of, which are several only for a window of plain text.
        parts: A window's documents, or a prompt and its answers, each as stretches that are or are not targets.
    """

    draw: Draw
    position: int
    source: str
    documents: list[Origin]
    tokens: int
    parts: list[list[tuple[str, bool]]]
    loss: float | None = None
    values: dict[str, float | str] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """`targets` has the start and the stop of each stretch of them in `text`."""
        text = ""
        targets = []
        for stretch, is_target in (each for part in self.parts for each in part):
            if is_target:
                targets.append([len(text), len(text) + len(stretch)])
            text += stretch
        file, row = self.documents[0]
        entry = {"position": self.position, "source": self.source, "file": file, "row": row, "tokens": self.tokens}
        entry |= {"text": text, "targets": targets, "documents": [{"file": f, "row": r} for f, r in self.documents]}
        if self.values:
            entry["values"] = self.values
        if self.loss is not None:
            entry["loss"] = self.loss
        return entry


def examples_of(
    run: str, step: int | None, positions: tuple[int, int] | None, scorers: World | None, trust_remote_code: bool
) -> tuple[list[Shown], int | None]:
    """Return the examples of a step or of some positions, and the step of the checkpoint that scored them, if any."""
    if (step is None) == (positions is None):
        raise UserError("Give either --step or --positions.")
    if positions and not 0 <= positions[0] < positions[1] <= positions[0] + _MOST_POSITIONS:
        raise UserError(f"--positions: the second must be larger than the first, by {_MOST_POSITIONS:,} at most.")
    batches = RunBatches(RunDir.existing(run), trust_remote_code)
    if positions:
        examples = batches.at_positions(*positions)
        step = batches.first_step_past(positions[0])
    else:
        assert step is not None
        examples = batches.at_step(step)
    if scorers is None:
        return examples, None
    return batches.scored(examples, step, scorers)


class RunBatches:
    """The batches of a run, which may be live. It needs the run's data and tokenizer, and no weights."""

    def __init__(self, run_dir: RunDir, trust_remote_code: bool) -> None:
        if not (saved := run_dir.saved_config()):
            raise UserError(f"RUN: {run_dir.root} has no config.yaml yet.")
        if not trust_remote_code:
            refuse_stored_code(saved, "add --trust-remote-code")
        self._run_dir = run_dir
        self._trust = trust_remote_code
        self._whole = config_from(saved.model_dump(mode="json"), self._own_settings(saved), str(run_dir.root))
        checkpoint = run_dir.latest()
        self._progress = Progress.read(checkpoint.manifest.progress) if checkpoint else Progress()
        self._config = history.after(self._whole, self._progress.step)
        with self._run_dir.where_it_started():
            sources = rebuild(checkpoint, trust_remote_code, "RUN")[1] if checkpoint else None
            self._inputs = gather_inputs(self._config, weights=False, located=sources)
        self._sizes = self._inputs.corpora(self._config)[TRAIN].sizes
        if checkpoint:
            refuse_other_examples(checkpoint, self._config, self._inputs)
        self._progress = continued(self._progress, self._config, self._sizes, checkpoint)

    def positions_of(self, step: int) -> tuple[int, int]:
        """Return where a step's batch begins and ends in the order, with any skipped positions."""
        ends = {0: 0}
        last = 0
        for line in Metrics(self._run_dir.root).newest_first():
            last = max(last, line["step"])
            if line["step"] < step - 1:
                break
            if line["step"] <= step and line.get("position") is not None:
                ends[line["step"]] = line["position"]
        if not 1 <= step <= last:
            taken = f"steps 1 to {last:,}" if last else "no step yet"
            raise UserError(f"--step: the run has taken {taken}, and {step} is not one of them.")
        if not {step - 1, step} <= ends.keys():
            raise UserError(f"--step: the run's metrics have lost the position of step {step}.")
        return ends[step - 1], ends[step]

    def first_step_past(self, position: int) -> int:
        lines = Metrics(self._run_dir.root).newest_first()
        return 1 + next((line["step"] for line in lines if (line.get("position") or 0) <= position), 0)

    def at_step(self, step: int) -> list[Shown]:
        config = history.after(self._whole, step - 1)
        rolled_back = [(each["start"], each["stop"]) for each in self._run_dir.rollbacks()]
        return self.at_positions(*self.positions_of(step), [*config.data.skip, *rolled_back], config.data.exclude)

    def at_positions(
        self, start: int, stop: int, skipped: list[tuple[int, int]] | None = None, excluded: list[str] | None = None
    ) -> list[Shown]:
        progress = self._progress
        config = self._excluding(excluded or [])
        model = self._inputs.sources.starting_model(config)
        objective = build_objective(config, model)
        with self._run_dir.where_it_started():
            inputs = self._inputs.with_exclusions(config)
            origins = inputs.origins(config, TRAIN)
        corpus = inputs.corpora(config)[TRAIN]
        jumps = [(addition.position, addition.start) for addition in progress.additions]
        shown = []
        for first, end in Skips([*(skipped or []), *jumps]).kept(start, stop):
            for position in range(first, end):
                try:
                    order = order_of(progress, config, self._sizes, position)
                except LookupError as error:
                    raise UserError(f"The examples at position {position} cannot be found: {error}.") from error
                index, epoch = (int(values[0]) for values in order.at(position, position + 1))
                if corpus.excludes(index):
                    continue
                example = replace(corpus.read([index])[0], epoch=epoch)
                targets = example.targets
                if objective.kind == "masked":
                    targets = np.concatenate([each.labels for each in objective.views(example, None)[MAIN]]) != IGNORE
                source, original = corpus.locate(index)
                documents = origins[source].of_example(original)
                documents = [each for each in documents if not _is_among(each, config.data.exclude)] or documents
                name = str(config.data.sources()[TRAIN][source])
                parts = decoded(example, targets, model.tokenizer)
                values = named_values(example, inputs.sources.classes)
                shown.append(
                    Shown(Draw(index, epoch), position, name, documents, len(example.stored), parts, None, values)
                )
        return shown

    def scored(self, examples: list[Shown], step: int, world: World) -> tuple[list[Shown], int]:
        """Return the examples with their losses, the worst first, and the step of the checkpoint that gave those."""
        checkpoint = self._nearest_checkpoint(step)
        config = self._excluding(history.after(self._whole, max(0, step - 1)).data.exclude)
        with self._run_dir.where_it_started():
            _, sources = rebuild(checkpoint, self._trust, "RUN", scored_under=config)
            spec = from_rank_zero(world, config, partial(resolve, config, PrepareOptions(), True, sources))
        point = StartingPoint(checkpoint.folder, Progress(), [])
        with torch_settings(), build(spec, world, point, Monitor(world), trains=False) as run:
            evaluator = Evaluator(run.model, run.objective, run.reference, world)
            draws = run.train_batches.paired([example.draw for example in examples])
            losses = [evaluator.loss_of(run.train_batches.share_of([draw])) for draw in draws]
        scored = [replace(example, loss=loss) for example, loss in zip(examples, losses, strict=True)]
        return sorted(scored, key=lambda each: -np.nan_to_num(each.loss or 0.0, nan=np.inf)), checkpoint.manifest.step

    def _nearest_checkpoint(self, step: int) -> Checkpoint:
        """Prefer one from before the step, since a later one has learnt its examples."""
        folders = committed(self._run_dir.checkpoints)
        folders.sort(key=lambda folder: (step_of(folder) >= step, abs(step_of(folder) - step)))
        for checkpoint in map(Checkpoint, folders):
            if not self._run_dir.is_ruled_out(checkpoint.manifest):
                return checkpoint
        raise UserError("--score: the run has no checkpoint yet. `unbroken save` makes a live run write one.")

    def _excluding(self, rows: list[str]) -> Config:
        return self._config.model_copy(update={"data": self._config.data.model_copy(update={"exclude": rows})})

    def _own_settings(self, saved: Config) -> dict[str, Any]:
        settings = {"run_dir": str(self._run_dir.root), "model.trust_remote_code": self._trust, "train.compile": False}
        if hasattr(saved.objective, "reference_mode"):
            settings["objective.reference_mode"] = "copy"
        return settings


def _is_among(origin: Origin, excluded: list[str]) -> bool:
    return any(
        rows.names(origin.file) and rows.first <= origin.row <= rows.last for rows in map(RowRange.parse, excluded)
    )


def named_values(example: Example, classes: dict[str, list[str]]) -> dict[str, float | str]:
    return {name: classes[name][int(value)] if name in classes else value for name, value in example.values.items()}


def decoded(example: Example, targets: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> list[list[tuple[str, bool]]]:
    """Return each part of an example as stretches of text that are or are not targets."""
    flagged = list(zip(example.tokens.tolist(), targets.tolist(), strict=True))
    return [
        [
            (tokenizer.decode([token for token, _ in run]), flag)
            for flag, run in groupby(flagged[part], lambda pair: pair[1])
        ]
        for part in example.parts
    ]
