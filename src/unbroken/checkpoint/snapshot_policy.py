"""When snapshots are taken, where their copies go, and whether a node has the memory for them."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SECONDS_AT_RISK = 5.0
STALL_SHARE = 0.02
# The rest is for the data, the export, and on a CPU the activations.
MEMORY_SHARE = 0.5
# Steps and copies vary, so their last times count for a little more.
_MARGIN = 1.25


@dataclass(frozen=True)
class Pace:
    """How long the last step and the last snapshot took, and how long each of the last few held training up."""

    step: float = 0.0
    snapshot: float = 0.0
    stalls: tuple[float, ...] = (0.0, 0.0, 0.0)

    def is_due(self, since_the_last: float) -> bool:
        """Return whether a snapshot after the next step would complete too late."""
        return since_the_last + _MARGIN * (self.step + self.snapshot) >= SECONDS_AT_RISK

    def is_too_soon(self, since_the_last: float) -> bool:
        """Return whether another snapshot now would stall training for more than `STALL_SHARE` of the time.

        It goes by the shortest stall, or one pause of a rank would stop snapshots for fifty times its length.
        """
        return since_the_last * STALL_SHARE < min(self.stalls)


def partners(nodes: list[str]) -> dict[int, int]:
    """Given each rank's node, return for each rank the one on another node that keeps its copy. No rank keeps two.

    Where one node has more than half of the ranks, some of them get no partner.
    """
    order = sorted(range(len(nodes)), key=lambda rank: nodes.index(nodes[rank]))
    shift = max(Counter(nodes).values())
    pairs = zip(order, order[shift:] + order[:shift], strict=True)
    return {rank: partner for rank, partner in pairs if nodes[rank] != nodes[partner]}


def bytes_by_node(nodes: list[str], sizes: list[int]) -> Counter[str]:
    """Return each node's bytes of snapshots: two of each of its ranks' files, and two of each copy that it keeps."""
    needs: Counter[str] = Counter()
    for node, size in zip(nodes, sizes, strict=True):
        needs[node] += 2 * size
    for rank, partner in partners(nodes).items():
        needs[nodes[partner]] += 2 * sizes[rank]
    return needs


def free_bytes(root: Path = Path("/")) -> int:
    """Return the host memory that this process can still take, under the limits of its control groups too."""
    free = [psutil.virtual_memory().available]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        limit_file = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        for group in (Path(path), *Path(path).parents) if limit_file else ():
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # no such group in this container, or "max"
                free.append(int((folder / str(limit_file)).read_text()) - _unreclaimable(folder))
    return min(free)


def _unreclaimable(group: Path) -> int:
    sizes = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    names = ("anon", "shmem") if "anon" in sizes else ("total_rss", "total_shmem")
    return sum(int(sizes.get(name, 0)) for name in names)
