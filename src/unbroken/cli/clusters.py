"""The commands that run a config on a cluster, or rehearse that."""

from pathlib import Path
from typing import Annotated

import typer

from unbroken.cli.arguments import ConfigFile, Overrides
from unbroken.resilience.notices import Notices, ignore_notices

SrunOptions = Annotated[str, typer.Option(envvar="UNBROKEN_SRUN_OPTIONS", help="More options for srun, in one string.")]
Python = Annotated[str, typer.Option(envvar="UNBROKEN_PYTHON", help="The command that runs Python for each rank.")]
Spares = Annotated[int, typer.Option(min=0, envvar="UNBROKEN_SPARES", help="Nodes that wait to replace lost ones.")]


def slurm(
    config: ConfigFile,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE | SBATCH OPTION]...", help="Such as --partition=spot.")
    ] = None,
    nodes: Annotated[str, typer.Option(help="A number, or MIN-MAX to run on whatever is free.")] = "1",
    gpus_per_node: Annotated[str | None, typer.Option(help="One rank for each; without it, one for each node.")] = None,
    time: Annotated[str | None, typer.Option(help="The limit of each start, such as 24:00:00.")] = None,
    warning_seconds: Annotated[int, typer.Option(min=1, max=65535, help="Save this long before the limit.")] = 300,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script instead.")] = False,
    srun_options: SrunOptions = "",
    python: Python = "",
    spares: Spares = 0,
) -> None:
    """Check the config, and submit it to Slurm. Other options go to sbatch."""
    from unbroken.launch.slurm.script import batch_script, submit
    from unbroken.launch.slurm.step import StepOptions
    from unbroken.tracking.console import show_log

    show_log(is_rank_zero=False)
    step = StepOptions.parse(srun_options, python)
    script = batch_script(config, arguments or [], nodes, gpus_per_node, time, warning_seconds, step, spares)
    if dry_run:
        print(script, end="")
    else:
        file, answer = submit(script)
        print(f"Wrote {file}\n{answer}")


def slurm_job(
    config: ConfigFile,
    overrides: Overrides = None,
    srun_options: SrunOptions = "",
    python: Python = "",
    min_nodes: Annotated[
        int | None,
        typer.Option(min=1, envvar="UNBROKEN_MIN_NODES", help="The fewest to go on with. Default: all but the spares."),
    ] = None,
    spares: Spares = 0,
    grow_after: Annotated[
        float,
        typer.Option(min=0, envvar="UNBROKEN_GROW_AFTER", help="Seconds that nodes must be idle to requeue for them."),
    ] = 600,
) -> None:
    """Run the job from a batch script of your own. It starts the ranks, restarts them, and requeues when due."""
    notices = Notices().listen()
    from unbroken.launch.slurm.batch import run_batch
    from unbroken.launch.slurm.step import NodeOptions, StepOptions

    nodes = NodeOptions(min_nodes, spares, grow_after)
    try:
        code = run_batch(config, overrides or [], notices, StepOptions.parse(srun_options, python), nodes)
    finally:
        ignore_notices()
    raise typer.Exit(code)


def slurm_agent() -> None:
    """What `slurm-job` starts for each rank."""
    notices = Notices().listen()
    from unbroken.launch.remote_agent import serve
    from unbroken.launch.slurm import handover, task

    try:
        serve(handover.take_over(), notices, task.node(), task.place())
    finally:
        ignore_notices()


def node(
    config: ConfigFile,
    nodes: Annotated[str, typer.Option(help="A number, or MIN-MAX. Nodes beyond the most wait as spares.")],
    overrides: Overrides = None,
    address: Annotated[
        str | None, typer.Option(help="Where the other nodes reach this one. Default: its default route's address.")
    ] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks on this node. Default: every GPU, or 1.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65534, help="For a firewall: listen here and on the next.")] = 0,
) -> None:
    """Train as one of several machines, with no scheduler.

    Run this on each, in any order, with one UNBROKEN_SECRET. They meet through the run directory.
    Exits as `train` does when the run ends, and 75 if this machine alone has been told to leave.
    """
    notices = Notices().listen()
    from unbroken.config import load_config
    from unbroken.launch.fixed_nodes import NodeRange
    from unbroken.launch.node.command import NodeOptions, run_node

    try:
        options = NodeOptions(NodeRange.parse(nodes), address, nproc, port)
        code = run_node(load_config(config, overrides or ()), options, notices)
    finally:
        ignore_notices()
    raise typer.Exit(code)


def ray(
    config: ConfigFile,
    overrides: Overrides = None,
    workers: Annotated[str, typer.Option(help="A number of ranks, or MIN:MAX to follow the cluster's size.")] = "1",
    gpu: Annotated[
        bool | None, typer.Option("--gpu/--no-gpu", help="A GPU for each worker. Default: if the cluster has any now.")
    ] = None,
    cpus_per_worker: Annotated[float, typer.Option(min=0.01)] = 1,
    grow_after: Annotated[float, typer.Option(min=0, help="Seconds that new room must last before it is used.")] = 60,
    address: Annotated[str | None, typer.Option(help="The head's host and port. Default: the cluster here.")] = None,
) -> None:
    """Start or continue the run on a Ray cluster, with Ray Train. Exits as `train` does."""
    from unbroken.config import load_config

    notices = Notices().listen()
    settings = load_config(config, overrides or ())
    from unbroken.launch.ray.cluster import connect, has_gpus, refuse_temporary
    from unbroken.launch.ray.driver import Driver
    from unbroken.launch.ray.reservation import WorkerRange, worker_range

    least, most = worker_range(workers)
    refuse_temporary(settings.run_dir, "run_dir")
    connect(address)
    wanted = WorkerRange(least, most, has_gpus() if gpu is None else gpu, cpus_per_worker, grow_after)
    raise typer.Exit(Driver(settings, wanted, notices.listen()).run().exit_code)


# `unbroken drill`.


def drill(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks. Default: every GPU, or 2 on a CPU.")] = None,
    fault: Annotated[
        list[str] | None, typer.Option(help="A fault to inject; repeat for more. Default: each once.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the faults' order, steps and ranks.")] = 0,
    keep: Annotated[Path | None, typer.Option(help="An empty folder to keep both runs and their logs in.")] = None,
) -> None:
    """Rehearse faults on a short copy of the job. Exits 1 if it disagrees with a clean one.

    The faults are notice, closed-console, kill-in-a-step, kill-in-a-save, stopped-rank, corrupted-shard,
    storage-outage, damaged-data, lost-node, another-rank-count and, in a deterministic run, wrong-result.
    """
    from unbroken.config import load_config
    from unbroken.launch import drill as drills
    from unbroken.launch.entry import count_gpus

    settings = load_config(config, overrides or ())
    gpus = count_gpus()
    ranks = nproc or gpus or 2
    applies = {"another-rank-count": gpus != 1, "wrong-result": settings.same_bits and ranks > 1}
    faults = fault or [name for name in drills.FAULTS if applies.get(name, True)]
    report = drills.drill(settings, faults, ranks, seed, keep, lambda line: print(line, flush=True))
    print(f"\n{'Fault':<20}{'After step':>11}{'Steps lost':>12}{'Recovery':>10}")
    for result in report.results:
        if result.lost_steps is None:
            cost = f"{'-':>12}{'-':>10}"
        else:
            cost = f"{result.lost_steps:>12}{result.recovery_seconds:>8.1f} s"
        print(f"{result.fault:<20}{result.step:>11}{cost}  {result.remark or ''}".rstrip())
    print("", *report.findings, "", "The curves agree." if report.passed else "The drill FAILED.", sep="\n")
    raise typer.Exit(int(not report.passed))
