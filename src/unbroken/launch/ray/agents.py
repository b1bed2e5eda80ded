"""Starts an agent on each node that has workers. It outlives them, with the node's snapshots and spares."""

import multiprocessing
import os
from collections.abc import Callable, Container
from typing import Any

import ray
from ray.exceptions import RayError

from unbroken.clock import Stopwatch
from unbroken.config import Config
from unbroken.errors import RankError, some_of
from unbroken.launch.agent_pool import AgentPool, RemoteAgent
from unbroken.launch.ray.cluster import follow_driver, last_line, node_name, on_node
from unbroken.launch.ray.mailbox import WorkerPlacement
from unbroken.launch.remote_agent import serve
from unbroken.processes import die_with
from unbroken.resilience.notices import Notices
from unbroken.tracking.console import forgiving_console

_SECONDS_TO_CALL = 300
_READ_BY_IMPORTS = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


class AgentHosts:
    """The Ray tasks that start the agents. After that, an agent speaks only on its connection to the pool."""

    def __init__(self, config: Config, job_started: float, agents: AgentPool) -> None:
        self._config = config
        self._job_started = job_started
        self._tasks: dict[str, Any] = {}
        self._agents = agents

    def gather(
        self, placements: list[WorkerPlacement], is_called_off: Callable[[], bool]
    ) -> dict[RemoteAgent, list[WorkerPlacement]] | None:
        """Return each node's agent with that node's placements, in the order of the ranks."""
        names = {node: node_name(node) for node in {placement.node for placement in placements}}
        nodes: dict[str, list[WorkerPlacement]] = {}
        for placement in placements:
            nodes.setdefault(names[placement.node], []).append(placement)
        self._agents.listen(0)
        for agent in self._agents.living():
            if not _stays(agent, nodes):
                self._agents.dismiss(agent)
        for name in nodes.keys() - self._by_node().keys():
            self._start(name, nodes[name][0])
        waited = Stopwatch()
        while missing := nodes.keys() - self._by_node().keys():
            if is_called_off():
                return None
            if waited.seconds() > _SECONDS_TO_CALL:
                raise RankError(f"The agent on {some_of(sorted(missing))} has not called in {_SECONDS_TO_CALL} s.")
            for name in missing:
                self._check_starting(name)
            self._agents.listen()
        agents = self._by_node()
        return {agents[name]: own for name, own in nodes.items()}

    def would_strand_a_snapshot(self, placements: list[WorkerPlacement]) -> bool:
        """Whether the newest snapshot needs an agent that `gather` would dismiss."""
        from unbroken.checkpoint.snapshots import complete_snapshots

        nodes = set(map(node_name, {placement.node for placement in placements}))
        agents = self._agents.living()
        if all(_stays(agent, nodes) for agent in agents):
            return False
        everything = self._agents.held()
        kept = [held for agent, held in zip(agents, everything, strict=True) if _stays(agent, nodes)]
        newest = [snapshot.step for snapshot in complete_snapshots(everything)[:1]]
        newest_kept = [snapshot.step for snapshot in complete_snapshots(kept)[:1]]
        return newest != newest_kept

    def missing_on(self, placements: list[WorkerPlacement]) -> set[str]:
        """Return the nodes of these placements that have no agent."""
        self._agents.listen(0)
        return {node for node in {placement.node for placement in placements} if node_name(node) not in self._by_node()}

    def _by_node(self) -> dict[str, RemoteAgent]:
        return {agent.node: agent for agent in self._agents.living()}

    def _start(self, name: str, placement: WorkerPlacement) -> None:
        if earlier := self._tasks.get(name):  # its agent may be frozen, or call late
            ray.cancel(earlier, force=True)
        early = {key: value for key, value in placement.environment.items() if key in _READ_BY_IMPORTS}
        task = on_node(placement.node, _host, max_retries=0, name="agent")
        environment = early | self._agents.environment
        self._tasks[name] = task.remote(self._config, name, self._job_started, environment, os.getcwd())

    def _check_starting(self, name: str) -> None:
        ended, _ = ray.wait([self._tasks[name]], timeout=0)
        if not ended:
            return
        try:
            cause = f"it exited with code {ray.get(ended[0])}"
        except RayError as error:
            cause = last_line(error)
        raise RankError(f"The agent on {name} did not start: {cause}.")


def _stays(agent: RemoteAgent, nodes: Container[str]) -> bool:
    """Return whether to keep an agent. It would hold an idle node, and after a signal it would end new ranks."""
    return agent.node in nodes and not agent.was_signalled


def _host(config: Config, node: str, job_started: float, environment: dict[str, str], folder: str) -> int | None:
    """Run the agent in a new process, since one of Ray's has threads and so cannot fork ranks."""
    arguments = (config, node, job_started, environment, folder, os.getpid())
    agent = multiprocessing.get_context("spawn").Process(target=_be_an_agent, args=arguments)
    agent.start()
    agent.join()
    return agent.exitcode


def _be_an_agent(
    config: Config, node: str, job_started: float, environment: dict[str, str], folder: str, parent: int
) -> None:
    die_with(parent)
    notices = Notices(job_started).listen()
    forgiving_console()
    follow_driver(folder)
    os.environ.update(environment)
    serve(config, notices, node, {})
