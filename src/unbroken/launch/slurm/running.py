"""A job's step while it runs: srun with the agents, and the thread of their controller."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass

from unbroken.clock import Stopwatch
from unbroken.config import Config
from unbroken.errors import RunFailed, UserError
from unbroken.launch.fixed_nodes import FixedNodes, NodeRange, TooFewNodes
from unbroken.launch.restarts import BudgetSpent, FailureBudget
from unbroken.launch.rpc import LOOPBACK
from unbroken.launch.slurm import task
from unbroken.launch.slurm.control import first_address
from unbroken.launch.slurm.step import JobLayout
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import printable, warn

# After that srun is only waiting for a node that has gone.
_SECONDS_TO_LEAVE = 5.0
# From 24.11 on, a site may have Slurm kill a whole step for one process that runs out of memory.
_OUTLIVE_A_RANK_OUT_OF_MEMORY = {"SLURM_OOM_KILL_STEP": "0"}
_SRUNS_CODE_FOR_OUT_OF_MEMORY = 253


@dataclass(frozen=True)
class StepEnding:
    """How a step ended.

    Attributes:
        is_final: Another start would change nothing, or undo a `stop`.
        failure: What a requeue would spend the budget on, if anything.
        has_lost_nodes: That is what failed, which counts only for a start that has saved nothing.
    """

    code: int
    is_final: bool
    failure: str | None = None
    has_lost_nodes: bool = False


class JobStep:
    """Starts `command` from the batch script, which runs on the node that Slurm calls `host`."""

    def __init__(
        self, command: list[str], config: Config, notices: Notices, layout: JobLayout, nodes: NodeRange, host: str
    ) -> None:
        job = task.job()
        assert job is not None
        self._config = config
        self._notices = notices
        self._job = job
        is_on_one_node = os.environ.get("SLURM_JOB_NUM_NODES") == "1"
        address = os.environ.get("MASTER_ADDR") or (LOOPBACK if is_on_one_node else first_address(host))
        agents = (layout.ranks, layout.ranks_per_node)
        self._controller = FixedNodes(config, notices, nodes, agents, job, address, task.node())
        environment = os.environ | _OUTLIVE_A_RANK_OUT_OF_MEMORY | self._controller.agents.environment
        self._srun = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        self._told = False
        self._result: Future[StepEnding] = Future()
        threading.Thread(target=self._run, name="step", daemon=True).start()

    @property
    def nodes_in_use(self) -> int:
        return self._controller.nodes_in_use

    @property
    def faulty_nodes(self) -> set[str]:
        return set(self._controller.faulty)

    def tell_to_leave(self) -> None:
        if not self._told:
            self._told = True
            self._srun.send_signal(signal.SIGUSR1)  # which it passes to the agents; on SIGTERM it would kill them

    def end_within(self, seconds: float) -> bool:
        return not wait([self._result], seconds).not_done

    def wait(self) -> StepEnding:
        return self._result.result()

    def _run(self) -> None:
        try:
            result = self._train()
            self._dismiss()
        except Exception as error:
            self._srun.terminate()
            self._result.set_exception(error)
        else:
            self._result.set_result(result)

    def _train(self) -> StepEnding:
        controller = self._controller
        if not controller.assemble(lambda: self._srun.poll() is not None):
            return self._without_a_start()
        budget = FailureBudget.recalled(self._config, *self._job, self._notices.job_started)
        try:
            outcome = controller.run(budget)
        except (UserError, BudgetSpent) as error:
            print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
            return StepEnding(2 if isinstance(error, UserError) else 1, is_final=True)
        except RunFailed as error:
            warn(str(error))
            return StepEnding(1, is_final=False, failure=str(error), has_lost_nodes=isinstance(error, TooFewNodes))
        return StepEnding(outcome.exit_code, is_final=outcome is not Outcome.INTERRUPTED)

    def _without_a_start(self) -> StepEnding:
        """A notice has come while the agents were starting, or srun has ended with the highest of their codes."""
        code = self._srun.poll()
        if code is not None and code < 0:
            code = 128 - code
        if code is None or code == Outcome.INTERRUPTED.exit_code or (self._told and code == 128 + signal.SIGUSR1):
            return StepEnding(Outcome.INTERRUPTED.exit_code, is_final=False)
        if code == _SRUNS_CODE_FOR_OUT_OF_MEMORY:
            how = "ran out of the job's memory, which --mem sets"
        elif code > 128:
            how = f"was killed by signal {code - 128}"
        else:
            how = f"failed with exit code {code}"
        return StepEnding(code, is_final=code in (0, 2), failure=f"A task {how}.")

    def _dismiss(self) -> None:
        waited = Stopwatch()
        while self._srun.poll() is None:
            self._controller.agents.dismiss_all()
            if waited.seconds() > _SECONDS_TO_LEAVE:
                self._srun.kill()  # Slurm ends what is left of the step with the job
            time.sleep(0.05)
