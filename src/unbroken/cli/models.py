"""The commands that make something of a trained model."""

import json
from enum import StrEnum
from importlib import import_module
from typing import Annotated

import typer

from unbroken.cli.arguments import Overrides, Run

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a model or adapter's folder, or a Hub id.")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that the model or the run names.")]


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def export(
    run: Run,
    checkpoint: Annotated[str, typer.Option(help="latest, best, a step, or steps to average: 20,40,50.")] = "latest",
    dtype: Annotated[Dtype | None, typer.Option(help="Default: the training precision.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold an adapter into its base.")] = False,
    output: Annotated[str | None, typer.Option(help="A folder or URL. Default: exports/ in the run.")] = None,
    push: Annotated[str | None, typer.Option(metavar="USER/NAME", help="Upload it to the Hub too.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone read it. Default: private.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a checkpoint as a model for transformers or peft."""
    from unbroken import api
    from unbroken.tracking.console import printable, show_log

    show_log(is_rank_zero=True)
    folder = api.export(
        run,
        checkpoint,
        dtype=dtype and dtype.value,
        merge=merge,
        output=output,
        push=push,
        public=public,
        trust_remote_code=trust_remote_code,
    )
    print(printable(f"Exported to {folder}"))


def evaluate(
    model: Model,
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(help="What to score on. Default: a run's own evaluation data.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Only the metrics, as one JSON object.")] = False,
) -> None:
    """Score a model on a dataset. Under srun or torchrun it is sharded over the ranks."""
    from unbroken import api
    from unbroken.launch import is_rank_zero, leave
    from unbroken.tracking.console import printable, show_log
    from unbroken.tracking.journal import finite

    import_module("unbroken.training.evaluate")  # first, so that transformers' progress bars can be turned off
    show_log(is_rank_zero=is_rank_zero() and not as_json)
    metrics = api.evaluate(model, data, overrides or [])
    if is_rank_zero():
        lines = (f"{name:<{max(map(len, metrics)) + 2}}{value:.6g}" for name, value in metrics.items())
        print(json.dumps(finite(metrics)) if as_json else printable("\n".join(lines)))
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
    """Try a model on a prompt. It continues it, answers it as a chat, fills its masks, or classifies it."""
    from unbroken.exporting import generate as generating
    from unbroken.tracking.console import printable, show_log

    show_log(is_rank_zero=False)
    request = generating.GenerateOptions(
        prompt, chat, system, max_new_tokens, temperature, top_p, top_k, seed, trust_remote_code
    )
    print(printable(generating.generate(model, request)))
