"""The body of a batch script: start the ranks with srun, pass warnings on, and decide whether to requeue."""

import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from unbroken.config import Config, load_config
from unbroken.errors import RunFailed, UserError, summarise
from unbroken.launch.budget import FailureBudget
from unbroken.launch.slurm import task
from unbroken.launch.slurm.control import first_address, kill_wait
from unbroken.launch.slurm.job import BatchJob, Standing, standing, why_not_requeue
from unbroken.launch.slurm.step import Layout, StepOptions, own_environment
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.runs.run_dir import RunDir
from unbroken.tracking.console import warn

# The exit codes after which another start would change nothing, or undo a `stop`.
_FINAL = (0, 2)
_TICK = 0.1


def run_batch(config_file: str, overrides: list[str], notices: Notices, options: StepOptions) -> int:
    """Do a batch script's work, and return its exit code."""
    if not task.job():
        raise UserError("This command is for a batch script. Submit one with `unbroken slurm`.")
    if not shutil.which("srun"):
        raise UserError(
            "Slurm's srun is not on the PATH of the batch script. If that runs in a container, "
            "give the container's options to --srun-options, and not to sbatch."
        )
    job = BatchJob.current()
    layout = Layout.of(job.request, os.environ)
    environment = own_environment(os.environ, job)
    os.environ.clear()
    os.environ.update(environment)
    with _final_if_it_fails(job):
        config = load_config(config_file, overrides)
    batch = Batch(job, config, notices)

    print(f"Start {job.restarts + 1}: {layout.ranks} ranks on {os.environ['SLURM_JOB_NODELIST']}", flush=True)
    if layout.lacks_cpus:
        warn(
            f"A node has {layout.ranks_per_node} ranks but fewer CPUs, which is slow. "
            f"Submit with --ntasks-per-node={layout.ranks_per_node} and --cpus-per-task, or with --exclusive."
        )
    train = [*options.interpreter(), "-m", "unbroken", "train", "--", config_file, *overrides]
    return batch.supervise(Ranks(["srun", *layout.srun_options(), *options.srun, *train]))


class Ranks:
    """The ranks of one start, under srun."""

    def __init__(self, command: list[str]) -> None:
        meeting_point = {
            "MASTER_ADDR": os.environ.get("MASTER_ADDR") or first_address(os.environ["SLURM_JOB_NODELIST"]),
            "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_free_port()),
        }
        environment = os.environ | meeting_point | {task.OUR_STEP: "1"}
        self._srun = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        self._told = False

    def tell_to_leave(self) -> None:
        if not self._told:
            self._told = True
            self._srun.send_signal(signal.SIGUSR1)  # which it passes to the ranks; on SIGTERM it would kill them

    def end_within(self, seconds: float) -> bool:
        try:
            self._srun.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        return True

    def wait(self) -> int:
        """Wait for the ranks, and return the highest of their exit codes."""
        code = self._srun.wait()
        if self._told and code in (-signal.SIGUSR1, 128 + signal.SIGUSR1):  # before anything was listening
            return Outcome.INTERRUPTED.exit_code
        if code >= 0:
            return code
        return 128 - code


class Batch:
    """Watches the ranks of one start, and leaves the job requeued or ended."""

    def __init__(self, job: BatchJob, config: Config, notices: Notices) -> None:
        self._job = job
        self._config = config
        self._notices = notices
        self._saved_before = self._stored_work()

    def supervise(self, ranks: Ranks) -> int:
        heeded = 0
        while not ranks.end_within(_TICK):
            if self._notices.received:
                ranks.tell_to_leave()
            terminations = self._notices.received.count("SIGTERM")
            if terminations > heeded:
                heeded = terminations
                if ending := self._requeue_if_ending():
                    return self._see_out(ranks, ending)
        code = ranks.wait()
        self._conclude(code)
        return code

    def _requeue_if_ending(self) -> Standing | None:
        """Requeue a job that Slurm is ending, since SIGKILL may come before the ranks have saved. Return why it is."""
        try:
            record = self._job.record()
            now = standing(record, self._job.restarts)
            if now is Standing.RUNNING or why_not_requeue(record, self._job.restarts):
                return None
            self._job.requeue()
        except RunFailed as error:  # leaving now would cut the ranks' save short
            warn(f"{error} It is tried again when the ranks have ended.")
            return None
        return now

    def _see_out(self, ranks: Ranks, ending: Standing) -> int:
        """Give the ranks of a requeued job what time is left. A time limit that brings no checkpoint is a failure."""
        try:
            if ending is Standing.TIMED_OUT:
                run_has_ended = ranks.end_within(kill_wait() / 2) and ranks.wait() in _FINAL
                if not run_has_ended and not self._has_saved():
                    self._spend("The time limit came before a save; ask for a longer --time or an earlier warning.")
        finally:
            code = ranks.wait()
        if code in _FINAL:
            self._job.keep_ended()
        return code

    def _conclude(self, code: int) -> None:
        if code in _FINAL:
            self._job.keep_ended()
            return
        record = self._job.record()
        if reason := why_not_requeue(record, self._job.restarts):
            print(f"Not requeueing: {reason}.", flush=True)
            return
        was_preempted = standing(record, self._job.restarts) is Standing.PREEMPTED
        if not was_preempted and (cause := self._failure(code)):
            self._spend(cause)
        self._job.requeue()

    def _failure(self, code: int) -> str | None:
        if code > 128:
            return f"A rank was killed by signal {code - 128}."
        if code != Outcome.INTERRUPTED.exit_code:
            return f"A rank failed with exit code {code}."
        if "SIGUSR1" in self._notices.received and not self._has_saved():
            return "The time limit's warning came before the first step; ask for a longer --time."
        return None

    def _spend(self, cause: str) -> None:
        job = task.job()
        assert job is not None
        name, restarts = job
        with _final_if_it_fails(self._job):
            budget = FailureBudget.recalled(self._config, name, restarts, self._notices.job_started)
            budget.spend(cause)
        warn(f"{cause} Each rank's output is above, after its number. This is {budget}.")

    def _has_saved(self) -> bool:
        return self._stored_work() != self._saved_before

    def _stored_work(self) -> tuple[object, ...] | None:
        try:
            return RunDir.of(self._config.run_dir).stored_work()
        except OSError as error:
            warn(f"Cannot list the run's checkpoints: {summarise(error)}")
            return None


@contextmanager
def _final_if_it_fails(job: BatchJob) -> Iterator[None]:
    try:
        yield
    except (UserError, RunFailed):
        job.keep_ended()
        raise


def _free_port() -> int:
    """The batch script runs on the job's first node, as rank 0 does."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
