"""Writes a batch script for a config, and submits it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from unbroken.config import Config, load_config
from unbroken.config.documents import dump_yaml
from unbroken.errors import RunFailed, UserError, summarise
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.launch.slurm.control import nodes_in
from unbroken.launch.slurm.resources import Gpus, reservation
from unbroken.launch.slurm.step import CONTAINER_OPTIONS, StepOptions
from unbroken.storage import is_url
from unbroken.tracking.console import warn

# sbatch's options whose value may look like an override.
_TAKE_ASSIGNMENTS = ("--export", "--comment", "--distribution", "-m", "--gpu-freq", "--extra", "--network", "--bb")
_OURS = {
    "-t": "--time",
    "-N": "--nodes",
    "--signal": "--warning-seconds",
    "-G": "--gpus-per-node",
    "--gpus": "--gpus-per-node",
}


def split_arguments(arguments: list[str]) -> tuple[list[str], list[list[str]]]:
    """The config's overrides, and sbatch's options, each with its value if that came as a word of its own."""
    overrides: list[str] = []
    options: list[list[str]] = []
    awaits_value = False
    for argument in arguments:
        equals = "=" in argument
        if argument.startswith("-"):
            options.append([argument])
        elif awaits_value and (not equals or options[-1][0] in _TAKE_ASSIGNMENTS):
            options[-1].append(argument)
        else:
            overrides.append(argument)
        awaits_value = argument.startswith("-") and not equals
    return overrides, options


def batch_script(
    config_file: str,
    arguments: list[str],
    nodes: str,
    gpus: str | None,
    limit: str | None,
    warning_seconds: int,
    step: StepOptions | None = None,
    spares: int = 0,
) -> str:
    """Write the batch script. A wrong config raises `UserError` now, and not after hours in the queue."""
    overrides, passed = split_arguments(arguments)
    passed, step = _move_containers_to_srun(passed, step or StepOptions())
    config = load_config(config_file, overrides)
    for name in map(_option_name, passed):
        if name in _OURS:
            raise UserError(f"{name}: use {_OURS[name]}, which the rest of the script is fitted to.")
    least = NodeRange.parse(nodes).least
    if gpus and not re.fullmatch(r"([\w.-]+:)?[1-9]\d*", gpus):
        raise UserError(f"--gpus-per-node: got {gpus!r}, but it should be a number, or a type and one, as in h100:8.")
    if limit and _seconds(limit) <= warning_seconds + 60:  # Slurm may warn up to a minute early
        raise UserError(f"--time: {limit} leaves no time to train before --warning-seconds ({warning_seconds}).")
    if not step.may_see_other_files:
        _check_paths(config)
        _check_as_train_would(config)

    name = re.sub(r"[^\w.-]+", "-", config.run_dir.rstrip("/").rpartition("/")[2]).strip(".-") or "unbroken"
    counts = [int(count) for count in nodes.split("-")]
    options = [[f"--job-name={name}"], ["--nodes=" + "-".join(str(count + spares) for count in counts)]]
    if gpus:
        options.append([f"--gpus-per-node={gpus}"])
    options += [[option] for option in _reservation(gpus, "-" in nodes, passed)]
    if limit:
        options.append([f"--time={limit}"])
    options += [[f"--signal=B:USR1@{warning_seconds}"], ["--requeue"], ["--no-kill"], ["--open-mode=append"], *passed]
    command = [sys.executable, "-m", "unbroken", "slurm-job", f"--min-nodes={least}"]
    if spares:
        command.append(f"--spares={spares}")
    command += [*step.arguments(), "--", "-"]
    directives = "".join(f"#SBATCH {' '.join(map(_directive_word, option))}\n" for option in options)
    # Slurm keeps the script, so each start of the job has the config as it is now.
    frozen = f"<<'END_OF_CONFIG'\n{dump_yaml(config.model_dump(mode='json'))}END_OF_CONFIG\n"
    return (
        f"#!/bin/bash\n{directives}\ncd {shlex.quote(str(Path.cwd()))} || exit 2\nexec {shlex.join(command)} {frozen}"
    )


def _option_name(option: list[str]) -> str:
    """Return an option's name without its value: --time for --time=5, and -t for -t5."""
    if option[0].startswith("--"):
        return option[0].partition("=")[0]
    return option[0][:2]


def _name_and_value(option: list[str]) -> tuple[str, str]:
    name = _option_name(option)
    return name, "=".join(option).removeprefix(name).removeprefix("=")


def _move_containers_to_srun(options: list[list[str]], step: StepOptions) -> tuple[list[list[str]], StepOptions]:
    """Take a container's options from sbatch, which would put the script itself where there is no srun."""
    for_sbatch = []
    for_srun = list(step.srun)
    for option in options:
        if option[0].startswith(CONTAINER_OPTIONS):
            for_srun += option
        else:
            for_sbatch.append(option)
    return for_sbatch, replace(step, srun=tuple(for_srun))


def _reservation(gpus_per_node: str | None, is_a_range: bool, options: list[list[str]]) -> list[str]:
    named = ["=".join(option) for option in options]
    values = dict(map(_name_and_value, options))
    gpus = Gpus.listed(f"gpu:{gpus_per_node}" if gpus_per_node else values.get("--gres", ""))
    try:
        nodes = nodes_in(values.get("--partition") or values.get("-p") or os.environ.get("SBATCH_PARTITION"))
    except (UserError, RunFailed):  # this is no login node, or the site hides its nodes
        nodes = []
    return reservation(gpus, is_a_range, nodes, named)


def submit(script: str) -> tuple[Path, str]:
    """Submit the script. Return its file, which stays in the working directory, and sbatch's answer."""
    if not shutil.which("sbatch"):
        raise UserError("Slurm's sbatch is not on the PATH. Run this on a login node, or add --dry-run.")
    file = Path(f"unbroken-{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**6:06d}.sbatch")
    try:
        file.touch(0o600, exist_ok=False)  # the config may hold a signed link
        file.write_text(script, errors="surrogateescape")
    except OSError as error:
        raise UserError(f"Cannot write {file.absolute()}: {error.strerror}.") from error
    answer = subprocess.run(["sbatch", file], capture_output=True, text=True, errors="replace")
    if answer.returncode:
        raise UserError(f"Slurm refuses {file}: {answer.stderr.strip()}")
    return file, (answer.stderr + answer.stdout).strip()


def _check_paths(config: Config) -> None:
    """What is on this machine's disks can be checked at once. Stores and the Hub may look different from the nodes."""
    from unbroken.data.read.files import files_named, names_a_dataset

    if config.model.path.startswith(("/", ".", "~")) and not Path(config.model.path).expanduser().is_dir():
        raise UserError(f"model.path: {config.model.path} is not a folder (from {Path.cwd()}).")
    for key, sources in config.data.sources().items():
        for source in sources:
            for name in source.paths:
                if not is_url(name) and not names_a_dataset(name, source):
                    files_named(name, source, key)


def _check_as_train_would(config: Config) -> None:
    from unbroken.objectives import objective_class
    from unbroken.optim import update_rule
    from unbroken.runs.inputs import build_objective, locate_models
    from unbroken.training.run import resolve

    objective_class(config.objective.name)
    update_rule(config.optimizer)
    try:
        locate_models(config, weights=False)
    except (UserError, RunFailed, OSError) as error:  # an earlier job may yet write it, or only the nodes reach it
        warn(f"The model's settings are not checked until the job starts: {summarise(error)}")
        return
    spec = resolve(config, None, weights=False)
    build_objective(spec.config, spec.models()[0])


def _directive_word(word: str) -> str:
    """Quote a word for an #SBATCH line. sbatch knows quotes and backslashes, but no expansions."""
    if re.search(r"[\x00-\x1f]", word):
        raise UserError(f"An option for sbatch cannot hold a line break or a control character: {word!r}.")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def _seconds(limit: str) -> float:
    """Parse a time in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if limit.lower() in ("0", "infinite", "unlimited"):
        return float("inf")
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        raise UserError(f"--time: got {limit!r}, but it should be minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
