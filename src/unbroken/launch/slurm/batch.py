"""The body of a batch script: start the agents with srun, pass warnings on, and decide whether to requeue."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from unbroken.config import Config, load_config
from unbroken.errors import RunFailed, UserError, summarise
from unbroken.launch.restarts import FailureBudget
from unbroken.launch.slurm import handover, task
from unbroken.launch.slurm.control import kill_wait
from unbroken.launch.slurm.growth import Growth
from unbroken.launch.slurm.guard import guarded
from unbroken.launch.slurm.job import BatchJob, Standing, standing, why_not_requeue
from unbroken.launch.slurm.running import JobStep, StepEnding
from unbroken.launch.slurm.step import JobLayout, NodeOptions, StepOptions, own_environment
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.runs.probe import planted
from unbroken.runs.run_dir import RunDir
from unbroken.storage import is_url
from unbroken.tracking.console import warn

_TICK = 0.1


def run_batch(
    config_file: str, overrides: list[str], notices: Notices, options: StepOptions, nodes: NodeOptions
) -> int:
    """Do a batch script's work, and return its exit code."""
    if not task.job():
        raise UserError("This command is for a batch script. Submit one with `unbroken slurm`.")
    if not shutil.which("srun"):
        raise UserError(
            "Slurm's srun is not on the PATH of the batch script. If that runs in a container, "
            "give the container's options to --srun-options, and not to sbatch."
        )
    job = BatchJob.current()
    layout = JobLayout.of(job.request, os.environ)
    environment = own_environment(os.environ, job)
    os.environ.clear()
    os.environ.update(environment)
    with _final_if_it_fails(job):
        config = handover.frozen_config(overrides) if config_file == "-" else load_config(config_file, overrides)
    batch = Batch(job, config, notices)

    training = nodes.range_in(layout.nodes)
    spares = f", with {layout.nodes - training.most} to spare" if training.most < layout.nodes else ""
    ranks = training.most * layout.ranks_per_node
    print(f"Start {job.restarts + 1}: {ranks} ranks on {os.environ['SLURM_JOB_NODELIST']}{spares}", flush=True)
    if layout.lacks_cpus:
        warn(
            f"A node has {layout.ranks_per_node} ranks but fewer CPUs, which is slow. "
            f"Submit with --ntasks-per-node={layout.ranks_per_node} and --cpus-per-task, or with --exclusive."
        )
    agent = [*options.interpreter(), "-m", "unbroken", "slurm-agent"]
    command = ["srun", *layout.srun_options(), *options.srun_from(os.getcwd()), *agent]
    with ExitStack() as stack:
        probe = ""
        if options.may_see_other_files and not is_url(config.run_dir):
            with _final_if_it_fails(job):
                probe = stack.enter_context(planted(config.run_dir))
        handover.hand_over(config, probe)
        step = JobStep(command, config, notices, layout, training, job.request["BatchHost"])
        stack.enter_context(guarded(job, layout.nodes))
        return batch.supervise(step, Growth(job, config, training.most, nodes.grow_after))


class Batch:
    """Watches the ranks of one start, and leaves the job requeued or ended."""

    def __init__(self, job: BatchJob, config: Config, notices: Notices) -> None:
        self._job = job
        self._config = config
        self._notices = notices
        self._saved_before = self._stored_work()

    def supervise(self, ranks: JobStep, growth: Growth) -> int:
        heeded = 0
        while not ranks.end_within(_TICK):
            if not self._notices.received and growth.is_due(ranks.nodes_in_use, ranks.faulty_nodes):
                print("Idle nodes can replace the lost ones, so the run saves and is requeued.", flush=True)
                self._notices.received.append("room for more nodes")
            if self._notices.received:
                ranks.tell_to_leave()
            terminations = self._notices.received.count("SIGTERM")
            if terminations > heeded:
                heeded = terminations
                if ending := self._requeue_if_ending(ranks.faulty_nodes):
                    return self._see_out(ranks, ending)
        result = ranks.wait()
        self._conclude(result, ranks.faulty_nodes)
        return result.code

    def _requeue_if_ending(self, faulty: set[str]) -> Standing | None:
        """Requeue a job that Slurm is ending, since SIGKILL may come before the ranks have saved. Return why it is."""
        try:
            record = self._job.record()
            now = standing(record, self._job.restarts)
            if now is Standing.RUNNING or why_not_requeue(record, self._job.restarts):
                return None
            self._job.requeue(faulty)
        except RunFailed as error:  # leaving now would cut the ranks' save short
            warn(f"{error} It is tried again when the ranks have ended.")
            return None
        return now

    def _see_out(self, ranks: JobStep, ending: Standing) -> int:
        """Give the ranks of a requeued job what time is left. A time limit that brings no checkpoint is a failure."""
        try:
            if ending is Standing.TIMED_OUT:
                run_has_ended = ranks.end_within(kill_wait() / 2) and ranks.wait().is_final
                if not run_has_ended and not self._has_saved():
                    self._spend("The time limit came before a save; ask for a longer --time or an earlier warning.")
        finally:
            result = ranks.wait()
        if result.is_final:
            self._job.keep_ended()
        return result.code

    def _conclude(self, result: StepEnding, faulty: set[str]) -> None:
        if result.is_final:
            self._job.keep_ended()
            return
        record = self._job.record()
        if reason := why_not_requeue(record, self._job.restarts):
            print(f"Not requeueing: {reason}.", flush=True)
            return
        was_preempted = standing(record, self._job.restarts) is Standing.PREEMPTED
        if not was_preempted and (cause := self._failure(result)):
            self._spend(cause)
        self._job.requeue(faulty)

    def _failure(self, result: StepEnding) -> str | None:
        if result.has_lost_nodes and self._has_saved():
            return None
        if result.code != Outcome.INTERRUPTED.exit_code:
            return result.failure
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
