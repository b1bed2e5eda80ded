"""What a job asks Slurm for besides its GPUs. By itself, Slurm gives each task one CPU and little memory."""

import re
from dataclasses import dataclass
from typing import Self

from unbroken.launch.slurm.control import Node

# How sbatch's options begin that settle each of them.
_NAME_TASKS = ("-n", "--ntasks", "--exclusive")
_NAME_CPUS = ("-c", "--cpus-per-", "--mincpus", "--exclusive")
_NAME_MEMORY = ("--mem=", "--mem-per-")
# For nodes that Slurm does not describe. Few machines have less beside each GPU.
_CPUS_PER_GPU = 4
_MIB_PER_GPU = 32 * 1024


@dataclass(frozen=True)
class Gpus:
    """A number of GPUs, and their `kind` if one is named."""

    count: int
    kind: str | None = None

    @classmethod
    def listed(cls, resources: str) -> list[Self]:
        """Read a list of generic resources, such as gpu:8(S:0-1) or gres/gpu:h100:8,gres/nvme:1."""
        found = []
        for resource in re.sub(r"\(.*?\)", "", resources).split(","):
            name, *details = re.split("[:=]", re.sub("^gres[:/]", "", resource))
            if name == "gpu":
                count = int(details.pop()) if details and details[-1].isdecimal() else 1
                found.append(cls(count, details[0] if details else None))
        return found

    def are_on(self, node: Node) -> bool:
        return sum(each.count for each in self.listed(node.resources) if self.kind in (None, each.kind)) >= self.count


def gpus_in(resources: str) -> int:
    return sum(gpus.count for gpus in Gpus.listed(resources))


def has_gpus(node: Node, gpus: list[Gpus]) -> bool:
    return all(each.are_on(node) for each in gpus)


def reservation(gpus: list[Gpus], is_a_range: bool, nodes: list[Node], named: list[str]) -> list[str]:
    """Return the options that give a job its GPUs' share of a node, apart from what the user has `named`.

    `nodes` are the partition's, if Slurm has listed them. Each of `named` is an option with its value, as in --mem=8G.
    """

    def names(beginnings: tuple[str, ...]) -> bool:
        return any(option.startswith(beginnings) for option in named)

    count = sum(each.count for each in gpus)
    fitting = [node for node in nodes if has_gpus(node, gpus)]
    options = []
    is_whole = not count or (bool(fitting) and all(gpus_in(node.resources) == count for node in fitting))
    # A count of tasks would hold Slurm to the least number of nodes, so a range takes its CPUs as whole nodes.
    if (is_a_range and count and not names(_NAME_TASKS)) or (is_whole and not names(_NAME_CPUS)):
        options.append("--exclusive")
    elif count and not names(_NAME_TASKS):
        options.append(f"--ntasks-per-node={count}")
    if "--exclusive" in options or names(("--exclusive",)):
        return options if names(_NAME_MEMORY) else [*options, "--mem=0"]
    if not count:  # the user has named its CPUs, and nothing tells its share of the memory
        return options

    cpus = min((node.cpus // gpus_in(node.resources) for node in fitting), default=_CPUS_PER_GPU)
    mib = min((node.mib // gpus_in(node.resources) for node in fitting), default=_MIB_PER_GPU)
    if not names(_NAME_CPUS):
        options.append(f"--cpus-per-gpu={max(1, cpus)}" if names(_NAME_TASKS) else f"--cpus-per-task={max(1, cpus)}")
    if not names(_NAME_MEMORY):
        options.append("--mem=0" if is_whole else f"--mem={mib * count}M")
    return options
