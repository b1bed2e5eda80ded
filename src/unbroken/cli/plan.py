"""`unbroken init` and `unbroken plan`: the commands that come before a run."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unbroken.cli.arguments import ConfigFile, Overrides
from unbroken.errors import UserError
from unbroken.gpus import GIB, GPUS

if TYPE_CHECKING:
    from unbroken.config import Config
    from unbroken.planning.forecast import Cluster, Forecast


# `unbroken init`.


def init(
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="Leave it out to list them.")] = None,
) -> None:
    """Write a config to start from, or a launcher's file."""
    from unbroken.recipes import LAUNCHERS, SCHEMA, recipes, write_launcher, write_recipe

    if recipe is None:
        print("\n".join(f"{name:<20}{summary}" for name, summary in recipes().items()))
        return
    if (name := recipe.lower().removesuffix(".yaml")) in LAUNCHERS:
        print(f"Wrote {write_launcher(name, Path())}. Its first lines say how to use it.")
        return
    file = write_recipe(recipe, Path())
    advice = "Now run" if file.stem == "demo" else "Check that data.train in it names your data, then run"
    print(f"Wrote {file} and {SCHEMA}. {advice}: unbroken train {file}")


# `unbroken plan`.


def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, help="How many, over all nodes.")] = 8,
    gpu: Annotated[str, typer.Option(help=f"Their kind: {', '.join(GPUS)}.")] = "h100",
    gpus_per_node: Annotated[int, typer.Option(min=1)] = 8,
    preemptions_per_day: Annotated[float, typer.Option(min=0.001, help="Of the whole job.")] = 4,
    storage_gbps: Annotated[float, typer.Option(min=0.001, help="Gigabytes a second, over all nodes.")] = 2,
    restart_minutes: Annotated[float, typer.Option(min=0, help="From a kill until a new job's ranks run.")] = 5,
    restart_in_place_seconds: Annotated[float, typer.Option(min=0, help="The same within the job.")] = 60,
) -> None:
    """Work out memory, steps and how often to save. Needs no GPU or weights. Exits 1 if the job does not fit."""
    from unbroken.config import load_config

    settings = load_config(config, overrides or ())
    if gpu.lower() not in GPUS:
        raise UserError(f"--gpu: {gpu} is none of {', '.join(GPUS)}.")
    from unbroken.planning.forecast import Cluster, forecast
    from unbroken.tracking.console import printable, show_log

    show_log(is_rank_zero=False)
    restarts = (60 * restart_minutes, restart_in_place_seconds)
    cluster = Cluster(gpus, GPUS[gpu.lower()], preemptions_per_day, storage_gbps * 1e9, *restarts, gpus_per_node)
    result = forecast(settings, cluster)
    parts = [_memory(result, cluster, gpu), _choice(result), _layout(result, settings), _time(result, cluster)]
    print(printable("\n\n".join("\n".join(lines) for lines in parts)))
    raise typer.Exit(int(sum(result.memory[result.engine].values()) > cluster.gpu.memory_gib * GIB))


def _memory(result: "Forecast", cluster: "Cluster", gpu: str) -> list[str]:
    from unbroken.training.stored_tuning import describe

    settings = result.settings[result.engine]
    columns = (*result.memory[result.engine], "total", "tokens", "recomputed")
    active = ""
    if result.active_parameters < result.size.total:
        active = f" and {result.active_parameters:,} are active for each token"
    lines = [
        f"{result.size.total:,} parameters, of which {result.size.trained:,} train{active}. "
        f"Each rank runs {describe(settings, result.autotuner.memory)}.",
        f"\nModelled GiB on each of {cluster.gpus} x {gpu} ({cluster.gpu.memory_gib:g} GiB). "
        "* is this config's engine.",
        f"{'':<16}" + "".join(f"{name:>12}" for name in columns),
    ]
    for engine, parts in result.memory.items():
        total = sum(parts.values())
        verdict = "fits" if total <= cluster.gpu.memory_gib * GIB else "does not fit"
        if engine in result.offloaded:
            verdict += f", with {result.offloaded[engine] / GIB:,.1f} GiB more on the host"
        metrics = "".join(f"{size / GIB:>12.1f}" for size in (*parts.values(), total))
        chosen = result.settings[engine]
        if chosen.offloads and verdict.startswith("fits"):
            verdict += ", offloading activations"
        metrics += f"{chosen.micro_batch_tokens:>12,}{chosen.recomputed_blocks:>12,}"
        lines.append(f"{'*' if engine == result.engine else ' '} {engine:<14}{metrics}  {verdict}")
    return lines


def _choice(result: "Forecast") -> list[str]:
    """Say what `auto` takes, and what the settings next to those would cost."""
    hardware = result.autotuner.hardware
    chosen = result.settings[result.engine]
    keys = [f"train.micro_batch_tokens={chosen.micro_batch_tokens}"]
    if result.engine == "fsdp" and result.autotuner.memory.ranks > 1:
        names = ("shard_size", "keep_gathered", "replicate_frozen", "expert_parallel")
        keys += [f"engine.{name}={str(getattr(chosen, name)).lower()}" for name in names]
    lines = [f"The fastest settings that fit: {' '.join(keys)}."]
    if sum(result.memory[result.engine].values()) > hardware.capacity:
        return [f"No settings fit. These need the least memory: {' '.join(keys)}."]
    if result.autotuner.memory.ranks > 1:
        links = f"{hardware.device.link_bytes / 1e9:g} GB/s between a node's GPUs"
        if result.autotuner.memory.ranks > hardware.ranks_in_a_node:
            links += f" and engine.network_gbps={hardware.network_gbps:g}"
        share = result.seconds.communication / result.seconds.step
        lines.append(f"With {links}, {share:.0%} of a step is modelled to wait for communication.")
    if result.alternatives:
        lines.append(f"{'Instead, with the best of the rest':<38}{'GiB':>8}{'recomputed':>12}{'step time':>14}")
    for each in result.alternatives:
        verdict = f"{each.relative_time - 1:+.0%}" if each.fits else "does not fit"
        lines.append(f"  {each.setting:<36}{each.bytes / GIB:>8.1f}{each.settings.recomputed_blocks:>12}{verdict:>14}")
    return lines


def _layout(result: "Forecast", config: "Config") -> list[str]:
    proposal = result.proposal
    longest_backward = result.seconds.longest_backward
    lines = list(result.departures)
    if config.train.deterministic is True:
        lines.append(_determinism(result, config))
    if result.activations_on_host:
        lines.append(
            f"Activations take {result.activations_on_host / GIB:,.1f} GiB of pinned host memory for each rank."
        )
    if 2 * longest_backward > (config.resilience.hang_seconds or math.inf):
        lines.append(
            f"One backward takes about {_duration(longest_backward)}, which could pass for a hang. "
            f"Set resilience.hang_seconds={3 * longest_backward:.0f}."
        )
    return [*lines, f"Proposed layout: engine.context_parallel={proposal.context_parallel}. {proposal.reason}"]


def _determinism(result: "Forecast", config: "Config") -> str:
    if reason := config.why_not_same_bits:
        return f"The bits stay the same only on one layout: {reason}."
    workload = result.autotuner.workload
    ranks = result.autotuner.memory.ranks
    count = round((workload.rounds or 1) * ranks * (1 - workload.idle))
    text = f"The bits are the same on any number of GPUs. A step has about {count:,} micro-batch{'es' * (count > 1)}"
    if not workload.idle:
        return f"{text}, so no GPU is idle."
    return (
        f"{text}, so {ranks} GPUs are idle for {workload.idle:.0%} of it, or check each other's results. "
        "A lower train.micro_batch_tokens gives more."
    )


def _time(result: "Forecast", cluster: "Cluster") -> list[str]:
    saving = result.saving
    lines = []
    if result.caveat:
        lines.append(f"Every example is taken to have data.max_length tokens, because: {result.caveat}")
    pace = f"A step is modelled to take {_duration(result.seconds.step)}"
    if result.steps and result.tokens:
        lines.append(f"{result.steps:,} steps over {result.tokens:,.0f} tokens.")
        pace += f", and the run {_duration(result.steps * result.seconds.step)}"
    in_place = []
    if snapshots := result.snapshots:
        in_place.append(
            f"Where the job outlives those kills, a snapshot every {_duration(snapshots.interval)} gives "
            f"{snapshots.goodput:.1%}. It costs {snapshots.cost:.1%} of the steps' time, and "
            f"{snapshots.host_bytes / GIB:,.1f} GiB more host memory on each rank."
        )
    configured = saving.goodput_as_configured
    return [
        *lines,
        f"{pace}.",
        f"A checkpoint is {result.checkpoint_bytes / GIB:,.1f} GiB. It stalls training for {_duration(saving.stall)}, "
        f"takes {_duration(saving.write)} to write, and needs {result.checkpoint_bytes / cluster.gpus / GIB:,.1f} GiB "
        "of host memory on each rank.",
        f"With {cluster.preemptions_per_day:g} kills a day and no notice, checkpoint.every_minutes="
        f"{max(0.1, saving.interval / 60):.1f} gives the best goodput: {saving.goodput:.1%}. "
        + (f"This config's gives {configured:.1%}." if configured else "This config makes no routine saves."),
        *in_place,
    ]


def _duration(seconds: float) -> str:
    for name, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return f"{seconds:.3g} s"
