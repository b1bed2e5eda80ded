"""The srun command that starts a job's ranks, and the environment that it gets."""

import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from unbroken.errors import UserError
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.launch.slurm.job import BatchJob, Record
from unbroken.launch.slurm.resources import gpus_in

# How Pyxis's options begin, according to its README, and Slurm's own for OCI containers.
CONTAINER_OPTIONS = ("--container", "--no-container")

# sbatch hands on the variables of a job that calls it, and overwrites only those for options that it was given.
# srun would take these for a request. Without them, a step gets what its own job has.
_REQUESTS = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_", "SLURM_MEM_PER_", "SLURM_GPUS_PER_", "SLURM_TRES_PER_")
# What a step sets for its tasks, and srun would apply to the next step.
_OF_A_STEP = ("SLURM_STEP", "SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DIST", "SLURM_OVERCOMMIT", "SLURM_THREADS_PER_")


@dataclass(frozen=True)
class StepOptions:
    """The user's say in how the ranks start: more options for srun, and the command that runs Python."""

    srun: tuple[str, ...] = ()
    python: tuple[str, ...] = ()

    @classmethod
    def parse(cls, srun: str, python: str) -> Self:
        return cls(_words(srun, "--srun-options"), _words(python, "--python"))

    @property
    def names_a_container(self) -> bool:
        return any(word.startswith(CONTAINER_OPTIONS) for word in self.srun)

    def srun_from(self, folder: str) -> list[str]:
        """Return the options for srun, with a Pyxis container started in `folder`, and not in its image's own."""
        words = list(self.srun)
        named = {word.partition("=")[0] for word in words}
        if not named & {"--container-image", "--container-name"} or "--container-workdir" in named:
            return words
        mounts = []
        while place := next((n + 1 for n, word in enumerate(words) if word.startswith("--container-mounts")), 0):
            option = words.pop(place - 1)
            mounts += (option.partition("=")[2] if "=" in option else words.pop(place - 1)).split(",")
        # A mount is SOURCE[:TARGET[:FLAGS]].
        if not any(Path(folder).is_relative_to(mount.split(":")[:2][-1]) for mount in mounts):
            mounts.append(f"{folder}:{folder}")
        return [*words, f"--container-mounts={','.join(mounts)}", f"--container-workdir={folder}"]

    @property
    def may_see_other_files(self) -> bool:
        return self.names_a_container or bool(self.python)

    def interpreter(self) -> tuple[str, ...]:
        if self.python:
            return self.python
        if self.names_a_container:
            return ("python3",)
        return (sys.executable,)

    def arguments(self) -> list[str]:
        """Return the options of `unbroken slurm-job` that say the same."""
        named = {"--srun-options": self.srun, "--python": self.python}
        return [f"{name}={shlex.join(words)}" for name, words in named.items() if words]


def _words(text: str, option: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise UserError(f"{option}: cannot split {text!r} into words as a shell would: {error}.") from error


@dataclass(frozen=True)
class NodeOptions:
    """The user's say in which nodes train.

    Attributes:
        least: The fewest that the run goes on with, rather than be requeued. By default it is all but the spares.
        spares: How many wait to replace others, as far as that leaves `least`.
        grow_after: For how long idle nodes must have been able to replace lost ones before the job is requeued.
    """

    least: int | None = None
    spares: int = 0
    grow_after: float = 600

    def range_in(self, allocated: int) -> NodeRange:
        most = min(allocated, max(allocated - self.spares, self.least or 1))
        return NodeRange(min(self.least or most, most), most)


@dataclass(frozen=True)
class JobLayout:
    """How many ranks a job starts, and what there is for them.

    Attributes:
        cpus_per_node: That of the smallest node.
        unasked_gpus: A node's GPUs, if the job has them only for being exclusive. A step must then ask for them.
    """

    nodes: int
    ranks_per_node: int
    cpus_per_node: int
    cpus_per_task: int
    binds_gpus: bool
    unasked_gpus: int = 0

    @classmethod
    def of(cls, request: Record, environment: Mapping[str, str]) -> Self:
        """Work the layout out from the job's record, and from those variables that Slurm sets afresh for each job."""
        nodes = int(environment["SLURM_JOB_NUM_NODES"])
        ranks_per_node = int(request["NtasksPerN:B:S:C"].partition(":")[0])
        gpus_on_node = int(environment.get("SLURM_GPUS_ON_NODE", 0))
        # An exclusive job has all of a node's GPUs, but its steps get only as many as it asked for.
        asked_per_node = gpus_in(request.get("TresPerNode", "")) or gpus_in(request.get("TresPerJob", "")) // nodes
        ranks_per_node = ranks_per_node or asked_per_node or gpus_on_node or 1
        asks_for_gpus = any(gpus_in(value) for name, value in request.items() if name.startswith("TresPer"))
        groups = environment["SLURM_JOB_CPUS_PER_NODE"].split(",")  # as in 64(x2),32
        return cls(
            nodes=nodes,
            ranks_per_node=ranks_per_node,
            cpus_per_node=min(int(group.partition("(")[0]) for group in groups),
            cpus_per_task=int(request["CPUs/Task"]),
            binds_gpus=gpus_in(request.get("TresPerTask", "")) > 0 or "SLURM_NTASKS_PER_GPU" in environment,
            unasked_gpus=0 if asks_for_gpus else gpus_on_node,
        )

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def lacks_cpus(self) -> bool:
        return self.cpus_per_node < self.ranks_per_node

    def srun_options(self) -> list[str]:
        options = [f"--nodes={self.nodes}", f"--ntasks={self.ranks}", f"--ntasks-per-node={self.ranks_per_node}"]
        options += ["--distribution=block", "--label", "--export=ALL"]
        options += ["--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--mpi=none"]  # the agents that are left go on
        # A job that asks for GPUs but no tasks is given one task's CPUs, which its ranks then share.
        if self.lacks_cpus:
            options.append("--overcommit")
        elif self.cpus_per_task > 1:
            share = self.cpus_per_node // self.ranks_per_node
            options.append(f"--cpus-per-task={min(self.cpus_per_task, share)}")
        if self.unasked_gpus:
            options.append(f"--gpus-per-node={self.unasked_gpus}")
        if self.binds_gpus:
            options.append("--gpu-bind=none")  # NCCL needs to see a rank's neighbours' GPUs
        return options


def own_environment(environment: Mapping[str, str], job: BatchJob) -> dict[str, str]:
    """Return a batch script's environment without what may have come from a job or a rank that submitted it.

    A MASTER_ADDR that another job's batch script has exported cannot be told from the user's choice, and so stays.
    """
    names = ["RANK", "WORLD_SIZE", "SLURM_GPUS", "SLURM_RESTART_COUNT"]
    prefixes = list(_REQUESTS)
    if "ArrayJobId" not in job.request:
        prefixes.append("SLURM_ARRAY_")
    if "TresBind" not in job.request:
        names.append("SLURM_TRES_BIND")
    if "SLURM_STEP_ID" in environment:
        prefixes += _OF_A_STEP
        if "RANK" in environment:
            names += ["MASTER_ADDR", "MASTER_PORT"]
    own = {
        name: value for name, value in environment.items() if name not in names and not name.startswith(tuple(prefixes))
    }
    if job.restarts:
        own["SLURM_RESTART_COUNT"] = str(job.restarts)
    return own
