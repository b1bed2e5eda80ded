"""A cluster on this machine, so that a node can be lost: each rank has an agent of its own, and spare agents wait.

Run it as `python -m unbroken.launch.drill.cluster RANKS SPARES CONFIG [KEY=VALUE ...]`. The agents are Slurm's.
A spare takes the last rank's GPU, so that rank's node is the one to kill, or to make compute wrongly.
"""

import os
import subprocess
import sys
import uuid

import torch

from unbroken.config import load_config
from unbroken.errors import RunFailed
from unbroken.launch.drill.session import FAULT_FILE
from unbroken.launch.fixed_nodes import FixedNodes, NodeRange
from unbroken.launch.slurm import handover
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import forgiving_console


def train(ranks: int, spares: int, file: str, overrides: list[str]) -> Outcome:
    config = load_config(file, overrides)
    notices = Notices().listen()
    controller = FixedNodes(config, notices, NodeRange(ranks, ranks), (ranks + spares, 1), (uuid.uuid4().hex, 0))
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)), "GLOO_SOCKET_IFNAME": "lo"}
    handover.hand_over(config, probe="")
    agents = []
    for task in range(ranks + spares):
        place = {
            "SLURMD_NODENAME": f"node{task}",
            "SLURM_PROCID": str(task),
            "SLURM_LOCALID": str(min(task, ranks - 1)),
        }
        module = ["unbroken", "slurm-agent"]
        if task == ranks - 1 and FAULT_FILE in os.environ:
            module = ["unbroken.launch.drill.bad_agent"]
        command = [sys.executable, "-m", *module]
        agents.append(
            subprocess.Popen(command, env=defaults | dict(os.environ) | controller.agents.environment | place)
        )
    try:
        if not controller.assemble(lambda: any(agent.poll() is not None for agent in agents)):
            raise RunFailed("An agent has ended before the first start.")
        return controller.run()
    finally:
        for agent in agents:
            agent.kill()
            agent.wait()


if __name__ == "__main__":
    forgiving_console()
    sys.exit(train(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:]).exit_code)
