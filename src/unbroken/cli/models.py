"""The commands that make something of a trained model."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from unbroken.cli.arguments import Overrides, Run
from unbroken.errors import UserError

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a model or adapter's folder, or a Hub id.")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run code from the model's repository.")]


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def export(
    run: Run,
    checkpoint: Annotated[str, typer.Option(help="latest, best or a step.")] = "latest",
    dtype: Annotated[Dtype | None, typer.Option(help="Default: the training precision.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold an adapter into its base.")] = False,
    output: Annotated[str | None, typer.Option(help="A folder or URL. Default: exports/ in the run.")] = None,
    push: Annotated[str | None, typer.Option(metavar="USER/NAME", help="Upload it to the Hub too.")] = None,
    public: Annotated[bool, typer.Option("--public", help="If the repository is new. Default: private.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a checkpoint as a model that plain transformers or peft loads, with a model card."""
    from pydantic import ValidationError

    from unbroken.config.outputs import ExportConfig
    from unbroken.tracking.console import printable, show_log

    try:
        settings = ExportConfig.model_validate(
            {"dtype": dtype and dtype.value, "merge": merge, "push_to": push, "private": not public}
        )
    except ValidationError:
        raise UserError(f"--push: got {push!r}, but it should be a repository's id, such as me/my-model.") from None
    from unbroken.training.shipping.ship import export_run

    show_log(speaks=True)
    print(printable(f"Exported to {export_run(run, checkpoint, settings, output, trust_remote_code)}"))


def evaluate(
    model: Model,
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(help="What to score on. Default: a run's own evaluation data.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Only the figures, as one JSON object.")] = False,
) -> None:
    """Score a model on a dataset. Under srun or torchrun it is sharded over the ranks."""
    from unbroken.launch import leave
    from unbroken.launch.entry import adopt_scheduler
    from unbroken.launch.rank import world_here
    from unbroken.tracking.console import printable, show_log
    from unbroken.tracking.journal import finite
    from unbroken.training.shipping.assess import assess

    with world_here(adopt_scheduler()) as world:
        show_log(speaks=world.is_leader and not as_json)
        figures = assess(model, data, overrides or [], world)
    if world.is_leader:
        lines = (f"{name:<{max(map(len, figures)) + 2}}{value:.6g}" for name, value in figures.items())
        print(json.dumps(finite(figures)) if as_json else printable("\n".join(lines)))
    leave(0)


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="For a masked model, with [MASK] in it.")],
    chat: Annotated[
        bool | None, typer.Option("--chat/--raw", help="Default: as a chat, if the model takes one.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1)] = 1,
    top_k: Annotated[int, typer.Option(min=0, help="0 is no limit.")] = 0,
    seed: int = 0,
    trust_remote_code: Trust = False,
) -> None:
    """Continue a prompt, answer it as a chat, or fill its masks."""
    from unbroken.tracking.console import printable, show_log
    from unbroken.training.shipping import generate as generating

    show_log(speaks=False)
    request = generating.Request(
        prompt, chat, system, max_new_tokens, temperature, top_p, top_k, seed, trust_remote_code
    )
    print(printable(generating.generate(model, request)))
