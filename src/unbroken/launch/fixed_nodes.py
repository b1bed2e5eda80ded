"""The controller's back end for a fixed set of nodes, as in a step of a Slurm job or a drill."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from unbroken.clock import Stopwatch
from unbroken.config import Config
from unbroken.errors import RunFailed, UserError, some_of
from unbroken.launch.agent_pool import AgentPool, Failure, NodeLost, RemoteAgent
from unbroken.launch.controller import Assignment, Controller
from unbroken.launch.rpc import LOOPBACK
from unbroken.resilience.notices import Notices

# After the first agent has called. The others may still be fetching a container's image.
_SECONDS_TO_ASSEMBLE = 600.0


@dataclass(frozen=True)
class NodeRange:
    least: int
    most: int

    @classmethod
    def parse(cls, text: str) -> Self:
        counts = (
            [int(count) for count in text.split("-")] if re.fullmatch(r"[1-9]\d{0,8}(-[1-9]\d{0,8})?", text) else []
        )
        if not counts or counts[0] > counts[-1]:
            raise UserError(f"--nodes: got {text!r}, but it should be a number, or a range such as 2-8.")
        return cls(counts[0], counts[-1])


class TooFewNodes(RunFailed):
    """The job has fewer sound nodes than the run's minimum."""


class FixedNodes(Controller):
    """The caller starts the agents. Each has one rank, and a `place` with its `task` number and its `local_rank`.

    Args:
        nodes: How many nodes train. Any beyond the most are spares.
        agents: How many agents there are, in all and on each node.
        address: Where the controller listens, and rank 0 too while it is on `own_node`.
    """

    def __init__(
        self,
        config: Config,
        notices: Notices,
        nodes: NodeRange,
        agents: tuple[int, int],
        job: tuple[str, int],
        address: str = LOOPBACK,
        own_node: str | None = None,
    ) -> None:
        super().__init__(config, notices, AgentPool(address, self._heed_an_agent), job)
        self._nodes = nodes
        self._expected, self._per_node = agents
        self._address = address
        self._own_node = own_node
        self.nodes_in_use = 0

    def assemble(self, has_ended: Callable[[], bool]) -> bool:
        """Wait for the agents, and return whether there is a start to be made."""
        waited = Stopwatch()
        while self.agents.callers < self._expected and waited.seconds() < _SECONDS_TO_ASSEMBLE:
            if has_ended() or (self.agents.callers and self.notices.pending()):
                return False
            if not self.agents.callers:
                waited = Stopwatch()
            self.agents.listen()
        return True

    def place(self) -> Assignment:
        self.agents.listen(0)
        nodes = self._sound_nodes()
        if len(nodes) < self._nodes.least:
            raise TooFewNodes(f"The job has {len(nodes)} sound nodes left, and the run needs {self._nodes.least}.")
        nodes = nodes[: self._nodes.most]
        agents = [agent for agent in self._living() if agent.node in nodes]
        if self.nodes_in_use:
            print(f"Going on with {len(agents)} ranks on {some_of(nodes, 8)}", flush=True)
        self.nodes_in_use = len(nodes)

        first = agents[0]
        address = self._address if first.node == self._own_node else first.link.peer
        shared = {
            "MASTER_ADDR": LOOPBACK if len(nodes) == 1 else address,
            "MASTER_PORT": os.environ.get("MASTER_PORT") or str(first.port),
            "WORLD_SIZE": str(len(agents)),
            "LOCAL_WORLD_SIZE": str(self._per_node),
        }
        return {
            agent: [shared | {"RANK": str(rank), "LOCAL_RANK": str(agent.place["local_rank"])}]
            for rank, agent in enumerate(agents)
        }

    def lost_nodes(self, failure: Failure) -> NodeLost | None:
        """Nothing starts an agent again, so one that has gone takes its node with it."""
        if not failure.lost:
            return None
        for node in failure.lost:
            self.exclude(node, "its agent has gone or is silent")
        return NodeLost(f"Lost node {some_of(failure.lost)}.")

    def can_spare(self, node: str) -> bool:
        return len(self._sound_nodes()) > self._nodes.least

    def watch(self) -> None:
        """The caller signals its agents, so a notice reaches the ranks even while this thread is held up."""

    def _living(self) -> list[RemoteAgent]:
        return sorted(self.agents.living(), key=lambda agent: agent.place["task"])

    def _sound_nodes(self) -> list[str]:
        """Return the nodes that have all their agents, in the job's order."""
        agents = Counter(agent.node for agent in self._living())
        complete = [node for node, count in agents.items() if count == self._per_node]
        return [node for node in complete if node not in self.excluded]

    def _heed_an_agent(self) -> None:
        """Post a notice that has reached only the agents, so that it ends the restarts too."""
        if not self.notices.received:
            self.notices.received.append("a signal to an agent")
