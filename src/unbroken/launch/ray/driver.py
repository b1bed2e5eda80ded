"""Runs a config on Ray Train's `TorchTrainer`.

Ray Train restarts the workers after a drain. Other restarts are made from here, because its budget never refills, and
so is growing, because it would kill the workers without letting them save.
"""

import math
import os
import re
import tempfile
import threading
import time
import uuid
from concurrent.futures import Future, wait
from dataclasses import dataclass

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer

from unbroken.config import Config
from unbroken.errors import RankError, UserError
from unbroken.launch.ray.mailbox import open_mailbox
from unbroken.launch.ray.worker import Assignment, work
from unbroken.launch.restarts import restarting
from unbroken.resilience.notices import Notices
from unbroken.runs.outcome import Outcome
from unbroken.tracking.console import warn

# Ray Train looks for new nodes every 20 seconds.
_SECONDS_UNTIL_TRAIN_KNOWS = 25
_SECONDS_BEFORE_ANOTHER_TRY = 1800


def worker_range(count: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", count)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise UserError(f"--workers: got {count!r}, but it should be a number, or MIN:MAX such as 8:32.")
    return int(match[1]), int(match[2] or match[1])


@dataclass(frozen=True)
class WorkerRange:
    """How many ranks to run and what each needs. They grow once there has been room for `grow_after` seconds."""

    least: int
    most: int
    gpu: bool
    cpus: float
    grow_after: float

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpu else {})

    def room(self) -> int:
        """How many more would fit, if what is free lay well."""
        free = ray.available_resources()
        return min(int(free.get(name, 0) / amount) for name, amount in self.resources.items())


class Driver:
    def __init__(self, config: Config, workers: WorkerRange, notices: Notices) -> None:
        self._config = config
        self._workers = workers
        self._notices = notices
        self._name = f"unbroken-{uuid.uuid4().hex[:8]}"
        self._mailbox = open_mailbox()
        self._growing = False
        self._room_since = math.inf
        self._last_try: tuple[int, int] | None = None

    def run(self) -> Outcome:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # relative paths mean the same to the workers as to the driver
        if ray.get_runtime_context().runtime_env and "RAY_JOB_STOP_WAIT_TIME_S" not in os.environ:
            warn("`ray job stop` will leave only 3 s to save. Raise RAY_JOB_STOP_WAIT_TIME_S in the runtime env.")
        return restarting(self._run_and_grow, self._config, self._notices)

    def _run_and_grow(self) -> Outcome:
        while (outcome := self._fit()) is Outcome.INTERRUPTED and self._growing and not self._notices.pending():
            self._notices.attempt_started = time.time()
        return outcome

    def _fit(self) -> Outcome:
        """Run the trainer on another thread, so that this one can take signals."""
        self._growing = False
        self._room_since = math.inf
        ray.get(self._mailbox.reset.remote())
        result: Future[Outcome] = Future()
        threading.Thread(target=self._train, args=(result,), name="fit", daemon=True).start()
        while wait([result], 0.2).not_done:
            running = ray.get(self._mailbox.workers.remote())
            if self._notices.pending():
                if not running:
                    return Outcome.INTERRUPTED
                self._mailbox.ask_to_leave.remote(self._notices.received[0])
            elif not self._growing and self._may_grow(running):
                self._growing = True
                self._mailbox.ask_to_leave.remote("room for more workers")
        return result.result()

    def _may_grow(self, running: int) -> bool:
        room = self._workers.room() if 0 < running < self._workers.most else 0
        self._room_since = min(self._room_since, time.monotonic()) if room else math.inf
        # Free resources may be of no use: split between nodes, or on one that is draining. Only a try shows it.
        needed = _SECONDS_BEFORE_ANOTHER_TRY if (running, room) == self._last_try else _SECONDS_UNTIL_TRAIN_KNOWS
        if time.monotonic() - self._room_since < max(needed, self._workers.grow_after):
            return False
        self._last_try = (running, room)
        return True

    def _train(self, result: Future[Outcome]) -> None:
        workers = self._workers
        notices = self._notices
        try:
            times = notices.job_started, notices.attempt_started
            assignment = Assignment(self._config, self._name, self._mailbox, os.getcwd(), *times)
            with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:  # Ray Train is given no checkpoints
                trainer = TorchTrainer(
                    lambda: work(assignment),
                    torch_config=TorchConfig(backend="gloo"),
                    scaling_config=ScalingConfig(
                        num_workers=(workers.least, workers.most) if workers.least < workers.most else workers.most,
                        use_gpu=workers.gpu,
                        resources_per_worker=workers.resources,
                        elastic_resize_monitor_interval_s=math.inf,
                    ),
                    run_config=RunConfig(
                        self._name,
                        scratch,
                        failure_config=FailureConfig(max_failures=0),
                        # Ray leaves a node's GPUs in sight of workers that have not reserved any.
                        worker_runtime_env=None if workers.gpu else {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}},
                    ),
                )
                answer = trainer.fit().return_value
        except WorkerGroupError as error:
            causes = "; ".join(f"rank {rank}: {_cause(why)}" for rank, why in sorted(error.worker_failures.items())[:2])
            answer = RankError(f"The workers failed ({causes}).")
        except Exception as error:
            answer = error
        result.set_exception(answer) if isinstance(answer, Exception) else result.set_result(answer)


def _cause(error: Exception) -> str:
    """Return a failure's cause in a few words. Ray has printed the whole traceback."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:160]
