"""The functions of the Python API. Each imports what it needs when it is called, so that importing this is quick."""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from unbroken.config import Config
from unbroken.config.schema import ExportConfig
from unbroken.errors import UserError
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Audit, Outcome

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from unbroken.planning.batch import Shown

Rows = Iterable[Mapping[str, Any]]


def train(
    config: Config,
    nproc: int | None = None,
    *,
    model: "PreTrainedModel | None" = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    train_data: Rows | None = None,
    eval_data: Rows | Mapping[str, Rows] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
) -> Outcome:
    """Start the run, or continue it from its latest checkpoint.

    What is passed in memory stands in for its config key, and is stored once in the run directory. `model` itself is
    not changed: the trained model is the run's export.

    Args:
        nproc: The number of ranks on this machine: by default one for each visible GPU, or one on the CPU. A single
            rank runs in this process. Several are spawned, so a script must call this under
            `if __name__ == "__main__":`. Under `srun`, `torchrun` or `accelerate launch`, this process is one rank.
        train_data: A `datasets.Dataset` or a list of rows, in any of the shapes that a file may have.
        eval_data: The same, or several by name.
        on_step: Is called in this process with each step's metrics, on rank 0. It cannot change the run.

    Raises:
        UserError: The config or the data is wrong.
        RunFailed: Restarts or retries did not help.
    """
    from unbroken.launch import is_rank_zero, start
    from unbroken.runs.in_memory import with_stored_inputs
    from unbroken.tracking.console import forgiving_console

    if not isinstance(config, Config):
        raise UserError(f"config: got a {type(config).__name__}. Pass it through unbroken.load_config first.")
    if nproc is not None and not isinstance(nproc, int):
        raise UserError(f"nproc: got {nproc!r}, but it should be a number.")
    if on_step is not None and not callable(on_step):
        raise UserError(f"on_step: got a {type(on_step).__name__}, but it should be one function.")
    notices = Notices()  # it listens only once the inputs are stored, so that Ctrl+C can end that
    if is_rank_zero():  # the other ranks get their inputs' paths from it
        config = with_stored_inputs(config, model, tokenizer, train_data, eval_data)
    with notices, forgiving_console():
        return start(config, nproc, notices, supervised=False, on_step=on_step)


def evaluate(
    model: str | Path, data: str | Path | Rows | None = None, overrides: Iterable[str] | Mapping[str, Any] = ()
) -> dict[str, float]:
    """Score a model as `unbroken eval` does, and return its metrics. Under `srun` or `torchrun` it is sharded.

    Args:
        model: A run, a checkpoint, a model or adapter's folder, or a Hub id.
        data: A path, a `datasets.Dataset` or a list of rows. By default, a run's own evaluation data.
        overrides: Config keys, as for `load_config`.
    """
    from unbroken.launch.entry import adopt_scheduler
    from unbroken.launch.rendezvous import world_here
    from unbroken.runs.in_memory import store_rows
    from unbroken.storage import Location
    from unbroken.training.evaluate import evaluate_model

    if not isinstance(model, str | Path):
        raise UserError(f"model: got a {type(model).__name__}. Name a run, a checkpoint, a folder or a Hub id.")
    if isinstance(overrides, str):
        overrides = [overrides]
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]
    with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch, world_here(adopt_scheduler()) as world:
        if isinstance(data, str | Path):
            path = str(data)
        elif data is not None:
            path = store_rows(data, Location.of(scratch), "data")
        else:
            path = None
        return evaluate_model(str(model), path, list(overrides), world)


def export(
    run: str | Path,
    checkpoint: str | int | Sequence[int] = "latest",
    *,
    dtype: str | None = None,
    merge: bool = False,
    output: str | Path | None = None,
    push: str | None = None,
    public: bool = False,
    trust_remote_code: bool = False,
) -> str:
    """Write a checkpoint for plain transformers or peft, as `unbroken export` does, and return the folder.

    Args:
        checkpoint: "latest", "best" or a step; or several steps, for the mean of their weights.
        dtype: "fp32", "bf16" or "fp16". By default, the training precision.
        merge: Whether to fold an adapter into its base.
        output: A folder or URL. By default, one under exports/ in the run.
        push: A Hub repository to upload it to, which must be private unless `public`.
    """
    if dtype not in (None, "fp32", "bf16", "fp16"):
        raise UserError(f"--dtype: got {dtype!r}, but it should be fp32, bf16 or fp16.")
    try:
        settings = ExportConfig.model_validate({"dtype": dtype, "merge": merge, "push_to": push, "private": not public})
    except ValidationError:
        raise UserError(f"--push: got {push!r}, but it should be a repository's id, such as me/my-model.") from None
    from unbroken.exporting.publish import export_run

    folder = str(output) if output else None
    which = str(checkpoint) if isinstance(checkpoint, str | int) else ",".join(map(str, checkpoint))
    return str(export_run(str(run), which, settings, folder, trust_remote_code))


def fork(
    run: str | Path,
    new: str | Path,
    step: int | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    *,
    trust_remote_code: bool = False,
) -> Config:
    """Make a new run that goes on from a step of another, as `unbroken fork` does, and return its config for `train`.

    Args:
        step: One that has a checkpoint. By default, the latest.
        overrides: Config keys, as for `load_config`. They apply from that step on.
        trust_remote_code: Whether the fork may run the code that the run's config names.
    """
    from unbroken.runs.fork import fork as make

    changes = [overrides] if isinstance(overrides, str) else overrides
    config = make(str(run), str(new), step, changes, trust_remote_code).saved_config()
    assert config is not None
    return config


def batch(
    run: str | Path,
    step: int | None = None,
    *,
    positions: tuple[int, int] | None = None,
    score: bool = False,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """Return the examples of a step, as `unbroken batch --json` prints them.

    Args:
        positions: Instead of a step: the first position of the order, and the one past the last.
        score: Whether to give each its `loss` under the nearest checkpoint, and put the worst first.
    """
    examples, _ = examples_of(str(run), step, positions, score, trust_remote_code)
    return [example.as_json() for example in examples]


def examples_of(
    run: str, step: int | None, positions: tuple[int, int] | None, score: bool, trust_remote_code: bool
) -> tuple[list["Shown"], int | None]:
    """Do the work of `batch`. Scoring under `srun` or `torchrun` is sharded."""
    from unbroken.launch.entry import adopt_scheduler
    from unbroken.launch.rendezvous import world_here
    from unbroken.planning import batch as batches

    if not isinstance(step, int | None):
        raise UserError(f"step: got {step!r}, but it should be a whole number.")
    with world_here(adopt_scheduler()) if score else nullcontext() as world:
        return batches.examples_of(run, step, positions, world, trust_remote_code)


def audit(run: str | Path, step: int | None = None, *, trust_remote_code: bool = False) -> Audit:
    """Compute a step of a deterministic run again, as `unbroken audit` does. Under `srun` or `torchrun` it is sharded.

    Args:
        step: By default, the last. The steps since the checkpoint before it are computed and compared too.
    """
    from unbroken.launch.entry import adopt_scheduler
    from unbroken.launch.rendezvous import world_here
    from unbroken.training.audit import audit as replay

    if not isinstance(step, int | None):
        raise UserError(f"step: got {step!r}, but it should be a whole number.")
    with world_here(adopt_scheduler()) as world:
        return replay(str(run), step, world, trust_remote_code)


def report(
    runs: str | Path | Iterable[str | Path],
    output: str | Path = "report.html",
    *,
    rows: bool = True,
    trust_remote_code: bool = False,
) -> None:
    """Write one HTML page on one or more runs, as `unbroken report` does. `rows` adds their spikes' examples."""
    from unbroken.planning.comparison import write_report

    names = [str(runs)] if isinstance(runs, str | Path) else list(map(str, runs))
    write_report(names, str(output), rows, trust_remote_code)


def read_metrics(run: str | Path) -> list[dict[str, Any]]:
    """Return a run's metrics, with one dict for each step. The run may be finished, paused or live."""
    from unbroken.runs.run_dir import RunDir
    from unbroken.tracking.metrics import Metrics

    return list(Metrics(RunDir.existing(str(run)).root).read())
